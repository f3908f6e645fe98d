from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError

from samples.subscription import (
    Account,
    Invoice,
    Subscription,
    Terms,
    charge_card,
    collect,
    send_receipt,
)
from temporal_threads import ThreadControl

pytestmark = pytest.mark.slow

MONTH = timedelta(days=30)
YEAR = Terms(months=12, month_seconds=MONTH.total_seconds())


@pytest.fixture
async def charged(temporal):
    """The dollars of each charge that has gone through."""
    dollars = []

    @activity.defn(name="charge_card")
    async def record(card: str, invoice: Invoice) -> None:
        await charge_card(card, invoice)
        dollars.append(invoice.dollars)

    async with temporal.worker([Subscription, collect.workflow], [record, send_receipt]):
        yield dollars


@pytest.mark.temporal(time_skipping=True)
async def test_a_year(temporal, charged):
    began = await temporal.now()
    handle = await temporal.start(Subscription.run, YEAR, None)
    operator = ThreadControl(temporal.client, handle.id)

    await temporal.skip(2.5 * MONTH)
    await handle.signal(Subscription.record_usage, 3)
    assert await handle.execute_update(Subscription.change_plan, "pro") == 25
    with pytest.raises(WorkflowUpdateFailedError):
        await handle.execute_update(Subscription.change_plan, "gold")
    await temporal.skip(2 * MONTH)
    assert await handle.query(Subscription.account) == Account("pro", 73, 0, [])

    # The fifth charge fails, and waits ten days for a new card. The account goes on meanwhile.
    await handle.signal(Subscription.change_card, "expired")
    await temporal.skip(0.5 * MONTH + timedelta(days=10))
    [failed] = await operator.awaiting_rescue()
    assert (failed.name, failed.message) == ("charge", "the card has expired")
    await handle.signal(Subscription.record_usage, 4)
    assert await handle.execute_update(Subscription.change_plan, "basic") == 10
    assert await handle.query(Subscription.account) == Account("basic", 73, 4, ["charging $25"])
    await handle.signal(Subscription.change_card, "5555")
    await operator.retry(failed.path)

    # The eighth fails too, and is written off.
    await temporal.skip(2 * MONTH)
    await handle.signal(Subscription.change_card, "expired")
    await temporal.skip(MONTH)
    [failed] = await operator.awaiting_rescue()
    await handle.signal(Subscription.change_card, "6666")
    await operator.skip(failed.path, 0)

    await temporal.skip(3.5 * MONTH)
    assert charged == [10, 10, 28, 25, 25, 14, 10, 10, 10, 10]
    await temporal.skip(0.25 * MONTH)
    last = ["charging $10", "collected $10"]
    assert await temporal.result(handle) == Account("basic", 162, 0, last)
    ended = (await handle.describe()).close_time
    assert abs(ended - began - 12 * MONTH) < timedelta(hours=1)


async def test_signals_and_updates_at_any_moment_are_all_billed(temporal, charged):
    """The months are so short that many of these meet a charge or a continue-as-new."""
    handle = await temporal.start(Subscription.run, Terms(months=1000, month_seconds=0.01), None)
    sent = 0
    while len(charged) < 8:
        await handle.signal(Subscription.record_usage, 1000)
        assert await handle.execute_update(Subscription.change_plan, "basic") == 10
        sent += 1000
    await handle.signal(Subscription.cancel)
    account = await temporal.result(handle)
    assert account.paid == sum(charged)
    assert account.paid + account.unbilled_usage == sent + 10 * len(charged)

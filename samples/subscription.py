"""A subscription that bills every month, for as long as the customer stays.

Each month is one run. The account is kept in carried variables, which signals and updates change at
any moment. A child workflow collects each invoice, and reports on a channel as it goes. A charge
that fails waits for an operator.

    temporal-threads run samples/subscription.py

That lives three very short months. To rescue a charge yourself, start ``temporal-threads dev``, and
then:

    temporal-threads run samples/subscription.py '{"card": "expired"}' --id acme
    temporal-threads tree acme
    temporal workflow signal --workflow-id acme --name change_card --input '"4242"'
    temporal-threads thread retry acme 0.1.1
"""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    Variable,
    continue_as_new,
    rescue,
    select,
    spawn,
    thread,
)

TIMEOUT = timedelta(seconds=30)
PRICES = {"basic": 10, "pro": 25}

PLAN = Variable("plan", str, carry=True)
CARD = Variable("card", str, carry=True, secret=True)
UNBILLED_USAGE = Variable("unbilled usage", int, carry=True)
PAID = Variable("paid", int, carry=True)
CANCELLED = Variable("cancelled", bool, carry=True)
PROGRESS = Variable("progress", list[str])


@dataclass
class Terms:
    card: str = "4242"
    months: int = 3
    month_seconds: float = 0.1
    """A real one has 30 * 24 * 3600."""


@dataclass
class Month:
    number: int
    ends_at: float


@dataclass
class Invoice:
    id: str
    dollars: int


@dataclass
class Account:
    plan: str
    paid: int
    unbilled_usage: int
    progress: list[str]


@activity.defn
async def charge_card(card: str, invoice: Invoice) -> None:
    """A real one gives the invoice's ID to its payment service, so that a repeat is harmless."""
    if card == "expired":
        raise ApplicationError("the card has expired", non_retryable=True)
    activity.logger.info("Charged $%d for %s", invoice.dollars, invoice.id)


@activity.defn
async def send_receipt(invoice: Invoice) -> None:
    activity.logger.info("Sent the receipt for %s", invoice.id)


async def charge(invoice: Invoice) -> int:
    """Give the dollars that were collected. To write them off, skip it with the result 0."""
    # The card is read here, so that an operator's retry uses the one that is on file by then.
    await workflow.execute_activity(
        charge_card, args=[await CARD.get(), invoice], start_to_close_timeout=TIMEOUT
    )
    return invoice.dollars


@thread
async def collect(invoice: Invoice, progress: Channel[str]) -> int:
    await progress.send(f"charging ${invoice.dollars}")
    dollars = await spawn(charge, invoice, on_failure=rescue)
    await progress.send(f"collected ${dollars}")
    await workflow.execute_activity(send_receipt, invoice, start_to_close_timeout=TIMEOUT)
    return dollars


@workflow.defn
class Subscription:
    @workflow.init
    def __init__(self, terms: Terms | None = None, month: Month | None = None) -> None:
        # These values are for the first month. In later ones, each variable keeps what it carried.
        PLAN.declare("basic")
        CARD.declare((terms or Terms()).card)
        UNBILLED_USAGE.declare(0)
        PAID.declare(0)
        CANCELLED.declare(False)
        PROGRESS.declare([])

    @workflow.run
    async def run(self, terms: Terms | None = None, month: Month | None = None) -> Account:
        terms = terms or Terms()
        month = month or Month(1, workflow.time() + terms.month_seconds)
        await workflow.sleep(max(0, month.ends_at - workflow.time()))
        await self._bill(month)
        if month.number == terms.months or await CANCELLED.get():
            return self.account()
        # Counting from the month's end keeps the billing day, however long a rescue has taken.
        following = Month(month.number + 1, month.ends_at + terms.month_seconds)
        await continue_as_new(lambda: [terms, following])

    async def _bill(self, month: Month) -> None:
        usage = await UNBILLED_USAGE.get()
        await UNBILLED_USAGE.add(-usage)
        invoice_id = f"{workflow.info().workflow_id}-{month.number}"
        invoice = Invoice(invoice_id, PRICES[await PLAN.get()] + usage)
        progress = Channel[str](name="progress")
        collector = spawn(collect, invoice, progress, placement=ChildWorkflow(id=invoice_id))
        while (picked := await select(progress, collector)).index == 0:
            await PROGRESS.append(picked.value)
        await PAID.add(await collector)

    @workflow.signal
    async def record_usage(self, dollars: int) -> None:
        await UNBILLED_USAGE.add(dollars)

    @workflow.signal
    async def change_card(self, card: str) -> None:
        await CARD.set(card)

    @workflow.signal
    async def cancel(self) -> None:
        """End the subscription once this month has been billed."""
        await CANCELLED.set(True)

    @workflow.update
    async def change_plan(self, plan: str) -> int:
        """Give the new monthly price."""
        await PLAN.set(plan)
        return PRICES[plan]

    @change_plan.validator
    def check_plan(self, plan: str) -> None:
        if plan not in PRICES:
            raise ValueError(f"the plans are {', '.join(PRICES)}, and there is no {plan!r}")

    @workflow.query
    def account(self) -> Account:
        return Account(PLAN.peek(), PAID.peek(), UNBILLED_USAGE.peek(), PROGRESS.peek())

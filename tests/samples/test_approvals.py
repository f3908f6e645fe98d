import pytest

from samples.approvals import Approvals, Request, set_reservation, simulate_people


@pytest.fixture(autouse=True)
async def worker(temporal):
    async with temporal.worker([Approvals], [set_reservation, simulate_people]):
        yield


async def test_an_amendment_past_an_approval_is_rejected_and_compensated(temporal):
    assert (await temporal.run(Approvals.run)).splitlines() == [
        "requested $900",
        "amended to $1200",
        "released $1200",
        "rejected: finance approves only $1000",
    ]


async def test_an_amendment_within_every_approval_is_approved(temporal):
    handle = await temporal.start(Approvals.run, Request(simulate=False))
    await handle.signal("approve-finance", 1000)
    await handle.signal("amend", 950)
    await handle.signal("approve-legal", 5000)
    report = await temporal.result(handle)
    assert report.splitlines() == ["requested $900", "amended to $950", "approved $950"]


async def test_a_missed_deadline_is_compensated(temporal):
    report = await temporal.run(Approvals.run, Request(deadline_seconds=0.01, simulate=False))
    assert report.splitlines()[1:] == ["released $900", "rejected: the deadline passed"]

"""A lock that continues as new with a holder and a waiter, and in the end goes idle."""

from temporal_threads import Limits, Mutex, thread
from tests.histories.programs import step

LIMITS = Limits(signals=20)
LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str) -> int:
    async with Mutex("ns").lock("r", 60) as lease:
        await step(name)
    return lease.token


async def play(stage):
    first = await stage.start(holder, "gate-holds", id="first")
    await stage.reached("gate-holds")
    second = await stage.start(holder, "waited", id="second")
    await stage.queued(LOCK_ID, 1, 1)
    lock = stage.lock(LOCK_ID)
    run_id = (await lock.describe()).run_id
    while (await lock.describe()).run_id == run_id:
        await lock.signal("temporal-threads.wake")
        await stage.queued(LOCK_ID, 1, 1)
    stage.open("gate-holds")
    assert await first.result() < await second.result()
    await lock.result()

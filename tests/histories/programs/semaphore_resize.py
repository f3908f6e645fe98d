"""Counts, and a size that a workflow raises, a process lowers, and a successor recovers."""

from temporal_threads import LockError, Semaphore, thread
from tests.histories.programs import step

LOCK_ID = "semaphore:ns:s"


@thread
async def holder(name: str) -> str:
    try:
        async with Semaphore("ns").acquire("s", 60, permits=3, count=2):
            return await step(name)
    except LockError:
        return await step("refused")


@thread
async def grows() -> None:
    await Semaphore("ns").resize("s", permits=4)


async def play(stage):
    semaphore = Semaphore("ns", client=stage.client)
    first = await stage.start(holder, "gate-holds", id="first")
    await stage.reached("gate-holds")
    second = await stage.start(holder, "fits", id="second")
    await stage.queued(LOCK_ID, 1, 1)
    await stage.run(grows, id="grows")
    assert await second.result() == "fits"
    await stage.queued(LOCK_ID, 1, 0)
    await semaphore.resize("s", permits=1)
    await stage.lock(LOCK_ID).terminate()
    assert await stage.run(holder, "too-large", id="third") == "refused"
    stage.open("gate-holds")
    await first.result()
    await semaphore.resize("s", permits=None)
    await stage.queued(LOCK_ID, 0, 0)

"""Grants to closed workflows: a first one, which is skipped, and a repeat, which gets its grace."""

from temporal_threads import Mutex, thread
from tests.histories.programs import forever, step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str, stays: bool) -> int:
    async with Mutex("ns").lock("r", 60, grace=1) as lease:
        await step(name)
        if stays:
            await forever()
    return lease.token


async def play(stage):
    first = await stage.start(holder, "gate-holds", False, id="first")
    await stage.reached("gate-holds")
    skipped = await stage.start(holder, "never", False, id="skipped")
    await stage.queued(LOCK_ID, 1, 1)
    stays = await stage.start(holder, "stays", True, id="stays")
    await stage.queued(LOCK_ID, 1, 2)
    await skipped.terminate()
    stage.open("gate-holds")
    await stage.reached("stays")
    await stage.queued(LOCK_ID, 1, 0)

    # The lock's successor repeats the grant that it inherits, and finds the holder closed.
    await stays.terminate()
    await stage.lock(LOCK_ID).terminate()
    assert await first.result() < await stage.run(holder, "last", False, id="last")
    await stage.queued(LOCK_ID, 0, 0)

"""A lock whose successor honours the holder and the queue, and ignores a malformed signal."""

from temporal_threads import Mutex, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str) -> int:
    async with Mutex("ns").lock("r", 60) as lease:
        await step(name)
    return lease.token


async def play(stage):
    callers = [await stage.start(holder, "gate-holds", id="first")]
    await stage.reached("gate-holds")
    callers.append(await stage.start(holder, "waited", id="second"))
    await stage.queued(LOCK_ID, 1, 1)
    await stage.lock(LOCK_ID).terminate()
    callers.append(await stage.start(holder, "came-later", id="third"))
    await stage.queued(LOCK_ID, 1, 2)
    await stage.lock(LOCK_ID).signal("request-lock-event", 42)
    stage.open("gate-holds")
    tokens = [await caller.result() for caller in callers]
    assert tokens == sorted(set(tokens))
    await stage.queued(LOCK_ID, 0, 0)

"""A waiter that is reset while it is queued: the new run withdraws, and asks again."""

from temporal_threads import Mutex, spawn, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str) -> int:
    async with Mutex("ns").lock("r", 60) as lease:
        await step(name)
    return lease.token


@thread
async def waiter() -> int:
    waiting = spawn(holder, "waited")
    # This makes a workflow task to reset to while the request is in the queue.
    await step("gate-queued")
    await step("reset-point")
    return await waiting


async def play(stage):
    first = await stage.start(holder, "gate-holds", id="holder")
    await stage.reached("gate-holds")
    second = await stage.start(waiter, id="waiter")
    await stage.queued(LOCK_ID, 1, 1)
    stage.open("gate-queued")
    await stage.reached("reset-point")
    again = await stage.reset(second, "activity_task_completed")
    # The old run's request stays in the queue until its grant finds that run closed.
    await stage.queued(LOCK_ID, 1, 2)
    stage.open("gate-holds")
    assert await first.result() < await again.result()
    await stage.queued(LOCK_ID, 0, 0)

"""Holders that are reset to their grant and into their block, and so have lost the lock."""

from temporal_threads import LockLostError, Mutex, thread
from tests.histories.programs import step


@thread
async def holder() -> str:
    progress = "before-block"
    try:
        async with Mutex("ns").lock("r", 60):
            progress = "in-block"
            await step("first")
            progress = "went-on"
            await step("second")
    except LockLostError:
        return await step(f"lost-{progress}")
    return "kept"


async def play(stage):
    for after, outcome in [
        ("workflow_execution_signaled", "lost-before-block"),
        ("activity_task_completed", "lost-in-block"),
    ]:
        handle = await stage.start(holder, id=outcome)
        assert await handle.result() == "kept"
        assert await (await stage.reset(handle, after)).result() == outcome
    await stage.queued("mutex:ns:r", 0, 0)

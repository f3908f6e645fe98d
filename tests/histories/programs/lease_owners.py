"""A lease that a handler leaves to the run, and the work that a release waits for or refuses."""

import asyncio

from temporalio import workflow

from temporal_threads import LockLostError, Mutex, go, spawn
from tests.histories.programs import MINUTE, forever, step


@workflow.defn
class Plain:
    @workflow.run
    async def run(self) -> None:
        # The run ends before this activity, so it warns the holder in its last workflow task.
        workflow.start_activity("left-behind", start_to_close_timeout=MINUTE, task_queue="nobody")


@workflow.defn
class Owner:
    def __init__(self) -> None:
        self.lease = None

    @workflow.run
    async def run(self) -> None:
        async def late() -> None:
            await workflow.wait_condition(lambda: not self.lease.held)
            await step("never")

        await workflow.wait_condition(
            lambda: self.lease is not None and workflow.all_handlers_finished()
        )
        task = asyncio.create_task(late())
        go(forever)
        spawn(step, "thread")
        await workflow.start_child_workflow(Plain.run, id="plain")
        await self.lease.unlock()
        try:
            await task
        except LockLostError:
            await step("refused")

        try:
            async with Mutex("ns").lock("expires", 2):
                await step("gate-outlasts-its-lease")
        except LockLostError:
            await step("lost")

    @workflow.signal
    async def take(self) -> None:
        self.lease = await Mutex("ns").lock("r", 60, grace=1)


async def play(stage):
    handle = await stage.start(Owner)
    await handle.signal(Owner.take)
    await stage.reached("thread", "refused", "gate-outlasts-its-lease", "lost")
    await handle.result()

"""A block's lease, inherited by a child-workflow thread and by that thread's own child."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from temporal_threads import ChildWorkflow, Mutex, spawn, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def grandchild() -> None:
    # Nothing awaits this activity, but it is under the lease, so the run stays open until it ends.
    # It times out and may still be running, so the run then warns the holder.
    workflow.start_activity(
        "gate-times-out",
        start_to_close_timeout=timedelta(seconds=1),
        retry_policy=RetryPolicy(maximum_attempts=1),
    )


@thread
async def child() -> None:
    try:
        await Mutex("ns").lock("r", 60)
    except RuntimeError:
        await step("already-held")
    await spawn(grandchild, placement=ChildWorkflow(id="grandchild"))


@thread
async def holder() -> int:
    async with Mutex("ns").lock("r", 60, grace=2) as lease:
        await spawn(child, placement=ChildWorkflow(id="child"))
    return lease.token


async def play(stage):
    await stage.run(holder, id="holder")
    await stage.reached("already-held", "gate-times-out")
    # The lock waits out the grace period before it is free.
    await stage.queued(LOCK_ID, 0, 0)
    await stage.happened(stage.lock(LOCK_ID), "timer_fired")

"""A lock that a caller of the Go protocol starts and holds, with a Python caller behind it."""

from temporalio import workflow

from temporal_threads import Mutex, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@workflow.defn
class GoCaller:
    def __init__(self):
        self.release = ""

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: bool(self.release))
        await step("gate-holds")
        await workflow.get_external_workflow_handle(LOCK_ID).signal(self.release, "releaseLock")

    @workflow.signal(name="acquire-lock-event")
    def granted(self, release: str) -> None:
        self.release = release


@thread
async def python_caller() -> str:
    async with Mutex("ns").lock("r", 60):
        return await step("waited")


async def play(stage):
    go_caller = await stage.start(GoCaller, id="go")
    await stage.client.start_workflow(
        "perf.mutex-lock",
        args=["ns", "r", 60 * 10**9],
        id=LOCK_ID,
        task_queue=stage.harness.plugin.lock_task_queue,
        start_signal="request-lock-event",
        start_signal_args=["go"],
    )
    await stage.reached("gate-holds")
    waiter = await stage.start(python_caller, id="python")
    await stage.queued(LOCK_ID, 1, 1)
    stage.open("gate-holds")
    await go_caller.result()
    assert await waiter.result() == "waited"
    await stage.queued(LOCK_ID, 0, 0)

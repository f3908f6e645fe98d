"""A lock that waits for reported work, keeps to a small payload, and closes at once for Go."""

from temporalio import workflow

from temporal_threads import Limits, Mutex, thread
from tests.histories.programs import forever, step

LIMITS = Limits(payload_bytes=65_536)
LOCK_ID = "mutex:ns:r"


@workflow.defn
class GoCaller:
    @workflow.run
    async def run(self) -> None:
        await forever()

    @workflow.signal(name="acquire-lock-event")
    async def granted(self, release: str) -> None:
        await step("gate-go")
        await workflow.get_external_workflow_handle(LOCK_ID).signal(release, "releaseLock")


@thread
async def python_caller(name: str) -> None:
    async with Mutex("ns").lock("r", 60):
        await step(name)


async def play(stage):
    lock = stage.lock(LOCK_ID)
    go_caller = await stage.start(GoCaller, id="go")
    await stage.client.start_workflow(
        "MutexWorkflow",
        args=["ns", "r", 60 * 10**9],
        id=LOCK_ID,
        task_queue=stage.harness.plugin.lock_task_queue,
        start_signal="request-lock-event",
        start_signal_args=["go"],
    )
    await stage.reached("gate-go")
    first = await stage.start(python_caller, "gate-first", id="first")
    await stage.queued(LOCK_ID, 1, 1)
    stage.open("gate-go")
    await stage.reached("gate-first")
    second = await stage.start(python_caller, "second", id="second")
    request = (await stage.queued(LOCK_ID, 1, 1)).holders[0].request
    report = {"id": request.id, "run_id": request.run_id, "reporter": "bot", "lasts_ms": 60_000}
    await lock.signal("report-work-event", report)
    stage.open("gate-first")
    await first.result()
    assert (await stage.queued(LOCK_ID, 1, 1)).holders[0].workflow_id == "first"
    await lock.signal("report-work-event", {**report, "stopped": True})
    await second.result()
    await lock.result()
    await go_caller.terminate()

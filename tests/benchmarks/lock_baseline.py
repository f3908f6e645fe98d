"""The Go protocol in Python, with nothing added. It neither imports nor runs the library."""

from collections import deque
from datetime import timedelta

from temporalio import activity, workflow

REQUEST_LOCK_SIGNAL_NAME = "request-lock-event"
ACQUIRE_LOCK_SIGNAL_NAME = "acquire-lock-event"


@activity.defn
async def signal_with_start(resource: str) -> str:
    handle = await activity.client().start_workflow(
        "PlainLock",
        args=["plain", resource, 600 * 10**9],
        id=f"mutex:plain:{resource}",
        task_queue="plain",
        start_signal=REQUEST_LOCK_SIGNAL_NAME,
        start_signal_args=[activity.info().workflow_id],
    )
    return handle.result_run_id


@workflow.defn
class PlainCaller:
    def __init__(self):
        self.grants = deque()

    @workflow.run
    async def run(self, resource: str, rounds: int) -> None:
        for _ in range(rounds):
            run_id = await workflow.execute_local_activity(
                signal_with_start, resource, start_to_close_timeout=timedelta(minutes=1)
            )
            await workflow.wait_condition(lambda: self.grants)
            lock = workflow.get_external_workflow_handle(f"mutex:plain:{resource}", run_id=run_id)
            await lock.signal(self.grants.popleft(), "releaseLock")

    @workflow.signal(name=ACQUIRE_LOCK_SIGNAL_NAME)
    def granted(self, release_name: str) -> None:
        self.grants.append(release_name)


# Like our lock workflow, it needs no sandbox.
@workflow.defn(sandboxed=False)
class PlainLock:
    """It stays a while when idle, as ours does: a stock server starts an ID only once a second."""

    def __init__(self):
        self.waiting = deque()
        self.released = False

    @workflow.run
    async def run(self, namespace: str, resource: str, nanoseconds: int) -> None:
        while True:
            if not self.waiting:
                try:
                    await workflow.wait_condition(lambda: self.waiting, timeout=30)
                except TimeoutError:
                    return
            caller, self.released = self.waiting.popleft(), False
            workflow.set_signal_handler(f"unlock-event-{caller}", self.release)
            handle = workflow.get_external_workflow_handle(caller)
            await handle.signal(ACQUIRE_LOCK_SIGNAL_NAME, f"unlock-event-{caller}")
            if not self.released:
                await workflow.wait_condition(lambda: self.released, timeout=nanoseconds / 1e9)

    def release(self, _: str) -> None:
        self.released = True

    @workflow.signal(name=REQUEST_LOCK_SIGNAL_NAME)
    def request(self, caller: str) -> None:
        self.waiting.append(caller)

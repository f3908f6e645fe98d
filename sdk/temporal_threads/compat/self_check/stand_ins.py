"""Running a workflow or an activity in temporalio's own machinery, with no core and no server."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payloads
from temporalio.bridge.proto.activity_result import ActivityExecutionResult
from temporalio.bridge.proto.activity_task import ActivityTask
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_commands import WorkflowCommand
from temporalio.common import MetricMeter
from temporalio.converter import DataConverter
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteWorkflowInput,
    Interceptor,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
    WorkflowInstanceDetails,
    WorkflowOutboundInterceptor,
)

from temporal_threads.compat.definitions import WORKFLOW_MARK

T = TypeVar("T")

NAME = "temporal-threads-self-check"
START: dict[str, Any] = {"initialize_workflow": {}}
EVICT: dict[str, Any] = {"remove_from_cache": {}}


class TaskFailedError(Exception):
    """A workflow task has failed, with this message."""


@workflow.defn(name=NAME, failure_exception_types=[ZeroDivisionError])
class EmptyWorkflow:
    """The type of every ``TrialWorkflow``, whose interceptor runs other code in its place."""

    @workflow.run
    async def run(self) -> None: ...


class TrialWorkflow:
    """One workflow run of ``body``, which is handed its tasks directly. It is evicted on exit."""

    def __init__(
        self,
        body: Callable[[], Awaitable[object]],
        *,
        at_init: Callable[[], object] = lambda: None,
        at_signal: Callable[[Sequence[Any]], object] = lambda args: None,
    ) -> None:
        class Inbound(WorkflowInboundInterceptor):
            """Runs the trial's code."""

            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                at_init()
                super().init(outbound)

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> None:
                await body()

            async def handle_signal(self, input: Any) -> None:
                at_signal(input.args)
                await super().handle_signal(input)

        names = ("namespace", "run_id", "task_queue", "workflow_id", "workflow_type")
        details = _construct(
            WorkflowInstanceDetails,
            payload_converter_factory=DataConverter.default.payload_converter_class,
            payload_converter_class=DataConverter.default.payload_converter_class,
            failure_converter_class=DataConverter.default.failure_converter_class,
            interceptor_classes=[Inbound],
            defn=getattr(EmptyWorkflow, WORKFLOW_MARK),
            info=_construct(workflow.Info, headers={}, raw_memo={}, **dict.fromkeys(names, NAME)),
            randomness_seed=0,
            extern_functions={},
            worker_level_failure_exception_types=[],
            last_completion_result=Payloads(),
        )
        # A worker makes each run on its own loop, on which temporalio only keeps an attribute.
        with closing(_new_loop()) as workers_loop, _running_loop(workers_loop):
            self._instance = UnsandboxedWorkflowRunner().create_instance(details)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Eviction has a trial of its own.
        with suppress(Exception):
            self.activate(EVICT)

    def activate(self, *jobs: dict[str, Any], replaying: bool = False) -> list[WorkflowCommand]:
        """Run one workflow task with these jobs. Give its commands, or raise its failure."""
        fields: dict[str, Any] = {"run_id": NAME, "is_replaying": replaying, "jobs": jobs}
        with _running_loop(None):
            completion = self._instance.activate(WorkflowActivation(**fields))
        if completion.HasField("failed"):
            raise TaskFailedError(completion.failed.failure.message)
        return list(completion.successful.commands)


def run_activity(
    body: Callable[[], object],
    *,
    intercepted: Callable[[ActivityInboundInterceptor], object] = lambda interceptor: None,
    asked_for: str = NAME,
    converter: DataConverter = DataConverter.default,
) -> ActivityExecutionResult:
    """Have temporalio's activity worker run ``body``, and give what it would tell the server.

    ``intercepted`` is called first, in the activity's task, with its outermost interceptor.
    """
    from temporalio.bridge.worker import PollShutdownError  # type: ignore[attr-defined]
    from temporalio.worker._activity import _ActivityWorker

    class Intercepting(Interceptor):
        """Puts two links in the chain, as a user's interceptor beside ours would."""

        def intercept_activity(self, next: ActivityInboundInterceptor) -> Any:
            outermost = ActivityInboundInterceptor(ActivityInboundInterceptor(next))
            intercepted(outermost)
            return outermost

    start: Any = {"activity_id": NAME, "activity_type": asked_for}
    tasks = [ActivityTask(task_token=NAME.encode(), start=start)]
    results: list[ActivityExecutionResult] = []
    completed = asyncio.Event()

    async def poll() -> ActivityTask:
        if tasks:
            return tasks.pop()
        await completed.wait()
        raise PollShutdownError

    async def complete(completion: Any) -> None:
        results.append(completion.result)
        completed.set()

    core = SimpleNamespace(
        poll_activity_task=poll,
        complete_activity_task=complete,
        record_activity_heartbeat=lambda heartbeat: None,
    )
    worker = _construct(
        _ActivityWorker,
        bridge_worker=lambda: core,
        task_queue=NAME,
        activities=[activity.defn(name=NAME)(body)],
        activity_executor=_InlineExecutor(),
        data_converter=converter,
        interceptors=[Intercepting()],
        metric_meter=MetricMeter.noop,
        client=SimpleNamespace(namespace=NAME),
    )
    with _running_loop(None), asyncio.Runner(debug=False, loop_factory=_new_loop) as runner:
        runner.run(worker.run())
    return results[0]


def _new_loop() -> asyncio.AbstractEventLoop:
    """Make a loop without asking the process's policy, whose loops may not run on this thread."""
    return asyncio.SelectorEventLoop()


@contextmanager
def _running_loop(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """Have ``loop`` count as running during the block.

    Under gevent a thread is a greenlet, which shares the running loop and the current task of the
    code that started it. From Python 3.14, no other task can run until that one has been left.
    """
    with ExitStack() as restore:
        outer = asyncio._get_running_loop()
        if outer and (task := asyncio.current_task()):
            asyncio._leave_task(outer, task)
            restore.callback(asyncio._enter_task, outer, task)
        asyncio._set_running_loop(loop)
        restore.callback(asyncio._set_running_loop, outer)
        yield


class _InlineExecutor(ThreadPoolExecutor):
    """A thread pool that calls each function at once, so that a trial has no races."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call: Future[T] = Future()
        try:
            call.set_result(fn(*args, **kwargs))
        except Exception as error:
            call.set_exception(error)
        return call


def _construct(kind: Callable[..., T], **known: Any) -> T:
    """Call ``kind`` with those of ``known`` that it takes, and None or False for the rest.

    temporalio adds fields to these classes in most releases, which must not fail the trials.
    """
    arguments = {
        name: known.get(name, False if parameter.annotation in (bool, "bool") else None)
        for name, parameter in inspect.signature(kind).parameters.items()
        if name in known or parameter.default is parameter.empty
    }
    return kind(**arguments)

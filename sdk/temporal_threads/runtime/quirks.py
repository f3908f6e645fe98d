"""Every undocumented fact about temporalio and asyncio that the library leans on.

tests/runtime/test_quirks.py pins each of them.
"""

import asyncio
import gc
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from inspect import Parameter, Signature
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.sdk.v1 import UserMetadata
from temporalio.common import RawValue
from temporalio.converter import DefaultPayloadConverter, PayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor

# Where temporalio's decorators keep their definitions.
WORKFLOW_MARK = "__temporal_workflow_definition"
ACTIVITY_MARK = "__temporal_activity_definition"


def evicting() -> bool:
    """Whether the worker is dropping this run from its cache, which cancels every task."""
    if not workflow.unsafe.is_replaying():
        return False
    try:
        # Sends no command, but is refused like one during eviction.
        workflow.set_current_details(workflow.get_current_details())
    except workflow.ReadOnlyContextError:
        return False
    except BaseException:
        return True
    return False


def fail_workflow_task(error: BaseException) -> None:
    """Fail this workflow task with ``error``, from any asyncio task.

    An exception in a sub-task is only logged, but one in a condition leaves the event loop.
    """

    def throw() -> NoReturn:
        raise error

    asyncio.get_running_loop().create_task(workflow.wait_condition(throw))


async def loop_idle() -> None:
    """Wait, within this workflow task, until nothing else is ready to run."""
    await workflow.wait_condition(lambda: True)


def on_reset(callback: Callable[[], None]) -> None:
    """Have ``callback`` called at a reset of this workflow, before any of its code runs again.

    A reset shows only as a new random seed, and temporalio applies that after it has run the code
    that the same task's signals wake. A reset brings every later signal along into that task.
    If the present task is the one that follows a reset, the call is made at once.
    """
    loop: Any = asyncio.get_running_loop()
    inner, seeds = loop._run_once, set()

    def new_seed(seed: int) -> None:
        if seed not in seeds:
            seeds.add(seed)
            callback()

    def look_through(jobs: Sequence[Any]) -> None:
        for job in jobs:
            if job.HasField("update_random_seed"):
                new_seed(job.update_random_seed.randomness_seed)

    def run_once(**options: Any) -> None:
        look_through(options.get("jobs", ()))
        inner(**options)

    loop._run_once = run_once
    workflow.register_random_seed_callback(new_seed)
    look_through(_jobs())


def task_brings_cancel() -> bool:
    """Whether this workflow task has the workflow's cancel, which too comes after its signals."""
    return any(job.HasField("cancel_workflow") for job in _jobs())


def _jobs() -> Sequence[Any]:
    """All that temporalio has for the workflow in this activation, be it applied yet or not."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "_run_once" or "jobs" not in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["jobs"] if frame else ()


def swallowed_by_wait_for(cancel: BaseException) -> bool:
    """Whether Python 3.11's ``wait_for`` caught ``cancel`` and returned a result instead."""
    caught = cancel.__traceback__
    return (
        sys.version_info < (3, 12)
        and caught is not None
        and caught.tb_frame.f_code is asyncio.wait_for.__code__
        and caught.tb_frame.f_locals["fut"].done()
    )


def raw_signal_handler(handle: Callable[[Sequence[Any]], None], arity: int) -> Callable[..., None]:
    """A signal handler that no number of arguments can wedge.

    ``handle`` gets ``RawValue``s when there are ``arity`` of them. With any other number
    temporalio drops the type hints, so it gets decoded values.
    """

    def handler(*args: Any) -> None:
        handle(args)

    names = [f"arg{n}" for n in range(arity)]
    handler.__annotations__ = dict.fromkeys(names, RawValue)
    handler.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    )
    return handler


def workflow_type(cls: type) -> str | None:
    """The name that a workflow class is registered under; None for a dynamic workflow."""
    definition = getattr(cls, WORKFLOW_MARK, None)
    return definition.name if definition else cls.__name__


def failure_exception_types(cls: type) -> Sequence[type]:
    """What a workflow class was given as ``failure_exception_types``."""
    types: Sequence[type] = getattr(cls, WORKFLOW_MARK).failure_exception_types
    return types


def activity_definition(fn: object) -> tuple[str | None, Any]:
    """An activity's name and return type. No name for a dynamic one, or for anything else."""
    definition = getattr(fn, ACTIVITY_MARK, None)
    return (definition.name, definition.ret_type) if definition else (None, None)


def is_default_converter(converter: PayloadConverter) -> bool:
    """Whether a workflow's or activity's converter, which comes wrapped, is temporalio's own."""
    return type(getattr(converter, "_inner_payload_converter", None)) is DefaultPayloadConverter


def says_unregistered(error: BaseException | None) -> bool:
    """Whether an activity failed because the worker that took it has no such activity."""
    return (
        isinstance(error, ApplicationError)
        and error.type == "NotFoundError"
        and "is not registered on this worker" in error.message
    )


def local_activity_timeout() -> timedelta:
    """Short enough that a local activity ends within its workflow task.

    One that does not has the task renewed. If that task had sent no command, a replay merges the
    two, and the code before the activity then sees the later one's time and history length.
    """
    return max(workflow.info().task_timeout / 2, timedelta(seconds=1))


def local_activity_result(event: HistoryEvent) -> Payload | None:
    """What a local activity returned, if ``event`` is its marker."""
    details = event.marker_recorded_event_attributes.details
    return details["result"].payloads[0] if "result" in details else None


def cancel_activity(interceptor: ActivityInboundInterceptor) -> None:
    """Cancel the running activity as a request from the server would, be it async or not.

    No public call reaches an activity that runs in a thread or sets ``is_cancelled()``.
    """
    link: Any = interceptor
    while not hasattr(link, "_running_activity"):
        link = link.next
    link._running_activity.cancel(cancelled_by_request=True)


def local_activity_type(event: HistoryEvent) -> str | None:
    """Which local activity ran, if ``event`` is its marker."""
    marker = event.marker_recorded_event_attributes
    if marker.marker_name != "core_local_activity":
        return None
    return str(json.loads(marker.details["data"].payloads[0].data)["activity_type"])


def suspended_at(awaited: object) -> tuple[FrameType | None, object]:
    """One link in a chain of awaits: its frame if it has one, and what it awaits in turn."""
    if type(awaited) is CoroutineType:
        return awaited.cr_frame, awaited.cr_await
    if type(awaited) is GeneratorType:
        return awaited.gi_frame, awaited.gi_yieldfrom
    if type(awaited) is AsyncGeneratorType:
        return awaited.ag_frame, awaited.ag_await
    # What __await__() and __anext__() give shows its coroutine only to the garbage collector.
    inner = gc.get_referents(awaited)
    return None, next((x for x in inner if type(x) in (CoroutineType, AsyncGeneratorType)), None)


def intercept_timers(loop: Any, intercept: Callable[..., asyncio.TimerHandle]) -> None:
    """Have each timer started by ``intercept(start, its summary, delay, callback)``, where
    ``start(summary)`` starts it. Interceptors see no timers, and ``asyncio.sleep`` has no summary.

    On a temporalio that starts them some other way this does nothing.
    """
    inner: Any = getattr(loop, "_timer_impl", None)
    code = getattr(inner, "__code__", None)
    if code is None or code.co_varnames[1:4] != ("delay", "options", "callback"):
        return

    def timer_impl(delay: float, options: Any, callback: Any, *args: Any, **more: Any) -> Any:
        if not hasattr(options, "user_metadata"):
            return inner(delay, options, callback, *args, **more)
        converter, own = workflow.payload_converter(), options.user_metadata

        def start(summary: str) -> Any:
            metadata = UserMetadata(summary=converter.to_payload(summary))
            return inner(delay, replace(options, user_metadata=metadata), callback, *args, **more)

        return intercept(start, own and converter.from_payload(own.summary, str), delay, callback)

    loop._timer_impl = timer_impl

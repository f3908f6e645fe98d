"""How temporalio's workflow event loop behaves, beyond what it documents."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn, cast

from temporalio import workflow
from temporalio.api.sdk.v1 import UserMetadata
from temporalio.worker import ContinueAsNewInput


def workflow_loop() -> asyncio.AbstractEventLoop | None:
    """Give the event loop of the workflow that the caller is in, or None outside workflows.

    Unlike ``asyncio.get_running_loop``, this also works in an interceptor's ``init``, which runs
    on the worker's loop. temporalio's object for a workflow run is that run's loop.
    """
    return cast("asyncio.AbstractEventLoop | None", workflow._Runtime.maybe_current())


def continue_as_new_request(exception: workflow.ContinueAsNewError) -> ContinueAsNewInput:
    """Give the request that ``workflow.continue_as_new`` has raised ``exception`` for."""
    return cast(ContinueAsNewInput, cast(Any, exception)._input)


def amend_continue_as_new(
    exception: workflow.ContinueAsNewError,
    amend: Callable[[ContinueAsNewInput], ContinueAsNewInput],
) -> None:
    """Change the request in ``exception``. temporalio reads it only when the run ends with it."""
    holder: Any = exception
    holder._input = amend(holder._input)


def evicting() -> bool:
    """Whether the worker is dropping this run from its cache, which cancels every task."""
    if not workflow.unsafe.is_replaying():
        return False
    try:
        # This sends no command, but during eviction it is refused like one.
        workflow.set_current_details(workflow.get_current_details())
    except workflow.ReadOnlyContextError:
        return False
    except BaseException:
        return True
    return False


def fail_workflow_task(error: BaseException) -> None:
    """Fail this workflow task with ``error``, from any asyncio task.

    An exception in a task is only logged, but one in a condition fails the activation.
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
    loop: Any = workflow_loop()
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
    """Whether this task has the workflow's cancel, which temporalio applies after its signals."""
    return any(job.HasField("cancel_workflow") for job in _jobs())


def _jobs() -> Sequence[Any]:
    """Give all the jobs of this activation, including those that are not applied yet."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "_run_once" or "jobs" not in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["jobs"] if frame else ()


def intercept_timers(loop: Any, intercept: Callable[..., asyncio.TimerHandle]) -> None:
    """Have ``intercept(start, summary, delay)`` start each timer, by calling ``start(summary)``.

    Interceptors see no timers, and ``asyncio.sleep`` takes no summary.
    """
    inner = loop._timer_impl

    def timer_impl(delay: float, options: Any, callback: Any, *args: Any, **more: Any) -> Any:
        converter, own = workflow.payload_converter(), options.user_metadata

        def start(summary: str) -> Any:
            metadata = UserMetadata(summary=converter.to_payload(summary))
            return inner(delay, replace(options, user_metadata=metadata), callback, *args, **more)

        return intercept(start, own and converter.from_payload(own.summary, str), delay)

    loop._timer_impl = timer_impl

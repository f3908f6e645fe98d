"""``continue_as_new`` with arguments that are taken at the last moment."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.worker import ContinueAsNewInput

from temporal_threads.runtime.continuation import DeferredContinueAsNew, Participant
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import LocalTree, ThreadScope


async def continue_as_new(args: Callable[[], Sequence[object]], /, **options: Any) -> NoReturn:
    """Continue as new once the threads and handlers have ended, with ``args()`` as of then.

    It leaves the run method as ``workflow.continue_as_new`` does, and takes the same keyword
    options. Signals and updates are handled as usual until the last moment, so their effects are
    in the arguments. Only the entrypoint may call it.
    """
    if not callable(args):
        raise TypeError(
            "continue_as_new takes a function that gives the arguments, as in "
            f"continue_as_new(lambda: [self.state]), not {args!r}"
        )
    inspect.signature(workflow.continue_as_new).bind(None, args=(), **options)
    run = current_run()
    run.part(ContinuationRule).check()
    checkpoint(run)

    def request() -> NoReturn:
        values = args()
        if not isinstance(values, list | tuple):
            raise TypeError(
                "the function given to continue_as_new must return a list of arguments, not a "
                f"{type(values).__name__}"
            )
        workflow.continue_as_new(args=values, **options)

    _wait_for_handlers_last(run.part(LocalTree).top.scope)
    raise DeferredContinueAsNew(request)


def _wait_for_handlers_last(scope: ThreadScope) -> None:
    scope.add_last_finalizer(_wait_for_handlers, partial(_wait_for_handlers, scope))


async def _wait_for_handlers(scope: ThreadScope, ending: Ending) -> bool:
    """The scope is still open while its finalizers run, so a handler can still become a thread."""
    if ending is not Ending.CONTINUES_AS_NEW:
        return False
    run = scope.thread.run
    finished = run.spawn_system_task(workflow.wait_condition(workflow.all_handlers_finished))
    cancel_came = await wait_ignoring_cancel(run, finished, finished.cancel)
    if scope.has_members_or_finalizers:
        # More handlers may start while the scope waits for those.
        _wait_for_handlers_last(scope)
    return cancel_came


class ContinuationRule(Participant):
    """Refuses continue-as-new from any code but the entrypoint's run method.

    A child-workflow thread may not continue as new, because it would lose its variables.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._top_may_continue = self._tree.start is None

    def allow_in_child_workflow(self) -> None:
        """Make an exception for one of the library's own workflows, which has no variables."""
        self._top_may_continue = True

    def check(self) -> None:
        """Raise unless the caller may continue as new."""
        top, running = self._tree.top, self._run.drivers.running
        # A deferred request is made after the top thread's end, when no driver is running.
        in_top_thread = running is top.driver or (running is None and top.done())
        if self._run.used and not (self._top_may_continue and in_top_thread):
            raise RuntimeError(
                "only the entrypoint may continue as new, not a thread, handler or task: "
                "have this code return or set a flag, and continue from the run method"
            )

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        self.check()
        return request

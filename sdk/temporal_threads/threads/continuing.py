"""Who may continue as new, and ``continue_as_new`` with arguments that are taken last."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.worker import ContinueAsNewInput

from temporal_threads.runtime.continuation import Continuation, DeferredContinueAsNew
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.child.later_runs import LaterRuns
from temporal_threads.threads.child.placement import (
    ThreadDefinition,
    definition_of,
    innermost_thread_function,
)
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import AnyThread, LocalTree, ThreadScope, scope_of_caller


async def continue_as_new(args: Callable[[], Sequence[object]], **options: Any) -> NoReturn:
    """Continue as new once the threads and handlers have ended, with the arguments as of then.

    Like ``workflow.continue_as_new``, this raises an exception that leaves the run method. The run
    then waits for its threads, cancels its background threads, and waits for its signal and update
    handlers. Signals and updates are handled as usual until ``args`` is called, so their effects
    reach the next run. The run also waits while the caller or a descendant is paused or awaits
    rescue. A cancel or a thread's failure during this wait ends the run instead.

    The entrypoint may call this, and so may a spawned ``@thread`` function. Such a function stays
    the same thread, and its parent gets only the last result. As a child workflow, it gets a new
    run. In its parent's workflow, it waits only for its own threads and is then called again; the
    history keeps growing, and the only option that applies is ``backoff_start_interval``.

    Args:
        args: A function that returns the list of the next run's arguments, such as
            ``lambda: [self.state]``.
        **options: The keyword options of ``workflow.continue_as_new``.

    Raises:
        RuntimeError: The caller is a handler, an asyncio task, a thread without ``@thread``, or a
            ``@thread`` function that was called instead of spawned.
        TypeError: ``args`` is not a function that returns a list or tuple, or a thread tries to
            continue as another function.
    """
    if not callable(args):
        raise TypeError(
            "continue_as_new takes a function that gives the arguments, as in "
            f"continue_as_new(lambda: [self.state]), not {args!r}"
        )
    inspect.signature(workflow.continue_as_new).bind(None, args=(), **options)
    run = current_run()
    thread = run.part(ContinuationRule).check()
    checkpoint(run)

    def request() -> NoReturn:
        values = args()
        if not isinstance(values, list | tuple):
            raise TypeError(
                "the function given to continue_as_new must return a list of arguments, not a "
                f"{type(values).__name__}"
            )
        workflow.continue_as_new(args=values, **options)

    if thread is thread.tree.top:
        _wait_for_handlers_last(thread.scope)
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


class ContinuationRule:
    """Says who may continue as new: the entrypoint's run method, and ``@thread`` functions.

    The top thread gets a new run. Any other is started again by ``run_with_restarts``.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._top_is_users_thread = self._tree.start is not None
        self._keeps_thread = False

    def allow_in_child_workflow(self) -> None:
        """Note that this is one of the library's own workflows, which hands itself on."""
        self._top_is_users_thread = False

    def check(self) -> AnyThread:
        """Give the calling thread, or raise if the caller may not continue as new."""
        thread = self._calling_thread()
        own = thread.restartable
        if thread is self._tree.top:
            own = getattr(workflow.instance(), "__thread_function__", None)
        called = innermost_thread_function()
        if called not in (None, own) and ReplayGate.CONTINUED_THREADS.is_open():
            raise RuntimeError(
                f"{getattr(called, '__name__', called)}() was called, and not spawned, so it would "
                f"continue {thread.info} as new with its own arguments: use await spawn(...)"
            )
        return thread

    def _calling_thread(self) -> AnyThread:
        run, top = self._run, self._tree.top
        running = run.drivers.running
        # A deferred request is made after the top thread's end, when no driver is running.
        if not run.used or running is top.driver or (running is None and top.done()):
            if not self._top_is_users_thread or ReplayGate.CONTINUED_THREADS.is_open():
                return top
        else:
            thread = scope_of_caller(run).thread
            in_own_task = thread.restartable is not None and running is thread.driver
            if in_own_task and ReplayGate.CONTINUED_THREADS.is_open():
                return thread
        raise RuntimeError(
            "only the entrypoint or a spawned @thread function may continue as new, not another "
            "thread, a handler or a task: mark the thread's function with @thread, or have this "
            "code return or set a flag, and continue from the run method"
        )

    def prepare(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request to pass on to temporalio. The interceptor calls this."""
        thread = self.check()
        if thread is not self._tree.top:
            assert thread.restartable is not None
            return _for_thread(definition_of(thread.restartable), request)
        continuation = self._run.part(Continuation)
        if self._top_is_users_thread:
            if fn := getattr(workflow.instance(), "__thread_function__", None):
                request = _for_thread(definition_of(fn), request)
            if not self._keeps_thread:
                self._keeps_thread = True
                continuation.join(self._run.part(LaterRuns))
        return continuation.prepare(request)


def _for_thread(definition: ThreadDefinition, request: ContinueAsNewInput) -> ContinueAsNewInput:
    """Check a thread's request against its function, and fill in the default arguments."""
    if request.workflow not in (None, definition.workflow_type):
        raise TypeError(
            f"thread {definition.name}() cannot continue as {request.workflow!r}, because its "
            "parent waits for this function's result: call or spawn the other one instead"
        )
    return replace(request, args=list(definition.bind(request.args).values()))

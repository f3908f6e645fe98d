"""Running a thread's code, from its first step until its children have ended.

A spawned thread gets a task of its own. The run method and the handlers have tasks that temporalio
made, which are adopted as threads.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.errors import shorten_causes
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import set_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.workload import THREAD_COST, Workload
from temporal_threads.threads.failures import find_bug, is_cancel, portable, qualified_name, ungroup
from temporal_threads.threads.rescue import rescue, wait_for_operator
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import AnyThread, LocalTree, ThreadNode

T = TypeVar("T")

FailureHandler = Callable[[BaseException], Awaitable[T]]


def start_thread(
    thread: ThreadNode[T],
    fn: Callable[..., Awaitable[T]],
    args: Sequence[object],
    on_failure: FailureHandler[T] | None = None,
) -> None:
    """Give ``thread``, which has joined the tree, a task that runs ``fn(*args)``."""
    thread.run.loop.create_task(_drive_spawned(thread, fn, args, on_failure))


async def _drive_spawned(
    thread: ThreadNode[T],
    fn: Callable[..., Awaitable[T]],
    args: Sequence[object],
    on_failure: FailureHandler[T] | None,
) -> None:
    set_place(thread.scope)
    thread.begin()
    thread.driver.take_part_in_rests()
    await thread.driver.drive(_run_spawned(thread, fn, args, on_failure))


async def _run_spawned(
    thread: ThreadNode[T],
    fn: Callable[..., Awaitable[T]],
    args: Sequence[object],
    on_failure: FailureHandler[T] | None,
) -> None:
    while True:
        error = None
        thread.run.part(Workload).add(THREAD_COST)
        try:
            thread.result = await fn(*args)
        except BaseException as raised:
            if not thread.run.alive():
                return
            if bug := find_bug(raised, thread.tree.failure_types):
                compat.fail_workflow_task(bug)
                return
            error = raised
        error = await _close(thread, error)
        if on_failure and error and not is_cancel(error, requested=False):
            error = await _handle_failure(thread, on_failure, portable(error))
            if _start_retry(thread):
                continue
        thread.end(error)
        return


async def _close(thread: AnyThread, error: BaseException | None) -> BaseException | None:
    """Close the scope of a thread whose code has raised ``error``, or has returned."""
    if error is not None:
        error = ungroup(error, thread.info)
        if not isinstance(error, workflow.ContinueAsNewError):
            thread.begin_stopping()
    return await thread.scope.close(error)


async def _handle_failure(
    thread: ThreadNode[T], on_failure: FailureHandler[T], error: BaseException
) -> BaseException | None:
    """Give the error that the failed ``thread`` ends with, or None once it has a result."""
    thread.reopen()
    if on_failure is not rescue:
        return await _run_failure_handler(thread, on_failure, error)
    # This handler has no code of the user's, so it needs no thread of its own.
    try:
        thread.result = await wait_for_operator(thread, error)
    except (Exception, asyncio.CancelledError) as outcome:
        if not thread.run.alive():
            raise
        return outcome
    return None


def _start_retry(thread: AnyThread) -> bool:
    """Ready ``thread`` to run again, if an operator said so and it has not been cancelled since."""
    if not thread.steering.retry_is_due or thread.cancel_requested:
        return False
    thread.steering.retry_is_due = False
    thread.start_over()
    set_place(thread.scope)
    return True


async def _run_failure_handler(
    thread: ThreadNode[T], on_failure: FailureHandler[T], error: BaseException
) -> BaseException | None:
    """Run ``on_failure`` as the only child of the failed ``thread``, and adopt its outcome."""
    handler: ThreadNode[T] = ThreadNode(
        thread.tree, name_of(on_failure), thread.scope.block_attachments
    )
    handler.is_failure_handler = True
    handler.join_tree(thread.scope)
    start_thread(handler, on_failure, (error,))
    handler.when_ended(handler.mark_waited_for)
    await thread.scope.close(None)
    if handler.error is None:
        thread.result = handler.result
    elif thread.steering.retry_is_due:
        if handler.status is ThreadStatus.FAILED:
            workflow.logger.warning(
                "%s failed while it made way for a retry", handler.info, exc_info=handler.error
            )
    elif handler.status is ThreadStatus.CANCELLED:
        workflow.logger.warning(
            "%s failed, and was cancelled before its failure handler ended",
            thread.info,
            exc_info=error,
        )
    return handler.error


async def run_as_top_thread(run: Run, cls: type, run_method: Callable[[], Awaitable[T]]) -> T:
    """Run the run method of the workflow class ``cls``, in the task that temporalio made for it."""
    tree = run.part(LocalTree)
    if tree.start is None:
        tree.failure_types = [*map(qualified_name, compat.failure_exception_types(cls))]
    tree.top.driver.adopt_workflow_cancel(
        tree.top.note_cancel_request, catchable=tree.start is None
    )
    tree.note_run_method_began()
    return await _drive_adopted(tree.top, run_method)


async def run_signal_handler(run: Run, signal: str, handle: Callable[[], Awaitable[None]]) -> None:
    """Run a signal's handler, which becomes a thread if it uses the library."""
    handler: ThreadNode[None] = ThreadNode(run.part(LocalTree), signal, is_handler=True)
    try:
        await _drive_adopted(handler, handle)
    except asyncio.CancelledError:
        # temporalio would end the whole workflow on this, ahead of the top thread's clean-up.
        if not handler.cancel_requested:
            raise
        workflow.logger.warning("The handler of signal %r was cancelled", signal)


async def run_update_handler(run: Run, update: str, handle: Callable[[], Awaitable[T]]) -> T:
    """Run an update's handler, which becomes a thread if it uses the library."""
    return await _drive_adopted(ThreadNode(run.part(LocalTree), update, is_handler=True), handle)


async def _drive_adopted(thread: ThreadNode[T], call: Callable[[], Awaitable[T]]) -> T:
    set_place(thread.scope)
    return await thread.driver.drive(_run_adopted(thread, call))


async def _run_adopted(thread: ThreadNode[T], call: Callable[[], Awaitable[T]]) -> T:
    """Unlike a spawned thread, this one hands its result or its exception to temporalio."""
    run = thread.run
    error: BaseException | None = None
    try:
        thread.result = await call()
    except BaseException as raised:
        if not run.used or not thread.in_tree or not run.alive():
            thread.scope.abandon()
            raise
        if bug := find_bug(raised, thread.tree.failure_types):
            if bug is raised:
                raise
            raise bug from bug.__cause__
        error = raised
    error = await _close(thread, error)
    if isinstance(error, workflow.ContinueAsNewError):
        error = await _cancel_that_is_due(thread) or error
    thread.end(None if isinstance(error, workflow.ContinueAsNewError) else error, reported=True)
    if error is not None:
        raise shorten_causes(error)
    return thread.result


async def _cancel_that_is_due(thread: AnyThread) -> BaseException | None:
    """Give a cancel that the thread has not seen yet, to end the run instead of continue-as-new.

    There is no next await at which to raise it, and the next run would never know of it.
    """
    if thread.driver.has_pending_cancel:
        return thread.driver.take_pending_cancels()
    if thread is thread.tree.top and compat.task_brings_cancel():
        applied = workflow.cancellation_reason() is not None
        try:
            # Once temporalio has applied the cancel, it reaches this task within one turn of the
            # event loop, unless the code has already caught it. Until then, wait for it.
            await (asyncio.sleep(0) if applied else asyncio.Future())
        except asyncio.CancelledError as cancel:
            return cancel
    return None


def check_thread_function(fn: object) -> None:
    """Refuse an activity as a thread's code, which would run its body inside the workflow."""
    while isinstance(fn, partial):
        fn = fn.func
    if hasattr(fn, "__per_item_definition__"):
        what, fix = "a @per_item function", "pass it to for_each() or parallel_map()"
    elif hasattr(fn, compat.ACTIVITY_MARK):
        what, fix = "an activity", "spawn a function that calls workflow.execute_activity()"
    else:
        return
    if ReplayGate.THREADS.is_open():
        name = getattr(fn, "__name__", fn)
        raise TypeError(f"{name}() is {what}, and cannot be a thread's code: {fix}")


def name_of(fn: Callable[..., Any]) -> str:
    """Give the name for a thread that runs ``fn``, which may be a ``partial`` or any callable."""
    named = getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", None)
    return named or type(fn).__name__

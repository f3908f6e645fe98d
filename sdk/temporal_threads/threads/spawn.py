"""Starting threads."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar, TypeVarTuple

from temporal_threads.runtime.budget import CHILD_EVENTS, Budget
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import RETRY, Unserved, WaitQueue, park
from temporal_threads.runtime.workload import Workload
from temporal_threads.threads.child.parent_side import ChildLink
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.lifecycle import (
    FailureHandler,
    check_thread_function,
    name_of,
    start_thread,
)
from temporal_threads.threads.restarting import run_with_restarts
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.tree import AnyThread, ThreadNode, owning_scope

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


def spawn(
    fn: Callable[[*Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    placement: ChildWorkflow | None = None,
    on_failure: Callable[[BaseException], Awaitable[T]] | None = None,
) -> Thread[T]:
    """Start ``fn(*args)`` as a child of the current thread, and return its handle.

    The thread first runs when the caller next waits. The enclosing ``scope``, or else the current
    thread, does not end before it.

    If the thread fails, whoever waits for it gets ``ThreadFailedError``. A failure that nobody
    waited for fails the enclosing scope, or the parent, at its end. A thread that fails runs its
    ``finally`` blocks, then cancels its children and waits for them. If they fail too, their
    failures are logged.

    With ``on_failure``, a failure runs that handler as a child of the failed thread:

    - The handler starts after the thread has cleaned up and released its leases. It sees the
      thread's variables, and the thread's interrupts do not apply to it.
    - The thread counts as running until the handler ends. Cancelling the thread cancels the
      handler, and the original failure is logged.
    - For a child workflow, the handler runs in the parent's workflow, after the child's last retry.
      The child's variables travel in its failure, through the payload codec.
    - If those variables take more than about 775 KB, the handler gets ``LimitError``, with the
      child's error as its ``cause``. If the child timed out, was terminated or could not start, the
      handler gets Temporal's error. In both cases it sees only the ancestors' variables.

    Args:
        fn: Any callable that returns an awaitable, except an activity or a ``@per_item`` function.
            To run as a child workflow, it must be marked with ``@thread``.
        *args: The arguments for ``fn``.
        name: The thread's name in ``tree``, logs and errors. The default is the function's name.
        placement: ``ChildWorkflow()`` runs the thread as a child workflow. By default it runs in
            the caller's workflow.
        on_failure: An async function that takes the thread's error, as ``ThreadFailedError.cause``
            would give it. Its result or failure becomes the thread's. It is not called for a
            cancel, or for a bug that fails the workflow task. Pass ``rescue`` to let an operator
            decide.

    Raises:
        TypeError: ``fn`` cannot be a thread, or a child workflow's argument cannot be copied.
        LimitError: The history has no room for the child workflow, its arguments are too large, or
            this workflow task has spawned too many threads.
    """
    return _spawn_calls(fn, [args], name, placement, on_failure)[0]


def go(
    fn: Callable[[*Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    placement: ChildWorkflow | None = None,
    on_failure: Callable[[BaseException], Awaitable[T]] | None = None,
) -> Thread[T]:
    """Start ``fn(*args)`` as a background thread, like ``workflow.Go`` in Temporal's Go SDK.

    The enclosing ``scope``, or else the current thread, does not wait for a background thread to
    finish. Once its own code and its other threads have ended, it cancels the background thread and
    waits for the clean-up.

    If a background thread fails, that scope or parent is cancelled at once, even during its own
    clean-up, and fails with ``ThreadFailedError``.

    The parameters and errors are those of ``spawn``.
    """
    return _spawn_calls(fn, [args], name, placement, on_failure, background=True)[0]


def spawn_each(
    fn: Callable[[Item, *Args], Awaitable[T]],
    items: Iterable[Item],
    *args: *Args,
    limit: int | None = None,
    name: str | None = None,
    placement: ChildWorkflow | None = None,
    on_failure: Callable[[BaseException], Awaitable[T]] | None = None,
) -> list[Thread[T]]:
    """Call ``spawn(fn, item, *args)`` for each item, and return the threads in that order.

    If any spawn is refused, no thread is started.

    Args:
        fn: The function, which takes an item first.
        items: The items, which are all read at once.
        *args: More arguments, the same for every thread.
        limit: How many of the threads may run at a time. The others are ``pending`` until their
            turn, and one that is cancelled before its turn never runs. A thread keeps its turn
            while its failure handler runs or it awaits rescue. By default there is no limit.
        name: The name of every thread. The default is the function's name.
        placement: As for ``spawn``. An ``id`` gets the suffixes ``-1``, ``-2`` and so on.
        on_failure: As for ``spawn``. It is called for each thread that fails.

    Raises:
        TypeError: ``items`` is a set, whose order can differ on replay, or ``spawn`` would raise
            it.
        ValueError: ``limit`` is not a positive integer.
        LimitError: The threads would not all fit in the history, or in one workflow task.
    """
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ValueError(f"limit must be a positive integer or None, not {limit!r}")
    if isinstance(items, set | frozenset):
        raise TypeError("a set's order can differ on replay: pass sorted(items)")
    run, remaining = current_run(), iter(items)
    # An input that is far too long, or endless, is refused without being read to its end.
    most = run.settings.tuning.threads_per_task
    calls = [(item, *args) for item in islice(remaining, most + 1)]
    if len(calls) > most:
        run.part(Workload).admit_threads(len(calls))
    calls += ((item, *args) for item in remaining)
    return _spawn_calls(fn, calls, name, placement, on_failure, limit=limit, numbered=True)


def _spawn_calls(
    fn: Callable[..., Awaitable[T]],
    calls: Sequence[Sequence[object]],
    name: str | None,
    placement: ChildWorkflow | None,
    on_failure: FailureHandler[T] | None,
    *,
    background: bool = False,
    limit: int | None = None,
    numbered: bool = False,
) -> list[Thread[T]]:
    """Start a thread for each list of arguments in ``calls``. Every thread starts this way."""
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
        raise TypeError(
            f"a thread needs a function and its arguments, as in spawn(fn, 1), not {fn!r}"
        )
    if on_failure is not None and not callable(on_failure):
        raise TypeError(f"on_failure must be an async function, not {on_failure!r}")
    owner = owning_scope("start a thread")
    tree = owner.thread.tree
    check_thread_function(fn)
    check_thread_function(on_failure)
    name = name_of(fn) if name is None else str(name)
    links = None if placement is None else _links(tree.run, fn, calls, name, placement, numbered)
    tree.run.part(Workload).admit_threads(len(calls))
    turns = None if limit is None else _Turns(limit)
    threads: list[Thread[T]] = []
    for index, args in enumerate(calls):
        link = links[index] if links else None
        thread: ThreadNode[T] = ThreadNode(
            tree,
            name,
            owner.attachments,
            background=background,
            critical=background,
            child_workflow_id=link.workflow_id if link else None,
        )
        thread.join_tree(owner)
        if on_failure is not None:
            thread.steering.code = fn
        body = fn
        if link is not None:
            link.bind(thread, has_failure_handler=on_failure is not None)
            body, args = link.execute, ()
        elif hasattr(fn, "__thread_definition__"):
            body, args = run_with_restarts, (thread, fn, args)
        if turns is not None:
            thread.set_pending(index >= turns.free)
            body, args = turns.run_in_turn, (thread, body, args)
        start_thread(thread, body, args, on_failure)
        threads.append(thread)
    return threads


def _links(
    run: Run,
    fn: Callable[..., object],
    calls: Sequence[Sequence[object]],
    name: str,
    placement: ChildWorkflow,
    numbered: bool,
) -> list[ChildLink]:
    """Make a link for each call, or raise ``LimitError`` if the history cannot take them all."""
    budget = run.part(Budget)
    what = f"{len(calls):,} more child workflow{'s' * (len(calls) != 1)}"
    events = len(calls) * CHILD_EVENTS
    # This first check spares the work of converting the arguments of far too many calls.
    budget.admit(what, events=events)
    numbered = numbered and getattr(placement, "id", None) is not None
    links = []
    for number, args in enumerate(calls, 1):
        own = replace(placement, id=f"{placement.id}-{number}") if numbered else placement
        links.append(ChildLink(run, fn, args, own, name))
    budget.admit(what, events=events, size=sum(link.argument_bytes for link in links))
    return links


class _Turns:
    """Lets a fixed number of threads run at a time, in order. A turn lasts to the thread's end."""

    def __init__(self, limit: int) -> None:
        self.free = limit
        self._waiting: WaitQueue[AnyThread, Unserved | None] = WaitQueue()

    async def run_in_turn(
        self, thread: ThreadNode[T], body: Callable[..., Awaitable[T]], args: Sequence[object]
    ) -> T:
        if thread.retries:
            # It has kept its turn.
            return await body(*args)
        while not self.free:
            if await park(thread.run, [(self._waiting, thread)]) is not RETRY:
                break
        else:
            self.free -= 1
        thread.when_ended(self._pass_turn_on)
        if thread.status is ThreadStatus.PENDING:
            # A thread that is cancelled before its turn never runs.
            checkpoint(thread.run)
        thread.set_pending(False)
        return await body(*args)

    def _pass_turn_on(self) -> None:
        while waiter := self._waiting.take():
            future, thread = waiter
            if not thread.paused_by_operator:
                future.set_result(None)
                return
            # It would keep the others from their turns, so it asks again when it resumes.
            future.set_result(RETRY)
        self.free += 1

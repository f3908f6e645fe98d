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
    """Start ``fn(*args)`` as a child of the current thread, which will not end before it.

    It first runs when the caller next waits. A failure is raised to whoever waits for it; if
    nobody does, it fails the parent at its exit, or at the end of the enclosing ``scope``.

    ``on_failure(error)`` runs as a child of the failed thread and sees its variables; its outcome
    replaces the thread's. With ``on_failure=rescue``, an operator decides. Raises ``LimitError``
    for a child workflow that the history could not hold, or whose arguments are too large.
    """
    return _spawn_calls(fn, [args], name, placement, on_failure)[0]


def go(
    fn: Callable[[*Args], Awaitable[T]],
    *args: *Args,
    name: str | None = None,
    placement: ChildWorkflow | None = None,
    on_failure: Callable[[BaseException], Awaitable[T]] | None = None,
) -> Thread[T]:
    """Go's ``workflow.Go``: ``spawn``, for a background thread.

    Its parent does not wait for it to finish, but cancels it once the other children have ended
    and waits for its clean-up. If it fails, the parent (or the enclosing ``scope``) is cancelled
    at once and fails with ``ThreadFailedError``.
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
    """``spawn(fn, item, *args)`` for each item, in order, with ``limit`` running at a time.

    One that is cancelled before its turn never runs. If any spawn is refused, none is made.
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

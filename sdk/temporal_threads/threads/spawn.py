"""Starting threads."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, TypeVarTuple

from temporal_threads.runtime.budget import CHILD_EVENTS, Budget
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.waiting import WaitQueue, park
from temporal_threads.threads.child.link import Link
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.scope import Scope
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.tree import FailureHandler, ThreadNode, name_of, open_scope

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
    replaces the thread's. Raises ``LimitError`` for a child workflow that the history could not
    hold, or whose arguments are too large.
    """
    if placement is None and on_failure is None and name is None and callable(fn):
        # The usual case, without the cost of the general one.
        home = open_scope("start a thread")
        thread: ThreadNode[T] = ThreadNode(
            home.thread.tree, name_of(fn), home.holds + home.thread.holds
        )
        thread.enter(home)
        thread.start(fn, args)
        return thread
    return spawn_calls(fn, [args], name, placement, on_failure)[0]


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
    return spawn_calls(fn, [args], name, placement, on_failure, background=True)[0]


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
    calls = [(item, *args) for item in items]
    return spawn_calls(fn, calls, name, placement, on_failure, limit=limit, numbered=True)


def spawn_calls(
    fn: Callable[..., Awaitable[T]],
    calls: Sequence[Sequence[Any]],
    name: str | None,
    placement: ChildWorkflow | None,
    on_failure: FailureHandler | None,
    *,
    background: bool = False,
    limit: int | None = None,
    numbered: bool = False,
) -> list[Thread[T]]:
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
        raise TypeError(
            f"a thread needs a function and its arguments, as in spawn(fn, 1), not {fn!r}"
        )
    if on_failure is not None and not callable(on_failure):
        raise TypeError(f"on_failure must be an async function, not {on_failure!r}")
    home = open_scope("start a thread")
    name = name_of(fn) if name is None else str(name)
    links = None if placement is None else _links(home, fn, calls, name, placement, numbered)
    turns = None if limit is None else _Turns(limit)
    holds = home.holds + home.thread.holds
    threads: list[Thread[T]] = []
    for index, args in enumerate(calls):
        thread: ThreadNode[T] = ThreadNode(home.thread.tree, name, holds)
        thread.background = thread.critical = background
        thread.enter(home)
        body = fn
        if links is not None:
            links[index].bind(thread, wants_estate=on_failure is not None)
            body, args = links[index].execute, ()
        if turns is not None:
            thread.set_pending(index >= turns.free)
            body, args = turns.take, (thread, body, args)
        thread.start(body, args, on_failure)
        threads.append(thread)
    return threads


def _links(
    home: Scope,
    fn: Callable[..., Any],
    calls: Sequence[Sequence[Any]],
    name: str,
    placement: ChildWorkflow,
    numbered: bool,
) -> list[Link]:
    run = home.thread.run
    budget = run.part(Budget)
    what = f"{len(calls):,} more child workflow{'s' * (len(calls) != 1)}"
    events = len(calls) * CHILD_EVENTS
    budget.check_history(what, events)
    numbered = numbered and getattr(placement, "id", None) is not None
    links = [
        Link(
            run,
            fn,
            args,
            replace(placement, id=f"{placement.id}-{n}") if numbered else placement,
            name,
        )
        for n, args in enumerate(calls, 1)
    ]
    budget.check_history(what, events, sum(link.size for link in links))
    return links


class _Turns:
    """Lets a fixed number of threads run at a time, in order. A turn lasts to the thread's end."""

    def __init__(self, limit: int) -> None:
        self.free = limit
        self._waiting = WaitQueue()

    async def take(
        self, thread: ThreadNode[T], body: Callable[..., Awaitable[T]], args: Sequence[Any]
    ) -> T:
        if not self.free:
            await park(thread.run, [(self._waiting, None)])
        else:
            self.free -= 1
        thread.on_end[self._pass_on] = None
        if thread.status is ThreadStatus.PENDING:
            checkpoint(thread.run)
        thread.set_pending(False)
        return await body(*args)

    def _pass_on(self) -> None:
        if waiter := self._waiting.claim():
            waiter[0].set_result(None)
        else:
            self.free += 1

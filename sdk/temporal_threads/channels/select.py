"""Go's select."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeVar, overload

from temporal_threads.channels.channel import Channel, Selectable, Sending, queue_of
from temporal_threads.channels.queue import BLOCKED, CLOSED, CaseWaiters
from temporal_threads.errors import WouldBlockError
from temporal_threads.runtime.driver import WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import RETRY, TIMED_OUT, WaitQueue, park, wait_until_resumed
from temporal_threads.threads.thread import Thread
from temporal_threads.threads.tree import (
    AnyThread,
    ThreadNode,
    refuse_wait_for_ancestor,
    refuse_wait_for_paused,
)
from temporal_threads.threads.wording import listed, named

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
T_co = TypeVar("T_co", covariant=True)
Index_co = TypeVar("Index_co", bound=int, covariant=True)


@dataclass(frozen=True)
class Selected(Generic[Index_co, T_co]):
    """The case that ``select`` picked. Testing ``index`` tells a type checker what ``value`` is."""

    index: Index_co
    """Its position among the arguments."""
    value: T_co
    """What was received, or the result of the thread or future. None for a send or ``closed``."""
    closed: bool = False
    """Whether it is a receive from a channel that is closed and empty."""


Case = Selectable[A] | Thread[A] | asyncio.Future[A] | None
OneOf2 = Selected[Literal[0], A] | Selected[Literal[1], B]
OneOf3 = OneOf2[A, B] | Selected[Literal[2], C]
OneOf4 = OneOf3[A, B, C] | Selected[Literal[3], D]


@overload
async def select(a: Case[A], /, *, timeout: Duration | None = None) -> Selected[int, A]: ...
@overload
async def select(a: Case[A], b: Case[B], /, *, timeout: Duration | None = None) -> OneOf2[A, B]: ...
@overload
async def select(
    a: Case[A], b: Case[B], c: Case[C], /, *, timeout: Duration | None = None
) -> OneOf3[A, B, C]: ...
@overload
async def select(
    a: Case[A], b: Case[B], c: Case[C], d: Case[D], /, *, timeout: Duration | None = None
) -> OneOf4[A, B, C, D]: ...
@overload
async def select(*cases: Case[A], timeout: Duration | None = None) -> Selected[int, A]: ...


async def select(*cases: Case[Any], timeout: Duration | None = None) -> Selected[int, Any]:
    """Wait until one case can go ahead, and carry out that one alone.

    A case is a channel to receive from, ``channel.sending(value)``, or a thread, future or
    activity handle to wait for. ``None`` is never ready, like Go's nil channel. Of several that
    are ready, the first listed wins. A failed thread or future raises as awaiting it would, a
    send on a closed channel raises ``ChannelClosedError``, and ``timeout`` ``TimeoutError``.
    """
    _check(cases, can_end=timeout is not None)
    run = current_run()
    deadline = deadline_after(timeout)
    while True:
        await wait_until_resumed(run)
        checkpoint(run)
        if picked := _poll(cases):
            return picked
        live = {index: case for index, case in enumerate(cases) if case is not None}
        threads = [case for case in live.values() if isinstance(case, ThreadNode)]
        refuse_wait_for_ancestor(threads)
        if deadline is None and len(threads) == len(live):
            refuse_wait_for_paused(threads, all)
        with ExitStack() as stack, waiting_for(run, partial(_wait_reason, live.values())):
            spots = [_spot(index, case, stack) for index, case in live.items()]
            woken = await park(run, spots, deadline)
        if woken is TIMED_OUT:
            raise TimeoutError("no case of the select was ready within the timeout")
        if woken is not RETRY:
            return _selected(cases, *woken)


@overload
def select_nowait(a: Case[A], /) -> Selected[int, A]: ...
@overload
def select_nowait(a: Case[A], b: Case[B], /) -> OneOf2[A, B]: ...
@overload
def select_nowait(a: Case[A], b: Case[B], c: Case[C], /) -> OneOf3[A, B, C]: ...
@overload
def select_nowait(a: Case[A], b: Case[B], c: Case[C], d: Case[D], /) -> OneOf4[A, B, C, D]: ...
@overload
def select_nowait(*cases: Case[A]) -> Selected[int, A]: ...


def select_nowait(*cases: Case[Any]) -> Selected[int, Any]:
    """``select`` with Go's default case: raises ``WouldBlockError`` if no case is ready."""
    _check(cases, can_end=True)
    if picked := _poll(cases):
        return picked
    raise WouldBlockError("no case of the select is ready: await select() to wait for one")


def _check(cases: Sequence[object], *, can_end: bool) -> None:
    """``can_end`` says whether the select ends even if no case is ever ready."""
    if all(case is None for case in cases) and not (can_end and ReplayGate.THREADS.is_open()):
        raise ValueError("a select without cases would wait for ever: give it at least one")
    for case in cases:
        if case is not None and not isinstance(
            case, (Channel, Sending, ThreadNode, asyncio.Future)
        ):
            if asyncio.iscoroutine(case):
                case.close()
            raise TypeError(
                "a select case is a channel, channel.sending(value), a thread or a future, "
                f"not {case!r}"
            )


def _poll(cases: Sequence[Any]) -> Selected[int, Any] | None:
    """Carry out the first case that is ready, if there is one."""
    for index, case in enumerate(cases):
        if isinstance(case, Channel):
            outcome = queue_of(case).get()
        elif isinstance(case, Sending):
            outcome = queue_of(case.channel).put(case.value)
        else:
            outcome = None if case is not None and case.done() else BLOCKED
        if outcome is not BLOCKED:
            return _selected(cases, index, outcome)
    return None


def _spot(index: int, case: Any, stack: ExitStack) -> tuple[WaitQueue[Any, Any], object]:
    """Give the queue in which to wait for ``case``, and the data to bring to it."""
    if isinstance(case, Channel):
        return queue_of(case).receivers, (index, None)
    if isinstance(case, Sending):
        return queue_of(case.channel).senders, (index, case.value)
    if isinstance(case, ThreadNode):
        return case.end_waiters(), partial(_thread_ended, index)
    queue: CaseWaiters = WaitQueue()

    def ended(_: object) -> None:
        queue.wake_all((index, None))

    case.add_done_callback(ended)
    stack.callback(case.remove_done_callback, ended)
    return queue, None


def _thread_ended(index: int, future: asyncio.Future[Any], _: AnyThread) -> None:
    future.set_result((index, None))


def _wait_reason(cases: Collection[object]) -> WaitReason:
    return WaitReason("select", f"the first of: {listed(map(_describe, cases), len(cases))}")


def _describe(case: object) -> str:
    if isinstance(case, Channel):
        return queue_of(case).describe_receive()
    if isinstance(case, Sending):
        return queue_of(case.channel).describe_send()
    return named(case.info) if isinstance(case, ThreadNode) else "a future"


def _selected(cases: Sequence[Any], index: int, outcome: object) -> Selected[int, Any]:
    case = cases[index]
    if isinstance(case, ThreadNode):
        return Selected(index, case.outcome())
    if isinstance(case, asyncio.Future):
        return Selected(index, case.result())
    if outcome is not CLOSED:
        return Selected(index, outcome)
    if isinstance(case, Sending):
        raise queue_of(case.channel).closed_error("send on")
    return Selected(index, None, closed=True)

"""The cases of a select on things in this run: trying them, waiting for them, and the result."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from temporal_threads.channels.channel import Channel, Sending, queue_of
from temporal_threads.channels.queue import BLOCKED, CLOSED, CaseWaiters, ChannelQueue
from temporal_threads.runtime.driver import WaitReason
from temporal_threads.runtime.waiting import WaitQueue
from temporal_threads.threads.tree import AnyThread, ThreadNode
from temporal_threads.threads.wording import listed, named

T_co = TypeVar("T_co", covariant=True)
Index_co = TypeVar("Index_co", bound=int, covariant=True)


@dataclass(frozen=True)
class Selected(Generic[Index_co, T_co]):
    """The result of ``select`` or ``select_nowait``: which case was picked, and what it gave.

    With up to four cases, testing ``index`` tells a type checker the type of ``value``. With more,
    ``value`` has the cases' common type. The type leaves out the ``None`` of a closed channel, so
    test ``closed`` first where a channel can close.
    """

    index: Index_co
    """The position of the picked case among the arguments, counted from 0."""
    value: T_co
    """The received value, or a thread's or future's result. ``None`` for a send or ``closed``."""
    closed: bool = False
    """Whether the picked case is a receive from a channel that is closed and empty."""


def queue_in(case: object) -> ChannelQueue[Any] | None:
    """Give the inside of the channel that ``case`` sends on or receives from, if it does either."""
    if isinstance(case, Sending):
        case = case.channel
    return queue_of(case) if isinstance(case, Channel) else None


def is_ready(case: Any) -> bool:
    """Whether ``poll`` is likely to carry out ``case``. This changes nothing."""
    if (queue := queue_in(case)) is not None:
        return queue.can_put() if isinstance(case, Sending) else queue.can_get()
    return case is not None and bool(case.done())


def poll(cases: Sequence[Any]) -> Selected[int, Any] | None:
    """Carry out the first case that is ready, if there is one."""
    for index, case in enumerate(cases):
        if isinstance(case, Channel):
            outcome = queue_of(case).get()
        elif isinstance(case, Sending):
            outcome = queue_of(case.channel).put(case.value)
        else:
            outcome = None if case is not None and case.done() else BLOCKED
        if outcome is not BLOCKED:
            return selected(cases, index, outcome)
    return None


def spot_for(index: int, case: Any, stack: ExitStack) -> tuple[WaitQueue[Any, Any], object]:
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


def wait_reason(cases: Collection[object]) -> WaitReason:
    return WaitReason("select", f"the first of: {listed(map(_describe, cases), len(cases))}")


def _describe(case: object) -> str:
    if isinstance(case, Channel):
        return queue_of(case).describe_receive()
    if isinstance(case, Sending):
        return queue_of(case.channel).describe_send()
    return named(case.info) if isinstance(case, ThreadNode) else "a future"


def selected(cases: Sequence[Any], index: int, outcome: object) -> Selected[int, Any]:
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

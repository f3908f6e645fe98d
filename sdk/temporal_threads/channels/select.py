"""Go's select."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from temporal_threads.channels.channel import BLOCKED, CLOSED, Channel, Sending
from temporal_threads.errors import WouldBlockError
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.strand import checkpoint
from temporal_threads.runtime.waiting import RETRY, TIMED_OUT, WaitQueue, deadline_after, park
from temporal_threads.threads.thread import Thread
from temporal_threads.threads.tree import Node, refuse_deadlock

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Case = Channel[Any] | Sending | Thread[Any]


@dataclass(frozen=True)
class Selected(Generic[T_co]):
    """The case that ``select`` picked."""

    index: int
    """Its position among the arguments."""
    value: T_co
    """What was received, or the thread's result. None for a send, and if ``closed``."""
    closed: bool = False
    """Whether it is a receive from a channel that is closed and empty."""


async def select(*cases: Case, timeout: Duration | None = None) -> Selected[Any]:
    """Wait until one case can go ahead, and carry out that one alone.

    A case is a channel to receive from, ``channel.sending(value)``, or a thread to wait for. Of
    several that are ready, the first listed wins. A failed thread raises ``ThreadFailedError``, a
    send on a closed channel ``ChannelClosedError``, and ``timeout`` ``TimeoutError``.
    """
    _check(cases)
    run = current_run()
    deadline = deadline_after(timeout)
    while True:
        checkpoint(run)
        if picked := _poll(cases):
            return picked
        refuse_deadlock([case for case in cases if isinstance(case, Node)])
        woken = await park(run, [_spot(*case) for case in enumerate(cases)], deadline)
        if woken is TIMED_OUT:
            raise TimeoutError("no case of the select was ready within the timeout")
        if woken is not RETRY:
            return _selected(cases, *woken)


def select_nowait(*cases: Case) -> Selected[Any]:
    """``select`` with Go's default case: raises ``WouldBlockError`` if no case is ready."""
    _check(cases)
    if picked := _poll(cases):
        return picked
    raise WouldBlockError("no case of the select is ready: await select() to wait for one")


def _check(cases: Sequence[object]) -> None:
    if not cases:
        raise ValueError("a select without cases would wait for ever: give it at least one")
    for case in cases:
        if not isinstance(case, Channel | Sending | Node):
            if asyncio.iscoroutine(case):
                case.close()
            raise TypeError(
                f"a select case is a channel, channel.sending(value) or a thread, not {case!r}"
            )


def _poll(cases: Sequence[Case]) -> Selected[Any] | None:
    for index, case in enumerate(cases):
        if isinstance(case, Channel):
            outcome = case._take()
        elif isinstance(case, Sending):
            outcome = case.channel._give(case.value)
        else:
            outcome = None if case.done() else BLOCKED
        if outcome is not BLOCKED:
            return _selected(cases, index, outcome)
    return None


def _spot(index: int, case: Case) -> tuple[WaitQueue, object]:
    if isinstance(case, Channel):
        return case._receivers, (index, None)
    if isinstance(case, Sending):
        return case.channel._senders, (index, case.value)
    assert isinstance(case, Node)
    return case.queue(), partial(_thread_ended, index)


def _thread_ended(index: int, future: asyncio.Future[Any], _: Node[Any]) -> None:
    future.set_result((index, None))


def _selected(cases: Sequence[Case], index: int, outcome: object) -> Selected[Any]:
    case = cases[index]
    if isinstance(case, Node):
        return Selected(index, case.outcome())
    if outcome is not CLOSED:
        return Selected(index, outcome)
    if isinstance(case, Sending):
        raise case.channel._closed_error("send on")
    return Selected(index, None, closed=True)

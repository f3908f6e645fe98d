"""Go's select."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, TypeVar, overload

from temporal_threads.channels.cases import Selected, poll, selected, spot_for, wait_reason
from temporal_threads.channels.channel import Channel, Selectable, Sending
from temporal_threads.channels.remote.selecting import is_remote, select_remotely
from temporal_threads.errors import WouldBlockError
from temporal_threads.runtime.driver import checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import RETRY, TIMED_OUT, park, wait_until_resumed
from temporal_threads.threads.thread import Thread
from temporal_threads.threads.tree import (
    ThreadNode,
    refuse_wait_for_ancestor,
    refuse_wait_for_paused,
)

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")

_TIMED_OUT = "no case of the select was ready within the timeout"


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
    """Wait until one of several cases is ready, and carry out that case alone.

    If several are ready, the first listed wins. The other cases send and receive nothing, and their
    threads and futures run on. A thread or future that has ended, and a closed channel, stay ready
    in every later ``select``.

    In a child workflow, the cases may mix the parent's channels with the child's own. On the
    child's own channels, such a ``select`` lets other waiters go first, and ``send_nowait``,
    ``receive_nowait`` and ``select_nowait`` do not see it waiting.

    Args:
        *cases: Each is a channel to receive from, ``channel.sending(value)``, a thread, or a future
            such as a task, an activity handle or a child workflow handle. ``None`` is a case that
            is never ready, which lets the others keep their indexes.
        timeout: The longest wait, as a ``timedelta`` or in seconds. ``None`` is no limit.

    Returns:
        The index and the value of the picked case. A receive from a channel that is closed and
            empty does not raise, but sets ``closed``.

    Raises:
        TimeoutError: No case was ready within the timeout.
        ChannelClosedError: The picked case is a send on a closed channel.
        ThreadFailedError: The picked case is a thread that failed or was cancelled. A picked future
            that failed raises its own exception.
        TypeError: An argument is not a case. A coroutine such as ``channel.receive()`` is not one.
        ValueError: There is no timeout and no case but ``None``, so the wait could never end.
    """
    _check(cases, can_end=timeout is not None)
    run = current_run()
    deadline = deadline_after(timeout)
    if any(map(is_remote, cases)):
        if picked := await select_remotely(run, cases, deadline):
            return picked
        raise TimeoutError(_TIMED_OUT)
    while True:
        await wait_until_resumed(run)
        checkpoint(run)
        if picked := poll(cases):
            return picked
        live = {index: case for index, case in enumerate(cases) if case is not None}
        threads = [case for case in live.values() if isinstance(case, ThreadNode)]
        refuse_wait_for_ancestor(threads)
        if deadline is None and len(threads) == len(live):
            refuse_wait_for_paused(threads, all)
        with ExitStack() as stack, waiting_for(run, partial(wait_reason, live.values())):
            spots = [spot_for(index, case, stack) for index, case in live.items()]
            woken = await park(run, spots, deadline)
        if woken is TIMED_OUT:
            raise TimeoutError(_TIMED_OUT)
        if woken is not RETRY:
            return selected(cases, *woken)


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
    """Carry out the first case that is ready, without waiting, like Go's ``default`` case.

    It takes the same cases as ``select``, and returns and raises the same for the picked case.

    Raises:
        WouldBlockError: No case is ready.
    """
    _check(cases, can_end=True)
    if picked := poll(cases):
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

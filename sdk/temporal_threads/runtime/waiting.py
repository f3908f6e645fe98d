"""The one wait queue under threads, variables, channels, locks and budgets."""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

from temporalio import workflow

from temporal_threads.runtime.driver import TaskDriver
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.run import PLACE, Place, Run

T = TypeVar("T")

RETRY: Final = object()
"""What ``park`` gives a waiter that was passed over while paused: look again."""

TIMED_OUT: Final = object()


class WaitQueue(OrderedDict[asyncio.Future[Any], tuple[Place, Any]]):
    """Waiters in arrival order, each with data of its own. Joining and leaving cost O(1).

    A waiter is its future, and whoever resolves that future first has the waiter. So a value is
    handed over in one step, and never to a waiter that timed out, was cancelled or was served
    by another queue.
    """

    __slots__ = ()

    def claim(self, pass_over_paused: bool = False) -> tuple[asyncio.Future[Any], Any] | None:
        """Remove the first live waiter. The caller must resolve its future at once."""
        while self:
            future, (place, data) = self.popitem(False)
            if future.done():
                continue
            if pass_over_paused and place.paused:
                future.set_result(RETRY)
                continue
            return future, data
        return None

    def leave(self, run: Run, future: asyncio.Future[Any], cancel: asyncio.CancelledError) -> Any:
        """For a waiter that joined without ``park``: raise ``cancel``, unless its value came."""
        self.pop(future, None)
        return _value_despite(cancel, run, future)

    def wake_all(self, value: object = None) -> None:
        while waiter := self.claim():
            waiter[0].set_result(value)


def deadline_after(timeout: Duration | None, name: str = "timeout") -> float | None:
    return None if timeout is None else workflow.time() + seconds(timeout, name)


def call_at(run: Run, deadline: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
    """A durable timer. The server refuses one of no length."""
    return run.loop.call_later(max(round(deadline - workflow.time(), 3), 0.001), callback)


class Alarm:
    """One timer for many deadlines. It is only ever moved earlier, since cancelling and starting
    timers costs events; so it may ring when nothing is due."""

    def __init__(self, run: Run, ring: Callable[[], object]) -> None:
        self._run = run
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._at = math.inf

    def ring_by(self, at: float) -> None:
        if at < self._at:
            if self._timer is not None:
                self._timer.cancel()
            self._at, self._timer = at, call_at(self._run, at, self._fire)

    def _fire(self) -> None:
        self._at, self._timer = math.inf, None
        self._ring()


async def park(
    run: Run, spots: Sequence[tuple[WaitQueue, Any]], deadline: float | None = None
) -> Any:
    """Wait in all of ``spots`` (queue, data) until one hands over a value, or ``TIMED_OUT``.

    If a cancel comes after the value, the value is returned and the cancel lands at the next
    await.
    """
    if run.running is None and not run.alive():
        raise asyncio.CancelledError
    place = PLACE.get()
    future = run.loop.create_future()
    timer = None
    if deadline is not None:
        if deadline <= workflow.time():
            return TIMED_OUT
        timer = call_at(run, deadline, lambda: resolve(future, TIMED_OUT))
    for queue, data in spots:
        queue.setdefault(future, (place, data))
    try:
        value = await future
    except asyncio.CancelledError as cancel:
        value = _value_despite(cancel, run, future)
    finally:
        for queue, _ in spots:
            queue.pop(future, None)
        if timer is not None and run.alive():
            timer.cancel()
    if value is RETRY:
        await unpaused(run, place)
    return value


def _value_despite(cancel: asyncio.CancelledError, run: Run, future: asyncio.Future[Any]) -> Any:
    if future.cancelled() or future.result() is RETRY or not run.alive():
        raise cancel
    TaskDriver.current(run).postpone()
    return future.result()


async def unpaused(run: Run, place: Place) -> None:
    """Wait out a pause. Driven code never runs during one, but a bare task does."""
    while run.pauses and place.paused:
        if not run.alive():
            raise asyncio.CancelledError
        await run.gate()


def resolve(future: asyncio.Future[Any], value: object = None) -> None:
    if not future.done():
        future.set_result(value)


async def wait_ignoring_cancel(
    run: Run, future: asyncio.Future[Any], on_cancel: Callable[[], object] | None = None
) -> bool:
    """Wait until ``future`` is done, whatever cancels come. Says whether any did."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            if not run.alive():
                raise
            if on_cancel is not None and not cancelled:
                on_cancel()
            cancelled = True
    return cancelled


async def wait_deferring_cancel(run: Run, future: asyncio.Future[T]) -> T:
    """Await ``future``. A cancel that comes meanwhile lands at the next await."""
    strand = TaskDriver.current(run)
    mark = len(strand.raised)
    if await wait_ignoring_cancel(run, future):
        strand.postpone(mark)
    return future.result()

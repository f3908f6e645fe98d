"""The wait queue under threads, variables, channels, locks and budgets, and ways to wait in it."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Final, Generic, Literal, TypeVar

from temporalio import workflow

from temporal_threads.runtime.driver import TaskDriver, WaitReason
from temporal_threads.runtime.place import Place, current_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import call_at

T = TypeVar("T")
Data = TypeVar("Data")
Value = TypeVar("Value")


class Unserved(Enum):
    """Why ``park`` returned without a value."""

    RETRY = "the waiter was passed over, and should look again"
    TIMED_OUT = "the deadline passed"


RETRY: Final = Unserved.RETRY
TIMED_OUT: Final = Unserved.TIMED_OUT


class WaitQueue(Generic[Data, Value]):
    """Waiters in arrival order. Each brings some ``Data``, and is woken with a ``Value``.

    A waiter is a future, which may be in several queues at once. Whoever resolves it first has
    served it. A value is therefore handed over in one step, and never to a waiter that has timed
    out, has been cancelled or has been served by another queue. Joining and leaving cost O(1).
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: OrderedDict[asyncio.Future[Any], tuple[Place | None, Data]] = OrderedDict()

    def __bool__(self) -> bool:
        """Whether anyone is listed. A waiter stays listed until its task has run again."""
        return bool(self._waiters)

    def first(self) -> tuple[asyncio.Future[Value], Data] | None:
        """Give the first waiter that can still be served, and leave it in the queue."""
        while self._waiters:
            future, (_, data) = next(iter(self._waiters.items()))
            if not future.done():
                return future, data
            del self._waiters[future]
        return None

    def take(self, pass_over_paused: bool = False) -> tuple[asyncio.Future[Value], Data] | None:
        """Remove the first waiter that can be served. The caller must resolve its future at once.

        A paused waiter that is passed over gets ``RETRY``, so that it does not sit on a value
        which another could use.
        """
        while self._waiters:
            future, (place, data) = self._waiters.popitem(False)
            if future.done():
                continue
            if pass_over_paused and place is not None and place.paused:
                future.set_result(RETRY)
                continue
            return future, data
        return None

    def data_of(self, future: asyncio.Future[Value]) -> Data | None:
        """Give what the waiter ``future`` brought, or None if it is not in this queue."""
        return self._waiters[future][1] if future in self._waiters else None

    def wake_one(self, value: Value, *, pass_over_paused: bool = False) -> bool:
        """Give ``value`` to the first waiter, and say whether there was one."""
        if waiter := self.take(pass_over_paused):
            waiter[0].set_result(value)
        return waiter is not None

    def wake_all(self, value: Value | Literal[Unserved.RETRY]) -> None:
        while self._waiters:
            resolve(self._waiters.popitem(False)[0], value)


Notifier = WaitQueue[None, None]
"""A queue whose waiters bring nothing, and learn only that something has changed."""


async def park(
    run: Run,
    spots: Sequence[tuple[WaitQueue[Data, Value], Data]],
    deadline: float | None = None,
    *,
    reason: Callable[[], WaitReason] | None = None,
) -> Value | Unserved:
    """Join every queue of ``spots`` with its data, and wait until one of them gives a value.

    If a cancel comes after the value, the value is returned all the same, and the cancel is
    raised at the caller's next await. ``RETRY`` is returned only once the caller's pause is over.
    ``reason`` is recorded as by ``waiting_for``.
    """
    driver = run.drivers.running
    if driver is None and not run.alive():
        raise asyncio.CancelledError
    place = current_place()
    future: asyncio.Future[Value | Unserved] = run.loop.create_future()
    timer = None
    if deadline is not None:
        if deadline <= workflow.time():
            return TIMED_OUT
        timer = call_at(run, deadline, lambda: resolve(future, TIMED_OUT))
    for queue, data in spots:
        queue._waiters.setdefault(future, (place, data))
    recorded = driver is not None and reason is not None and driver.record_wait(reason)
    try:
        value = await future
    except asyncio.CancelledError:
        if future.cancelled() or future.result() is RETRY or not run.alive():
            raise
        TaskDriver.current(run).postpone_cancel()
        value = future.result()
    finally:
        if driver is not None and recorded:
            driver.clear_wait()
        for queue, _ in spots:
            queue._waiters.pop(future, None)
        if timer is not None and run.alive():
            timer.cancel()
    if value is RETRY:
        await wait_until_resumed(run)
    return value


async def wait_until_resumed(run: Run) -> None:
    """Wait while the caller's thread is paused. Only a bare task can be running during a pause."""
    while run.pauses.holds(current_place()):
        if not run.alive():
            raise asyncio.CancelledError
        await run.pauses.next_change()


def resolve(future: asyncio.Future[Any], value: object = None) -> None:
    """Give ``future`` a result, unless it is done already."""
    if not future.done():
        future.set_result(value)


async def wait_ignoring_cancel(
    run: Run, future: asyncio.Future[Any], on_cancel: Callable[[], object] | None = None
) -> bool:
    """Wait until ``future`` is done, whatever cancels come, and say whether any came.

    ``on_cancel`` is called at the first. The caller has to pass the cancel on in its own way.
    """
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
    """Await ``future``. A cancel that comes meanwhile is raised at the caller's next await."""
    driver = TaskDriver.current(run)
    mark = driver.mark()
    if await wait_ignoring_cancel(run, future):
        driver.postpone_cancel(mark)
    return future.result()

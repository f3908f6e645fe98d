"""Go's channel."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Any, Final, Generic, NoReturn, Self, TypeVar

from temporal_threads.errors import ChannelClosedError, WouldBlockError
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import PLACE, current_run
from temporal_threads.runtime.waiting import (
    RETRY,
    TIMED_OUT,
    WaitQueue,
    deadline_after,
    park,
    unpaused,
)

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

BLOCKED: Final[Any] = object()
CLOSED: Final[Any] = object()


class Selectable(Generic[T_co]):
    """Tells a type checker what ``select`` gives for a case."""


@dataclass(frozen=True)
class Sending(Selectable[None]):
    """A send, as a case for ``select``."""

    channel: Channel[Any]
    value: Any


class Channel(Selectable[T]):
    """A first-in, first-out channel between the threads of one workflow run.

    With ``capacity`` 0 a send waits for a receiver; otherwise it waits while that many values are
    buffered. Waiters are served in arrival order. Each value is received exactly once: a receiver
    that times out or is cancelled takes nothing, and such a sender gives nothing. Values are
    passed by reference.
    """

    # A waiter's data is (its case's index in a select, the value that it sends), and it is woken
    # with (that index, the value that it receives or CLOSED).
    #
    # _send and _receive cover every case. send and receive repeat the usual one without a single
    # call, as calls are most of what a hand-over costs.

    def __init__(self, capacity: int = 0, name: str | None = None) -> None:
        if isinstance(capacity, bool) or not isinstance(capacity, int):
            raise TypeError(f"a channel's capacity must be an integer, not {capacity!r}")
        if capacity < 0:
            raise ValueError(f"a channel's capacity must be zero or more, not {capacity}")
        self._run = current_run()
        self._capacity = capacity
        self.name = name
        self._closed = False
        self._buffer: deque[T] = deque()
        self._senders = WaitQueue()
        self._receivers = WaitQueue()

    def __repr__(self) -> str:
        return "the channel" if self.name is None else f"channel {self.name!r}"

    def __reduce__(self) -> NoReturn:
        # A converter copies a dataclass's fields, and would copy the whole run through this one.
        raise TypeError(f"{self} belongs to one workflow run, and cannot be copied")

    def __len__(self) -> int:
        """How many values are buffered."""
        return len(self._buffer)

    def __bool__(self) -> bool:
        return True

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def closed(self) -> bool:
        """Whether ``close`` has been called. Buffered values may remain."""
        return self._closed

    async def send(self, value: T, *, timeout: Duration | None = None) -> None:
        """Wait until ``value`` is received or buffered.

        Raises ``ChannelClosedError`` if the channel is or becomes closed, and ``TimeoutError``.
        """
        run = self._run
        strand = run.running
        usual = strand and not (strand.owed or strand.in_handler or run.pauses or self._closed)
        if timeout is not None or not usual:
            return await self._send(value, deadline_after(timeout))
        while self._receivers:
            future, (_, (index, _)) = self._receivers.popitem(False)
            if not future.done():
                return future.set_result((index, value))
        if len(self._buffer) < self._capacity:
            return self._buffer.append(value)
        future = asyncio.Future(loop=run.loop)
        self._senders[future] = PLACE.get(), (0, value)
        try:
            woken = await future
        except asyncio.CancelledError as cancel:
            woken = self._senders.leave(run, future, cancel)
        if woken[1] is CLOSED:
            raise self._closed_error("send on")

    def send_nowait(self, value: T) -> None:
        """``send``, raising ``WouldBlockError`` instead of waiting."""
        outcome = self._give(value)
        if outcome is BLOCKED:
            raise WouldBlockError(f"{self} has no waiting receiver and no room: await send()")
        if outcome is CLOSED:
            raise self._closed_error("send on")

    async def receive(self, *, timeout: Duration | None = None) -> T:
        """Wait for the next value.

        Raises ``ChannelClosedError`` once the channel is closed and empty, and ``TimeoutError``.
        """
        run = self._run
        strand = run.running
        usual = strand and not (strand.owed or strand.in_handler or run.pauses or self._closed)
        if timeout is not None or not usual:
            return await self._receive(deadline_after(timeout))
        while self._senders:
            future, (_, (index, value)) = self._senders.popitem(False)
            if not future.done():
                future.set_result((index, None))
                self._buffer.append(value)
                break
        if self._buffer:
            return self._buffer.popleft()
        future = asyncio.Future(loop=run.loop)
        self._receivers[future] = PLACE.get(), (0, None)
        try:
            woken: tuple[int, T] = await future
        except asyncio.CancelledError as cancel:
            woken = self._receivers.leave(run, future, cancel)
        if woken is RETRY:
            return await self._receive(None)
        if woken[1] is CLOSED:
            raise self._closed_error("receive from")
        return woken[1]

    def receive_nowait(self) -> T:
        """``receive``, raising ``WouldBlockError`` instead of waiting."""
        value = self._take()
        if value is BLOCKED:
            raise WouldBlockError(f"{self} has no value ready: await receive()")
        if value is CLOSED:
            raise self._closed_error("receive from")
        return value

    def sending(self, value: T) -> Sending:
        """A case for ``select`` that sends ``value`` if it is picked."""
        return Sending(self, value)

    def close(self) -> None:
        """Refuse all sends, blocked ones too. Buffered values can still be received.

        Closing twice is harmless.
        """
        self._closed = True
        for queue, other in ((self._receivers, self._senders), (self._senders, self._receivers)):
            while waiter := queue.claim():
                future, (index, _) = waiter
                if future in other:
                    # A select that both sends and receives here: the first listed wins.
                    index = min(index, other[future][1][0])
                future.set_result((index, CLOSED))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except ChannelClosedError:
            raise StopAsyncIteration from None

    async def _send(self, value: T, deadline: float | None) -> None:
        checkpoint(self._run)
        outcome = self._give(value)
        if outcome is BLOCKED:
            PLACE.get().occupy()
            woken = await park(self._run, [(self._senders, (0, value))], deadline)
            if woken is TIMED_OUT:
                raise TimeoutError(f"nothing received from {self} within the timeout")
            outcome = woken[1]
        if outcome is CLOSED:
            raise self._closed_error("send on")

    async def _receive(self, deadline: float | None) -> T:
        run, place = self._run, PLACE.get()
        while True:
            await unpaused(run, place)
            checkpoint(run)
            value = self._take()
            if value is BLOCKED:
                place.occupy()
                woken = await park(run, [(self._receivers, (0, None))], deadline)
                if woken is RETRY:
                    continue
                if woken is TIMED_OUT:
                    raise TimeoutError(f"nothing was sent on {self} within the timeout")
                value = woken[1]
            if value is CLOSED:
                raise self._closed_error("receive from")
            return value

    def _give(self, value: T) -> object:
        if self._closed:
            return CLOSED
        if self._receivers and (waiter := self._receivers.claim(self._run.pauses > 0)):
            future, (index, _) = waiter
            future.set_result((index, value))
        elif len(self._buffer) < self._capacity:
            self._buffer.append(value)
        else:
            return BLOCKED
        return None

    def _take(self) -> T:
        if self._senders and (waiter := self._senders.claim()):
            future, (index, value) = waiter
            future.set_result((index, None))
            self._buffer.append(value)
        if self._buffer:
            return self._buffer.popleft()
        return CLOSED if self._closed else BLOCKED  # type: ignore[no-any-return]

    def _closed_error(self, action: str) -> ChannelClosedError:
        return ChannelClosedError(f"cannot {action} {self}: it is closed")

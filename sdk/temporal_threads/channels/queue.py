"""The inside of a channel: its buffer and its waiters. ``Channel`` and ``select`` both use it."""

from __future__ import annotations

from bisect import bisect
from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import Any, Final, Generic, Literal, Protocol, TypeVar

from temporal_threads.errors import ChannelClosedError
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.waiting import Notifier, WaitQueue

T = TypeVar("T")


class NoValue(Enum):
    """Why an operation on a channel did not go ahead."""

    BLOCKED = "it would have to wait"
    CLOSED = "the channel is closed"


BLOCKED: Final = NoValue.BLOCKED
CLOSED: Final = NoValue.CLOSED

CaseWaiters = WaitQueue[tuple[int, Any], tuple[int, Any]]
"""A waiter brings its case's index in a select, and the value that it sends. It is woken with that
index, and the value that it receives or ``CLOSED``. Outside a select the index is 0."""


class Watcher(Protocol):
    """A select that cannot join a channel's waiters, as another workflow may still decide it."""

    ended: Notifier

    def look_soon(self) -> None:
        """Note that one of its cases may be about to become ready."""


class ChannelQueue(Generic[T]):
    """The values in a channel, and those who wait to send or receive. Nothing here waits."""

    carries_signals = False

    def __init__(self, run: Run, capacity: int, name: str | None) -> None:
        self._run = run
        self.capacity = capacity
        self.name = name
        self.closed = False
        self.buffer: deque[T] = deque()
        self.senders: CaseWaiters = WaitQueue()
        self.receivers: CaseWaiters = WaitQueue()
        self.watchers: dict[tuple[Watcher, bool], None] = {}
        """Each watcher, and whether it would send."""
        self._reserved = 0
        """The places in the buffer that child workflows may be filling."""
        self._serial = 0
        self._given_back: deque[int] = deque()
        """The serial numbers of the values at the front of the buffer that have come back."""

    def __str__(self) -> str:
        return "the channel" if self.name is None else f"channel {self.name!r}"

    def put(self, value: T) -> NoValue | None:
        """Give ``value`` to the first receiver that is not paused, or buffer it, or say why not."""
        if self.watchers:
            self._tell_watchers()
        if self.closed:
            return CLOSED
        if self._hand_to_receiver(value):
            return None
        if self._free <= 0:
            return BLOCKED
        self.buffer.append(value)
        return None

    def get(self) -> T | NoValue:
        """Take the next value, which lets the first waiting sender go on, or say why not."""
        if self.watchers:
            self._tell_watchers()
        if waiter := self.senders.take():
            future, (index, value) = waiter
            future.set_result((index, None))
            self.buffer.append(value)
        if self.buffer:
            return self._pop()
        return CLOSED if self._has_ended else BLOCKED

    def can_put(self) -> bool:
        return self.closed or self._free > 0 or self.receivers.first() is not None

    def can_get(self) -> bool:
        return self._has_ended or bool(self.buffer) or self.senders.first() is not None

    def close(self) -> None:
        self._tell_watchers()
        self.closed = True
        sides = (self.receivers, self.senders), (self.senders, self.receivers)
        for queue, other in sides if self._has_ended else sides[1:]:
            while waiter := queue.take():
                future, (index, _) = waiter
                if self._has_ended and (other_case := other.data_of(future)):
                    # One select both sends and receives here, and its first listed case wins.
                    index = min(index, other_case[0])
                future.set_result((index, CLOSED))

    def reserve(self, most: int) -> int:
        """Keep up to ``most`` free places until ``fill``, and say how many were kept."""
        count = 0 if self.closed else max(0, min(most, self._free))
        self._reserved += count
        return count

    def fill(self, reserved: int, values: Iterable[T]) -> None:
        """End a reservation. Its values count as sent before any close that came meanwhile."""
        self._tell_watchers()
        self._reserved -= reserved
        for value in values:
            if not self._hand_to_receiver(value):
                self.buffer.append(value)
        while self._free > 0 and (waiter := self.senders.take()):
            future, (index, value) = waiter
            future.set_result((index, None))
            self.put(value)
        if self.closed:
            self.close()

    def serial_of_last_taken(self) -> int:
        """Number the value that the caller has just received for a child workflow."""
        self._serial += 1
        return self._serial

    def give_back(self, value: T, serial: int) -> int | None:
        """Undo the taking of a value that the child did not get. Gives its place in the buffer."""
        self._tell_watchers()
        if self._hand_to_receiver(value):
            return None
        place = bisect(self._given_back, serial)
        self._given_back.insert(place, serial)
        self.buffer.insert(place, value)
        return place

    def _pop(self) -> T:
        if self._given_back:
            self._given_back.popleft()
        return self.buffer.popleft()

    @property
    def _free(self) -> int:
        return self.capacity - len(self.buffer) - self._reserved

    @property
    def _has_ended(self) -> bool:
        """Whether no more values can come."""
        return self.closed and not self._reserved

    def _hand_to_receiver(self, value: T) -> bool:
        if waiter := self.receivers.take(self._run.pauses.count > 0):
            future, (index, _) = waiter
            future.set_result((index, value))
        return waiter is not None

    def _tell_watchers(self) -> None:
        for watcher, _ in self.watchers:
            watcher.look_soon()

    def closed_error(self, action: Literal["send on", "receive from"]) -> ChannelClosedError:
        return ChannelClosedError(f"cannot {action} {self}: it is closed")

    def signals_only_error(self, action: Literal["send", "close"]) -> TypeError:
        if action == "send":
            return TypeError(f"{self} carries signals: signal the workflow to send on it")
        return TypeError(f"{self} carries signals, which may always come: stop receiving instead")

    def describe_receive(self) -> str:
        """Give the words for what a receiver waits for."""
        if self.closed and self._reserved:
            return f"what a child workflow was sending when {self._shown_name()} was closed"
        return f"a value from {self._shown_name()}"

    def describe_send(self) -> str:
        """Give the words for what a sender waits for."""
        return f"room in {self._shown_name()}"

    def _shown_name(self) -> str:
        return "a channel" if self.name is None else f"channel {clip(str(self.name))!r}"

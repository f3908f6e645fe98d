"""The inside of a channel: its buffer and its waiters. ``Channel`` and ``select`` both use it."""

from __future__ import annotations

from collections import deque
from enum import Enum
from typing import Any, Final, Generic, Literal, TypeVar

from temporal_threads.errors import ChannelClosedError
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.waiting import WaitQueue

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


class ChannelQueue(Generic[T]):
    """The values in a channel, and those who wait to send or receive. Nothing here waits."""

    def __init__(self, run: Run, capacity: int, name: str | None) -> None:
        self._run = run
        self.capacity = capacity
        self.name = name
        self.closed = False
        self.buffer: deque[T] = deque()
        self.senders: CaseWaiters = WaitQueue()
        self.receivers: CaseWaiters = WaitQueue()

    def __str__(self) -> str:
        return "the channel" if self.name is None else f"channel {self.name!r}"

    def put(self, value: T) -> NoValue | None:
        """Give ``value`` to the first receiver that is not paused, or buffer it, or say why not."""
        if self.closed:
            return CLOSED
        if waiter := self.receivers.take(self._run.pauses.count > 0):
            future, (index, _) = waiter
            future.set_result((index, value))
        elif len(self.buffer) < self.capacity:
            self.buffer.append(value)
        else:
            return BLOCKED
        return None

    def get(self) -> T | NoValue:
        """Take the next value, which lets the first waiting sender go on, or say why not."""
        if waiter := self.senders.take():
            future, (index, value) = waiter
            future.set_result((index, None))
            self.buffer.append(value)
        if self.buffer:
            return self.buffer.popleft()
        return CLOSED if self.closed else BLOCKED

    def close(self) -> None:
        self.closed = True
        for queue, other in ((self.receivers, self.senders), (self.senders, self.receivers)):
            while waiter := queue.take():
                future, (index, _) = waiter
                if other_case := other.data_of(future):
                    # One select both sends and receives here, and its first listed case wins.
                    index = min(index, other_case[0])
                future.set_result((index, CLOSED))

    def closed_error(self, action: Literal["send on", "receive from"]) -> ChannelClosedError:
        return ChannelClosedError(f"cannot {action} {self}: it is closed")

    def describe_receive(self) -> str:
        """Give the words for what a receiver waits for."""
        return f"a value from {self._shown_name()}"

    def describe_send(self) -> str:
        """Give the words for what a sender waits for."""
        return f"room in {self._shown_name()}"

    def _shown_name(self) -> str:
        return "a channel" if self.name is None else f"channel {clip(str(self.name))!r}"

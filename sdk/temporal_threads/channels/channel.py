"""Go's channel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Self, TypeVar, get_args

from temporalio.api.common.v1 import Payload

from temporal_threads.channels.queue import BLOCKED, CLOSED, ChannelQueue
from temporal_threads.errors import ChannelClosedError, WouldBlockError
from temporal_threads.proto.channels_pb2 import ChannelReference
from temporal_threads.runtime import wire
from temporal_threads.runtime.driver import WaitReason, checkpoint
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import RETRY, TIMED_OUT, park, wait_until_resumed
from temporal_threads.threads.child.sharing import Shareable
from temporal_threads.threads.tree import make_caller_a_thread

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Selectable(Generic[T_co]):
    """The base of channels and sends, which tells a type checker what ``select`` gives for them."""


@dataclass(frozen=True)
class Sending(Selectable[None]):
    """A send that has not happened yet, as a case for ``select``. ``Channel.sending`` makes it."""

    channel: Channel[Any]
    value: Any


class Channel(Selectable[T], Shareable):
    """A first-in, first-out queue that passes values between threads, like a channel in Go.

    Make it in workflow code, which includes ``__init__``. It lasts as long as the run that made it.
    ``async for value in channel`` receives until the channel is closed and empty.

    Each value is received exactly once. A receiver that times out, is cancelled or loses a
    ``select`` takes nothing, and such a sender gives nothing. Waiting senders and receivers are
    served in arrival order. A paused thread is passed over, and joins the back of the queue when it
    resumes. Within a workflow, values are passed by reference and add no history events.

    **In a child workflow.** A channel may be an argument of a child-workflow thread whose parameter
    is annotated ``Channel[T]`` or ``Channel[T] | None``. The child can pass it on to its own
    children and to its next run. Each sender's values keep their order, and the capacity holds for
    all senders together. These rules apply in the child:

    - Values are copied through the payload converter and codec. A value that would not come back
      as a ``T`` raises ``TypeError``, and is neither sent nor taken.
    - ``send_nowait``, ``receive_nowait``, ``select_nowait``, ``len`` and ``closed`` raise
      ``TypeError``, because the child has to ask its parent. Pass ``timeout=0`` to a call that
      waits.
    - A timeout or a cancel takes effect once the parent has answered. If a value was already on its
      way, the call returns it. If the whole thread was cancelled, the value goes back to the front
      of the channel instead, even if the channel is full.
    - Each call is a signal to the parent and a signal back, for every workflow on the way. Calls
      that are made together share those signals.
    - When a direct child sends in a loop, the parent reserves free places in the buffer for it, and
      up to 1,000 values then travel in one signal. The places count as taken until that signal
      arrives, which is within one workflow task of the child. Those values count as sent before any
      ``close`` in the meantime, so the receivers of a closed channel wait for them.
    - Calls raise ``LimitError`` once the parent, or a workflow on the way, has used 80% of its
      history or of its signals.

    Args:
        capacity: How many values the channel buffers before a send has to wait. With 0, every send
            waits for a receiver.
        name: What errors and ``temporal-threads tree`` call the channel.

    Raises:
        TypeError: ``capacity`` is not an integer.
        ValueError: ``capacity`` is negative.
    """

    def __init__(self, capacity: int = 0, name: str | None = None) -> None:
        if isinstance(capacity, bool) or not isinstance(capacity, int):
            raise TypeError(f"a channel's capacity must be an integer, not {capacity!r}")
        if capacity < 0:
            raise ValueError(f"a channel's capacity must be zero or more, not {capacity}")
        self._run = current_run()
        self._queue: ChannelQueue[T] = ChannelQueue(self._run, capacity, name)

    def __repr__(self) -> str:
        return str(self._queue)

    def __reduce__(self) -> NoReturn:
        # A converter copies a dataclass's fields, and would copy the whole run through this one.
        raise TypeError(f"{self} belongs to one workflow run, and cannot be copied")

    def __child_argument__(self, number: int, hint: Any) -> Payload:
        queue = self._queue
        own = next(iter(get_args(getattr(self, "__orig_class__", None))), Any)
        are_classes = all(isinstance(each, type) and each is not Any for each in (own, hint))
        if are_classes and own not in hint.__mro__ and hint not in own.__mro__:
            raise TypeError(
                f"{self} is a Channel[{own.__name__}], and the child workflow's parameter is a "
                f"Channel[{hint.__name__}]"
            )
        reference = ChannelReference(
            number=number,
            name=None if queue.name is None else str(queue.name),
            capacity=queue.capacity,
            carries_signals=queue.carries_signals,
        )
        return wire.encode(reference).payload

    def __len__(self) -> int:
        """Return the number of buffered values. The values of waiting senders are not counted."""
        return len(self._queue.buffer)

    def __bool__(self) -> bool:
        return True

    @property
    def name(self) -> str | None:
        """What errors and ``temporal-threads tree`` call the channel. It can be changed."""
        return self._queue.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._queue.name = name

    @property
    def capacity(self) -> int:
        """How many values the channel buffers before a send has to wait."""
        return self._queue.capacity

    @property
    def closed(self) -> bool:
        """Whether ``close`` has been called. Buffered values may remain."""
        return self._queue.closed

    async def send(self, value: T, *, timeout: Duration | None = None) -> None:
        """Send ``value``, and wait until it has been received or buffered.

        A send that raises has sent nothing.

        Args:
            value: The value to send.
            timeout: The longest wait, as a ``timedelta`` or in seconds. ``None`` is no limit.

        Raises:
            ChannelClosedError: The channel is closed, or was closed during the wait.
            TimeoutError: The timeout has passed.
        """
        run, queue = self._run, self._queue
        deadline = deadline_after(timeout)
        checkpoint(run)
        outcome = queue.put(value)
        if outcome is BLOCKED:
            make_caller_a_thread()
            spot = queue.senders, (0, value)
            woken = await park(run, [spot], deadline, reason=self._why_sending_waits)
            if woken is TIMED_OUT:
                raise TimeoutError(f"nothing received from {self} within the timeout")
            # A paused sender's value is taken like any other, so a sender is never passed over.
            assert woken is not RETRY
            _, outcome = woken
        if outcome is CLOSED:
            raise queue.closed_error("send on")

    def send_nowait(self, value: T) -> None:
        """Send ``value`` without waiting.

        Raises:
            WouldBlockError: No receiver is waiting, and the buffer has no room.
            ChannelClosedError: The channel is closed.
        """
        outcome = self._queue.put(value)
        if outcome is BLOCKED:
            raise WouldBlockError(f"{self} has no waiting receiver and no room: await send()")
        if outcome is CLOSED:
            raise self._queue.closed_error("send on")

    async def receive(self, *, timeout: Duration | None = None) -> T:
        """Wait for the next value, and return it.

        A receive that times out or is cancelled has taken nothing. If a cancel comes just after the
        value, the call returns the value and the cancel is raised at the next await.

        Args:
            timeout: The longest wait, as a ``timedelta`` or in seconds. ``None`` is no limit.

        Raises:
            ChannelClosedError: The channel is closed and empty.
            TimeoutError: The timeout has passed.
        """
        run, queue = self._run, self._queue
        deadline = deadline_after(timeout)
        while True:
            if run.pauses.count:
                await wait_until_resumed(run)
            checkpoint(run)
            value = queue.get()
            if value is BLOCKED:
                make_caller_a_thread()
                spot = queue.receivers, (0, None)
                woken = await park(run, [spot], deadline, reason=self._why_receiving_waits)
                if woken is RETRY:
                    continue
                if woken is TIMED_OUT:
                    raise TimeoutError(f"nothing was sent on {self} within the timeout")
                _, value = woken
            if value is CLOSED:
                raise queue.closed_error("receive from")
            return value

    def receive_nowait(self) -> T:
        """Return the next value without waiting.

        Raises:
            WouldBlockError: No value is buffered, and no sender is waiting.
            ChannelClosedError: The channel is closed and empty.
        """
        value = self._queue.get()
        if value is BLOCKED:
            raise WouldBlockError(f"{self} has no value ready: await receive()")
        if value is CLOSED:
            raise self._queue.closed_error("receive from")
        return value

    def sending(self, value: T) -> Sending:
        """Make a case for ``select`` that sends ``value`` only if that case is picked."""
        return Sending(self, value)

    def close(self) -> None:
        """Close the channel, to tell its receivers that no more values will come.

        Waiting and later sends raise ``ChannelClosedError``. Buffered values can still be received.
        Closing twice is harmless.
        """
        self._queue.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except ChannelClosedError:
            raise StopAsyncIteration from None

    def _why_sending_waits(self) -> WaitReason:
        return WaitReason("channel", self._queue.describe_send())

    def _why_receiving_waits(self) -> WaitReason:
        return WaitReason("channel", self._queue.describe_receive())


def queue_of(channel: Channel[T]) -> ChannelQueue[T]:
    """Give the inside of ``channel``, which its users do not see."""
    return channel._queue

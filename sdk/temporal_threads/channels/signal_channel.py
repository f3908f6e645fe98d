"""Signals as a channel."""

from __future__ import annotations

from collections import deque
from typing import Any, NoReturn, TypeVar, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.channels.carry.backlog import SignalBacklog
from temporal_threads.channels.carry.store import BacklogStore
from temporal_threads.channels.channel import Channel
from temporal_threads.channels.queue import BLOCKED, ChannelQueue
from temporal_threads.proto.threads_pb2 import CarriedSignal
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import wait_deferring_cancel
from temporal_threads.threads.user_signals import UNREADABLE, listen, read

T = TypeVar("T")


@overload
def signal_channel(name: str, type: type[T]) -> Channel[T]: ...


@overload
def signal_channel(name: str, type: Any = None) -> Channel[Any]: ...


def signal_channel(name: str, type: Any = None) -> Channel[Any]:
    """Return a channel that receives the workflow's signals called ``name``, in order.

    The channel buffers any number of signals and never closes, and only signals send on it. The
    same name gives the same channel. A workflow that returns with unread signals logs a warning.

    Signals that came before the channel was opened arrive first, once the caller has waited for
    anything. So ``await channel.receive()`` gets them, but ``len(channel)`` or ``receive_nowait()``
    on the next line does not. If the workflow has a dynamic signal handler, that handler takes the
    signals that come before the channel is opened.

    **Continue-as-new.** Once the channel has been opened, its unread signals pass from run to run
    in order, even through runs that do not open it. They travel in the next run's memo, under
    ``temporal-threads.unread-signals``, where about 1.1 MB of them fit.

    A larger backlog is kept in pages of 0.75 MB, each a small workflow of the type
    ``temporal-threads.signal-page``. A run fetches the next page when its receiver has caught up,
    and until the page arrives the channel looks empty to ``len``, ``receive_nowait`` and
    ``select``. Making pages copies the signals into the run's history once more, so one run can
    pass on about 24 MB that it has received. Pages from earlier runs cost it nothing. A page's
    workflow ends when it is fetched, or within a day of the end of your workflow.

    Args:
        name: The signal's name.
        type: The type to decode the signal's first argument as. Further arguments are ignored, and
            a signal without arguments carries ``None``. A signal that does not decode as this type
            is logged and skipped. By default, values are decoded without a type hint.

    Raises:
        ValueError: The name already has a signal handler or an interrupt.
        TypeError: The channel is already open with another type, or ``name`` is empty.
    """
    return current_run().part(SignalChannels).open(name, type)


class _SignalQueue(ChannelQueue[Any]):
    """The inside of a signal channel. Only signals put values in it, and it takes any number.

    Signals come through the channel's backlog, which keeps them behind any that are in pages.
    """

    carries_signals = True

    def __init__(self, run: Run, signal: str, hint: object, backlog: SignalBacklog) -> None:
        super().__init__(run, 0, signal)
        self._signal = signal
        self.hint = hint
        self._store = run.part(BacklogStore)
        self._backlog = backlog
        self._buffered: deque[CarriedSignal] = deque()
        """The buffer's values as they were sent, which is how they are carried over."""
        self._stopped = False
        backlog.when_page_arrives(self.refill)

    def refill(self) -> None:
        """Take in the backlog's ready signals, and ask for more if none is left to read."""
        if self._stopped:
            return
        for signal in self._backlog.take_ready():
            value = read(self._signal, Payload.FromString(signal.payloads[0]), self.hint)
            if value is not UNREADABLE and super().put(value) is BLOCKED:
                self._buffered.append(signal)
                self.buffer.append(value)
        if not self.buffer:
            self._store.fetch_next_page(self._backlog)

    def get(self) -> Any:
        if not self.buffer:
            return BLOCKED
        self._buffered.popleft()
        value = self._pop()
        self.refill()
        return value

    def give_back(self, value: object, serial: int) -> None:
        payload = workflow.payload_converter().to_payload(value)
        signal = CarriedSignal(payloads=[payload.SerializeToString()])
        if self._stopped:
            self._backlog.put_back([signal])
        elif (place := super().give_back(value, serial)) is not None:
            self._buffered.insert(place, signal)

    def stop(self) -> None:
        """Return the unread signals to the backlog, and leave later ones there."""
        self._stopped = True
        self._backlog.put_back(self._buffered)
        self._buffered.clear()
        self.buffer.clear()

    def can_put(self) -> bool:
        # The attempt has to be made, so that it raises.
        return True

    def put(self, value: object) -> NoReturn:
        raise self.signals_only_error("send")

    def close(self) -> NoReturn:
        raise self.signals_only_error("close")


class _SignalChannel(Channel[Any]):
    """A channel whose values are the signals of one name."""

    def __init__(self, queue: _SignalQueue) -> None:
        super().__init__()
        self._queue = self.signals = queue

    async def send(self, value: object, *, timeout: Duration | None = None) -> None:
        self._queue.put(value)


class SignalChannels(Participant):
    """One run's signal channels. At continue-as-new it leaves their unread signals to the store."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._store = run.part(BacklogStore)
        self._open: dict[str, _SignalChannel] = {}

    def open(self, name: str, hint: object) -> Channel[Any]:
        if name not in self._open:
            self._listen(name)
            queue = _SignalQueue(self._run, name, hint, self._store.channels[name])
            self._open[name] = _SignalChannel(queue)
            queue.refill()
        elif (opened_for := self._open[name].signals.hint) != hint:
            raise TypeError(
                f"signal channel {name!r} is already open for {opened_for!r}, not {hint!r}"
            )
        return self._open[name]

    def _listen(self, name: str) -> None:
        def receive(payload: Payload) -> None:
            backlog.append(CarriedSignal(payloads=[payload.SerializeToString()]))
            if name in self._open:
                self._open[name].signals.refill()

        listen(name, receive)
        backlog = self._store.channels.setdefault(name, SignalBacklog())

    async def settle(self, request: ContinueAsNewInput) -> None:
        if not self._store.channels:
            return
        for name in self._store.channels:
            # An earlier run opened this channel, so its signals are carried on.
            if workflow.get_signal_handler(name) is None:
                self._listen(name)
        # A bare task that is waiting to receive still gets the signals of this workflow task.
        await wait_deferring_cancel(self._run, self._run.spawn_system_task(compat.loop_idle()))
        for channel in self._open.values():
            channel.signals.stop()

    def warn_of_unread(self) -> None:
        """Log the signals that are lost because the workflow has returned."""
        counts = []
        for name, backlog in self._store.channels.items():
            count = len(backlog.signals_at_hand()) + len(self._open.get(name, ()))
            if count or backlog:
                counts.append(f"{'over ' * bool(backlog.page_ids())}{count:,} on {name!r}")
        if counts:
            workflow.logger.warning(
                "The workflow returned with unread signals: %s", ", ".join(counts)
            )

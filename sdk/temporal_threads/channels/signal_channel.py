"""Signals as a channel, and carrying the unread ones across continue-as-new."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.channels.channel import Channel
from temporal_threads.channels.queue import BLOCKED, ChannelQueue
from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import UnreadSignals
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget, payload_size
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import wait_deferring_cancel
from temporal_threads.threads.user_signals import UNREADABLE, listen, read

T = TypeVar("T")

# Of the ways to hand state to the next run, only the memo passes the codec without changing
# the run method's arguments.
MEMO_KEY = "temporal-threads.unread-signals"


@overload
def signal_channel(name: str, type: type[T]) -> Channel[T]: ...


@overload
def signal_channel(name: str, type: Any = None) -> Channel[Any]: ...


def signal_channel(name: str, type: Any = None) -> Channel[Any]:
    """Go's ``GetSignalChannel``: the signals called ``name``, as a channel to receive from.

    It also gets those that came before it was opened, from the caller's next await on. Unread
    ones are carried over continue-as-new, in order. A payload that is not a ``type`` is logged
    and skipped. The same name gives the same channel. Only signals send on it, and it never closes.
    """
    return current_run().part(SignalChannels).open(name, type)


class _SignalQueue(ChannelQueue[Any]):
    """The inside of a signal channel. Only signals put values in it, and it takes any number."""

    def __init__(self, run: Run, signal: str, hint: object) -> None:
        super().__init__(run, 0, signal)
        self._signal = signal
        self.hint = hint
        self._payloads: deque[Payload] = deque()

    def receive_signal(self, payload: Payload) -> None:
        value = read(self._signal, payload, self.hint)
        if value is not UNREADABLE and super().put(value) is BLOCKED:
            self.unread().append(payload)
            self.buffer.append(value)

    def unread(self) -> deque[Payload]:
        """Give the buffered values as they were sent, which is how they are carried over."""
        while len(self._payloads) > len(self.buffer):
            self._payloads.popleft()
        return self._payloads

    def put(self, value: object) -> NoReturn:
        raise TypeError(f"{self} carries signals: signal the workflow to send on it")

    def close(self) -> NoReturn:
        raise TypeError(f"{self} carries signals, which may always come: stop receiving instead")


class _SignalChannel(Channel[Any]):
    """A channel whose values are the signals of one name."""

    def __init__(self, queue: _SignalQueue) -> None:
        super().__init__()
        self._queue = self.signals = queue

    async def send(self, value: object, *, timeout: Duration | None = None) -> None:
        self._queue.put(value)


class SignalChannels(Participant):
    """One run's signal channels. At continue-as-new it carries their unread signals over."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[str, _SignalChannel] = {}
        self._unopened: dict[str, list[Payload]] = {}
        """The channels that an earlier run opened and this one has not, with their signals."""
        if MEMO_KEY in run.info.raw_memo and run.info.continued_run_id is not None:
            for channel in wire.decode(run.info.raw_memo[MEMO_KEY], UnreadSignals).channels:
                self._unopened[channel.name] = [*map(Payload.FromString, channel.payloads)]

    def open(self, name: str, hint: object) -> Channel[Any]:
        if name not in self._open:
            queue = _SignalQueue(self._run, name, hint)
            listen(name, queue.receive_signal)
            self._open[name] = _SignalChannel(queue)
            for payload in self._unopened.pop(name, ()):
                queue.receive_signal(payload)
        elif (opened_for := self._open[name].signals.hint) != hint:
            raise TypeError(
                f"signal channel {name!r} is already open for {opened_for!r}, not {hint!r}"
            )
        return self._open[name]

    async def settle(self) -> None:
        """Take in the signals that temporalio still holds. It hands them over a step late."""
        if not (self._open or self._unopened):
            return
        for name, payloads in self._unopened.items():
            if workflow.get_signal_handler(name) is None:
                listen(name, payloads.append)
        await wait_deferring_cancel(self._run, self._run.spawn_system_task(compat.loop_idle()))

    def carry(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Put the channels in the memo. Empty ones go too, so that the next run carries them on."""
        if not (unread := self._unread()):
            return request
        state = UnreadSignals()
        for name, payloads in unread.items():
            state.channels.add(name=name, payloads=[p.SerializeToString() for p in payloads])
        current = {key: RawValue(value) for key, value in self._run.info.raw_memo.items()}
        memo = {**(request.memo or current), MEMO_KEY: wire.encode(state)}
        most = self._run.part(Budget).max_payload
        if (size := payload_size(memo.values())) > most:
            raise LimitError(
                f"cannot continue as new: the unread signals ({self._counts()}) take {size:,} "
                f"bytes, and {most:,} can be carried: receive more of them first",
                limit="payload_bytes",
            ) from None
        return replace(request, memo=memo)

    def warn_of_unread(self) -> None:
        """Log the signals that are lost because the workflow has returned."""
        if counts := self._counts():
            workflow.logger.warning("The workflow returned with unread signals: %s", counts)

    def _unread(self) -> dict[str, list[Payload]]:
        return self._unopened | {name: [*c.signals.unread()] for name, c in self._open.items()}

    def _counts(self) -> str:
        return ", ".join(f"{len(p):,} on {name!r}" for name, p in self._unread().items() if p)

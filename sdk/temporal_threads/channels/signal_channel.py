"""Signals as a channel, and carrying the unread ones across continue-as-new."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, cast, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.channels.channel import BLOCKED, Channel
from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import UnreadSignals
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget, measure
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.interceptor import run_being_set_up
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import wait_deferring_cancel
from temporal_threads.threads.signals import UNREADABLE, listen, read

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
    return current_run().part(_SignalChannels).open(name, type)


class _SignalChannel(Channel[T]):
    def __init__(self, name: str, hint: Any) -> None:
        super().__init__(0, name)
        self.hint = hint
        self._payloads: deque[Payload] = deque()

    def receive_signal(self, payload: Payload) -> None:
        value = read(cast(str, self.name), payload, self.hint)
        if value is not UNREADABLE and super()._give(value) is BLOCKED:
            self.unread().append(payload)
            self._buffer.append(value)

    def unread(self) -> deque[Payload]:
        """The buffer's values as they were sent, which is how they are carried."""
        while len(self._payloads) > len(self._buffer):
            self._payloads.popleft()
        return self._payloads

    async def send(self, value: T, *, timeout: Duration | None = None) -> None:
        self._give(value)

    def _give(self, value: T) -> NoReturn:
        raise TypeError(f"{self} carries signals: signal the workflow to send on it")

    def close(self) -> NoReturn:
        raise TypeError(f"{self} carries signals, which may always come: stop receiving instead")


class _SignalChannels:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._channels: dict[str, _SignalChannel[Any]] = {}
        self._carried: dict[str, list[Payload]] = {}
        """The channels that an earlier run opened and this one has not, and their signals."""
        if MEMO_KEY in run.info.raw_memo and run.info.continued_run_id is not None:
            for channel in wire.decode(run.info.raw_memo[MEMO_KEY], UnreadSignals).channels:
                self._carried[channel.name] = [*map(Payload.FromString, channel.payloads)]

    def __bool__(self) -> bool:
        return bool(self._channels or self._carried)

    def open(self, name: str, hint: Any) -> Channel[Any]:
        if name not in self._channels:
            channel = _SignalChannel[Any](name, hint)
            listen(name, channel.receive_signal)
            self._channels[name] = channel
            for payload in self._carried.pop(name, ()):
                channel.receive_signal(payload)
        elif self._channels[name].hint != hint:
            raise TypeError(
                f"signal channel {name!r} is already open for {self._channels[name].hint!r}, "
                f"not {hint!r}"
            )
        return self._channels[name]

    def unread(self) -> dict[str, list[Payload]]:
        return self._carried | {name: [*c.unread()] for name, c in self._channels.items()}

    async def collect(self) -> None:
        """Take in the signals that temporalio still holds. It hands them over a step late."""
        for name, payloads in self._carried.items():
            if workflow.get_signal_handler(name) is None:
                listen(name, payloads.append)
        await wait_deferring_cancel(self._run, self._run.spawn_system_task(compat.loop_idle()))

    def carry(self, input: ContinueAsNewInput) -> ContinueAsNewInput:
        """``input`` with the channels in its memo. Empty ones go too, so that they stay open."""
        state = UnreadSignals()
        for name, payloads in self.unread().items():
            state.channels.add(name=name, payloads=[p.SerializeToString() for p in payloads])
        current = {key: RawValue(value) for key, value in self._run.info.raw_memo.items()}
        memo = {**(input.memo or current), MEMO_KEY: wire.encode(state)}
        budget = self._run.part(Budget)
        if (size := measure(memo.values())) > budget.max_payload:
            raise LimitError(
                f"cannot continue as new: the unread signals ({self.counts()}) take {size:,} "
                f"bytes, and {budget.max_payload:,} can be carried: receive more of them first",
                limit="payload_bytes",
            ) from None
        return replace(input, memo=memo)

    def counts(self) -> str:
        return ", ".join(f"{len(p):,} on {name!r}" for name, p in self.unread().items() if p)


class CarryInbound(WorkflowInboundInterceptor):
    """Stands outside the threads' interceptor, so it acts once every thread has ended."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = run_being_set_up()
        self._outbound = _CarryOutbound(outbound)
        super().init(self._outbound)

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        channels = self._run.part(_SignalChannels)
        try:
            result = await super().execute_workflow(input)
        except workflow.ContinueAsNewError:
            if channels:
                await channels.collect()
                # Nothing may be awaited from here on, or more signals could come.
                self._outbound.next.continue_as_new(channels.carry(self._outbound.requested))
            raise
        if counts := channels.counts():
            workflow.logger.warning("The workflow returned with unread signals: %s", counts)
        return result


class _CarryOutbound(WorkflowOutboundInterceptor):
    requested: ContinueAsNewInput

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        self.requested = input
        super().continue_as_new(input)

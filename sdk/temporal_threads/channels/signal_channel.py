"""Signals as a channel, and carrying the unread ones across continue-as-new."""

from __future__ import annotations

import asyncio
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

from temporal_threads.channels.channel import BLOCKED, Channel
from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import UnreadSignals
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget, measure
from temporal_threads.runtime.interceptor import run_being_set_up
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import finish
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
    and skipped. The same name gives the same channel. Only signals can send on it or keep it open.
    """
    return current_run().part(_SignalChannels).open(name, type)


class _SignalChannel(Channel[T]):
    def __init__(self, name: str, hint: Any) -> None:
        super().__init__(0, name)
        self.hint = hint
        self.unread: deque[Payload] = deque()
        """The buffer's values as they were sent, which is how they are carried."""

    def receive_signal(self, payload: Payload) -> None:
        value = read(cast(str, self.name), payload, self.hint)
        if value is not UNREADABLE and super()._give(value) is BLOCKED:
            self._buffer.append(value)
            self.unread.append(payload)

    def _take(self) -> T:
        if self.unread:
            self.unread.popleft()
        return super()._take()

    def _give(self, value: T) -> NoReturn:
        raise TypeError(f"{self} carries signals: signal the workflow to send on it")

    def close(self) -> NoReturn:
        raise TypeError(f"{self} carries signals, which may always come: stop receiving instead")


class _SignalChannels:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.channels: dict[str, _SignalChannel[Any]] = {}
        self._carried: dict[str, list[Payload]] = {}
        """What the last run left for channels that this one has not opened."""
        self.inherited = MEMO_KEY in run.info.raw_memo and run.info.continued_run_id is not None
        if self.inherited:
            for channel in wire.decode(run.info.raw_memo[MEMO_KEY], UnreadSignals).channels:
                self._carried[channel.name] = [*map(Payload.FromString, channel.payloads)]

    def open(self, name: str, hint: Any) -> Channel[Any]:
        if name not in self.channels:
            channel = _SignalChannel[Any](name, hint)
            listen(name, channel.receive_signal)
            self.channels[name] = channel
            for payload in self._carried.pop(name, ()):
                channel.receive_signal(payload)
        elif self.channels[name].hint != hint:
            raise TypeError(
                f"signal channel {name!r} is already open for {self.channels[name].hint!r}, "
                f"not {hint!r}"
            )
        return self.channels[name]

    def carry(self, input: ContinueAsNewInput) -> ContinueAsNewInput | None:
        """``input`` with the unread signals in its memo; None if it needs no change."""
        unread = self._carried | {name: [*c.unread] for name, c in self.channels.items()}
        state = UnreadSignals()
        for name, payloads in unread.items():
            if payloads:
                state.channels.add(name=name, payloads=[p.SerializeToString() for p in payloads])
        # An inherited entry has to be overwritten, or the next run would inherit it too.
        if not state.channels and not self.inherited:
            return None
        current = {key: RawValue(value) for key, value in self._run.info.raw_memo.items()}
        memo = {**(input.memo or current), MEMO_KEY: wire.encode(state)}
        budget = self._run.part(Budget)
        if (size := measure(memo.values())) > budget.max_payload:
            counts = ", ".join(f"{len(c.payloads):,} on {c.name!r}" for c in state.channels)
            raise LimitError(
                f"cannot continue as new: the unread signals ({counts}) take {size:,} bytes, and "
                f"{budget.max_payload:,} can be carried: receive more of them first",
                limit="payload_bytes",
            )
        return replace(input, memo=memo)


class CarryInbound(WorkflowInboundInterceptor):
    """Stands outside the threads' interceptor, so it acts once every thread has ended."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = run_being_set_up()
        self._outbound = _CarryOutbound(outbound)
        super().init(self._outbound)

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        try:
            return await super().execute_workflow(input)
        except workflow.ContinueAsNewError:
            run = self._run
            channels = run.part(_SignalChannels)
            if channels.channels:
                # Signals that waited for a channel just opened are a step behind. Nothing may be
                # awaited after this, or more could come.
                await finish(run, run.chore(asyncio.sleep(0)))
            if carrying := channels.carry(self._outbound.requested):
                self._outbound.next.continue_as_new(carrying)
            raise


class _CarryOutbound(WorkflowOutboundInterceptor):
    requested: ContinueAsNewInput

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        self.requested = input
        super().continue_as_new(input)

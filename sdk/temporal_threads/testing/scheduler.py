"""Running a test's activities one at a time, in an order that depends only on a seed.

Each activity waits at a gate. Once nothing else can happen, one of them is let through. So the
choice is always among the same activities, however fast the machine is.
"""

from __future__ import annotations

import asyncio
import random
import reprlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from temporalio import activity
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime import wire
from temporal_threads.testing.ledger import Ledger
from temporal_threads.testing.motion import Motion
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER

_FIRST_POLL_SECONDS = 0.005
_LAST_POLL_SECONDS = 0.1
# For an activity to reach the gate, or a message its workflow. On an unserved queue none does.
_DELIVERY_SECONDS = 10


@dataclass(frozen=True)
class Step:
    """One attempt of an activity."""

    activity: str
    arguments: str
    thread: ThreadInfo
    attempt: int

    def __str__(self) -> str:
        again = f", attempt {self.attempt}" if self.attempt > 1 else ""
        thread = f"{self.thread.path} ({self.thread.name})"
        return f"{self.activity}({self.arguments}) in thread {thread}{again}"


@dataclass
class _Held:
    step: Step
    released: asyncio.Event = field(default_factory=asyncio.Event)
    priority: float | None = None
    dismissed: bool = False


class Gate(Interceptor):
    """Holds the activities of one worker, by run ID and activity ID."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, str], _Held] = {}
        self.arrival = asyncio.Event()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _GateInbound(next, self)

    def dismiss(self) -> None:
        """End what a finished trial left here, unrun. It would keep its slot from later trials."""
        while self.held:
            _, held = self.held.popitem()
            held.dismissed = True
            held.released.set()


class _GateInbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, gate: Gate) -> None:
        super().__init__(next)
        self._gate = gate

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        # A local activity keeps its workflow task open, so nothing could overtake it.
        if not info.is_local and info.workflow_run_id:
            await self._wait(input, info, (info.workflow_run_id, info.activity_id))
        return await super().execute_activity(input)

    async def _wait(
        self, input: ExecuteActivityInput, info: activity.Info, key: tuple[str, str]
    ) -> None:
        caller = wire.header(input.headers, THREAD_HEADER, Caller)
        thread = ThreadInfo.at(caller.path, caller.name) if caller else ENTRYPOINT
        arguments = ", ".join(map(reprlib.repr, input.args))
        held = self._gate.held[key] = _Held(
            Step(info.activity_type, arguments, thread, info.attempt)
        )
        self._gate.arrival.set()
        beat = info.heartbeat_timeout.total_seconds() / 4 if info.heartbeat_timeout else None
        released = asyncio.ensure_future(held.released.wait())
        try:
            while not (await asyncio.wait([released], timeout=beat))[0]:
                activity.heartbeat(*info.heartbeat_details)
        finally:
            released.cancel()
            if self._gate.held.get(key) is held:
                del self._gate.held[key]
        if held.dismissed:
            # Its workflow has closed, so the server would refuse any answer.
            activity.raise_complete_async()


class Scheduler:
    """Steers one trial."""

    def __init__(
        self, client: Client, ledger: Ledger, gate: Gate, seed: int, patience: float
    ) -> None:
        self.order: list[Step] = []
        self.starting = 0
        """Workflows that the test is starting, whose activities belong in the next choice."""
        self._client = client
        self._ledger = ledger
        self._gate = gate
        self._random = random.Random(seed)
        self._patience = patience
        self._deadlines: dict[tuple[RunKey, int], float] = {}

    async def run(self) -> None:
        gate = self._gate
        while True:
            gate.arrival.clear()
            # What is held may all belong to runs that have closed.
            ready = await self._rest() if gate.held else {}
            if not ready:
                await gate.arrival.wait()
                continue
            # A priority that lasts lets an activity be overtaken by any number of later ones,
            # which a new draw at each step would make all but impossible.
            for key in ready:
                if gate.held[key].priority is None:
                    gate.held[key].priority = self._random.random()
            chosen = max(ready, key=lambda key: gate.held[key].priority or 0)
            held = gate.held.pop(chosen)
            self._deadlines[ready[chosen]] = time.monotonic() + self._patience
            self.order.append(held.step)
            held.released.set()

    def close(self) -> None:
        self._gate.dismiss()

    async def _rest(self) -> dict[tuple[str, str], tuple[RunKey, int]]:
        """Wait until only held activities could move a workflow. Gives them in a stable order."""
        pause, before = _FIRST_POLL_SECONDS, None
        timers: set[tuple[RunKey, int]] | None = None
        while True:
            histories = await self._ledger.histories(self._client)
            motion = Motion(histories, self._gate.held)
            moving = self.starting or motion.deciding or self._awaits_any(motion.under_way)
            if not moving and timers is None:
                # Later ones are not waited for, or a workflow that polls would never rest.
                timers = motion.short_timers
            if moving or (timers and timers & motion.short_timers):
                before = None
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LAST_POLL_SECONDS)
                continue
            # The histories were not read at one instant. Two equal readings are as good.
            lengths = {run: len(history.events) for run, history in histories.items()}
            if lengths == before:
                place = {
                    key: (*_place(run, histories), at) for key, (run, at) in motion.held.items()
                }
                return {key: motion.held[key] for key in sorted(place, key=place.__getitem__)}
            before = lengths

    def _awaits_any(self, under_way: set[tuple[RunKey, int]]) -> bool:
        now = time.monotonic()
        usual = now + max(self._patience, _DELIVERY_SECONDS)
        # What has ended is forgotten: a child is under way when it starts, and again when it ends.
        self._deadlines = {each: self._deadlines.get(each, usual) for each in under_way}
        return any(now < deadline for deadline in self._deadlines.values())


def _place(run: RunKey, histories: Mapping[RunKey, WorkflowHistory]) -> tuple[int, ...]:
    """Orders runs by descent, as their IDs are random and siblings start in any order."""
    start = events.start_of(histories[run])
    parent = start.parent_workflow_execution.workflow_id, start.parent_workflow_execution.run_id
    if parent in histories:
        return (*_place(parent, histories), start.parent_initiated_event_id)
    return (histories[run].events[0].event_time.ToNanoseconds(),)

"""Blocking each activity just before it runs, until the scheduler of ``explore`` picks it."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime import wire
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER

ActivityKey = tuple[str, str]
"""A run ID and an activity ID."""


@dataclass(frozen=True)
class Step:
    """One attempt of an activity, as it appears in a trial's ``order``."""

    activity: str
    """The activity's type."""
    arguments: str
    """Its arguments as text, shortened if they are long."""
    thread: ThreadInfo
    """The thread that started it."""
    attempt: int
    """The number of the attempt, from 1."""

    def __str__(self) -> str:
        again = f", attempt {self.attempt}" if self.attempt > 1 else ""
        thread = f"{self.thread.path} ({self.thread.name})"
        return f"{self.activity}({self.arguments}) in thread {thread}{again}"


@dataclass(eq=False)
class BlockedActivity:
    """An attempt that waits at the gate. A retry is a new one, although its key is the same."""

    step: Step
    released: asyncio.Event = field(default_factory=asyncio.Event)
    dismissed: bool = False


class Gate(Interceptor):
    """A worker interceptor at which every activity waits until it is released or dismissed.

    A waiting activity heartbeats, if it has to. Local activities pass straight through.
    """

    def __init__(self) -> None:
        self._blocked: dict[ActivityKey, BlockedActivity] = {}
        self._arrival = asyncio.Event()

    @property
    def blocked(self) -> Mapping[ActivityKey, BlockedActivity]:
        """A live view of the activities that are waiting."""
        return self._blocked

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _GateInbound(next, self)

    def forget_arrivals(self) -> None:
        self._arrival.clear()

    async def wait_for_arrival(self) -> None:
        """Wait until an activity has arrived since the last call of ``forget_arrivals``."""
        await self._arrival.wait()

    def release(self, key: ActivityKey) -> Step:
        """Let one waiting activity run."""
        blocked = self._blocked.pop(key)
        blocked.released.set()
        return blocked.step

    def dismiss_all(self) -> None:
        """End every waiting activity without running it, so that later trials get its slot."""
        while self._blocked:
            _, blocked = self._blocked.popitem()
            blocked.dismissed = True
            blocked.released.set()

    async def wait_for_release(self, key: ActivityKey, step: Step) -> None:
        """Block the calling activity until it is released. If it is dismissed, end it instead."""
        info = activity.info()
        blocked = self._blocked[key] = BlockedActivity(step)
        self._arrival.set()
        interval = info.heartbeat_timeout.total_seconds() / 4 if info.heartbeat_timeout else None
        released = asyncio.ensure_future(blocked.released.wait())
        try:
            while not (await asyncio.wait([released], timeout=interval))[0]:
                activity.heartbeat(*info.heartbeat_details)
        finally:
            released.cancel()
            if self._blocked.get(key) is blocked:
                del self._blocked[key]
        if blocked.dismissed:
            # The activity's workflow has closed, so the server would refuse any outcome. This ends
            # the activity without reporting one.
            activity.raise_complete_async()


class _GateInbound(ActivityInboundInterceptor):
    """Sends one activity through the gate."""

    def __init__(self, next: ActivityInboundInterceptor, gate: Gate) -> None:
        super().__init__(next)
        self._gate = gate

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        # A local activity keeps its workflow task open, so nothing could overtake it.
        if not info.is_local and info.workflow_run_id:
            caller = wire.header(input.headers, THREAD_HEADER, Caller)
            thread = ThreadInfo.at(caller.path, caller.name) if caller else ENTRYPOINT
            arguments = ", ".join(map(reprlib.repr, input.args))
            step = Step(info.activity_type, arguments, thread, info.attempt)
            await self._gate.wait_for_release((info.workflow_run_id, info.activity_id), step)
        return await super().execute_activity(input)

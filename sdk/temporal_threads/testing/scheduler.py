"""Running a test's activities one at a time, in an order that depends only on a seed."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

from temporalio.client import WorkflowHistory

from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.testing.gate import ActivityKey, BlockedActivity, Gate, Step
from temporal_threads.testing.outstanding_work import EventKey, OutstandingWork

_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.1
# How long to wait for an activity to reach the gate, or for a message to reach its workflow. There
# has to be a limit, because on a task queue with no worker neither ever arrives.
_DELIVERY_SECONDS = 10


class Scheduler:
    """Decides the order of the activities in one trial.

    Every activity waits at the gate. Once nothing else can happen, the scheduler releases one of
    them, so the choice is always among the same activities, however fast the machine is. It waits
    up to ``patience`` seconds for that activity to finish before it releases another.
    """

    def __init__(
        self,
        fetch_histories: Callable[[], Awaitable[Mapping[RunKey, WorkflowHistory]]],
        gate: Gate,
        seed: int,
        patience: float,
    ) -> None:
        self.order: list[Step] = []
        """The activities that have been released so far."""
        self._fetch_histories = fetch_histories
        self._gate = gate
        self._random = random.Random(seed)
        self._patience = patience
        self._starts_in_progress = 0
        self._priorities: dict[BlockedActivity, float] = {}
        self._deadlines: dict[EventKey, float] = {}

    @contextmanager
    def starting_workflow(self) -> Iterator[None]:
        """Release nothing during the block, so that the new workflow is part of the next choice."""
        self._starts_in_progress += 1
        try:
            yield
        finally:
            self._starts_in_progress -= 1

    async def run(self) -> None:
        """Release activities one at a time, until cancelled."""
        gate = self._gate
        while True:
            gate.forget_arrivals()
            # There may be no candidate even if activities wait, because their runs have closed.
            candidates = await self._wait_until_idle() if gate.blocked else {}
            if not candidates:
                await gate.wait_for_arrival()
                continue
            chosen = max(candidates, key=self._priority)
            self._deadlines[candidates[chosen]] = time.monotonic() + self._patience
            self.order.append(gate.release(chosen))

    def close(self) -> None:
        """End the activities that the trial has left at the gate."""
        self._gate.dismiss_all()

    def _priority(self, key: ActivityKey) -> float:
        """Draw an activity's priority the first time that it is a candidate, and then keep it.

        An activity with a low priority can thus be overtaken by any number of later ones. A new
        draw at each step would make that all but impossible.
        """
        blocked = self._gate.blocked[key]
        if blocked not in self._priorities:
            self._priorities[blocked] = self._random.random()
        return self._priorities[blocked]

    async def _wait_until_idle(self) -> dict[ActivityKey, EventKey]:
        """Wait until only blocked activities could advance a workflow, and return them.

        Their order is the same in every trial that has reached this state.
        """
        pause, previous_lengths = _FIRST_POLL_SECONDS, None
        timers: set[EventKey] | None = None
        while True:
            histories = await self._fetch_histories()
            work = OutstandingWork(histories, self._gate.blocked)
            busy = (
                self._starts_in_progress
                or work.has_workflow_task
                or self._any_worth_waiting_for(work.in_flight)
            )
            if not busy and timers is None:
                # Only the short timers that exist now are waited for. Otherwise a workflow that
                # polls with a timer would never be idle.
                timers = work.short_timers
            if busy or (timers and timers & work.short_timers):
                previous_lengths = None
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
                continue
            # The histories were not all read at one instant. If none has grown between two
            # readings, then they do show one instant.
            lengths = {run: len(history.events) for run, history in histories.items()}
            if lengths == previous_lengths:
                return _in_stable_order(work.blocked, histories)
            previous_lengths = lengths

    def _any_worth_waiting_for(self, in_flight: set[EventKey]) -> bool:
        """Give each newcomer in ``in_flight`` a deadline, and return whether any has time left."""
        now = time.monotonic()
        default = now + max(self._patience, _DELIVERY_SECONDS)
        # The deadlines of finished work are dropped, because a child workflow is in flight twice
        # under the same key: when it starts, and again when it ends.
        self._deadlines = {each: self._deadlines.get(each, default) for each in in_flight}
        return any(now < deadline for deadline in self._deadlines.values())


def _in_stable_order(
    blocked: Mapping[ActivityKey, EventKey], histories: Mapping[RunKey, WorkflowHistory]
) -> dict[ActivityKey, EventKey]:
    def position(key: ActivityKey) -> tuple[int, ...]:
        run, event_id = blocked[key]
        return (*_ancestry(run, histories), event_id)

    return {key: blocked[key] for key in sorted(blocked, key=position)}


def _ancestry(run: RunKey, histories: Mapping[RunKey, WorkflowHistory]) -> tuple[int, ...]:
    """Return the start time of the run's root, and the event IDs that lead from there to the run.

    Nothing simpler sorts runs repeatably: their IDs are random, and siblings start in any order.
    """
    start = events.start_of(histories[run])
    parent = start.parent_workflow_execution.workflow_id, start.parent_workflow_execution.run_id
    if parent in histories:
        return (*_ancestry(parent, histories), start.parent_initiated_event_id)
    return (histories[run].events[0].event_time.ToNanoseconds(),)

"""The few single items that run first, to show how fast items are and how large their results."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from temporal_threads.fanout.workflow.batching import SLICE_SECONDS, record_speed
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import FanOutState
from temporal_threads.runtime.run import Run

_WARM_UP_ACTIVITIES = 4
_WARM_UP_SECONDS = 0.25
# A history can hold the results of this many items, however large they are.
_MAX_ITEMS_WITHOUT_WARM_UP = 24


class WarmUp:
    """The phase at the start of a fan-out in which only a few activities may start.

    It ends when those activities have ended, or after a quarter of a second, so that slow items do
    not hold up the rest. ``count_running`` gives the number of work activities that are running.
    """

    def __init__(
        self, run: Run, state: FanOutState, events: EventQueue, count_running: Callable[[], int]
    ) -> None:
        self._run = run
        self._state = state
        self._events = events
        self._count_running = count_running
        self._starts_left: int | None = None
        """How many more activities may start. It is None outside the warm-up."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def active(self) -> bool:
        return self._starts_left is not None

    def begin_if_useful(self, concurrency: int) -> None:
        """Begin, if the job has results to make room for or batches to size, and is not small."""
        state, job = self._state, self._state.job
        small = state.exhausted and state.loaded <= min(concurrency, _MAX_ITEMS_WITHOUT_WARM_UP)
        sized_by_speed = job.batched and not (job.batch_size or job.per_batch)
        if not small and (job.keep_results or sized_by_speed):
            self._starts_left = _WARM_UP_ACTIVITIES

    def cap(self, free_slots: int) -> int:
        """Give how many of ``free_slots`` may be used now."""
        return free_slots if self._starts_left is None else min(free_slots, self._starts_left)

    def activity_started(self) -> None:
        if self._starts_left is not None:
            self._starts_left -= 1
            self._timer = self._timer or self._run.loop.call_later(
                _WARM_UP_SECONDS, self._events.post, self._end
            )

    def end_if_complete(self) -> None:
        """End the warm-up if all its activities have started and ended."""
        if self._starts_left == 0 and not self._count_running():
            self._end()

    def _end(self) -> None:
        if self._starts_left is not None:
            self._starts_left = None
            running = self._count_running()
            if running and self._state.speed.items:
                # Only the quick items have been measured, which would make batches too large. So
                # count each item that is still running as a slow one.
                record_speed(self._state.speed, running, running * SLICE_SECONDS, 0)

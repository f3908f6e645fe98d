"""Deadlines in workflow time, and the durable timers that keep them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from temporalio import workflow

from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.run import Run

SHORTEST_TIMER_SECONDS = 0.001
"""The server refuses a timer of no length."""


def deadline_after(timeout: Duration | None, name: str = "timeout") -> float | None:
    """Check the argument called ``name``, and give the workflow time at which it runs out."""
    return None if timeout is None else workflow.time() + seconds(timeout, name)


def call_at(run: Run, deadline: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
    """Start a durable timer that calls ``callback`` at ``deadline``."""
    delay = max(round(deadline - workflow.time(), 3), SHORTEST_TIMER_SECONDS)
    return run.loop.call_later(delay, callback)


class Alarm:
    """One timer that serves many deadlines, and belongs to the run rather than to a thread.

    Cancelling and starting timers costs history events, so the alarm is only ever moved earlier.
    It may therefore ring when nothing is due.
    """

    def __init__(self, run: Run, ring: Callable[[], object]) -> None:
        self._run = run
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._at = math.inf

    def ring_by(self, at: float) -> None:
        """Make sure that the alarm rings at workflow time ``at``, or before it."""
        if at < self._at:
            if self._timer is not None:
                self._timer.cancel()
            with outside_threads():
                self._at, self._timer = at, call_at(self._run, at, self._fire)

    def _fire(self) -> None:
        self._at, self._timer = math.inf, None
        self._ring()

"""Spreading the conversion of items and results over several workflow tasks."""

from __future__ import annotations

from temporalio import workflow

from temporal_threads.fanout.sizes import MAX_COST_PER_MESSAGE
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import Alarm
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park


class ConversionThrottle:
    """A limit on how many values all the fan-outs of one run convert in one workflow task.

    Without it, several fan-outs together could trip temporalio's deadlock detector. Call
    ``wait_for_turn`` before converting a message's values, and ``spend`` with their cost.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        # Workflow time stands still during a workflow task, so it identifies the task.
        self._task_time = self._spent = 0
        self._waiting: Notifier = WaitQueue()
        self._alarm = Alarm(run, lambda: self._waiting.wake_all(None))

    async def wait_for_turn(self) -> None:
        """Wait for a workflow task that has not yet spent its allowance."""
        while True:
            now = workflow.time_ns()
            if now != self._task_time:
                self._task_time, self._spent = now, 0
            if self._spent < MAX_COST_PER_MESSAGE:
                return
            self._alarm.ring_by(workflow.time())
            await park(self._run, [(self._waiting, None)])

    def spend(self, cost: int) -> None:
        """Count ``cost``, a sum of ``conversion_cost``, against the current workflow task."""
        self._spent += cost

"""Stopping a busy worker at a moment when no workflow task is on its way to it.

A worker stops by cancelling its polls. A task that the server has just given to one of them is
lost, and its workflow stands still until that task times out, which takes 10 s. If that workflow is
a contended lock or its next holder, every waiter stands still too.

The server sends a workflow no task while it has one open. So a busy worker first keeps its open
tasks from completing, which brings the hand-offs to a halt, and cancels its polls in that lull.
"""

from __future__ import annotations

import asyncio

from temporalio.worker import Worker

from temporal_threads.compat.shutdown import WorkerPolls
from temporal_threads.runtime.traffic import SignalTraffic

# This is longer than a signal and its workflow task take on a server that paces its queues.
_LULL_SECONDS = 0.25
_MAX_WAIT_SECONDS = 1.0
# The server has to see that the polls are gone before the held tasks cause new ones.
_CANCEL_SECONDS = 0.1


class QuietStop:
    """Delays the shutdown of one worker by about a second at most, and only if it is busy."""

    def __init__(self, worker: Worker, traffic: SignalTraffic) -> None:
        self._loop = asyncio.get_running_loop()
        self._traffic = traffic
        self._polls = WorkerPolls(worker)
        self._released = asyncio.Event()
        self._last_task_at = self._latest = 0.0

    def install(self) -> None:
        self._polls.instead_of_cancelling(self._begin)

    def _begin(self) -> None:
        if not self._traffic.is_heavy():
            self._polls.cancel()
            return
        self._last_task_at = self._loop.time()
        self._latest = self._last_task_at + _MAX_WAIT_SECONDS
        self._polls.before_each_completion(self._hold)
        self._cancel_in_a_lull()

    async def _hold(self) -> None:
        self._last_task_at = self._loop.time()
        await self._released.wait()

    def _cancel_in_a_lull(self) -> None:
        # This uses timers, because a task could be cancelled and leave the worker running for ever.
        due = min(self._last_task_at + _LULL_SECONDS, self._latest)
        if self._loop.time() < due:
            self._loop.call_at(due, self._cancel_in_a_lull)
            return
        self._loop.call_later(_CANCEL_SECONDS, self._released.set)
        self._polls.cancel()

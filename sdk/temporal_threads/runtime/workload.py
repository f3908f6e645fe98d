"""Spreading the work of many threads over workflow tasks.

temporalio fails a workflow task whose code runs for two seconds, and every retry fails in the same
way. Workflow code cannot read a real clock, so the library estimates what its own calls cost. The
unit is what starting a thread costs, which is about 35 microseconds.
"""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.errors import LimitError
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS

THREAD_COST = 1
COMMAND_COST = 5
"""Asking for an activity, a child workflow or a signal."""
CHANNEL_ASK_COST = 8
"""A send or a receive across workflows, on either side."""
_VALUES_PER_UNIT = 8
# temporalio reads a dataclass's annotations again for each instance.
_OBJECTS_PER_UNIT = 2


def conversion_cost(payload: Payload) -> int:
    """Estimate the cost of converting ``payload``, which goes by its values and not its bytes."""
    values, objects = payload.data.count(b","), payload.data.count(b"{")
    return 1 + values // _VALUES_PER_UNIT + objects // _OBJECTS_PER_UNIT


class Workload:
    """Counts the work in the current workflow task, and gives threads a rest when it is enough.

    During a rest, spawned threads are not resumed. It ends with a timer, in the next task.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tuning = run.settings.tuning
        self._task = -1
        self._work = self._threads = self._local_activities = 0

    def add(self, cost: int) -> None:
        """Count work that has been done, or is about to be."""
        # Replay repeats no query or validator, so their work must not decide anything.
        if workflow.unsafe.is_read_only():
            return
        run = self._run
        self._note_task()
        self._work += cost
        if (
            self._work > self._tuning.work_per_task
            and not run.pauses.resting
            and ReplayGate.LIMITS.is_open()
        ):
            run.pauses.begin_rest()
            with outside_threads():
                run.loop.call_later(SHORTEST_TIMER_SECONDS, self._end_rest)

    async def wait_for_rest_to_end(self) -> None:
        """Let a call that costs much, and may never suspend, take part in a rest."""
        while self._run.pauses.resting:
            if not self._run.alive():
                raise asyncio.CancelledError
            await self._run.pauses.next_change()

    def admit_threads(self, count: int) -> None:
        """Count ``count`` new threads, or raise ``LimitError`` if one task cannot make so many."""
        self._note_task()
        most = self._tuning.threads_per_task
        if self._threads + count > most and ReplayGate.LIMITS.is_open():
            raise LimitError(
                f"one workflow task can spawn {most:,} threads, and this would make "
                f"{self._threads + count:,} or more: use for_each, have fewer threads take items "
                "from a Channel, or sleep between groups of spawns",
                limit="threads_per_task",
            )
        self._threads += count

    def follow_local_activity(self, handle: asyncio.Future[Any]) -> None:
        """Count from the end of this local activity, and ignore workflow tasks until then.

        A long one makes temporalio start new workflow tasks, which a replay merges into one.
        """
        self._local_activities += 1
        handle.add_done_callback(self._local_activity_ended)

    def _local_activity_ended(self, _: object) -> None:
        self._local_activities -= 1
        self._start_counting()

    def _end_rest(self) -> None:
        self._start_counting()
        self._run.pauses.end_rest()

    def _note_task(self) -> None:
        if not self._local_activities and self._run.info.get_current_history_length() != self._task:
            self._start_counting()

    def _start_counting(self) -> None:
        self._task = self._run.info.get_current_history_length()
        self._work = self._threads = 0

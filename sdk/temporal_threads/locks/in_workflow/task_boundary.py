"""Keeping a replay from merging the task that sends a lock message with the task after it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks.delivery.messages import DELIVER_ACTIVITY
from temporal_threads.locks.protocol import encode
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import Alarm

T = TypeVar("T")


class TaskBoundary:
    """Makes sure that a task which starts one of the locks' local activities is replayed apart.

    Merged with the next task, it could meet the answer to a message before it has sent that
    message: see ``compat.task_merging``. A command in the task or in the one before it prevents
    that. This class hears of the locks' timers and signals, and adds a marker if none is so recent.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._commanded_at: int | None = None
        """The history's length in the latest task that is known to have sent a command."""

    def keep(self, gate_is_open: Callable[[], bool] = ReplayGate.TASK_BOUNDARY.is_open) -> None:
        """Keep this task apart from the next. Call this after setting any alarm for the message."""
        if compat.task_may_be_merged(self._commanded_at) and gate_is_open():
            with outside_threads():
                compat.record_marker(DELIVER_ACTIVITY, encode(Deliveries()))
            self.note_command()

    def note_command(self) -> None:
        """Note that this task has sent a command."""
        self._commanded_at = workflow.info().get_current_history_length()

    async def follow_signal(self, sending: Awaitable[T]) -> T:
        """Await the sending of a signal, and then note its command.

        Pacing may have moved the command to a later task. The present task is then too far from
        the one that is noted for the note to count.
        """
        began_at = workflow.info().get_current_history_length()
        outcome = await sending
        self._commanded_at = max(self._commanded_at or 0, began_at)
        return outcome


class NotedAlarm(Alarm):
    """An alarm that tells the run's ``TaskBoundary`` of each timer that it starts."""

    def ring_by(self, at: float) -> None:
        if at < self._at:
            self._run.part(TaskBoundary).note_command()
        super().ring_by(at)

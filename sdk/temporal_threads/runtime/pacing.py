"""Making commands wait their turn, so that the server never has too many of them at once.

The server limits how many activities, children and signals a run may have pending, and how large
one workflow task's commands may be. Past either limit it refuses the task for ever.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporal_threads.runtime import shares
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS
from temporal_threads.runtime.waiting import WaitQueue, park

# This many keep an activation far inside the two seconds that temporalio allows it.
_COMMANDS_PER_TASK = 500
# A command is about this much larger than its arguments.
_COMMAND_OVERHEAD_BYTES = 500


class Pacing:
    """One run's three command queues, and the room in the current workflow task that they share."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.activities = CommandQueue(run, self)
        self.children = CommandQueue(run, self)
        self.signals = CommandQueue(run, self)
        self._task = -1
        self._task_bytes = 0
        self._task_commands = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def bytes_in_this_task(self) -> int:
        """The size of the commands that have been sent, but are not in the history yet."""
        return self._task_bytes if self._current_task() == self._task else 0

    def add_to_this_task(self, size: int) -> bool:
        """Count a command with ``size`` bytes of arguments, or say that it has to wait."""
        if (task := self._current_task()) != self._task:
            self._task, self._task_bytes, self._task_commands = task, 0, 0
        size += _COMMAND_OVERHEAD_BYTES
        most_bytes = self._run.settings.limits.task_bytes * shares.COMMAND_BYTES_PER_TASK
        if self._task_commands and (
            self._task_commands >= _COMMANDS_PER_TASK or self._task_bytes + size > most_bytes
        ):
            return False
        self._task_bytes += size
        self._task_commands += 1
        return True

    def retry_in_next_task(self) -> None:
        """Cause another workflow task, and let the queues go on in it."""
        if self._timer is None:
            with outside_threads():
                self._timer = self._run.loop.call_later(SHORTEST_TIMER_SECONDS, self._admit_all)

    def _admit_all(self) -> None:
        self._timer = None
        for queue in (self.signals, self.children, self.activities):
            queue.admit_waiters()

    def _current_task(self) -> int:
        # The history's length tells tasks apart. The time would not, as a local activity moves it
        # within a task. A replay sees another length only in a task that sent no command.
        return self._run.info.get_current_history_length()


class CommandQueue:
    """Counts the pending commands of one kind, and admits those that wait, in arrival order.

    Every successful ``enter``, in any of its three forms, must be matched by one ``leave``.
    """

    def __init__(self, run: Run, pacing: Pacing) -> None:
        self._run = run
        self._pacing = pacing
        self._waiting: WaitQueue[int, None] = WaitQueue()
        self._admitting_soon = False
        self._pending = 0

    @property
    def pending(self) -> int:
        return self._pending

    def enter_unpaced(self) -> None:
        """Count a command that goes out at once, because its run has not used the library."""
        self._pending += 1

    def try_enter(self, size: int) -> bool:
        """Count a command with ``size`` bytes of arguments, if it may go out now."""
        if self._waiting or self._is_full() or not self._pacing.add_to_this_task(size):
            return False
        self._pending += 1
        return True

    async def enter(self, size: int) -> None:
        """Wait until a command with ``size`` bytes of arguments may go out, and count it."""
        if not self.try_enter(size):
            # The waiters ahead may all have been cancelled, and then no leave() would admit us.
            if not self._admitting_soon:
                self._admitting_soon = True
                self._run.loop.call_soon(self._admit_soon)
            await park(self._run, [(self._waiting, size)])

    def leave(self, _: object = None) -> None:
        """Note that a command is no longer pending. This can be a future's done callback."""
        self._pending -= 1
        if self._waiting and self._run.alive():
            self.admit_waiters()

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Wrap the code between entering and sending the command, in case it raises."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def admit_waiters(self) -> None:
        while not self._is_full() and (waiter := self._waiting.first()):
            if not self._pacing.add_to_this_task(waiter[1]):
                self._pacing.retry_in_next_task()
                return
            self._pending += 1
            self._waiting.wake_one(None)

    def _admit_soon(self) -> None:
        self._admitting_soon = False
        self.admit_waiters()

    def _is_full(self) -> bool:
        return self._pending >= self._run.settings.limits.pending


class OperationSlots:
    """Counts a run's open Nexus operations, and has those past the limit wait in arrival order."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._free = run.settings.limits.nexus_operations
        self._waiting: WaitQueue[None, None] = WaitQueue()

    def take_unpaced(self) -> None:
        self._free -= 1

    async def take(self) -> None:
        if self._free <= 0 and ReplayGate.LIMITS.is_open():
            await park(self._run, [(self._waiting, None)])
        else:
            self._free -= 1

    def give_back(self, _: object = None) -> None:
        """Free a slot, or pass it on to the first waiter. This can be a done callback."""
        if self._free < 0 or not self._run.alive() or not self._waiting.wake_one(None):
            self._free += 1

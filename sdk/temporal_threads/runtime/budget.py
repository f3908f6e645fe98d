"""Keeping one run under the server's limits.

Past most of them the server refuses the workflow task for ever, or terminates the run, and
workflow code sees nothing. So commands wait their turn here, and what can never fit is refused.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.errors import LimitError
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import WaitQueue, park

# Keeps an activation far inside the two seconds that temporalio allows.
_COMMANDS_PER_TASK = 500
# What a command adds to its arguments.
_COMMAND_BYTES = 500
# A codec may grow a payload, by a third if it uses base64.
_PAYLOAD_SHARE = 0.74
# New work stops at the first share of the history, and the clean-up that follows at the second.
# The rest is for failing in good order.
_HISTORY_SHARE = 0.95
_CLEAN_UP_SHARE = 0.98

CHILD_EVENTS = 9
"""The most events that a child workflow adds to its parent: three, and two workflow tasks."""
ACTIVITY_EVENTS = 6
"""The same for an activity: three, and one workflow task."""
SIGNAL_EVENTS = 5
"""The same for a signal: two, and one workflow task."""
END_EVENTS = 4
"""What is still to come of a child workflow that has started: its end, and a workflow task."""


def size_of(values: Iterable[RawValue]) -> int:
    return sum(value.payload.ByteSize() for value in values)


class Lane:
    """The commands of one kind that are open, and those that wait, in order."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._waiting = WaitQueue()
        self._admitting_soon = False
        self.open = 0

    def try_enter(self, size: int) -> bool:
        if self._waiting or self.open >= self._budget.limits.pending:
            return False
        if not self._budget.spend(size):
            return False
        self.open += 1
        return True

    async def enter(self, size: int) -> None:
        """Wait until a command with ``size`` bytes of arguments may be sent."""
        if not self.try_enter(size):
            run = self._budget.run
            # Whoever is ahead may have been cancelled, and then nothing else would admit us.
            if not self._admitting_soon:
                self._admitting_soon = True
                run.loop.call_soon(self._admit_now)
            await park(run, [(self._waiting, size)])

    def _admit_now(self) -> None:
        self._admitting_soon = False
        self.admit()

    def leave(self, _: object = None) -> None:
        self.open -= 1
        if self._waiting and self._budget.run.alive():
            self.admit()

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Goes round what follows ``enter``, until the command is out."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def admit(self) -> None:
        while self._waiting and self.open < self._budget.limits.pending:
            future, (_, size) = next(iter(self._waiting.items()))
            if not future.done():
                if not self._budget.spend(size):
                    self._budget.retry_in_next_task()
                    return
                self.open += 1
                future.set_result(None)
            del self._waiting[future]


class Budget:
    """One run's share of each limit."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.limits = run.settings.limits
        self.activities = Lane(self)
        self.children = Lane(self)
        self.signals = Lane(self)
        self.promised_events = 0
        """History that work already accepted may still need."""
        self.promised_bytes = 0
        self.max_payload = int(self.limits.payload_bytes * _PAYLOAD_SHARE)
        self.work_share = _HISTORY_SHARE
        """How much of the history an activity that is asked for now may reach into."""
        self._task = -1
        self._task_bytes = 0
        self._task_commands = 0
        self._timer: asyncio.TimerHandle | None = None

    def spend(self, size: int) -> bool:
        """Count a command against this workflow task, unless it has to wait for the next."""
        # Not the time, which a local activity moves within a task. A replay sees another length
        # only in a task that sent no command, and so spent nothing.
        task = self.run.info.get_current_history_length()
        if task != self._task:
            self._task, self._task_bytes, self._task_commands = task, 0, 0
        size += _COMMAND_BYTES
        if self._task_commands and (
            self._task_commands >= _COMMANDS_PER_TASK
            or self._task_bytes + size > self.limits.task_bytes // 2
        ):
            return False
        self._task_bytes += size
        self._task_commands += 1
        return True

    def retry_in_next_task(self) -> None:
        if self._timer is None:
            self._timer = self.run.loop.call_later(0.001, self._next_task)

    def _next_task(self) -> None:
        self._timer = None
        for lane in (self.signals, self.children, self.activities):
            lane.admit()

    def check_payload(self, size: int, what: str) -> None:
        if size > self.max_payload:
            raise LimitError(
                f"{what} would take {size:,} bytes, and a payload may have {self.max_payload:,} "
                "before the codec: keep the data in a store and pass its key",
                limit="payload_bytes",
            )

    def check_arguments(self, size: int, what: str) -> None:
        """For temporalio's own calls, which are refused only where the server would refuse."""
        if size > self.limits.payload_bytes:
            raise LimitError(
                f"the arguments of {what} take {size:,} bytes, and the server accepts "
                f"{self.limits.payload_bytes:,}: keep the data in a store and pass its key, or "
                "raise Limits.payload_bytes if your codec makes it smaller",
                limit="payload_bytes",
            )

    def check_history(
        self, what: str, events: int = 0, size: int = 0, *, share: float = _HISTORY_SHARE
    ) -> None:
        """Raise ``LimitError`` unless the history can take this on top of what is promised."""
        self._check_room(what, events + self.promised_events, size + self.promised_bytes, share)

    def check_last_resort(self, what: str, events: int, size: int) -> None:
        """The same for a command that may itself be promised, or be part of a clean-up."""
        self._check_room(what, events, size, _CLEAN_UP_SHARE)

    def _check_room(self, what: str, events: int, size: int, share: float) -> None:
        info = self.run.info
        events += info.get_current_history_length()
        size += info.get_current_history_size()
        if info.get_current_history_length() == self._task:
            size += self._task_bytes
        for limit, needed, most in (
            ("history_events", events, self.limits.history_events),
            ("history_bytes", size, self.limits.history_bytes),
        ):
            if needed > most * share:
                if share == _HISTORY_SHARE and not workflow.unsafe.is_read_only():
                    self.work_share = _CLEAN_UP_SHARE
                raise LimitError(
                    f"{what} could take the history of workflow {info.workflow_id!r} past its "
                    f"limit of {most:,} {limit.removeprefix('history_')}: spread the work over "
                    "child workflows, use for_each, or continue as new",
                    limit=limit,
                )


def measure(args: Iterable[Any]) -> int:
    """The size that arguments will have as payloads."""
    return sum(payload.ByteSize() for payload in workflow.payload_converter().to_payloads([*args]))

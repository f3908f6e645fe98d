"""What operators have done to a thread, and what it waits for them to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Protocol

from temporalio.common import RawValue

from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Notifier, WaitQueue
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.operator_waits import OperatorWaits, WaitingThread

OperatorWait = Literal["pause", "rescue"]


class Verdict(StrEnum):
    """What an operator decides for a failed thread. The values are those that a timeline shows."""

    RETRY = "retried"
    SKIP = "skipped"
    FAIL = "failed"


class Rescue:
    """One failure that waits for an operator."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.decided: Notifier = WaitQueue()
        self.verdict: Verdict | None = None
        self.result: Any = None
        """What the operator gave with a skip."""


class LatestStart(NamedTuple):
    """What a thread had when it last continued as new."""

    args: Sequence[object]
    cells: Mapping[str, Cell] = {}
    """Copies of its carried variables, if it runs in its parent's workflow."""
    memo: Mapping[str, RawValue] = {}
    """Its carried state, if it runs as a child workflow."""


class SteeredThread(WaitingThread, Protocol):
    """What ``Steering`` needs of its thread, which is a ``ThreadNode``."""

    run: Run

    def note_operator_wait(self, kind: OperatorWait, outcome: str | None) -> None: ...


class Steering:
    """One thread's dealings with operators. Most threads have none, and never get one of these."""

    def __init__(self, thread: SteeredThread) -> None:
        self._thread = thread
        self.code: Callable[..., object] | None = None
        """The function of a thread that has a failure handler. It says what type a result has."""
        self.paused = False
        self.rescue: Rescue | None = None
        self.retry_is_due = False
        self.latest_start: LatestStart | None = None
        """Where a retry begins, or None if it begins as the spawn did."""
        self.retries = 0
        self._child_waits = False
        self.changes = 0
        """This rises with each change, so that a command meant for an earlier state is refused."""

    def pause(self) -> None:
        self.paused = True
        self._note("pause", None)

    def end_pause(self, outcome: str) -> None:
        if self.paused:
            self.paused = False
            self._note("pause", outcome)

    def begin_rescue(self, rescue: Rescue) -> None:
        self.rescue = rescue
        self._note("rescue", None)

    def end_rescue(self, verdict: Verdict | None, result: object = None) -> None:
        """Wake the failed thread with a verdict. None means that it has stopped waiting."""
        rescue, self.rescue = self.rescue, None
        assert rescue is not None
        rescue.verdict, rescue.result = verdict, result
        self.retry_is_due = verdict is Verdict.RETRY
        self._note("rescue", verdict or "cancelled")
        rescue.decided.wake_all(None)

    def set_child_waits(self, waits: bool) -> None:
        """Note whether some thread in this one's child workflow waits for an operator."""
        self._child_waits = waits
        self._publish()

    def _note(self, kind: OperatorWait, outcome: str | None) -> None:
        self.changes += 1
        self._thread.note_operator_wait(kind, outcome)
        self._publish()

    def _publish(self) -> None:
        waiting = self.paused or self.rescue is not None or self._child_waits
        self._thread.run.part(OperatorWaits).set_waiting(self._thread, waiting)

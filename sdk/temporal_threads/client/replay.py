"""Replaying histories, and finding the event at which code and history part."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, WorkflowReplayResult
from temporalio.workflow import NondeterminismError

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.compat import task_logs

# The core reports a failure as a dump of nested Rust structures.
_CORE_MESSAGE = re.compile(r'message: ("(?:[^"\\]|\\.)*")')
_MACHINERY = ("temporalio", "temporal_threads")
_CORE_PREFIX = re.compile(r"^\[TMPRL1100\] Nondeterminism error: ")


@dataclass(frozen=True)
class Divergence:
    """The first event of a history that the code cannot account for."""

    history: WorkflowHistory
    event: HistoryEvent
    reason: str
    error: BaseException | None
    """What the code raised, if it did not merely send other commands."""

    def __str__(self) -> str:
        return f"at event {self.event.event_id}, {events.describe(self.event)}: {self.reason}"


class ReplayFailed(AssertionError):
    """The code does not reproduce a history that the test made."""

    def __init__(self, divergences: Sequence[Divergence]) -> None:
        super().__init__(
            "\n".join(
                f"workflow {each.history.workflow_id!r} ({events.workflow_type(each.history)}) "
                f"does not replay {each}"
                for each in divergences
            )
        )
        self.divergences = list(divergences)


def has_progress(history: WorkflowHistory) -> bool:
    """Whether a workflow task has completed. If not, there is nothing to replay."""
    return bool(_committed(history))


class Replay:
    """One replayer, for any number of histories in turn."""

    def __init__(
        self, workflows: Sequence[type], feed: _Feed, results: AsyncIterator[WorkflowReplayResult]
    ) -> None:
        self._types = set(map(compat.workflow_type, workflows))
        self._feed = feed
        self._results = results

    @classmethod
    @asynccontextmanager
    async def open(cls, **options: Any) -> AsyncIterator[Self]:
        """Takes a ``Replayer``'s options."""
        feed = _Feed()
        with ThreadPoolExecutor(2) as executor, task_logs.owned_by(feed):
            replayer = Replayer(workflow_task_executor=executor, **options)
            async with replayer.workflow_replay_iterator(feed) as results:
                yield cls(replayer.config(active_config=True)["workflows"], feed, results)

    def knows(self, workflow_type: str) -> bool:
        return workflow_type in self._types or None in self._types

    async def divergence(self, history: WorkflowHistory) -> Divergence | None:
        """None if the code reproduces every workflow task that completed."""
        committed = _committed(history)
        if not committed or not (error := await self._failure(history.workflow_id, committed)):
            return None
        # Few of the core's messages name an event. The shortest prefix that fails does.
        good, bad = _first_completed(committed), len(committed)
        while bad - good > 1:
            middle = (good + bad) // 2
            if found := await self._failure(history.workflow_id, committed[:middle]):
                bad, error = middle, found
            else:
                good = middle
        return _divergence(history, committed[bad - 1], error)

    async def _failure(
        self, workflow_id: str, prefix: Sequence[HistoryEvent]
    ) -> BaseException | None:
        history = self._feed.next = WorkflowHistory(workflow_id, prefix)
        raised: list[BaseException] = []
        with task_logs.listening(self._feed, _is_replay(history), raised.append, mute=True):
            result = await anext(self._results)
        return result.replay_failure and next(iter(raised), result.replay_failure)


def _divergence(history: WorkflowHistory, event: HistoryEvent, error: BaseException) -> Divergence:
    dump = _CORE_MESSAGE.search(str(error))
    if not isinstance(error, NondeterminismError) and not (dump and type(error) is RuntimeError):
        return Divergence(history, event, f"{type(error).__name__}: {error}", _trimmed(error))
    reason = str(error)
    if dump:
        reason = dump[1]
        with suppress(ValueError):
            reason = json.loads(reason)
    return Divergence(history, event, _CORE_PREFIX.sub("", reason), None)


def _trimmed(error: BaseException) -> BaseException:
    """Without the score of interceptors' frames that lead to the user's first."""
    at = error.__traceback__
    while at and str(at.tb_frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY:
        at = at.tb_next
    return error.with_traceback(at) if at else error


def _is_replay(history: WorkflowHistory) -> task_logs.Matcher:
    run_id = history.run_id
    return lambda run: run["run_id"] == run_id and run["task_queue"].startswith("replay-")


def _committed(history: WorkflowHistory) -> Sequence[HistoryEvent]:
    """Up to the commands of the last completed task. No code has yet answered for the rest."""
    end = len(history.events)
    for index in reversed(range(end)):
        kind = history.events[index].event_type
        if kind == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
            return history.events[:end]
        if kind == EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED:
            end = index
    return ()


def _first_completed(committed: Sequence[HistoryEvent]) -> int:
    """A replayer given no more than this many events runs no code, and may never answer."""
    kinds = [event.event_type for event in committed]
    return kinds.index(EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)


class _Feed(AsyncIterator[WorkflowHistory]):
    """Lets each result decide which history the same replayer gets next."""

    next: WorkflowHistory

    async def __anext__(self) -> WorkflowHistory:
        return self.next

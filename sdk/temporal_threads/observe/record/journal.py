"""What a run remembers for those who watch it. Replay rebuilds it, and all of it is bounded."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError, FailureError

from temporal_threads.observe.user_code import Stack, raised_at
from temporal_threads.proto.observe_pb2 import LockInterval, OperatorInterval
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import AnyThread

RECENT_THREADS = 1_000
FIRST_FAILURES = 100
"""This many failures are kept whatever follows, because the first tend to cause the rest."""
RECENT_INTERVALS = 1_000


class ThreadRecord(NamedTuple):
    """What is shown of a thread. It has no result and no frames, which would keep much alive."""

    path: str
    name: str
    began: float
    ended: float
    spawned: int
    workflow_id: str
    status: str
    failure: tuple[str, str] | None
    """The type and the message of its error."""
    failed_at: Stack
    variables: Mapping[str, Payload]
    retries: int

    @classmethod
    def of(cls, thread: AnyThread) -> ThreadRecord:
        status = thread.status
        error = thread.error if status is ThreadStatus.FAILED else thread.error_to_rescue
        return cls(
            thread.path,
            thread.name,
            thread.began_at,
            thread.ended_at,
            thread.spawned,
            thread.child_workflow_id or "",
            status,
            None if error is None else headline(error),
            () if error is None else raised_at(error),
            {name: cell.shown for name, cell in thread.cells.items()},
            thread.retries,
        )


class PendingWork(NamedTuple):
    """An activity or a child workflow in flight."""

    path: str
    kind: str
    name: str
    workflow_id: str = ""


class Journal:
    """The threads that have ended, the work in flight, and dealings with locks and operators."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.completed = 0
        self.unsuccessful: Counter[str] = Counter()
        self._recent: deque[ThreadRecord] = deque(maxlen=RECENT_THREADS)
        self._first_failures: list[ThreadRecord] = []
        self.work: dict[asyncio.Future[Any], PendingWork] = {}
        self._timers: list[tuple[str, asyncio.TimerHandle]] = []
        self._sweep_at = 16
        self.open_intervals: dict[object, LockInterval] = {}
        self.past_intervals: deque[LockInterval] = deque(maxlen=RECENT_INTERVALS)
        self.intervals_ended = 0
        self.open_operator_waits: dict[tuple[str, str], OperatorInterval] = {}
        self.past_operator_waits: deque[OperatorInterval] = deque(maxlen=RECENT_INTERVALS)
        self.operator_waits_begun = 0

    def thread_ended(self, thread: AnyThread) -> None:
        if thread.parent is None:
            # This is the top thread, which snapshots read directly, or a handler that never
            # joined the tree.
            return
        record = ThreadRecord.of(thread)
        if thread.error is None:
            self.completed += 1
        else:
            self.unsuccessful[record.status] += 1
        if record.failure and len(self._first_failures) < FIRST_FAILURES:
            self._first_failures.append(record)
        else:
            self._recent.append(record._replace(variables={}) if record.variables else record)

    def ended_threads(self) -> Iterator[ThreadRecord]:
        yield from self._first_failures
        yield from self._recent

    def work_began(self, handle: asyncio.Future[Any], work: PendingWork) -> None:
        self.work[handle] = work
        handle.add_done_callback(self.work.pop)

    def timer_began(self, path: str, timer: asyncio.TimerHandle) -> None:
        # A timer tells nobody of its end, so those that are over are swept out now and then.
        if len(self._timers) >= self._sweep_at:
            self._timers = self.timers()
            self._sweep_at = 2 * len(self._timers) + 16
        self._timers.append((path, timer))

    def timers(self) -> list[tuple[str, asyncio.TimerHandle]]:
        """Give the timers that are still running, each with the path of its thread."""
        now = self._run.loop.time()
        return [(path, t) for path, t in self._timers if t.when() > now and not t.cancelled()]

    def interval_began(self, key: object, thread: AnyThread, lock_id: str, token: int = 0) -> None:
        self.open_intervals[key] = LockInterval(
            lock_id=lock_id,
            path=thread.path,
            name=clip(thread.name),
            began=self._run.loop.time(),
            token=token,
        )

    def interval_ended(self, key: object, outcome: str) -> LockInterval:
        interval = self.open_intervals.pop(key)
        interval.ended, interval.outcome = self._run.loop.time(), outcome
        self.past_intervals.append(interval)
        self.intervals_ended += 1
        return interval

    def operator_wait_began(self, thread: AnyThread, kind: str) -> None:
        interval = self.open_operator_waits[thread.path, kind] = OperatorInterval(
            path=thread.path, name=clip(thread.name), kind=kind, began=self._run.loop.time()
        )
        if (error := thread.error_to_rescue) is not None:
            interval.failure.type, interval.failure.message = headline(error)
        self.operator_waits_begun += 1

    def operator_wait_ended(self, thread: AnyThread, kind: str, outcome: str) -> None:
        interval = self.open_operator_waits.pop((thread.path, kind))
        interval.ended, interval.outcome = self._run.loop.time(), outcome
        self.past_operator_waits.append(interval)


def headline(error: BaseException) -> tuple[str, str]:
    """Give the type and message of an error, looking through wrappers such as ``ActivityError``."""
    while (
        isinstance(error, FailureError)
        and not isinstance(error, ApplicationError)
        and error.cause is not None
    ):
        error = error.cause
    kind = error.type if isinstance(error, ApplicationError) else None
    message = error.message if isinstance(error, FailureError) else str(error)
    return clip(str(kind or type(error).__name__)), clip(str(message), 300)

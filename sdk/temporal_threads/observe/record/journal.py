"""What a run remembers for those who watch it. Replay rebuilds it, and all of it is bounded."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError, FailureError

from temporal_threads.observe.code import Stack, clip, raised_at
from temporal_threads.proto.observe_pb2 import Spell
from temporal_threads.runtime.run import Run
from temporal_threads.threads.scope import NONE_YET
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import ThreadNode

RECENT_THREADS = 1_000
FIRST_FAILURES = 100
"""Kept however many threads end after them, as the first tend to cause the rest."""
RECENT_SPELLS = 1_000


class Record(NamedTuple):
    """A thread without its result or its stack, which would keep much else alive."""

    path: str
    name: str
    began: float
    ended: float
    spawned: int
    workflow_id: str
    status: str = ThreadStatus.COMPLETED.value
    failure: tuple[str, str] | None = None
    failed_at: Stack = ()
    variables: Mapping[str, Payload] = NONE_YET

    @classmethod
    def of(cls, thread: ThreadNode[Any], ended: float = 0) -> Record:
        error = thread.error if thread.status is ThreadStatus.FAILED else None
        return cls(
            thread.path,
            thread.name,
            thread.began,
            ended,
            thread.spawned,
            thread.link.workflow_id if thread.link else "",
            thread.status.value,
            None if error is None else headline(error),
            () if error is None else raised_at(error),
            {name: cell.payload for name, cell in thread.variables.items()} or NONE_YET,
        )


class Work(NamedTuple):
    """An activity or a child workflow in flight."""

    path: str
    kind: str
    name: str
    workflow_id: str = ""


class Journal:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.top_ended = 0.0
        self.completed = 0
        self.unsuccessful: Counter[str] = Counter()
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=RECENT_THREADS)
        self._first_failures: list[Record] = []
        self.work: dict[asyncio.Future[Any], Work] = {}
        self._timers: list[tuple[str, asyncio.TimerHandle]] = []
        self._sweep_at = 16
        self.open_spells: dict[object, Spell] = {}
        self.past_spells: deque[Spell] = deque(maxlen=RECENT_SPELLS)
        self.spells_ended = 0

    def thread_ended(self, thread: ThreadNode[Any]) -> None:
        now = self._run.loop.time()
        if thread.parent is None:
            # Otherwise it is a handler that never became a thread.
            if thread is thread.tree.top:
                self.top_ended = now
        elif thread.error is None:
            self.completed += 1
            child = thread.link.workflow_id if thread.link else ""
            # A Record's first fields. Making a real one would add a twentieth to a thread's cost.
            self._recent.append(
                (thread.known_path, thread.name, thread.began, now, thread.spawned, child)
            )
        else:
            record = Record.of(thread, now)
            self.unsuccessful[record.status] += 1
            if record.failure and len(self._first_failures) < FIRST_FAILURES:
                self._first_failures.append(record)
            else:
                self._recent.append(record._replace(variables=NONE_YET))

    def ended_threads(self) -> Iterator[Record]:
        yield from self._first_failures
        yield from (Record(*fields) for fields in self._recent)

    def work_began(self, handle: asyncio.Future[Any], work: Work) -> None:
        self.work[handle] = work
        handle.add_done_callback(self.work.pop)

    def timer_began(self, path: str, timer: asyncio.TimerHandle) -> None:
        # A timer tells nobody of its end.
        if len(self._timers) >= self._sweep_at:
            self._timers = self.timers()
            self._sweep_at = 2 * len(self._timers) + 16
        self._timers.append((path, timer))

    def timers(self) -> list[tuple[str, asyncio.TimerHandle]]:
        now = self._run.loop.time()
        return [(path, t) for path, t in self._timers if t.when() > now and not t.cancelled()]

    def spell_began(
        self, key: object, thread: ThreadNode[Any], lock_id: str, token: int = 0
    ) -> None:
        self.open_spells[key] = Spell(
            lock_id=lock_id,
            path=thread.path,
            name=clip(thread.name),
            began=self._run.loop.time(),
            token=token,
        )

    def spell_ended(self, key: object, outcome: str) -> Spell:
        spell = self.open_spells.pop(key)
        spell.ended, spell.outcome = self._run.loop.time(), outcome
        self.past_spells.append(spell)
        self.spells_ended += 1
        return spell


def headline(error: BaseException) -> tuple[str, str]:
    """The type and message of an error, looking through wrappers such as ``ActivityError``."""
    while (
        isinstance(error, FailureError)
        and not isinstance(error, ApplicationError)
        and error.cause is not None
    ):
        error = error.cause
    kind = error.type if isinstance(error, ApplicationError) else None
    message = error.message if isinstance(error, FailureError) else str(error)
    return clip(str(kind or type(error).__name__)), clip(str(message), 300)

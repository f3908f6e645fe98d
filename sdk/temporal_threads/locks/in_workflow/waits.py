"""One run's part in finding deadlocks: it says what it waits for, and gives up a request if told.

Only the signal that breaks a deadlock changes what the run does. Everything else here is for a
query, or for the worker's searcher, and runs outside the workflow's code.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.compat.awaits import (
    Awaited,
    Future,
    Task,
    activity_id_of,
    after_workflow_code,
    count_tasks,
)
from temporal_threads.locks import protocol
from temporal_threads.locks.blocking import (
    HeldLease,
    leases_blocked_by,
    may_wait_for_itself,
)
from temporal_threads.locks.in_workflow.attachment import RunLeases
from temporal_threads.locks.in_workflow.request import (
    AnswerKind,
    LockAnswer,
    LockRequest,
    RequestState,
)
from temporal_threads.locks.in_workflow.threads import _wait_until_ended_or_cancelled
from temporal_threads.locks.in_workflow.work import WorkTracker
from temporal_threads.locks.protocol.waits import (
    DEADLOCK,
    REVIEW_QUERY,
    WAITS_QUERY,
    LeaseKey,
    Suspect,
)
from temporal_threads.proto.waits_pb2 import Deadlock, Waits
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.threads.awaits import ThreadAwaits, tasks_of
from temporal_threads.threads.tree import AnyThread, LocalTree

logger = logging.getLogger(__name__)

# Reading what a task awaits takes about 25 microseconds. A run that has more tasks than this is
# reviewed in a query every few seconds while it is busy, and not after each of its workflow tasks.
_MOST_TASKS_TO_REVIEW = 200


class Searcher(Protocol):
    """What a run needs of its worker's ``DeadlockSearcher``."""

    def note(
        self, owner: tuple[str, str], suspects: Mapping[Suspect, float], *, hold_clock: bool
    ) -> None: ...

    def review_later(self, run: tuple[str, str]) -> None: ...


@dataclass(frozen=True)
class Release:
    """Who is to release a lease."""

    task: Task
    handle: object = None
    """As in ``HeldLease``."""
    work: WorkTracker | None = None


@dataclass(frozen=True)
class _EndlessWait:
    """A request without a ``wait_timeout``. For a group, it is the first."""

    request: LockRequest
    thread: AnyThread
    since: float


class _LockAwaits(ThreadAwaits):
    """Also knows how the release of a lease waits for the work under it."""

    def _wait_in(self, frame: FrameType) -> Awaited | None:
        if frame.f_code is _wait_until_ended_or_cancelled.__code__:
            return Awaited(tasks_of(frame.f_locals["threads"]))
        if frame.f_code is WorkTracker.wait.__code__:
            return Awaited(frame.f_locals["self"].handles)
        return super()._wait_in(frame)


class RunWaits:
    """The endless requests of one run, and the tasks that are to release its leases."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waits: dict[Future, _EndlessWait] = {}
        """The keys are the tasks that wait."""
        self._leases: dict[LockRequest, Callable[[], Release | None]] = {}
        self._suspects: frozenset[Suspect] | None = frozenset()
        """What the searcher was last told. After a replay, that is not known."""
        self._unawaited: set[tuple[LeaseKey, Future]] | None = set()
        """The work under each lease that has not blocked it from its start. None after a replay."""
        self._closed_gates = 0
        self._review_is_asked_for = False
        self._deferred_at = 0.0

    def listen(self, searcher: Searcher | None) -> None:
        """Call this as the run is set up. A replayer has no ``searcher``."""
        DEADLOCK.listen(self._give_up)
        workflow.set_query_handler(WAITS_QUERY, self._answer)
        workflow.set_query_handler(REVIEW_QUERY, self._ask_for_review)
        if searcher is not None:
            after_workflow_code(self._run.loop, lambda replayed: self._review(searcher, replayed))

    def note_endless_wait(self, request: LockRequest, thread: AnyThread) -> None:
        """Note that the current task, in ``thread``, is about to wait with no time limit."""
        task = asyncio.current_task()
        assert task is not None
        self._waits[task] = _EndlessWait(request, thread, self._run.loop.time())

    def note_wait_ended(self, task: Task) -> None:
        self._waits.pop(task, None)

    def note_owner(self, request: LockRequest, release: Callable[[], Release | None]) -> None:
        """From now on, ``release`` says who is to release a lease, or None if any code may."""
        if request not in self._leases:
            request.when_closed(lambda: self._leases.pop(request))
        self._leases[request] = release

    def _give_up(self, deadlock: Deadlock) -> None:
        for task, wait in self._waits.items():
            request = wait.request
            is_named = request.message.id == deadlock.request_id
            if is_named and request.state is RequestState.WAITING and self._may_give_up():
                # A paused caller withdraws only when it resumes, but must not be chosen again.
                del self._waits[task]
                request.turn_away(LockAnswer(AnswerKind.DEADLOCK, deadlock=deadlock))
                return

    def _may_give_up(self) -> bool:
        """An older worker ignores the signal, which closes a gate. So the next has a new gate."""
        suffix = f".{self._closed_gates}" if self._closed_gates else ""
        is_open = workflow.patched(ReplayGate.DEADLOCKS.value + suffix)
        self._closed_gates += not is_open
        return is_open

    # What blocks what.

    def _held(self) -> Iterator[tuple[LockRequest, HeldLease, Release]]:
        for request, who in self._leases.items():
            if request.state is RequestState.HELD and (release := who()) is not None:
                lock_id = request.address.lock_id
                key = LeaseKey(request.grant.mutex_id or lock_id, request.grant.token)
                yield request, HeldLease(key, lock_id, release.task, release.handle), release

    def _is_wait(self, future: Future) -> bool:
        if wait := self._waits.get(future):
            return wait.request.state is RequestState.WAITING
        if isinstance(future, workflow.ActivityHandle | workflow.ChildWorkflowHandle):
            return not future.cancelling()
        return False

    def _blocking_end(self, graph: _LockAwaits) -> set[Future]:
        top = tasks_of([self._run.part(LocalTree).top])
        return graph.needed_by(top[0]) if top else set()

    def _answer(self) -> RawValue:
        graph, parent = _LockAwaits(self._run), self._run.info.parent
        blocked = leases_blocked_by(graph, (lease for _, lease, _ in self._held()), self._is_wait)
        blocking_end = self._blocking_end(graph)
        answer = Waits()
        if parent is not None:
            answer.parent_workflow_id, answer.parent_run_id = parent.workflow_id, parent.run_id
        for future in filter(self._is_wait, graph.tasks):
            said = Waits.Wait(may_be_cancelled=graph.may_be_cancelled(future))
            said.blocks_end = future in blocking_end
            for lease in blocked.get(future, ()):
                said.leases.add(lock_id=lease.key.lock_id, token=lease.key.token)
            if wait := self._waits.get(future):
                if said.may_be_cancelled and not (said.leases or said.blocks_end):
                    continue
                said.lock_id, said.request_id = (
                    wait.request.address.lock_id,
                    wait.request.message.id,
                )
                said.thread = wait.thread.path
            elif isinstance(future, workflow.ChildWorkflowHandle):
                said.child_workflow_id = future.id
            else:
                said.activity_id = activity_id_of(future)
            answer.waits.append(said)
        return protocol.encode(answer)

    # Telling the searcher when that changes.

    def _ask_for_review(self) -> RawValue:
        self._review_is_asked_for = True
        return protocol.encode(Waits())

    def _review(self, searcher: Searcher, replayed: bool) -> None:
        is_asked_for, self._review_is_asked_for = self._review_is_asked_for, False
        run = self._run
        if not (self._leases or self._suspects != frozenset() or self._waits_under_ancestor):
            return
        owner, skips_time = (run.info.workflow_id, run.info.run_id), run.settings.skips_time
        if replayed and not is_asked_for:
            self._suspects = self._unawaited = None
            return
        is_large = count_tasks(run.loop) > _MOST_TASKS_TO_REVIEW
        if is_large and (self._leases or self._waits) and not (is_asked_for or skips_time):
            self._unawaited = None
            # Only a workflow task changes anything, and each has a later time.
            if self._deferred_at != (now := run.loop.time()):
                self._deferred_at = now
                searcher.review_later(owner)
            return
        try:
            suspects = self._find_suspects()
            if frozenset(suspects) != self._suspects:
                self._suspects = frozenset(suspects)
                searcher.note(owner, suspects, hold_clock=skips_time)
        except Exception:
            # The workflow itself is sound, so its task must not fail.
            logger.exception("Cannot tell whether workflow %r is in a deadlock", owner[0])

    @property
    def _waits_under_ancestor(self) -> bool:
        return bool(self._waits) and any(each.passive for each in self._run.part(RunLeases).leases)

    def _find_suspects(self) -> dict[Suspect, float]:
        """Give the suspects, each with the seconds until it is worth a search."""
        held = list(self._held())
        if not held and not self._waits_under_ancestor:
            self._unawaited = set()
            return {}
        graph, delay = _LockAwaits(self._run), self._run.settings.tuning.deadlock_search_seconds
        # Finding who else has a lease is slow, and is left to the query unless a request waits.
        leases = (lease if self._waits else lease._replace(handle=None) for _, lease, _ in held)
        blocked = leases_blocked_by(graph, leases, self._is_wait)
        blocking_end = self._blocking_end(graph) if self._waits_under_ancestor else set()
        in_waits = {lease.key: lease for task in self._waits for lease in blocked.get(task, ())}
        suspects = dict.fromkeys(self._suspect_holders(graph, held, blocked), delay)
        for task, wait in self._waits.items():
            evidence: set[object] = {lease.key for lease in blocked.get(task, ())}
            evidence |= {"the end of its run"} if task in blocking_end else set()
            if evidence and self._is_wait(task):
                lock_id, waited = wait.request.address.lock_id, self._run.loop.time() - wait.since
                suspect = Suspect(lock_id, wait.request.message.id, False, frozenset(evidence))
                is_local = may_wait_for_itself(lock_id, in_waits.values())
                suspects[suspect] = 0 if is_local else delay - waited
        return suspects

    def _suspect_holders(
        self,
        graph: _LockAwaits,
        held: list[tuple[LockRequest, HeldLease, Release]],
        blocked: Mapping[Future, list[HeldLease]],
    ) -> Iterator[Suspect]:
        """Give the leases whose owners await work that would not find the deadlock by itself.

        Work under a lease searches when it asks for a lock. That comes too early if the owner
        awaits it only later, and never if it was started outside the lease.
        """
        awaited: dict[LeaseKey, set[Future]] = {lease.key: set() for _, lease, _ in held}
        for future, leases in blocked.items():
            for lease in leases if future not in self._waits else ():
                awaited[lease.key].add(future)
        before, self._unawaited = self._unawaited, set()
        for request, lease, release in held:
            under = set(release.work.handles if release.work else ())
            late = {w for w in under if before is None or (lease.key, w) in before}
            if late:
                late -= {graph.executed_by(lease.owner)}
            late |= under - awaited[lease.key]
            self._unawaited |= {(lease.key, work) for work in late}
            if evidence := awaited[lease.key] - (under - late):
                for lock_id in {lease.key.lock_id, lease.granted_by}:
                    yield Suspect(
                        lock_id, request.message.id, True, frozenset(map(_name, evidence))
                    )


def _name(work: Future) -> str:
    return work.id if isinstance(work, workflow.ChildWorkflowHandle) else activity_id_of(work)

"""Asking for a lease in workflow code, and waiting until it is granted or refused."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from temporalio import workflow

from temporal_threads.errors import (
    DeadlockError,
    LimitError,
    LockError,
    LockLostError,
    ThreadsError,
)
from temporal_threads.locks.in_workflow.attachment import leases_over
from temporal_threads.locks.in_workflow.carrying import LeaseCarrier, check_may_carry
from temporal_threads.locks.in_workflow.lease import WorkflowLease, passes_to_run
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.in_workflow.request import (
    RESET_REASON,
    AnswerKind,
    LockAnswer,
    LockRequest,
)
from temporal_threads.locks.in_workflow.request_group import RequestGroup, with_group_id
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.in_workflow.self_deadlock import SelfDeadlockCheck
from temporal_threads.locks.in_workflow.tenure import current_task
from temporal_threads.locks.in_workflow.waits import RunWaits
from temporal_threads.locks.lease import MAX_STALE_GRANTS, lost, timed_out
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import set_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import (
    RETRY,
    TIMED_OUT,
    wait_deferring_cancel,
    wait_ignoring_cancel,
)
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import (
    AnyThread,
    ThreadScope,
    current_scope,
    owning_scope,
)


async def acquire(
    address: Address, parts: Sequence[Request], wait_timeout: Duration | None
) -> list[WorkflowLease]:
    """Wait for a lease on the terms of each of ``parts``, which are one request or a group's.

    Give none if they have ``only_if_free`` and the lock is taken. A proxy asks for one part of its
    process's group, and also gets none if that whole group has to ask again.
    """
    _leave_ended_handler()
    scope = owning_scope("take a lock")
    if parts[0].carry:
        check_may_carry(scope.thread, address)
    observer = scope.thread.run.part(LeaseObserver)
    waits = [observer.wait_began(scope.thread, address) for _ in parts]
    try:
        leases = await _acquire(scope, address, parts, wait_timeout)
    except BaseException as error:
        for wait_ended in waits:
            wait_ended(error)
        raise
    for index, wait_ended in enumerate(waits):
        wait_ended(leases[index].attachment if leases else None)
    return leases


async def _acquire(
    scope: ThreadScope, address: Address, parts: Sequence[Request], wait_timeout: Duration | None
) -> list[WorkflowLease]:
    """Make requests, one after another, until one is granted in time or is refused."""
    run = scope.thread.run
    table, carrier = run.part(RequestTable), run.part(LeaseCarrier)
    deadline = deadline_after(wait_timeout, "wait_timeout")
    if parts[0].carry and (carried := _claim(scope, address, parts)):
        return carried
    stale_grants, waits, task = 0, run.part(RunWaits), current_task()
    while True:
        checkpoint(run)
        _check_can_ask(scope, address, parts[0])
        requests = [table.ask(address, terms) for terms in with_group_id(parts)]
        group = RequestGroup(run, requests)
        wait = _Wait(group, scope.thread)
        if deadline is None:
            carrier.note_endless_wait(requests[0], scope.thread)
            waits.note_endless_wait(requests[0], scope.thread)
        try:
            answer = await group.next_answer(deadline)
        except asyncio.CancelledError:
            if run.alive():
                await wait_deferring_cancel(run, group.release())
                wait.end()
            raise
        finally:
            carrier.note_wait_ended(requests[0])
            waits.note_wait_ended(task)
        if wait.withdrawn:
            raise asyncio.CancelledError
        if wait.thread is not scope.thread:
            set_place(scope := wait.thread.scope)
        # A grant may have been revoked between the answer and this task's turn to run.
        granted = answer == LockAnswer(AnswerKind.GRANTED) and all(r.is_open for r in requests)
        if granted and all(workflow.time() < request.deadline for request in requests):
            wait.end()
            return [WorkflowLease(request, wait.thread) for request in requests]

        await wait_deferring_cancel(run, group.release())
        wait.end()
        stale_grants += granted
        if stale_grants == MAX_STALE_GRANTS:
            raise LockLostError(
                f"the lease on {address.resource!r} expired before it arrived, {stale_grants} "
                "times in a row: give it a longer unlock_timeout",
                resource=address.resource,
                token=group.telling.grant.token,
            )
        if answer is TIMED_OUT:
            raise timed_out(address.resource)
        if answer is RETRY or answer.kind is AnswerKind.GRANTED:
            if parts[0].group.across_runs:
                return []
            continue
        if answer.kind is AnswerKind.BUSY:
            return []
        raise _error_for(group.telling, answer)


def _claim(scope: ThreadScope, address: Address, parts: Sequence[Request]) -> list[WorkflowLease]:
    """Give the leases that the previous run has carried over for this call, if there are any."""
    run = scope.thread.run
    checkpoint(run)
    for over in leases_over(scope):
        over.raise_if_lost()
    if scope.thread is not scope.thread.tree.top:
        # A thread that starts again gets no new history, and each hand-over adds to this one.
        run.part(Budget).check_room(f"locking {address.resource!r}", shares.LOCK_REQUESTS)
    leases = []
    for parked in run.part(LeaseCarrier).claim(scope.thread, address, parts):
        leases.append(lease := WorkflowLease(parked.request, scope.thread))
        if parked.work_may_be_running:
            lease.attachment.work.note_work_may_be_running()
    return leases


def _leave_ended_handler() -> None:
    """Move a bare task whose handler has returned into the run, so that it can take a lock."""
    scope = current_scope().nearest_open()
    handler = scope.thread
    if scope.closed and handler.error is None and passes_to_run(handler, Ending.RETURNED):
        set_place(handler.tree.top.scope)


class _Wait:
    """Withdraws a request for a bare task that is still waiting when its thread ends."""

    def __init__(self, group: RequestGroup, thread: AnyThread) -> None:
        self._group = group
        self.withdrawn = False
        self._belong_to(thread)

    def end(self) -> None:
        self._scope.remove_finalizer(self)

    def _belong_to(self, thread: AnyThread) -> None:
        self.thread, self._scope = thread, thread.scope
        self._scope.add_finalizer(self, self._finalize)

    async def _finalize(self, ending: Ending) -> bool:
        if passes_to_run(self.thread, ending):
            self._belong_to(self.thread.tree.top)
            return False
        self.withdrawn = True
        return await wait_ignoring_cancel(self.thread.run, self._group.release())


def _error_for(request: LockRequest, answer: LockAnswer) -> ThreadsError:
    """Make the error for an answer that leaves the caller without a lease."""
    resource = request.address.resource
    match answer.kind:
        case AnswerKind.UNUSABLE:
            return LockError(
                f"cannot lock {resource!r}: {answer.reason}", resource=resource, non_retryable=True
            )
        case AnswerKind.DEADLOCK if answer.deadlock is not None:
            return DeadlockError(
                f"locking {resource!r} would wait for ever: {'; '.join(answer.deadlock.cycle)}. "
                "Take locks in one order everywhere, or together with lock_all or acquire_all",
                resource=resource,
                cycle=answer.deadlock.cycle,
                non_retryable=answer.deadlock.non_retryable,
            )
        case AnswerKind.GRANT_VOID:
            return lost(request.grant.member or resource, request.grant.token, answer.reason)
        case AnswerKind.EXTENDED if ReplayGate.LEASES.is_open():
            # Only a reset can bring the answer to an extension before the caller has its grant.
            return lost(request.grant.member or resource, request.grant.token, RESET_REASON)
        case AnswerKind.QUEUE_FULL:
            return LimitError(
                f"the queue for {resource!r} is full, as {answer.reason}: ask again later, or "
                "split the resource",
                limit="lock_waiters",
            )
    return LockError(
        f"cannot take {resource!r} with permits={request.message.permits or 1}: {answer.reason}",
        resource=resource,
        non_retryable=True,
    )


def check_room_to_ask(run: Run, what: str) -> None:
    """Raise ``LimitError`` if the run is too full for another request and its answer."""
    budget = run.part(Budget)
    budget.check_room(what, shares.LOCK_REQUESTS)
    if not budget.has_room_for_signals(shares.LOCK_REQUESTS):
        raise LimitError(
            f"{what} could take this run past its limit of {budget.limits.signals:,} signals, "
            "and the grant is one: continue as new",
            limit="signals",
        )


def _check_can_ask(scope: ThreadScope, address: Address, terms: Request) -> None:
    """Raise if the run is nearly full, or the caller has lost a lease or would wait for itself."""
    run = scope.thread.run
    check_room_to_ask(run, f"locking {address.resource!r}")
    for lease in leases_over(scope):
        lease.raise_if_lost()
    run.part(SelfDeadlockCheck).check(scope, address, terms)
    run.part(LeaseCarrier).check_request(scope.thread, address, terms)

"""Waiting for a lease in workflow code, and the lease object that the caller gets."""

from __future__ import annotations

import asyncio
import math
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import Self

from temporalio import workflow

from temporal_threads.errors import LimitError, LockError, LockLostError, ThreadsError
from temporal_threads.locks.in_workflow.attachment import LeaseAttachment, leases_over
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.in_workflow.request import (
    AnswerKind,
    LeaseCallbacks,
    LockAnswer,
    LockRequest,
)
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.in_workflow.self_deadlock import SelfDeadlockCheck
from temporal_threads.locks.lease import MAX_STALE_GRANTS, Lease, lost, timed_out
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.driver import TaskDriver, WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import (
    RETRY,
    TIMED_OUT,
    wait_deferring_cancel,
    wait_ignoring_cancel,
)
from temporal_threads.threads.block import Block
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import AnyThread, ThreadScope, owning_scope


async def acquire(
    address: Address, terms: Request, wait_timeout: Duration | None
) -> WorkflowLease | None:
    """Wait for a lease. Give None only if ``terms.only_if_free`` is set and the lock is taken."""
    scope = owning_scope("take a lock")
    wait_ended = scope.thread.run.part(LeaseObserver).wait_began(scope.thread, address)
    try:
        lease = await _acquire(scope, address, terms, wait_timeout)
    except BaseException as error:
        wait_ended(error)
        raise
    wait_ended(lease.attachment if lease else None)
    return lease


async def _acquire(
    scope: ThreadScope, address: Address, terms: Request, wait_timeout: Duration | None
) -> WorkflowLease | None:
    """Make requests, one after another, until one is granted in time or is refused."""
    thread, run = scope.thread, scope.thread.run
    requests = run.part(RequestTable)
    deadline = deadline_after(wait_timeout, "wait_timeout")
    stale_grants = 0
    while True:
        checkpoint(run)
        _check_can_ask(scope, address, terms)
        request = requests.ask(address, terms)
        # A bare task can still be waiting when its thread ends, so the thread withdraws for it.
        thread_scope = thread.scope
        thread_scope.add_finalizer(request, partial(_withdraw, run, request))
        try:
            answer = await request.next_answer(deadline)
        except asyncio.CancelledError:
            if run.alive():
                await wait_deferring_cancel(run, request.release())
                thread_scope.remove_finalizer(request)
            raise
        if not thread_scope.has_finalizer(request):
            # The thread has ended, and its finalizer has withdrawn the request.
            raise asyncio.CancelledError
        # The grant may have been revoked between the answer and this task's turn to run.
        granted = answer == LockAnswer(AnswerKind.GRANTED) and request.is_open
        if granted and workflow.time() < request.deadline:
            thread_scope.remove_finalizer(request)
            return WorkflowLease(request, thread)

        await wait_deferring_cancel(run, request.release())
        thread_scope.remove_finalizer(request)
        stale_grants += granted
        if stale_grants == MAX_STALE_GRANTS:
            raise LockLostError(
                f"the lease on {address.resource!r} expired before it arrived, {stale_grants} "
                "times in a row: give it a longer unlock_timeout",
                resource=address.resource,
                token=request.grant.token,
            )
        if answer is TIMED_OUT:
            raise timed_out(address.resource)
        if answer is RETRY or answer.kind is AnswerKind.GRANTED:
            continue
        if answer.kind is AnswerKind.BUSY:
            return None
        raise _error_for(request, answer)


async def _withdraw(run: Run, request: LockRequest, _: Ending) -> bool:
    return await wait_ignoring_cancel(run, request.release())


def _error_for(request: LockRequest, answer: LockAnswer) -> ThreadsError:
    """Make the error for an answer that leaves the caller without a lease."""
    resource = request.address.resource
    match answer.kind:
        case AnswerKind.UNUSABLE:
            return LockError(
                f"cannot lock {resource!r}: {answer.reason}", resource=resource, non_retryable=True
            )
        case AnswerKind.GRANT_VOID:
            return lost(request.grant.member or resource, request.grant.token, answer.reason)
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


def _check_can_ask(scope: ThreadScope, address: Address, terms: Request) -> None:
    """Raise if the run is nearly full, or the caller has lost a lease or would wait for itself."""
    run = scope.thread.run
    what = f"locking {address.resource!r}"
    budget = run.part(Budget)
    budget.check_room(what, shares.LOCK_REQUESTS)
    if not budget.has_room_for_signals(shares.LOCK_REQUESTS):
        raise LimitError(
            f"{what} could take this run past its limit of {budget.limits.signals:,} signals, "
            "and the grant is one: continue as new",
            limit="signals",
        )
    for lease in leases_over(scope):
        lease.raise_if_lost()
    run.part(SelfDeadlockCheck).check(scope, address, terms)


class WorkflowLease(Lease):
    """A lease that workflow code holds.

    It joins a ``LockRequest``, which talks to the lock, to a ``LeaseAttachment``, which marks the
    code under the lease. It belongs to the scope of its thread until a block is entered, and from
    then on to that block. The owning scope releases it at its end, and is aborted if it is lost.
    """

    def __init__(self, request: LockRequest, thread: AnyThread) -> None:
        """Take the grant of ``request`` for ``thread``. Call this in the task that asked."""
        self._request = request
        self._run = run = thread.run
        self._thread = thread
        self._owner = thread.scope
        self._block: Block | None = None
        self.member = request.grant.member
        """The member that a pool granted, or "" for another kind of lock."""
        self.resource = self.member or request.address.resource
        self.token = request.grant.token
        self.attachment = attachment = LeaseAttachment(run, self._description(), in_block=False)
        thread.attach(attachment)
        self._owner.add_finalizer(self, self._release)

        deadlock_check = run.part(SelfDeadlockCheck)
        deadlock_check.add(attachment, thread)
        request.when_closed(partial(deadlock_check.remove, attachment))
        request.hold(
            LeaseCallbacks(
                on_lost=self._on_lost,
                on_extended=attachment.note_extended,
                on_work_may_be_running=attachment.work.note_work_may_be_running,
            )
        )

    @property
    def held(self) -> bool:
        return self.attachment.held

    @property
    def deadline(self) -> datetime | None:
        at = self._request.deadline
        return None if at == math.inf else datetime.fromtimestamp(at, UTC)

    @property
    def deadline_ms(self) -> int:
        """The deadline as lock messages give it: in milliseconds, with 0 for none."""
        return self._request.grant.deadline_ms

    async def extend(self, duration: Duration) -> None:
        more = seconds(duration, "duration")
        checkpoint(self._run)
        if self.held and self._request.deadline < math.inf:
            wanted = self._request.extend(more)
            while self.held and self._request.deadline < wanted:
                with waiting_for(self._run, self._wait_reason):
                    await self._request.next_answer()
        self.attachment.raise_if_lost()
        if self.attachment.released:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        if not self._run.alive():
            return
        driver = TaskDriver.current(self._run)
        mark = driver.mark()
        with waiting_for(self._run, self._wait_reason):
            if await self._release(Ending.CUT_SHORT if self._thread.stopping else Ending.RETURNED):
                driver.postpone_cancel(mark)
        self._owner.remove_finalizer(self)

    async def __aenter__(self) -> Self:
        if self._block is not None or self.attachment.released:
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        self.attachment.raise_if_lost()
        self._block = Block("enter a lock's block")
        self._thread.detach(self.attachment)
        self._owner.remove_finalizer(self)
        self._owner = self._block.scope
        self._owner.attach(self.attachment)
        self._owner.add_finalizer(self, self._release)
        self.attachment.note_block_entered()
        self._block.enter()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._block is not None
        await self._block.exit(error)

    def _description(self) -> Leases.LeaseRef:
        """Describe the lease for the activities and child workflows that run under it."""
        request, grant = self._request, self._request.grant
        # After a reset this is the old run, so an activity's guard finds that its holder closed.
        holder = request.holder.named_in(grant)
        return Leases.LeaseRef(
            lock_id=request.address.lock_id,
            resource=fit(self.resource),
            token=grant.token,
            deadline_ms=grant.deadline_ms,
            grace_ms=request.message.grace_ms,
            workflow_id=holder.workflow_id,
            run_id=holder.run_id,
            id=request.message.id,
            mutex_id=grant.mutex_id,
        )

    def _wait_reason(self) -> WaitReason:
        return WaitReason("lease", f"its lease on {clip(self.resource)!r}")

    async def _release(self, ending: Ending) -> bool:
        """Wait for the lease's activities, and then release it. This is the owner's finalizer."""
        work = self.attachment.work
        # This comes first, or a thread that keeps starting activities would prolong the wait.
        self.attachment.note_released()
        cancel_came = await work.wait_for_activities(cancel=ending is Ending.CUT_SHORT)
        self._run.part(LeaseObserver).lease_ended(self.attachment)
        self._thread.detach(self.attachment)
        released = self._request.release(work_may_be_running=work.work_may_be_running)
        return await wait_ignoring_cancel(self._run, released) or cancel_came

    def _on_lost(self, reason: str) -> None:
        self.attachment.note_lost(reason)
        self._run.part(LeaseObserver).lease_ended(self.attachment)
        self._owner.abort(self.attachment.loss_error(), urgent=True)
        # An ordinary cancel reaches a scope's threads only after the scope's own code has unwound.
        # The grace period is already running, so these threads cannot wait for that.
        for thread in self._owner.thread.descendants():
            if self.attachment in thread.scope.block_attachments:
                thread.cancel(urgent=True)
        self.attachment.work.cancel_activities()

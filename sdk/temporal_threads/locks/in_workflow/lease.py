"""Taking, holding and losing a lease in workflow code."""

from __future__ import annotations

import asyncio
import math
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self

from temporalio import workflow

from temporal_threads.errors import LimitError, LockError, LockLostError
from temporal_threads.locks.in_workflow.holds import Hold, holds_at
from temporal_threads.locks.in_workflow.requests import Claim, Claims
from temporal_threads.locks.lease import Lease, already_held, lost, timed_out
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.proto.locks_pb2 import Leases, Notice, Request
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.driver import TaskDriver, checkpoint
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.waiting import (
    TIMED_OUT,
    deadline_after,
    park,
    wait_deferring_cancel,
    wait_ignoring_cancel,
)
from temporal_threads.threads.block import Block
from temporal_threads.threads.scope import Scope
from temporal_threads.threads.tree import ThreadNode, open_scope

# A grant can expire while its worker is down. But if it keeps doing so, the lease is too short.
_MAX_STALE_GRANTS = 3


async def acquire(
    address: Address, terms: Request, wait_timeout: Duration | None
) -> WorkflowLease | None:
    """Wait for a lease. Gives None only if ``terms.only_if_free`` and it is not."""
    scope = open_scope("take a lock")
    answered = scope.thread.run.observer.lock_asked(scope.thread, address)
    try:
        lease = await _acquire(scope, address, terms, wait_timeout)
    except BaseException as error:
        answered(error)
        raise
    answered(lease)
    return lease


async def _acquire(
    scope: Scope, address: Address, terms: Request, wait_timeout: Duration | None
) -> WorkflowLease | None:
    thread, run = scope.thread, scope.thread.run
    claims = run.part(Claims)
    deadline = deadline_after(wait_timeout, "wait_timeout")
    stale_grants = 0
    while True:
        checkpoint(run)
        _check_can_ask(scope, address, terms)
        claim = claims.open(address, terms)
        # A bare task can be left waiting when its thread ends.
        finalizers = thread.scope.finalizers
        finalizers[claim] = lambda _, claim=claim: wait_ignoring_cancel(run, claim.release())  # type: ignore[misc]
        try:
            answer = await park(run, [(claim.waiters, None)], deadline)
        except asyncio.CancelledError:
            if run.alive():
                await wait_deferring_cancel(run, claim.release())
                finalizers.pop(claim, None)
            raise
        if claim not in finalizers:
            raise asyncio.CancelledError
        granted = isinstance(answer, Claim) and answer.releasing is None
        if granted and workflow.time() < answer.deadline:
            del finalizers[claim]
            return WorkflowLease(answer, thread)
        await wait_deferring_cancel(run, claim.release())
        finalizers.pop(claim, None)
        stale_grants += granted
        if stale_grants == _MAX_STALE_GRANTS:
            raise LockLostError(
                f"the lease on {address.resource!r} expired before it arrived, {stale_grants} "
                "times in a row: give it a longer unlock_timeout",
                resource=address.resource,
                token=answer.grant.token,
            )
        if isinstance(answer, Notice) and answer.kind == Notice.BUSY:
            return None
        _raise_refusal(address, terms, answer)


def _raise_refusal(address: Address, terms: Request, answer: object) -> None:
    resource = address.resource
    if answer is TIMED_OUT:
        raise timed_out(resource)
    if isinstance(answer, str):
        raise LockError(
            f"cannot lock {resource!r}: {answer}", resource=resource, non_retryable=True
        )
    if not isinstance(answer, Notice):
        return
    if answer.kind == Notice.REVOKED:
        raise lost(answer.member or resource, answer.token, answer.reason)
    if answer.kind == Notice.QUEUE_FULL:
        raise LimitError(
            f"the queue for {resource!r} is full, as {answer.reason}: ask again later, or split "
            "the resource",
            limit="lock_waiters",
        )
    raise LockError(
        f"cannot take {resource!r} with permits={terms.permits or 1}: {answer.reason}",
        resource=resource,
        non_retryable=True,
    )


def _check_can_ask(scope: Scope, address: Address, terms: Request) -> None:
    thread, run = scope.thread, scope.thread.run
    what = f"locking {address.resource!r}"
    budget = run.part(Budget)
    budget.check_history(what, share=0.9)
    if run.signals_received > budget.limits.signals * 0.9:
        raise LimitError(
            f"{what} could take this run past its limit of {budget.limits.signals:,} signals, "
            "and the grant is one: continue as new",
            limit="signals",
        )
    holds = holds_at(scope)
    for hold in holds:
        if hold.lost:
            raise hold.loss()
    if terms.only_if_free or address.kind == "pool":
        return
    permits = terms.permits or 1
    leases = run.part(Claims).leases_on(address)
    task = asyncio.current_task()
    own = {hold for hold in holds if hold.in_block and hold.locked_id == address.lock_id}
    own.update(lease.hold for lease in leases if lease.task is task and not lease.hold.in_block)
    if len(own) >= permits:
        raise already_held(address.resource)
    interrupted = {t.parent for t in thread.lineage() if t.parent and t.parent.interrupter is t}
    frozen = [
        lease
        for lease in leases
        if lease.thread.paused and not interrupted.isdisjoint(lease.thread.lineage())
    ]
    if len(frozen) >= permits:
        # It depends on when the interrupt came, so it is a failure to catch and not a bug.
        raise LockError(
            f"{what} would wait for ever: {frozen[0].thread.info} holds it, and is paused until "
            "this interrupt handler ends",
            resource=address.resource,
        )


class WorkflowLease(Lease):
    """It belongs to its thread until a block is entered, and from then on to the block."""

    def __init__(self, claim: Claim, thread: ThreadNode[Any]) -> None:
        assert claim.grant is not None
        self._claim = claim
        self._run = run = thread.run
        self._block: Block | None = None
        self._owner = thread.scope
        self.thread = thread
        self.task = asyncio.current_task()
        self.member = claim.grant.member
        self.resource = self.member or claim.address.resource
        self.token = claim.grant.token
        ref = Leases.Lease(
            lock_id=claim.address.lock_id,
            resource=fit(self.resource),
            token=self.token,
            deadline_ms=claim.grant.deadline_ms,
            grace_ms=claim.request.grace_ms,
            workflow_id=run.info.workflow_id,
            # After a reset this is the old run, which the guard then finds closed.
            run_id=claim.grant.run_id,
            id=claim.request.id,
            mutex_id=claim.grant.mutex_id,
        )
        self.hold = Hold(run, ref, in_block=False)
        thread.holds += (self.hold,)
        self._owner.finalizers[self] = self._let_go
        claim.hold_as(self, self._lose)

    @property
    def held(self) -> bool:
        return not self.hold.over and not self.hold.lost

    @property
    def deadline(self) -> datetime | None:
        at = self._claim.deadline
        return None if at == math.inf else datetime.fromtimestamp(at, UTC)

    async def extend(self, duration: Duration) -> None:
        more = seconds(duration, "duration")
        checkpoint(self._run)
        if self.held and self._claim.deadline < math.inf:
            wanted = self._claim.extend(more) / 1000
            while self.held and self._claim.deadline < wanted:
                await park(self._run, [(self._claim.waiters, None)])
        if self.hold.lost:
            raise self.hold.loss()
        if self.hold.over:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        if not self._run.alive():
            return
        strand = TaskDriver.current(self._run)
        mark = len(strand.raised)
        if await self._let_go(self.thread.stopping):
            strand.postpone(mark)
        self._owner.finalizers.pop(self, None)

    async def __aenter__(self) -> Self:
        if self._block is not None or self.hold.over:
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        if self.hold.lost:
            raise self.hold.loss()
        self._block = Block("enter a lock's block")
        self._leave_thread()
        del self._owner.finalizers[self]
        self._owner = self._block.scope
        self._owner.holds += (self.hold,)
        self._owner.finalizers[self] = self._let_go
        self.hold.in_block = True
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

    def _leave_thread(self) -> None:
        self.thread.holds = tuple(hold for hold in self.thread.holds if hold is not self.hold)

    async def _let_go(self, failing: bool) -> bool:
        # First, or a thread that keeps starting activities would never leave a quiet moment.
        self.hold.over = True
        cancel_came = await self.hold.quiet(failing)
        self._run.observer.lease_ended(self)
        self._leave_thread()
        released = self._claim.release(unquiet=self.hold.unquiet)
        return await wait_ignoring_cancel(self._run, released) or cancel_came

    def _lose(self, reason: str) -> None:
        self.hold.lost = reason
        self._run.observer.lease_ended(self)
        self._owner.abort(self.hold.loss(), urgent=True)
        # Unlike an ordinary cancel, this cannot wait for the holder's own finally to run first.
        for thread in self._owner.thread.descendants():
            if self.hold in thread.scope.holds:
                thread.cancel(urgent=True)
        self.hold.cancel_activities()

"""Taking, holding and losing a lease in workflow code."""

from __future__ import annotations

import asyncio
import math
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import Self

from temporalio import workflow

from temporal_threads.errors import LimitError, LockError, LockLostError
from temporal_threads.locks.in_workflow.holds import Hold, holds_at
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.in_workflow.requests import Claim, Claims
from temporal_threads.locks.lease import Lease, already_held, lost, timed_out
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.proto.locks_pb2 import Leases, Notice, Request
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.driver import TaskDriver, WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import (
    TIMED_OUT,
    park,
    wait_deferring_cancel,
    wait_ignoring_cancel,
)
from temporal_threads.threads.block import Block
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import AnyThread, ThreadScope, owning_scope

# A grant can expire while its worker is down. But if it keeps doing so, the lease is too short.
_MAX_STALE_GRANTS = 3


async def acquire(
    address: Address, terms: Request, wait_timeout: Duration | None
) -> WorkflowLease | None:
    """Wait for a lease. Gives None only if ``terms.only_if_free`` and it is not."""
    scope = owning_scope("take a lock")
    answered = scope.thread.run.part(LeaseObserver).lock_asked(scope.thread, address)
    try:
        lease = await _acquire(scope, address, terms, wait_timeout)
    except BaseException as error:
        answered(error)
        raise
    answered(lease.hold if lease else None)
    return lease


async def _acquire(
    scope: ThreadScope, address: Address, terms: Request, wait_timeout: Duration | None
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
        thread_scope = thread.scope
        thread_scope.add_finalizer(claim, partial(_withdraw, run, claim))
        try:
            answer = await park(run, [(claim.waiters, None)], deadline)
        except asyncio.CancelledError:
            if run.alive():
                await wait_deferring_cancel(run, claim.release())
                thread_scope.remove_finalizer(claim)
            raise
        if not thread_scope.has_finalizer(claim):
            raise asyncio.CancelledError
        granted = answer is claim and claim.releasing is None
        if granted and workflow.time() < claim.deadline:
            thread_scope.remove_finalizer(claim)
            return WorkflowLease(claim, thread)
        await wait_deferring_cancel(run, claim.release())
        thread_scope.remove_finalizer(claim)
        stale_grants += granted
        if stale_grants == _MAX_STALE_GRANTS:
            raise LockLostError(
                f"the lease on {address.resource!r} expired before it arrived, {stale_grants} "
                "times in a row: give it a longer unlock_timeout",
                resource=address.resource,
                token=claim.grant.token if claim.grant else 0,
            )
        if isinstance(answer, Notice) and answer.kind == Notice.BUSY:
            return None
        _raise_refusal(address, terms, answer)


async def _withdraw(run: Run, claim: Claim, _: Ending) -> bool:
    return await wait_ignoring_cancel(run, claim.release())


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


def _check_can_ask(scope: ThreadScope, address: Address, terms: Request) -> None:
    thread, run = scope.thread, scope.thread.run
    what = f"locking {address.resource!r}"
    budget = run.part(Budget)
    budget.check_room(what, shares.LOCK_REQUESTS)
    if not budget.has_room_for_signals(shares.LOCK_REQUESTS):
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

    def __init__(self, claim: Claim, thread: AnyThread) -> None:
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
        thread.attach(self.hold)
        self._owner.add_finalizer(self, self._let_go)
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
                with waiting_for(self._run, self._wait_reason):
                    await park(self._run, [(self._claim.waiters, None)])
        if self.hold.lost:
            raise self.hold.loss()
        if self.hold.over:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        if not self._run.alive():
            return
        driver = TaskDriver.current(self._run)
        mark = driver.mark()
        with waiting_for(self._run, self._wait_reason):
            if await self._let_go(Ending.CUT_SHORT if self.thread.stopping else Ending.RETURNED):
                driver.postpone_cancel(mark)
        self._owner.remove_finalizer(self)

    def _wait_reason(self) -> WaitReason:
        return WaitReason("lease", f"its lease on {clip(self.resource)!r}")

    async def __aenter__(self) -> Self:
        if self._block is not None or self.hold.over:
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        if self.hold.lost:
            raise self.hold.loss()
        self._block = Block("enter a lock's block")
        self._leave_thread()
        self._owner.remove_finalizer(self)
        self._owner = self._block.scope
        self._owner.attach(self.hold)
        self._owner.add_finalizer(self, self._let_go)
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
        self.thread.detach(self.hold)

    async def _let_go(self, ending: Ending) -> bool:
        # First, or a thread that keeps starting activities would never leave a quiet moment.
        self.hold.over = True
        cancel_came = await self.hold.quiet(ending is Ending.CUT_SHORT)
        self._run.part(LeaseObserver).lease_ended(self.hold)
        self._leave_thread()
        released = self._claim.release(unquiet=self.hold.unquiet)
        return await wait_ignoring_cancel(self._run, released) or cancel_came

    def _lose(self, reason: str) -> None:
        self.hold.lost = reason
        self._run.part(LeaseObserver).lease_ended(self.hold)
        self._owner.abort(self.hold.loss(), urgent=True)
        # Unlike an ordinary cancel, this cannot wait for the holder's own finally to run first.
        for thread in self._owner.thread.descendants():
            if self.hold in thread.scope.block_attachments:
                thread.cancel(urgent=True)
        self.hold.cancel_activities()

"""Refusing a request that could be granted only after its own caller had gone on."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from temporal_threads.errors import LockError
from temporal_threads.locks.in_workflow.attachment import LeaseAttachment, leases_over
from temporal_threads.locks.in_workflow.threads import thread_began_under
from temporal_threads.locks.lease import already_held
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import HeldPermits, leaves_no_room
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread, ThreadScope


class _TakenLease(NamedTuple):
    """A lease, with the thread and the task that took it."""

    lease: LeaseAttachment
    thread: AnyThread
    task: asyncio.Task[object] | None


class SelfDeadlockCheck:
    """Knows which thread and task took each of one run's leases, and checks new requests.

    It finds two cases: every permit is held by the caller or by code that waits for it, or by
    threads that are paused until the caller ends. It does not look for cycles among callers.
    """

    def __init__(self, run: Run) -> None:
        self._by_lock: dict[str, dict[LeaseAttachment, _TakenLease]] = {}
        """The keys are ``LeaseAttachment.locked_id``."""

    def add(self, lease: LeaseAttachment, thread: AnyThread) -> None:
        """Note that the current task, in ``thread``, has taken ``lease``."""
        taken = _TakenLease(lease, thread, asyncio.current_task())
        self._by_lock.setdefault(lease.locked_id, {})[lease] = taken

    def remove(self, lease: LeaseAttachment) -> None:
        del self._by_lock[lease.locked_id][lease]
        if not self._by_lock[lease.locked_id]:
            del self._by_lock[lease.locked_id]

    def check(self, scope: ThreadScope, address: Address, terms: Request) -> None:
        """Raise if the current task, whose scope is ``scope``, would wait for ever for the lock."""
        # A request that will not queue never waits, and a pool can be given more members.
        if terms.only_if_free or address.kind == "pool":
            return
        lock_id = address.lock_id
        held = [taken for taken in self._by_lock.get(lock_id, {}).values() if taken.lease.held]

        # A block cannot end before the code in it has.
        task = asyncio.current_task()
        over = [each for each in leases_over(scope) if each.locked_id == lock_id]
        own = {each for each in over if each.in_block and not each.passive}
        own.update(taken.lease for taken in held if taken.task is task and not taken.lease.in_block)
        if _leave_no_room(own, terms):
            raise already_held(address.resource)
        if _leave_no_room(over, terms):
            own.update(each for each in over if each.passive or _began_under(each, scope))
            if _leave_no_room(own, terms) and ReplayGate.LEASES.is_open():
                raise already_held(address.resource)

        interrupted_by_caller = {
            thread.parent
            for thread in scope.thread.lineage()
            if thread.parent and thread.parent.interrupter is thread
        }
        paused_holders = [
            taken
            for taken in held
            if not (terms.shared and taken.lease.description.shared)
            if taken.thread.paused and not interrupted_by_caller.isdisjoint(taken.thread.lineage())
        ]
        if _leave_no_room((taken.lease for taken in paused_holders), terms):
            # This depends on when the interrupt came, so it is a failure to catch and not a bug.
            raise LockError(
                f"locking {address.resource!r} would wait for ever: "
                f"{paused_holders[0].thread.info} holds it, and is paused until this interrupt "
                "handler ends",
                resource=address.resource,
            )


def _leave_no_room(leases: Iterable[LeaseAttachment], terms: Request) -> bool:
    held = (HeldPermits(each.description.count, each.description.resized) for each in leases)
    return leaves_no_room(held, terms)


def _began_under(lease: LeaseAttachment, scope: ThreadScope) -> bool:
    """Whether the current task was begun under ``lease``. Any other can wait for its release."""
    task = asyncio.current_task()
    if lease.tenure is None or task is None:
        return False
    inherited = lease in scope.thread.scope.block_attachments
    if inherited:
        return lease.covers_caller()
    if lease.tenure.includes(task, scope.thread, by_holder=True):
        return True
    # The release of a lease that the run owns waits for its threads, but not for its bare tasks.
    return any(thread_began_under(each, lease, lease.tenure) for each in scope.thread.lineage())

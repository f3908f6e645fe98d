"""Finding the callers that hold a lock.

A lock's own table does not always name them, because a pool borrows the mutex of each member
that it grants. The table of a borrowed mutex names the pool, and only the pool's table names the
caller. In the same way, a pool's table does not name a caller who locked a member's mutex directly.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from temporalio.client import Client

from temporal_threads.locks.status.query import query_state
from temporal_threads.locks.table.loans import borrower_of, holders_under
from temporal_threads.proto.locks_pb2 import State, Ticket

ReadState = Callable[[str], Awaitable[State | None]]
"""Returns the table of the lock with the given ID, or None if that lock has never run."""


@dataclass(frozen=True)
class LockHolder:
    """A caller that has a lease. A pool that has borrowed a mutex does not count as a holder."""

    ticket: Ticket
    """The caller's entry in the table of the lock ``granted_by``."""
    granted_by: str
    """The ID of the lock that granted the lease, which is the only lock that can end it."""
    locked_id: str
    """The ID of the mutex or semaphore that the lease is on. In a pool, it is the member's."""
    member: str
    """The pool member that is held, or "" if no pool is involved."""


@dataclass(frozen=True)
class Occupancy:
    """A lock's table, together with the callers that hold the lock."""

    state: State
    holders: list[LockHolder]
    """For a pool, only those that the pool itself has granted."""
    granted_by: str
    """The ID of the lock that makes the grants now: this lock, or the pool that has borrowed it."""


async def read_occupancy(read_state: ReadState, lock_id: str, member: str = "") -> Occupancy | None:
    """Read a lock, and also the pool that has borrowed it. Return None if the lock has never run.

    Pass ``member`` when the lock is being read as the mutex of that pool member.
    """
    state = await read_state(lock_id)
    if state is None:
        return None
    granted_by, tickets = lock_id, list(state.holders)
    if borrower := borrower_of(tickets):
        granted_by = borrower.workflow_id
        tickets = holders_under(await read_state(granted_by) or State(), borrower.request.id)
    mutex_ids = {loan.member: loan.mutex_id for loan in state.loans}
    holders = [
        LockHolder(
            ticket,
            granted_by=granted_by,
            locked_id=mutex_ids.get(ticket.member, lock_id),
            member=ticket.member or member,
        )
        for ticket in tickets
    ]
    return Occupancy(state, holders, granted_by)


async def query_occupancy(client: Client, lock_id: str, member: str = "") -> Occupancy | None:
    """Call ``read_occupancy`` with queries alone, which needs a worker for each lock involved."""
    return await read_occupancy(partial(query_state, client), lock_id, member)


async def query_member_holders(client: Client, pool: State, max_members: int) -> list[LockHolder]:
    """Return the callers that a pool waits for: those who hold a mutex for which it has queued.

    Only the first ``max_members`` such mutexes are queried. For any other kind of lock the list
    is empty.
    """
    awaited = [loan for loan in pool.loans if loan.queued and not loan.ends_ms]
    holders: list[LockHolder] = []
    for loan in awaited[:max_members]:
        if mutex := await query_occupancy(client, loan.mutex_id, loan.member):
            holders += mutex.holders
    return holders

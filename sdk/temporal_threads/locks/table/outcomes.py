"""How the last leases on the free permits of a mutex or a semaphore ended.

Permits have no identity, so the lock only counts them. A grant takes the lost ones first, and so
each loss is told to one holder, as soon as possible. A reader cannot clean up, and takes none.
"""

from __future__ import annotations

from temporal_threads.proto.locks_pb2 import FreePermits, Notice, Request, Ticket


def take(free: FreePermits, request: Request) -> Notice.Outcome:
    """Give what the grant of ``request`` says of the previous lease."""
    count = request.count or 1
    lost = min(free.lost, count)
    released = min(free.released, count - lost)
    if not request.shared:
        free.lost -= lost
        free.released -= released
    if lost:
        return Notice.LOST
    return Notice.RELEASED if released == count else Notice.UNKNOWN


def give_back(free: FreePermits, holder: Ticket) -> None:
    """Count the permits of a holder that has left."""
    if holder.request.shared:
        if holder.outcome == Notice.LOST:
            free.lost, free.released = 1, 0
    elif holder.outcome == Notice.LOST:
        free.lost += holder.request.count or 1
    elif holder.outcome == Notice.RELEASED:
        free.released += holder.request.count or 1

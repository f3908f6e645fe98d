"""Facts about one ticket.

A ticket is a request in a lock's table. It waits, then it holds a valid lease, and then it is
removed. If its lease ends without a clean release, it stays among the holders until its grace
period is over, because work that was started under the lease may still be running.
"""

from __future__ import annotations

from temporal_threads.locks.protocol import go
from temporal_threads.proto.locks_pb2 import Notice, Ticket

TicketKey = tuple[str, str]
"""A request's ID and its caller's run ID. Copies of one request have the same key."""


def key_of(ticket: Ticket) -> TicketKey:
    if go.is_go_caller(ticket):
        return go.caller_key(ticket.place)
    return ticket.request.id, ticket.request.run_id


def key_answered_by(notice: Notice) -> TicketKey:
    """Give the key of the ticket that ``notice`` is about."""
    return (notice.id, notice.run_id) if notice.id else go.caller_key(notice.place)


def has_ended(holder: Ticket) -> bool:
    """Say whether the holder's lease has ended, so that only its grace period keeps it there."""
    return holder.free_at_ms > 0


def grace_is_over(holder: Ticket, now: int) -> bool:
    return 0 < holder.free_at_ms <= now

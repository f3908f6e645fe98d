"""Facts about one ticket.

A ticket is a request in a lock's table. It waits, then it holds a valid lease, and then it is
removed. If its lease ends without a clean release, it stays among the holders until its grace
period is over, because work that was started under the lease may still be running. However it
ends, it stays for as long as such work is reported.
"""

from __future__ import annotations

from temporal_threads.locks.protocol import go
from temporal_threads.locks.table import reports
from temporal_threads.proto.locks_pb2 import Notice, Release, Ticket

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
    """Say whether the holder's lease has ended, so that it stays only for its work to stop."""
    return holder.free_at_ms > 0


def leaves_at(holder: Ticket) -> int:
    """Give when the holder leaves if the lock hears nothing more, or 0 if it would stay."""
    if not has_ended(holder) or reports.has_standing(holder):
        return 0
    return max([holder.free_at_ms, *(work.until_ms for work in holder.running)])


def may_leave(holder: Ticket, now: int) -> bool:
    """Say whether the holder's grace period is over, and every report of its work has lapsed."""
    return 0 < leaves_at(holder) <= now


def due_at(holder: Ticket) -> int:
    """Give when the holder's lease ends or it leaves the table, whichever is next, or else 0."""
    return leaves_at(holder) if has_ended(holder) else holder.deadline_ms


def outcome_after(holder: Ticket, release: Release) -> Notice.Outcome:
    """Give what the next holder is to be told, once ``holder`` has sent ``release``."""
    return holder.outcome if has_ended(holder) or release.unused else release.outcome

"""The rules of a semaphore, and of a mutex, which is a semaphore with one permit."""

from __future__ import annotations

from collections.abc import Sequence

from temporal_threads.locks.table import sizes
from temporal_threads.locks.table.policy import GrantPolicy, NextGrant
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import key_of
from temporal_threads.proto.locks_pb2 import Notice, Ticket


class PermitPolicy(GrantPolicy):
    """Grants in order of arrival, while there are fewer holders than permits.

    The lock has no number of permits of its own. Each request states one, and all the requests
    that are in the table at one time must agree.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    def conflict(self, ticket: Ticket) -> str | None:
        return permits_conflict(self._table, ticket)

    def next_grant(self) -> NextGrant | None:
        first = next(iter(self._table.waiters.values()), None)
        if first and len(self._table.holders) < agreed_permits(self._table, first):
            return NextGrant(first)
        return None

    def reserved_bytes(self, newcomer: Ticket | None) -> int:
        tickets = len(self._table.holders) + len(self._table.waiters) + 1
        most_holders = min(agreed_permits(self._table, newcomer or Ticket()), tickets)
        return sizes.GRANT_BYTES * most_holders

    def admitted(self, ticket: Ticket, now: int) -> None:
        # If a pool has borrowed the mutex, only the pool knows whether it is in use, so the request
        # stays until the pool has answered a recall.
        if ticket.request.only_if_free and not self._table.borrower:
            self._table.grant_waiters(now)
            if key_of(ticket) in self._table.try_waiters:
                self._table.refuse(ticket, Notice.BUSY)

    def granted(self, ticket: Ticket) -> None:
        # Requests that were waiting for a pool's answer have one: the mutex went to someone else.
        for other in list(self._table.try_waiters.values()):
            self._table.refuse(other, Notice.BUSY)


def agreed_permits(table: Table, default: Ticket) -> int:
    """Give the permits that the table's tickets agree on, or ``default``'s if it has none."""
    return _permits_of(next(iter((table.holders or table.waiters).values()), default))


def permits_conflict(table: Table, ticket: Ticket) -> str | None:
    """Say why ``ticket`` cannot join the table, if it states another number of permits."""
    permits = agreed_permits(table, ticket)
    return None if _permits_of(ticket) == permits else f"it is in use with permits={permits}"


def agreeing_with_latest(holders: Sequence[Ticket]) -> list[Ticket]:
    """Give those of the recovered ``holders`` that could hold the lock beside the latest one.

    A holder with other ``permits`` must have left before the latest grant, so it is dropped.
    """
    latest = max(holders, key=lambda ticket: ticket.token, default=Ticket())
    return [ticket for ticket in holders if _permits_of(ticket) == _permits_of(latest)]


def _permits_of(ticket: Ticket) -> int:
    return ticket.request.permits or 1

"""The rules of a semaphore, and of a mutex, which is a semaphore with one permit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from temporal_threads.locks.protocol import LockMessage
from temporal_threads.locks.protocol.terms import MAX_PERMITS, MAX_READERS
from temporal_threads.locks.table import outcomes, sizes
from temporal_threads.locks.table.policy import GrantPolicy, NextGrant
from temporal_threads.locks.table.ranking import RankedQueue
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import key_of
from temporal_threads.proto.locks_pb2 import FreePermits, Notice, Resize, State, Ticket


class PermitPolicy(GrantPolicy):
    """Grants the first waiter in rank, once enough permits are free for it.

    Nobody passes a waiter that does not fit yet, so readers cannot starve a writer, nor small
    counts a large one. Permits are reckoned in *shares*: a reader takes one share, and a whole
    permit has ``MAX_READERS`` of them.

    Until it is resized, the lock has no number of permits of its own. Each request states one, and
    all the requests that are in the table at one time must agree.
    """

    def __init__(self, table: Table, state: State) -> None:
        self._table = table
        self._queue = RankedQueue(table.ranking)
        self._size = state.permits
        self._was_resized = state.HasField("permits")
        self._free = FreePermits(lost=state.free.lost, released=state.free.released)
        self._shares_held = sum(map(_shares_of, state.holders))
        self._readers = sum(ticket.request.shared for ticket in state.holders)
        """How many holders and waiters are readers."""

    # Decisions.

    def conflict(self, ticket: Ticket) -> str | None:
        if ticket.request.HasField("group"):
            return "only a pool grants a group"
        differs = None if self._size else permits_conflict(self._table, ticket)
        return differs or self._too_large(ticket)

    def next_grant(self) -> NextGrant | None:
        first = self._queue.first()
        return NextGrant(first) if first and self._fits(first) else None

    def take_outcome(self, grant: NextGrant) -> Notice.Outcome:
        return outcomes.take(self._free, grant.ticket.request)

    def reserved_bytes(self, newcomer: Ticket | None) -> int:
        table, ticket = self._table, newcomer or Ticket()
        tickets = len(table.holders) + len(table.waiters) + 1
        if self._was_resized:
            # It may be resized again, so any of its tickets may come to hold.
            return sizes.GRANT_BYTES * min(MAX_PERMITS, tickets)
        readers = min(self._readers + ticket.request.shared, MAX_READERS)
        return sizes.GRANT_BYTES * min(max(agreed_permits(table, ticket), readers), tickets)

    def _fits(self, waiter: Ticket) -> bool:
        return self._shares_held + _shares_of(waiter) <= self._shares_for(waiter)

    def _shares_for(self, waiter: Ticket) -> int:
        """Give the lock's size in shares. Tickets disagree on it only after a size was dropped."""
        holder = next(iter(self._table.holders.values()), waiter)
        return (self._size or _permits_of(holder)) * MAX_READERS

    def _too_large(self, ticket: Ticket) -> str | None:
        size = self._size or _permits_of(ticket)
        if ticket.request.count > size:
            return f"count={ticket.request.count} is more than its size of {size}"
        return None

    # What has happened in the table.

    def receive(self, message: LockMessage, now: int) -> None:
        if isinstance(message, Resize):
            self._resize(message.permits)

    def _resize(self, size: int) -> None:
        table = self._table
        self._size, self._was_resized = size, True
        for waiter in list(table.waiters.values()):
            if reason := self._too_large(waiter):
                table.refuse(waiter, Notice.PERMITS_DIFFER, reason)
        # More holders take more room, which a queue that was nearly full has to give up.
        while table.waiters and table.used_bytes() > table.config.max_bytes:
            latest = next(reversed(table.waiters.values()))
            table.refuse(latest, Notice.QUEUE_FULL, f"{len(table.waiters):,} requests are waiting")

    def enqueued(self, ticket: Ticket) -> None:
        self._queue.append(ticket)
        self._readers += ticket.request.shared

    def admitted(self, ticket: Ticket, now: int) -> None:
        # If a pool has borrowed the mutex, only the pool knows whether it is in use, so the request
        # stays until the pool has answered a recall.
        if ticket.request.only_if_free and not self._table.borrower:
            self._table.grant_waiters(now)
            if key_of(ticket) in self._table.try_waiters:
                self._table.refuse(ticket, Notice.BUSY)

    def dequeued(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self._readers -= ticket.request.shared

    def granted(self, ticket: Ticket) -> None:
        self._shares_held += _shares_of(ticket)
        self._readers += ticket.request.shared
        # Requests that were waiting for a pool's answer have one: the mutex went to someone else.
        if self._table.try_waiters and self.next_grant() is None:
            for other in list(self._table.try_waiters.values()):
                self._table.refuse(other, Notice.BUSY)

    def holder_removed(self, ticket: Ticket) -> None:
        self._shares_held -= _shares_of(ticket)
        self._readers -= ticket.request.shared
        outcomes.give_back(self._free, ticket)

    def annotate_grant(self, notice: Notice) -> None:
        notice.resized = bool(self._size)

    # What the lock does in each step.

    def next_due(self) -> int | None:
        # A waiter that would fit is granted as soon as it has risen to the front.
        if not self._table.ranking.has_priorities:
            return None
        heads = self._queue.heads()
        return self._table.ranking.next_rise(heads) if any(map(self._fits, heads)) else None

    def obstructing_waiters(self) -> list[Ticket]:
        first = self._queue.first()
        return [first] if first and self._shares_held < self._shares_for(first) else []

    @property
    def idle(self) -> bool:
        return not self._size

    @property
    def has_settings(self) -> bool:
        return bool(self._size)

    # The policy's own state.

    def save(self, state: State) -> None:
        if self._size or (self._was_resized and state.holders):
            state.permits = self._size
        if self._free.lost or self._free.released:
            state.free.CopyFrom(self._free)

    def in_rank(self) -> Iterable[list[Ticket]]:
        return ([ticket] for ticket in self._queue)

    def counts(self) -> dict[str, int]:
        return {"Permits": self._size} if self._size else {}


def _shares_of(ticket: Ticket) -> int:
    return 1 if ticket.request.shared else (ticket.request.count or 1) * MAX_READERS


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

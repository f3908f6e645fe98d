"""The rules of a rate limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from temporal_threads.locks.protocol import LAB_VERSION, LockMessage
from temporal_threads.locks.protocol.rates import (
    RESERVE_AHEAD_MS,
    agree,
    as_arguments,
    count_of,
    is_from_process,
)
from temporal_threads.locks.protocol.terms import priority_of
from temporal_threads.locks.table.bucket import LATE_MS, RECEIPT_BYTES, TokenBucket
from temporal_threads.locks.table.policy import GrantPolicy
from temporal_threads.locks.table.ranking import RankedQueue
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import key_answered_by, key_of
from temporal_threads.proto.locks_pb2 import Notice, Release, State, Ticket

# A process is told to ask again at least this soon, or else after as long as it has waited.
_FIRST_PAUSE_MS = 2_000
_SHORTEST_PAUSE_MS = 50
_BACK_MS_BYTES = 28
_BUCKET_BYTES = 300


class RatePolicy(GrantPolicy):
    """Grants tokens to the first waiter in rank, once the bucket has enough for it.

    Nobody passes a waiter that does not fit yet, so small takes cannot starve a large one. A grant
    is no lease, so the table never has a holder.

    A workflow is signalled when its time has come. A process cannot be, so ``answer`` tells it when
    to ask again, and it is granted its tokens up to ``RESERVE_AHEAD_MS`` ahead. It keeps its place
    meanwhile, and is passed only while it is overdue, or is not due back in time for its turn.
    """

    def __init__(self, table: Table, state: State) -> None:
        self._table = table
        self._queue = RankedQueue(table.ranking)
        self._max_receipts = max(table.config.max_bytes // 8 // RECEIPT_BYTES, 1)
        self.bucket = TokenBucket(state.bucket, self._max_receipts)
        self._wanted: Counter[int] = Counter()
        """How many tokens the waiters of each priority want."""
        self._workflows = 0
        """How many of the waiters are workflows."""
        self._sweep_at: int | None = None
        """No waiting process has to be dropped before this time."""

    # Decisions.

    def conflict(self, ticket: Ticket) -> str | None:
        if not ticket.request.HasField("rate"):
            return "it is a rate limit"
        terms = self.bucket.terms
        if terms is None or agree(terms, ticket.request.rate):
            return None
        if self.idle and not self._table.waiters:
            return None
        return f"it is in use with {as_arguments(terms)}"

    def reserved_bytes(self, newcomer: Ticket | None) -> int:
        waiters = len(self._table.waiters) + 1
        return _BUCKET_BYTES + self._max_receipts * RECEIPT_BYTES + waiters * _BACK_MS_BYTES

    def answer(self, ticket: Ticket) -> Notice:
        """Give a process the answer to the request that the table has just received."""
        bucket, notice = self.bucket, Notice(version=LAB_VERSION, id=ticket.request.id)
        if receipt := bucket.receipt(key_of(ticket)):
            bucket.note_collected(receipt)
            notice.kind, notice.at_ms = Notice.GRANTED, receipt.at_ms
            notice.wait_ms = max(receipt.at_ms - bucket.now, 0)
        elif waiter := self._table.waiters.get(key_of(ticket)):
            notice.kind, notice.wait_ms = Notice.WAITING, self._pause_for(waiter)
            waiter.back_ms = bucket.now + notice.wait_ms
            self._sweep_by(waiter)
        elif conflict := self.conflict(ticket):
            notice.kind, notice.reason = Notice.PERMITS_DIFFER, conflict
        elif ticket.request.only_if_free:
            notice.kind = Notice.BUSY
        else:
            notice.kind = Notice.QUEUE_FULL
            notice.reason = f"{len(self._table.waiters):,} requests are waiting"
        return notice

    def _pause_for(self, waiter: Ticket) -> int:
        """Give how long a process may stay away: until its turn, as far as that can be foreseen."""
        now = self.bucket.now
        turn_in = self.bucket.ready_at(self._wanted_up_to(waiter)) - now
        if turn_in > RESERVE_AHEAD_MS:
            turn_in -= RESERVE_AHEAD_MS // 2
        # Waiters ahead of it may leave, so it looks again each time that its wait has doubled.
        waited = now - waiter.asked_ms
        return max(min(turn_in, max(waited, _FIRST_PAUSE_MS)), _SHORTEST_PAUSE_MS)

    def _wanted_up_to(self, waiter: Ticket) -> int:
        """Give how many tokens ``waiter`` and those ahead of it want. Too few would do no harm."""
        if waiter.place == self._table.next_place - 1:
            own = priority_of(waiter.request)
            return sum(count for priority, count in self._wanted.items() if priority <= own)
        # Only the tokens that are due before it would look again anyway have to be counted.
        now, wanted = self.bucket.now, 0
        enough_ms = now + max(now - waiter.asked_ms, _FIRST_PAUSE_MS) + RESERVE_AHEAD_MS
        for each in self._queue:
            wanted += 0 if self._is_overdue(each) else count_of(each.request)
            if each is waiter or self.bucket.ready_at(wanted) > enough_ms:
                break
        return wanted

    def _first(self) -> Ticket | None:
        """Give the waiter whose turn is next."""
        return next(filter(self._can_take_its_turn, self._queue), None)

    def _can_take_its_turn(self, waiter: Ticket) -> bool:
        if not is_from_process(waiter):
            return True
        turn_ms = self.bucket.ready_at(count_of(waiter.request))
        return waiter.back_ms <= turn_ms + _SHORTEST_PAUSE_MS and not self._is_overdue(waiter)

    def _is_overdue(self, waiter: Ticket) -> bool:
        return 0 < waiter.back_ms < self.bucket.now - LATE_MS

    def _grant_due_at(self, waiter: Ticket) -> int:
        can_wait = is_from_process(waiter) and not waiter.request.only_if_free
        ahead_ms = RESERVE_AHEAD_MS if can_wait else 0
        return self.bucket.ready_at(count_of(waiter.request)) - ahead_ms

    # What has happened in the table.

    def receive(self, message: LockMessage, now: int) -> None:
        self.bucket.advance(now)
        if isinstance(message, Release) and message.unused:
            self.bucket.give_back((message.id, message.run_id))
        elif isinstance(message, Ticket) and is_from_process(message):
            waiter = self._table.waiters.get(key_of(message), message)
            waiter.back_ms = self.bucket.now

    def advance(self, now: int) -> None:
        bucket = self.bucket
        bucket.advance(now)
        if self._sweep_at is not None and bucket.now >= self._sweep_at:
            self._drop_dead_processes()
        while (first := self._first()) and self._grant_due_at(first) <= bucket.now:
            bucket.take(key_of(first), count_of(first.request), uncollected=is_from_process(first))
            self._table.grant_without_lease(first)

    def enqueued(self, ticket: Ticket) -> None:
        self._queue.append(ticket)
        self._wanted[priority_of(ticket.request)] += count_of(ticket.request)
        self._workflows += not is_from_process(ticket)
        self._sweep_by(ticket)

    def admitted(self, ticket: Ticket, now: int) -> None:
        bucket, table = self.bucket, self._table
        if receipt := bucket.receipt(key_of(ticket)):
            if not is_from_process(ticket):
                # This copy of the grant may come back unused, although the first was used.
                receipt.full_at_ns = 0
            table.grant_without_lease(ticket)
            return
        if bucket.terms is None or not agree(bucket.terms, ticket.request.rate):
            bucket.adopt(ticket.request.rate)
        if ticket.request.only_if_free:
            table.grant_waiters(now)
            if key_of(ticket) in table.try_waiters:
                table.refuse(ticket, Notice.BUSY)

    def dequeued(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self._wanted[priority_of(ticket.request)] -= count_of(ticket.request)
        self._workflows -= not is_from_process(ticket)
        if self._workflows == len(self._table.waiters):
            self._sweep_at = None

    def annotate_grant(self, notice: Notice) -> None:
        receipt = self.bucket.receipt(key_answered_by(notice))
        assert receipt is not None
        notice.at_ms = receipt.at_ms
        notice.bucket.CopyFrom(self.bucket.summary())

    def grant_undeliverable(self, grant: Notice, now: int) -> None:
        self.bucket.advance(now)
        self.bucket.give_back(key_answered_by(grant))

    def _sweep_by(self, waiter: Ticket) -> None:
        if waiter.back_ms:
            drop_at = self._dropped_at(waiter)
            self._sweep_at = min(self._sweep_at or drop_at, drop_at)

    def _dropped_at(self, process: Ticket) -> int:
        return process.back_ms + LATE_MS + self._table.config.idle_ms

    def _drop_dead_processes(self) -> None:
        self._sweep_at = None
        for waiter in list(self._table.waiters.values()):
            if waiter.back_ms and self._dropped_at(waiter) <= self.bucket.now:
                self._table.remove(key_of(waiter))
            else:
                self._sweep_by(waiter)

    # What the lock does in each step.

    def next_due(self) -> int | None:
        if not self._table.waiters:
            return None if self.idle else self._idle_at()
        times = [self._sweep_at]
        # A process asks again by itself, so only a workflow needs a timer for its turn.
        if self._workflows and (first := self._first()):
            times += [self._grant_due_at(first), self.bucket.next_lapse_ms]
            times.append(first.back_ms and first.back_ms + LATE_MS + 1)
            if self._table.ranking.has_priorities:
                times.append(self._table.ranking.next_rise([first, *self._queue.heads()]))
        return min(filter(None, times), default=None)

    def obstructing_waiters(self) -> list[Ticket]:
        # One that wants a single token is granted the first that comes, and is found closed then.
        first = self._first() if self._workflows else None
        return [first] if first and not is_from_process(first) and first.request.count > 1 else []

    @property
    def idle(self) -> bool:
        """The next run starts full, and with its first caller's terms."""
        idle_at = self._idle_at()
        return idle_at is not None and idle_at <= self.bucket.now

    def _idle_at(self) -> int | None:
        full_at = self.bucket.full_at_ms
        return None if full_at is None else full_at + self._table.config.idle_ms

    # The policy's own state.

    def save(self, state: State) -> None:
        state.bucket.CopyFrom(self.bucket.saved())

    def check(self) -> None:
        assert not self._table.holders, "a rate limit has a holder"

    def in_rank(self) -> Iterable[list[Ticket]]:
        return ([ticket] for ticket in self._queue)

    def headline(self) -> str:
        terms = self.bucket.terms
        return "Rate limit" + ("" if terms is None else f" with {as_arguments(terms)}")

    def counts(self) -> dict[str, int]:
        return {"Tokens left at the latest call": self.bucket.available()}

"""What became of each request at one lock, and of each of a pool's members.

A history is followed just as recovery follows it, and each step is noted. Some tickets leave a
table without a trace in the history, so the notes are checked against each run's first state.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from temporalio.api.history.v1 import HistoryEvent

from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import GoCallerRelease, LockMessage, go
from temporal_threads.locks.recovery.rebuild import TableRebuilder, rebuild_state
from temporal_threads.locks.status.past.runs import RunHistory
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.tickets import (
    TicketKey,
    has_ended,
    key_answered_by,
    key_of,
    leaves_at,
)
from temporal_threads.proto.locks_pb2 import Drain, Member, Notice, Release, State, Ticket, Validity

Outcome = Literal["waiting", "gave up", "refused", "held", "released", "lost"]

_NOT_REFUSALS = (Notice.GRANTED, Notice.EXTENDED)


@dataclass
class RequestRecord:
    """One request, from its arrival until it left the table. A time of 0 has not come yet."""

    ticket: Ticket
    asked_ms: int
    granted_ms: int = 0
    ended_ms: int = 0
    """When its lease ended, or when it stopped waiting if it was never granted."""
    freed_ms: int = 0
    """When the lock could move on from its lease, which is after any grace period."""
    outcome: Outcome = "waiting"
    reason: str = ""
    token: int = 0
    member: str = ""
    may_have_closed: bool = False
    """The history does not say when its caller went, so only the caller's own run can tell."""

    def caller_closed(self, at: int, now: int) -> None:
        """Note that the caller's run closed at that time, which the lock may not have noticed."""
        at = max(at, self.granted_ms or self.asked_ms)
        if at < (self.ended_ms or now):
            self.ended_ms, self.outcome = at, "lost" if self.granted_ms else "gave up"
            self.reason = "its workflow closed"
        if self.granted_ms:
            reported = (work.until_ms for work in self.ticket.running)
            freed_ms = max([at + self.ticket.request.grace_ms, *reported])
            if freed_ms < (self.freed_ms or now):
                self.freed_ms = freed_ms


@dataclass
class Period:
    """A stretch of time. A ``began_ms`` of 0 is before all that was read."""

    began_ms: int
    ended_ms: int = 0
    drain: Drain | None = None


@dataclass
class MemberRecord:
    """When a name was a member of a pool, and when it was drained."""

    labels: dict[str, str] = field(default_factory=dict)
    """The latest that it had."""
    memberships: list[Period] = field(default_factory=list)
    drains: list[Period] = field(default_factory=list)


class Ledger:
    """The requests of one lock in order of arrival, and its members by name."""

    def __init__(self, lock_id: str) -> None:
        self.lock_id = lock_id
        self.requests: list[RequestRecord] = []
        self.members: dict[str, MemberRecord] = {}
        self._open: dict[TicketKey, RequestRecord] = {}
        self._tokens: set[int] = set()
        self._has_begun = False

    def follow(self, runs: Iterable[RunHistory], config: TableConfig, now: int) -> None:
        """Note all that ``runs``, which are oldest first, say up to ``now``."""
        # A run that has no table of its own only collects signals for its predecessor's.
        stretches: list[tuple[Sequence[HistoryEvent], list[HistoryEvent]]] = []
        for run in runs:
            if run.has_table or not stretches:
                stretches.append((run.events if run.has_table else (), []))
            stretches[-1][1].extend(run.own_signals)
        for events, unread in stretches:
            self._follow_stretch(events, unread, config)
        for key, record in list(self._open.items()):
            if record.granted_ms:
                self._settle(key, now, has_left=False)
            else:
                record.may_have_closed = True
        self._end_leases_by_next_grant()

    def _follow_stretch(
        self, events: Sequence[HistoryEvent], unread: Sequence[HistoryEvent], config: TableConfig
    ) -> None:
        began_ms = events[0].event_time.ToMilliseconds() if events else 0

        def follower(state: State, config: TableConfig) -> TableRebuilder:
            self._begin_run(state, began_ms)
            return _Follower(state, config, self, _undelivered_tokens(events))

        is_pool = self.lock_id.startswith("pool:")
        rebuild_state(events, config, unread=unread, pool=is_pool, follower=follower)

    # The steps of a history.

    def asked(self, ticket: Ticket) -> RequestRecord:
        """Note a ticket that has entered the table. A waiter that asks again keeps its record."""
        key = key_of(ticket)
        if key in self._open and self._open[key].granted_ms:
            self._settle(key, ticket.asked_ms, has_left=True)
        if key not in self._open:
            self._open[key] = RequestRecord(ticket, ticket.asked_ms)
            self.requests.append(self._open[key])
        record = self._open[key]
        record.ticket, record.ended_ms, record.outcome = ticket, 0, "waiting"
        return record

    def granted(self, ticket: Ticket) -> None:
        if ticket.token not in self._tokens:
            self._tokens.add(ticket.token)
            record = self.asked(ticket)
            record.granted_ms, record.outcome = ticket.granted_ms, "held"
            record.token, record.member = ticket.token, ticket.member

    def undelivered(self, ticket: Ticket) -> None:
        """Note that a waiter's turn has come after its run closed."""
        self._tokens.add(ticket.token)
        if record := self._open.pop(key_of(ticket), None):
            record.outcome, record.ended_ms = "gave up", ticket.granted_ms
            record.may_have_closed = True

    def told(self, notice: Notice, at: int) -> None:
        """Note why a lease was ended, or that a waiter was refused."""
        key = key_answered_by(notice)
        if notice.kind in _NOT_REFUSALS or not (record := self._open.get(key)):
            return
        if not record.granted_ms:
            record.outcome, record.ended_ms, record.reason = "refused", at, notice.reason
            del self._open[key]
        elif notice.kind == Notice.REVOKED:
            record.reason = record.reason or notice.reason

    def lease_ended(self, key: TicketKey, at: int, outcome: Outcome) -> None:
        if (record := self._open.get(key)) and record.outcome == "held":
            # With no worker, a lock is late to end a lease, but the holder still stops in time.
            is_overdue = 0 < record.ticket.deadline_ms < at
            record.ended_ms = record.ticket.deadline_ms if is_overdue else at
            record.outcome = "lost" if is_overdue else outcome

    def left(self, key: TicketKey, at: int) -> None:
        """Note that a caller's release has taken its ticket out of the table."""
        if (record := self._open.get(key)) and record.granted_ms:
            self._settle(key, at, has_left=True)
        elif record:
            record.outcome, record.ended_ms = "gave up", at
            del self._open[key]

    def member_is(self, name: str, member: Member | None, at: int) -> None:
        """Note how a member stands from ``at`` on. None means that it is not in the pool."""
        if member is None and name not in self.members:
            return
        record = self.members.setdefault(name, MemberRecord())
        membership, draining = _unended(record.memberships), _unended(record.drains)
        if member is not None:
            record.labels = dict(sorted(member.labels.items()))
            if membership is None:
                record.memberships.append(Period(at))
        elif membership:
            membership.ended_ms = at
        drain = member.drain if member is not None and member.HasField("drain") else None
        if draining and _note_of(draining.drain) != _note_of(drain):
            draining.ended_ms, draining = at, None
        if drain is not None and draining is None:
            record.drains.append(Period(drain.at_ms, drain=drain))

    # What the history leaves unsaid.

    def _begin_run(self, state: State, at: int) -> None:
        """Bring the notes into line with the table that a run began with."""
        tickets = {key_of(ticket): ticket for ticket in (*state.holders, *state.waiters)}
        for key, record in list(self._open.items()):
            if key not in tickets and record.granted_ms:
                self._settle(key, at, has_left=True)
            elif key not in tickets and not record.ended_ms:
                # It stays open, because a caller that was dropped repeats its request.
                record.outcome, record.ended_ms = "gave up", at
        for key, ticket in tickets.items():
            if not ticket.token:
                self.asked(ticket)
                continue
            self.granted(ticket)
            if key in self._open:
                self._open[key].ticket = ticket
            if has_ended(ticket):
                was_released = ticket.released and ticket.outcome != Notice.LOST
                ended_ms = max(ticket.free_at_ms - ticket.request.grace_ms, ticket.granted_ms)
                self.lease_ended(key, ended_ms, "released" if was_released else "lost")
        members = {member.name: member for member in state.members}
        for name in members.keys() | self.members.keys():
            self.member_is(name, members.get(name), at if self._has_begun else 0)
        self._has_begun = True

    def _settle(self, key: TicketKey, at: int, *, has_left: bool) -> None:
        """Work out when a holder left, given that it has left by ``at`` or that ``at`` is now."""
        record = self._open.pop(key)
        ticket = record.ticket
        leaves_ms = leaves_at(ticket)
        if not has_ended(ticket) and 0 < ticket.deadline_ms <= at:
            leaves_ms = ticket.deadline_ms + ticket.request.grace_ms
            if record.outcome == "held":
                record.outcome, record.ended_ms = "lost", ticket.deadline_ms
        if has_left and record.outcome == "held":
            record.outcome, record.ended_ms = "lost", at
        if 0 < leaves_ms <= at or has_left:
            record.freed_ms = max(min(leaves_ms or at, at), record.ended_ms)
        # A lock looks for a holder that has closed only while somebody waits.
        has_standing_report = has_ended(ticket) and not leaves_ms
        record.may_have_closed = record.outcome != "released" or has_standing_report

    def _end_leases_by_next_grant(self) -> None:
        """A holder that excludes others must have left by the time that another was granted."""
        if self.lock_id.startswith("semaphore:"):
            return
        latest: dict[str, RequestRecord] = {}
        for record in sorted(self.requests, key=lambda record: record.token):
            earlier, at = latest.get(record.member), record.granted_ms
            if earlier and earlier.granted_ms and not earlier.ticket.request.shared:
                earlier.freed_ms = min(earlier.freed_ms or at, at)
                earlier.ended_ms = min(earlier.ended_ms or at, at)
                earlier.outcome = "lost" if earlier.outcome == "held" else earlier.outcome
            latest[record.member] = record


class _Follower(TableRebuilder):
    """Follows one run as recovery would, and tells a ledger of each step."""

    def __init__(
        self, state: State, config: TableConfig, ledger: Ledger, undelivered: set[int]
    ) -> None:
        super().__init__(state, config)
        self._ledger = ledger
        self._undelivered = undelivered

    def received(self, message: LockMessage, at: int) -> None:
        released, outcome = self._released_by(message)
        for key in released:
            self._ledger.lease_ended(key, at, outcome)
        super().received(message, at)
        for key in released:
            if not self._table.find(key):
                self._ledger.left(key, at)
        if isinstance(message, Ticket) and self._table.find(key_of(message)) is message:
            self._ledger.asked(message)
        elif isinstance(message, Member):
            self._ledger.member_is(message.name, self._policy.members.get(message.name), at)

    def published(self, validity: Validity, at: int) -> None:
        super().published(validity, at)
        for key, ticket in self._table.holders.items():
            if has_ended(ticket):
                self._ledger.lease_ended(key, at, "lost")

    def _released_by(self, message: LockMessage) -> tuple[list[TicketKey], Outcome]:
        if isinstance(message, GoCallerRelease):
            return list(map(key_of, self._table.leases(message.token))), "released"
        if isinstance(message, Release):
            is_lost = message.outcome == Notice.LOST
            return [(message.id, message.run_id)], "lost" if is_lost else "released"
        return [], "released"

    def _notice_sent(self, notice: Notice, at: int) -> None:
        super()._notice_sent(notice, at)
        self._ledger.told(notice, at)

    def _grant_sent(
        self, ticket: Ticket, at: int, token: int, member: str, deadline_ms: int
    ) -> None:
        super()._grant_sent(ticket, at, token, member, deadline_ms)
        if token in self._undelivered and not ticket.request.loan:
            self._ledger.undelivered(ticket)
        else:
            self._ledger.granted(ticket)


def _undelivered_tokens(events: Sequence[HistoryEvent]) -> set[int]:
    """Give the tokens whose first grant in this run found no open caller."""
    failed = {
        event.signal_external_workflow_execution_failed_event_attributes.initiated_event_id
        for event in events
    }
    first_sent: dict[int, int] = {}
    for event in events:
        sent = event.signal_external_workflow_execution_initiated_event_attributes
        if sent.signal_name == protocol.ACQUIRE_LOCK_SIGNAL_NAME:
            token = go.released_token(go.read_release_name(sent.input.payloads[0]))
            first_sent.setdefault(token or 0, event.event_id)
    return {token for token, event_id in first_sent.items() if event_id in failed}


def _unended(periods: Sequence[Period]) -> Period | None:
    return periods[-1] if periods and not periods[-1].ended_ms else None


def _note_of(drain: Drain | None) -> tuple[str, str] | None:
    return None if drain is None else (drain.by, drain.reason)

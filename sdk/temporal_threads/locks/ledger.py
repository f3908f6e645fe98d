"""A lock's table, worked out from the history of one of its runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.table import loans, sizes
from temporal_threads.locks.table.table import MAX_WAITERS, Key, key_of
from temporal_threads.proto.locks_pb2 import (
    Loan,
    Member,
    Notice,
    Recall,
    Release,
    Request,
    Revoke,
    Start,
    State,
    Ticket,
    Validity,
)
from temporal_threads.runtime import wire

_REFUSALS = (Notice.BUSY, Notice.QUEUE_FULL, Notice.PERMITS_DIFFER, Notice.GO_HOSTED)


def rebuild(
    events: Sequence[HistoryEvent], unread: Sequence[HistoryEvent] = (), *, pool: bool = False
) -> State:
    """A run's table: what it began with, what it was told, and what it told others.

    ``unread`` are the signals to later runs that never acted on them. With no ``events`` they
    come to an empty lock.
    """
    started = (events or [HistoryEvent()])[0].workflow_execution_started_event_attributes
    start, go_timeout_ms = protocol.read_start(started.input.payloads)
    if events and not start.HasField("state"):
        recovered = next(filter(None, map(compat.local_activity_result, events)))
        start = protocol.decode(recovered, Start)
    start.state.pool |= pool
    ledger, at = _Ledger(start.state), 0
    for event in (*events, *unread):
        at = event.event_time.ToMilliseconds()
        if event.HasField("workflow_execution_signaled_event_attributes"):
            received = event.workflow_execution_signaled_event_attributes
            with suppress(ValueError, RecursionError, protocol.NewerProtocolError):
                args = received.input.payloads
                ledger.was_told(protocol.read_signal(received.signal_name, args, go_timeout_ms), at)
        elif event.HasField("signal_external_workflow_execution_initiated_event_attributes"):
            sent = event.signal_external_workflow_execution_initiated_event_attributes
            target = sent.workflow_execution.workflow_id
            ledger.told(target, sent.signal_name, sent.input.payloads, at)
        elif event.HasField("workflow_properties_modified_event_attributes"):
            memo = event.workflow_properties_modified_event_attributes.upserted_memo
            ledger.published(wire.decode(memo.fields[protocol.VALIDITY_MEMO], Validity), at)
    return ledger.state(at)


class _Ledger:
    def __init__(self, state: State) -> None:
        self._pool = state.pool
        self._next_token = state.next_token
        self._next_place = max(state.next_place, 1)
        self._members = {member.name: member for member in state.members}
        self._tickets: dict[Key, Ticket] = {key_of(t): t for t in (*state.holders, *state.waiters)}
        self._refused: dict[Key, Ticket] = {}
        """A copy of such a request may have been granted before the refusal was sent."""
        self._loans = {loan.mutex_id: loan for loan in state.loans}
        self._names = {member.mutex_id: member.name for member in state.members}
        """Of all that have been members, by their mutexes."""
        self._names.update((loan.mutex_id, loan.member) for loan in state.loans)

    def _holders(self) -> Iterable[Ticket]:
        return [ticket for ticket in self._tickets.values() if ticket.token]

    def was_told(self, signal: protocol.Signal, at: int) -> None:
        match signal:
            case Ticket():
                known = self._tickets.get(key_of(signal)) if signal.request.id else None
                if known is None or 0 < known.free_at_ms <= at:
                    signal.place, signal.asked_ms = self._next_place, at
                    self._next_place += 1
                    self._tickets[key_of(signal)] = signal
            case Release() if ticket := self._tickets.get((signal.id, signal.run_id)):
                self._next_token = max(self._next_token, signal.next_token)
                if signal.unquiet and ticket.token and not ticket.request.loan:
                    _void(ticket, at)
                else:
                    del self._tickets[key_of(ticket)]
            case int() | Revoke():
                token = signal if isinstance(signal, int) else signal.token
                for ticket in (t for t in self._holders() if not t.request.loan):
                    if isinstance(signal, Revoke) and token in (0, ticket.token):
                        # The run may have closed before it told the holder's activities.
                        ticket.deadline_ms = at
                    elif token == ticket.token:
                        del self._tickets[key_of(ticket)]
            case Member() if signal.remove:
                self._members.pop(signal.name, None)
            case Member() if self._pool:
                self._members[signal.name] = signal
                self._names[signal.mutex_id] = signal.name
            case Notice(kind=Notice.GRANTED) if loan := self._loan(signal.lock_id, signal.id):
                loan.ends_ms = loan.ends_ms or at + loans.TERM_MS
                self._next_token = max(self._next_token, signal.token + 1)
                self._recall(loan, signal.contended)
            case Recall() if loan := self._loan(signal.lock_id, signal.id):
                self._recall(loan, signal.contended)

    @staticmethod
    def _recall(loan: Loan, contended: bool) -> None:
        loan.recalled |= contended
        loan.contended |= contended

    def _loan(self, mutex_id: str, loan_id: str) -> Loan | None:
        loan = self._loans.get(mutex_id)
        return loan if loan and loan.id == loan_id else None

    def told(self, workflow_id: str, signal: str, args: Sequence[Payload], at: int) -> None:
        match signal:
            case protocol.REQUEST_LOCK_SIGNAL_NAME:
                request = protocol.decode(args[1], Request)
                self._loans[workflow_id] = self._loan(workflow_id, request.id) or Loan(
                    member=self._names[workflow_id],
                    mutex_id=workflow_id,
                    id=request.id,
                    queued=not request.only_if_free,
                )
            case protocol.RELEASE_SIGNAL:
                if self._loan(workflow_id, protocol.decode(args[0], Release).id):
                    del self._loans[workflow_id]
            case protocol.ACQUIRE_LOCK_SIGNAL_NAME if len(args) == 1:
                token = protocol.released_token(args[0].data.decode().strip('"'))
                self._granted_to_go(workflow_id, token or 0, at)
            case protocol.ACQUIRE_LOCK_SIGNAL_NAME | protocol.NOTICE_SIGNAL:
                self._answered(protocol.decode(args[-1], Notice), at)

    def _answered(self, notice: Notice, at: int) -> None:
        key = (notice.id, notice.run_id)
        self._next_place = max(self._next_place, notice.place + 1)
        if notice.kind == Notice.GRANTED and key in self._refused:
            self._tickets.setdefault(key, self._refused.pop(key))
        ticket = self._tickets.get(key)
        if ticket is None:
            return
        if notice.kind == Notice.GRANTED and notice.token != ticket.token:
            self._grant(ticket, notice.token, notice.deadline_ms, at)
            ticket.member = notice.member
            if notice.member in self._members:
                self._members[notice.member] = self._members.pop(notice.member)
        elif notice.kind == Notice.EXTENDED:
            ticket.deadline_ms = notice.deadline_ms
        elif notice.kind in _REFUSALS and not ticket.token:
            self._refused[key] = self._tickets.pop(key)

    def _granted_to_go(self, workflow_id: str, token: int, at: int) -> None:
        for ticket in self._tickets.values():
            asked = not ticket.request.id and ticket.workflow_id == workflow_id
            if asked and ticket.token in (0, token):
                self._grant(ticket, token, at + ticket.request.timeout_ms, at)
                return

    def _grant(self, ticket: Ticket, token: int, deadline_ms: int, at: int) -> None:
        ticket.token, ticket.deadline_ms, ticket.granted_ms = token, deadline_ms, at
        ticket.free_at_ms, ticket.grants_sent = 0, 1
        self._next_token = max(self._next_token, token + 1)

    def published(self, validity: Validity, at: int) -> None:
        for ticket in self._holders():
            if ticket.token <= validity.through and ticket.token not in validity.deadlines_ms:
                _void(ticket, at)

    def state(self, closed_at: int) -> State:
        state = State(
            version=protocol.VERSION,
            pool=self._pool,
            next_token=self._next_token,
            next_place=self._next_place,
        )
        # Of two tickets on one member, the earlier had been seen off before the later's grant.
        latest = {t.member or t.token: t for t in sorted(self._holders(), key=lambda t: t.token)}
        standing = [t for t in latest.values() if not 0 < t.free_at_ms <= closed_at]
        permits = max(standing, key=lambda t: t.token, default=Ticket()).request.permits or 1
        for ticket in standing:
            # So had one that disagrees with the latest on the number of permits.
            if (ticket.request.permits or 1) == permits:
                # A Go caller is sent its grant only once, so it matters whether it has been.
                ticket.grants_sent = 2 if ticket.request.id or ticket.grants_sent else 0
                state.holders.append(ticket)
        for loan in self._loans.values():
            # What a terminated run has sent need not arrive.
            loan.sent = False
        by_member = {loan.member: loan for loan in self._loans.values()}
        in_use = [by_member.pop(t.member) for t in state.holders if t.member in by_member]
        state.loans.extend(loan for loan in in_use if loan.ends_ms)
        # The table refused what did not fit, without a trace here. Waiters will ask again.
        room = sizes.MAX_LOAD - sizes.load(state)
        room -= 0 if self._pool else sizes.GRANT * len(state.holders)
        held = sizes.held_members(state)
        for member in self._members.values():
            counted = sizes.of_member(held[member.name]) if member.name in held else 0
            if (more := sizes.of_member(member) - counted) <= room:
                room -= more
                state.members.append(member)
                if member.name in by_member:
                    state.loans.append(by_member[member.name])
        waiters = sorted((t for t in self._tickets.values() if not t.token), key=lambda t: t.place)
        for ticket in waiters[:MAX_WAITERS]:
            if (room := room - sizes.of_ticket(ticket)) >= 0:
                state.waiters.append(ticket)
        return state


def _void(ticket: Ticket, at: int) -> None:
    ticket.free_at_ms = ticket.free_at_ms or at + ticket.request.grace_ms

"""The holders and waiters of one lock, and the rules that every kind of lock shares."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable

from temporal_threads.locks.protocol import (
    DEFAULT_GO_TIMEOUT_MS,
    VERSION,
    GoCallerRelease,
    LockMessage,
)
from temporal_threads.locks.protocol.go import is_go_caller
from temporal_threads.locks.protocol.rates import is_from_process
from temporal_threads.locks.protocol.terms import version_of_request, version_of_state
from temporal_threads.locks.table import custody, reports, sizes
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.loans import borrower_of
from temporal_threads.locks.table.policy import GrantPolicy
from temporal_threads.locks.table.ranking import Ranking
from temporal_threads.locks.table.tickets import (
    TicketKey,
    due_at,
    has_ended,
    key_answered_by,
    key_of,
    leaves_at,
    may_leave,
    outcome_after,
)
from temporal_threads.proto.locks_pb2 import (
    Custody,
    Extend,
    HolderClosed,
    InUse,
    Notice,
    Recall,
    Release,
    Report,
    Revoke,
    State,
    Ticket,
    Validity,
)

PolicyFactory = Callable[["Table", State], GrantPolicy]

# A timer can be a second late. If one is later than this, the server may have been down.
_LATE_MS = 2_000
# A database that is rolled back forgets the latest tokens. The clock does not go back with it, so
# no token is issued twice if each is at most this far behind the time in microseconds.
_MAX_TOKEN_LAG = 1_000_000


class Table:
    """One lock's holders, waiters and unsent notices, with a policy that chooses whom to grant.

    Times are passed in, as milliseconds. Other code may read the public fields, and changes them
    only through the methods. ``check`` tests these invariants whenever a table is saved or resumed:

    - No ticket both holds and waits.
    - The waiters are in order of place, and the policy would grant none of them.
    - Every token is below ``next_token``.

    No message makes the table look at every waiter, because thousands of messages can arrive in
    one workflow task.
    """

    def __init__(self, state: State, config: TableConfig, make_policy: PolicyFactory) -> None:
        """Load ``state`` as it is. A running lock uses ``resume`` or ``inherit`` instead."""
        self.config = config
        self.next_token = state.next_token
        self.next_place = max(state.next_place, 1)
        self.holders = {key_of(ticket): ticket for ticket in state.holders}
        """This includes those whose leases have ended, until their work must have stopped."""
        self.waiters: OrderedDict[TicketKey, Ticket] = OrderedDict()
        self.try_waiters: dict[TicketKey, Ticket] = {}
        """The waiters that set ``only_if_free``. They stay only until another lock has answered."""
        self.unsent = deque(state.unsent)
        self.must_recall = False
        """A pool has borrowed this mutex, and has yet to be told that someone else wants it."""
        self.takes_tokens_from_clock: Callable[[], bool] = lambda: True
        """Asked when the next token has fallen behind the clock. A workflow puts its gate here."""
        self.has_spare_room: Callable[[], bool] = lambda: True
        """Asked when only the spare room could take a request. A workflow puts its gate here."""
        self.ranking = Ranking(config.ageing_ms, state.aged_ms)
        self._holds_back_grants = False
        self._probe_requested = False
        self._validity_changed = False
        self._ticket_bytes = sum(map(sizes.of_ticket, state.holders))
        self._go_callers = sum(map(is_go_caller, state.holders))
        self._nothing_due_before: float = 0
        self.policy = make_policy(self, state)
        for ticket in state.waiters:
            self.enqueue(ticket)

    # Passing from one run to the next.

    @classmethod
    def resume(cls, state: State, config: TableConfig, make_policy: PolicyFactory) -> Table:
        """Carry on from the state that a run saved when it continued as new."""
        table = cls(state, config, make_policy)
        table.check()
        # Make the grants again that there was no room to carry over.
        carried = {notice.token for notice in table.unsent if notice.kind == Notice.GRANTED}
        for ticket in table.holders.values():
            if not (ticket.grants_sent or has_ended(ticket) or ticket.token in carried):
                table._notify(ticket, Notice.GRANTED)
        return table

    @classmethod
    def inherit(
        cls, state: State, config: TableConfig, make_policy: PolicyFactory, now: int
    ) -> Table:
        """Take over a state that was recovered from the history of a stopped run.

        That run's signals may not have arrived, so every holder is told again where it stands. The
        run may not have judged its waiters either, so each is admitted as a new request would be.
        """
        held = State()
        held.CopyFrom(state)
        del held.waiters[:], held.unsent[:]
        table = cls.resume(held, config, make_policy)
        table._validity_changed = True
        for ticket in table.holders.values():
            reports.allow_for_silence(ticket, now)
            if ticket.grants_sent or has_ended(ticket):
                table._repeat_answer(ticket)
        # What is free must not go to the earliest waiter if a later one is more urgent.
        queued = (ticket.request for ticket in state.waiters if not ticket.request.only_if_free)
        table._holds_back_grants = any(request.priority for request in queued)
        for ticket in state.waiters:
            table._request(ticket, now)
            table.grant_waiters(now)
        if table._holds_back_grants:
            table._holds_back_grants = False
            table.grant_waiters(now)
        return table

    def state(self) -> State:
        """Save the table. The result fits one payload, for which some notices may be left out."""
        self.check()
        used_bytes = self.used_bytes() + sizes.OUTCOME_BYTES * len(self.holders)
        state = State(
            next_token=self.next_token,
            next_place=self.next_place,
            holders=self.holders.values(),
            waiters=self.waiters.values(),
            unsent=sizes.notices_that_fit(self.unsent, used_bytes, self.config),
            payload_bytes=self.config.payload_bytes,
            aged_ms=self.ranking.now if self.ranking.has_priorities else 0,
        )
        sizes.fit_reports(state.holders, self.config)
        self.policy.save(state)
        state.version = version_of_state(state)
        return state

    def check(self) -> None:
        places = [ticket.place for ticket in self.waiters.values()]
        assert not self.holders.keys() & self.waiters.keys(), "a ticket both holds and waits"
        assert places == sorted(places), "waiters are out of order"
        assert self.policy.next_grant() is None, "a waiter could be granted"
        assert all(0 < t.token < self.next_token for t in self.holders.values()), "a bad token"
        self.policy.check()

    # Questions.

    @property
    def idle(self) -> bool:
        """Whether nothing would be lost if the lock's workflow ended."""
        return not (self.holders or self.waiters or self.unsent) and self.policy.idle

    @property
    def is_awaited(self) -> bool:
        """Whether anyone waits for a holder to leave, in this table or in another."""
        return bool(self.waiters) or self.policy.needs_probes

    @property
    def needs_probes(self) -> bool:
        """Whether anyone would gain if the lock found that a holder's run has closed."""
        return self._probe_requested or self.is_awaited

    @property
    def borrower(self) -> Ticket | None:
        """The pool that has borrowed this mutex, if one has."""
        return borrower_of(self.holders.values())

    @property
    def has_go_callers(self) -> bool:
        return self._go_callers > 0

    def outlives_go_timeout(self, message: LockMessage | None, now: int) -> bool:
        """Say whether this is a Go request that must not get the run's own, shorter Go timeout.

        Go's lock would have ended, and this caller would have started it with a timeout of its own.
        Ours is still open, for a loan or a grace period, and has no way to learn that timeout.
        """
        if not isinstance(message, Ticket) or not is_go_caller(message) or self.waiters:
            return False
        lingering = (
            ticket.request.loan or has_ended(ticket) or 0 < ticket.deadline_ms <= now
            for ticket in self.holders.values()
        )
        is_shorter = message.request.timeout_ms < DEFAULT_GO_TIMEOUT_MS
        return is_shorter and bool(self.holders) and all(lingering)

    def find(self, key: TicketKey) -> Ticket | None:
        return self.holders.get(key) or self.waiters.get(key)

    def valid_holders(self) -> list[Ticket]:
        """Give the holders whose leases have not ended."""
        return [ticket for ticket in self.holders.values() if not has_ended(ticket)]

    def watched_holders(self) -> list[Ticket]:
        """Give the holders that would leave sooner if their runs were found to have closed."""
        return [t for t in self.holders.values() if not leaves_at(t)]

    def leases(self, token: int | None) -> list[Ticket]:
        """Give the holder that has ``token``, or every holder for None.

        A loan is never among them, because only its pool's release may end it.
        """
        return [t for t in self.holders.values() if token in (None, t.token) and not t.request.loan]

    def validity(self) -> Validity:
        deadlines = {ticket.token: ticket.deadline_ms for ticket in self.valid_holders()}
        return Validity(version=VERSION, through=self.next_token - 1, deadlines_ms=deadlines)

    def used_bytes(self, newcomer: Ticket | None = None) -> int:
        """Give how much of ``config.max_bytes`` is used, or would be with one more waiter."""
        more = sizes.of_ticket(newcomer) if newcomer else 0
        return self._ticket_bytes + more + self.policy.reserved_bytes(newcomer)

    def next_due(self) -> int | None:
        """Give the time at which ``advance`` next has something to do."""
        times = map(due_at, self.holders.values())
        return min(filter(None, [*times, self.policy.next_due()]), default=None)

    # Inputs.

    def apply(self, message: LockMessage, now: int) -> None:
        """Act on one message. Any message may be repeated, late or out of order."""
        self.policy.receive(message, now)
        match message:
            case Ticket():
                self._request(message, now)
            case Release():
                self._release(message, now)
            case GoCallerRelease():
                for ticket in self.leases(message.token):
                    self._let_go(ticket, Release(outcome=Notice.RELEASED), now)
            case Extend():
                self._extend(message, now)
            case Report():
                self._report(message, now)
            case Revoke():
                self._revoke(message, now)
            case Custody():
                self._custody(message, now)
            case InUse():
                self._loan_in_use(message)
            case HolderClosed():
                for token in message.tokens:
                    self.holder_closed(token, now)
                for place in message.places:
                    self.waiter_closed(place)
        self.grant_waiters(now)

    def advance(self, now: int) -> None:
        """End the leases, grace periods and reports that have run out, and grant what is free."""
        if now >= self._nothing_due_before:
            for ticket in list(self.holders.values()):
                if 0 < ticket.deadline_ms <= now:
                    self.end_lease(ticket, now, "its unlock_timeout passed")
                if may_leave(ticket, now - _LATE_MS):
                    reports.allow_for_silence(ticket, now)
                if may_leave(ticket, now):
                    self.remove(key_of(ticket))
            self._nothing_due_before = self.next_due() or math.inf
        self.grant_waiters(now)

    def holder_closed(self, token: int, now: int) -> None:
        """End the lease of a holder whose run has closed. Its activities may still be running."""
        for ticket in self.leases(token):
            # If a later run believes that it has inherited the lease, it must hear otherwise.
            self.end_lease(ticket, now, "its workflow has closed" if ticket.request.carry else None)
            reports.end_standing(ticket, now + ticket.request.grace_ms)
            self._note_due(due_at(ticket))

    def waiter_closed(self, place: int) -> None:
        """Drop a waiter that holds others back, and whose run has closed."""
        for ticket in self.policy.obstructing_waiters():
            if ticket.place == place:
                self.remove(key_of(ticket))

    def grant_undeliverable(self, token: int, now: int) -> None:
        """Take back a grant whose caller could not be signalled."""
        for ticket in self.leases(token):
            if ticket.request.carry and ticket.grants_sent > 1:
                # An earlier copy may have arrived, and its run may have handed the lease over.
                self.request_probe()
            elif ticket.grants_sent > 1 or ticket.running:
                # An earlier copy may have arrived, and work may have begun.
                self.end_lease(ticket, now)
            else:
                self.remove(key_of(ticket))
                self._validity_changed = True
        self.grant_waiters(now)

    # Outputs. Each method gives a thing once, and the caller has to send it.

    def take_validity(self) -> Validity | None:
        """Give the validity if activities need a new one. A grant or a release needs none."""
        changed, self._validity_changed = self._validity_changed, False
        return self.validity() if changed else None

    def take_notice(self) -> Notice | None:
        """Give the next notice for a caller. A grant whose lease has ended meanwhile is dropped."""
        while self.unsent:
            notice = self.unsent.popleft()
            if notice.kind != Notice.GRANTED or not notice.token:
                return notice
            ticket = self.holders.get(key_answered_by(notice))
            if ticket is not None and ticket.token == notice.token and not has_ended(ticket):
                ticket.grants_sent += 1
                notice.contended = bool(self.waiters)
                return notice
        return None

    def take_recall(self) -> Recall:
        """Give the recall for the ``borrower``. It is sent repeatedly while anyone waits."""
        assert self.borrower is not None
        self.must_recall = False
        return Recall(
            version=VERSION,
            id=self.borrower.request.id,
            contended=len(self.waiters) > len(self.try_waiters),
            place=self.next_place - 1 if self.try_waiters else 0,
        )

    def probe_started(self) -> None:
        """Note that the probe which ``request_probe`` asked for is under way."""
        self._probe_requested = False

    # Operations. The rules below, the policies and recovery are all made of these.

    def raise_counters(self, *, next_token: int = 0, next_place: int = 0) -> None:
        """Make sure that no later token or place is below these."""
        self.next_token = max(self.next_token, next_token)
        self.next_place = max(self.next_place, next_place)

    def assign_place(self, ticket: Ticket, now: int) -> None:
        """Number a request in order of arrival. An inherited one keeps its place and its time."""
        ticket.place = ticket.place or self.next_place
        ticket.asked_ms = ticket.asked_ms or now
        self.raise_counters(next_place=ticket.place + 1)

    def enqueue(self, ticket: Ticket) -> None:
        """Add a ticket that has a place to the back of the queue, whatever the limits."""
        self.waiters[key_of(ticket)] = ticket
        if ticket.request.only_if_free:
            self.try_waiters[key_of(ticket)] = ticket
        self._ticket_bytes += sizes.of_ticket(ticket)
        self._go_callers += is_go_caller(ticket)
        self.ranking.enqueued(ticket)
        self.policy.enqueued(ticket)

    def grant_waiters(self, now: int) -> None:
        """Grant each waiter that the policy chooses, until it chooses none."""
        self.ranking.advance(now)
        self.policy.advance(now)
        while not self._holds_back_grants and (chosen := self.policy.next_grant()):
            ticket, member = chosen
            timeout_ms = 0 if ticket.request.deadline_deferred else ticket.request.timeout_ms
            deadline_ms = now + timeout_ms if timeout_ms else 0
            if now * 1000 - self.next_token > _MAX_TOKEN_LAG and self.takes_tokens_from_clock():
                self.raise_counters(next_token=now * 1000)
            ticket.outcome = self.policy.take_outcome(chosen)
            self.start_lease(
                ticket, now, token=self.next_token, member=member, deadline_ms=deadline_ms
            )
            self._notify(ticket, Notice.GRANTED)
            self.must_recall = False
            self.policy.granted(ticket)

    def start_lease(
        self, ticket: Ticket, now: int, *, token: int, member: str, deadline_ms: int
    ) -> None:
        """Make a ticket that is in the table the holder of a valid lease, and tell nobody."""
        ticket.token, ticket.member, ticket.granted_ms = token, member, now
        ticket.deadline_ms, ticket.free_at_ms = deadline_ms, 0
        ticket.released = ticket.forced = False
        del ticket.running[:]
        ticket.ClearField("custody")
        self._note_due(deadline_ms)
        self.raise_counters(next_token=token + 1)
        if key_of(ticket) in self.waiters:
            self._dequeue(ticket)
        self.holders[key_of(ticket)] = ticket

    def set_deadline(self, ticket: Ticket, deadline_ms: int) -> None:
        ticket.deadline_ms = deadline_ms
        self._note_due(deadline_ms)
        self._validity_changed = True

    def end_lease(self, ticket: Ticket, now: int, reason: str | None = None) -> None:
        """Start a holder's grace period if it has not begun, and send it any ``reason``."""
        if not has_ended(ticket):
            ticket.free_at_ms = now + ticket.request.grace_ms
            ticket.outcome = Notice.LOST
            self._note_due(ticket.free_at_ms)
            self._validity_changed = True
            if reason is not None:
                self._notify(ticket, Notice.REVOKED, reason)

    def revoke(self, ticket: Ticket, now: int, reason: str, *, force: bool) -> None:
        """End a lease for an operator."""
        self.end_lease(ticket, now, reason)
        if force:
            self.override_reports(ticket)

    def override_reports(self, ticket: Ticket) -> None:
        """Let a holder leave after its grace period, whatever is or will be reported."""
        ticket.forced = True
        del ticket.running[:]
        self._note_due(due_at(ticket))

    def remove(self, key: TicketKey) -> None:
        """Take a waiter or a holder out of the table at once, if it is there."""
        if ticket := self.waiters.get(key):
            self._dequeue(ticket)
        elif ticket := self.holders.pop(key, None):
            self.policy.holder_removed(ticket)
        else:
            return
        self._ticket_bytes -= sizes.of_ticket(ticket)
        self._go_callers -= is_go_caller(ticket)

    def refuse(self, waiter: Ticket, kind: Notice.Kind, reason: str = "") -> None:
        """Take a waiter out of the table, and tell its caller why."""
        self.remove(key_of(waiter))
        self._notify(waiter, kind, reason)
        if kind == Notice.BUSY and not self.borrower:
            # The holder may have closed, and then the caller's next try should succeed.
            self.request_probe()

    def grant_without_lease(self, waiter: Ticket) -> None:
        """Grant a waiter something that it never gives back. The grant has no token."""
        self.remove(key_of(waiter))
        self._notify(waiter, Notice.GRANTED)

    def request_probe(self) -> None:
        """Have the holders' runs checked once, even if nobody is waiting."""
        self._probe_requested = True

    # The rules for each message.

    def _request(self, ticket: Ticket, now: int) -> None:
        if not is_go_caller(ticket):
            if holder := self.holders.get(key_of(ticket)):
                self._repeat_answer(holder)
                return
            if key_of(ticket) in self.waiters:
                return
        self.advance(now)
        self.assign_place(ticket, now)
        if conflict := self.policy.conflict(ticket):
            self._notify(ticket, Notice.PERMITS_DIFFER, conflict)
        elif not self._has_room_for(ticket):
            reason = f"{len(self.waiters):,} requests are waiting"
            if others := self.policy.other_occupants():
                reason += f", beside {others}"
            self._notify(ticket, Notice.QUEUE_FULL, reason)
        else:
            self.enqueue(ticket)
            if self.borrower:
                is_first_to_queue = len(self.waiters) == len(self.try_waiters) + 1
                self.must_recall |= ticket.request.only_if_free or is_first_to_queue
            self.policy.admitted(ticket, now)

    def _has_room_for(self, ticket: Ticket) -> bool:
        if len(self.waiters) >= self.config.max_waiters:
            return False
        if self.used_bytes(ticket) <= self.config.max_bytes:
            return True
        ticket_bytes = self._ticket_bytes + sizes.of_ticket(ticket)
        return ticket_bytes <= self.config.spare_ticket_bytes and self.has_spare_room()

    def _release(self, release: Release, now: int) -> None:
        key = (release.id, release.run_id)
        holder = self.holders.get(key)
        if holder:
            self.raise_counters(next_token=release.next_token)
        if holder and not holder.request.loan:
            self._let_go(holder, release, now)
        elif release.id:
            if holder:
                holder.outcome = outcome_after(holder, release)
            self.remove(key)

    def _let_go(self, holder: Ticket, release: Release, now: int) -> None:
        """Act on a holder's own release. It answers for the standing reports, but for no others."""
        work_may_be_running = release.unquiet
        holder.outcome = outcome = outcome_after(holder, release)
        reports.end_standing(holder, now + holder.request.grace_ms if work_may_be_running else now)
        if not work_may_be_running and all(work.until_ms <= now for work in holder.running):
            self.remove(key_of(holder))
            return
        self.end_lease(holder, now)
        holder.released, holder.outcome = True, outcome
        if not work_may_be_running:
            holder.free_at_ms = now
        self._note_due(due_at(holder))

    def _report(self, report: Report, now: int) -> None:
        # A report can come just before the lock ends the lease, so it counts on a valid one too.
        holder = self.holders.get((report.id, report.run_id))
        if holder and not holder.request.loan:
            reports.note(holder, report, now)
            self._note_due(due_at(holder))

    def _extend(self, extend: Extend, now: int) -> None:
        self.advance(now)
        holder = self.holders.get((extend.id, extend.run_id))
        if holder is None or is_go_caller(holder) or has_ended(holder):
            return
        may_move = holder.deadline_ms or holder.request.deadline_deferred
        if may_move and holder.deadline_ms < extend.deadline_ms:
            self.set_deadline(holder, extend.deadline_ms)
        self._notify(holder, Notice.EXTENDED)

    def _custody(self, message: Custody, now: int) -> None:
        for holder in self.leases(message.token):
            if not message.closed:
                custody.note(holder, message)
            elif custody.is_current(holder, message):
                self.holder_closed(holder.token, now)

    def _revoke(self, revoke: Revoke, now: int) -> None:
        reason = revoke.reason or "an operator released it"
        for ticket in self.leases(revoke.token or None):
            self.revoke(ticket, now, reason, force=revoke.force)
        if self.borrower:
            # The lease in question is the pool's to end, so pass the operator's token on to it.
            self._notify(self.borrower, Notice.REVOKED, reason)
            self.unsent[-1].token = revoke.token
            self.unsent[-1].force = revoke.force

    def _loan_in_use(self, in_use: InUse) -> None:
        """Refuse the requests that were waiting to hear whether the borrower is using the loan."""
        if (in_use.id, "") in self.holders:
            for ticket in [t for t in self.try_waiters.values() if t.place <= in_use.place]:
                self.refuse(ticket, Notice.BUSY)

    def _dequeue(self, ticket: Ticket) -> None:
        del self.waiters[key_of(ticket)]
        self.try_waiters.pop(key_of(ticket), None)
        self.ranking.dequeued(ticket)
        self.policy.dequeued(ticket)

    def _note_due(self, at_ms: int) -> None:
        self._nothing_due_before = min(self._nothing_due_before, at_ms or math.inf)

    def _repeat_answer(self, holder: Ticket) -> None:
        if has_ended(holder):
            self._notify(holder, Notice.REVOKED, "it has ended")
        elif not is_go_caller(holder) and not holder.custody.number:
            self._notify(holder, Notice.GRANTED)

    def _notify(self, ticket: Ticket, kind: Notice.Kind, reason: str = "") -> None:
        if (is_go_caller(ticket) and kind != Notice.GRANTED) or is_from_process(ticket):
            return
        notice = Notice(
            version=VERSION,
            kind=kind,
            workflow_id=ticket.workflow_id,
            run_id=ticket.request.run_id,
            id=ticket.request.id,
            token=ticket.token,
            deadline_ms=ticket.deadline_ms,
            member=ticket.member,
            place=ticket.place,
            reason=reason,
            carry=ticket.request.carry,
        )
        if kind == Notice.GRANTED:
            # An older host that recovers from this history must not pass over this lease.
            notice.version = version_of_request(ticket.request)
            notice.previous = ticket.outcome
            self.policy.annotate_grant(notice)
        self.unsent.append(notice)

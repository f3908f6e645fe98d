"""Every decision that a lock makes, as a state machine with no I/O and no clock.

Invariants, which ``check`` tests whenever the table is carried over or restored:
- no ticket both holds and waits, and no member has two holders;
- waiters are in order of place, and no waiter could be granted;
- every token is below ``next_token``.

A pool grants only those members whose mutexes it has borrowed; loans.py has the rules.

No step looks at every waiter: thousands of signals can arrive in one workflow task.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import assert_never

from temporal_threads.locks import sizes
from temporal_threads.locks.loans import Loans, Wants, borrower_of, suits
from temporal_threads.locks.protocol import VERSION, Signal
from temporal_threads.proto.locks_pb2 import (
    Extend,
    InUse,
    Loan,
    Member,
    Notice,
    Recall,
    Release,
    Revoke,
    State,
    Ticket,
    Validity,
)

MAX_WAITERS = 5_000

Key = tuple[str, str]
Queue = OrderedDict[Key, Ticket]


def key_of(ticket: Ticket) -> Key:
    request = ticket.request
    return (request.id, request.run_id) if request.id else ("", str(ticket.place))


class Table:
    def __init__(self, state: State) -> None:
        self.pool = state.pool
        self.next_token = state.next_token
        self.next_place = max(state.next_place, 1)
        self.holders = {key_of(ticket): ticket for ticket in state.holders}
        """With those whose lease has ended, until the grace period is over."""
        self.waiters: Queue = OrderedDict()
        self.members = {member.name: member for member in state.members}
        self.loans = Loans(state.loans, self.members)
        self.unsent = deque(state.unsent)
        self.validity_changed = False
        self.doubts_holder = False
        """A request was turned away, though the holder may have closed."""
        self.must_recall = False
        """A pool has this mutex, and has yet to hear that somebody wants it."""
        self._queues: dict[Wants, Queue] = {}
        """The waiters again, by the labels that they ask for."""
        self._tries: dict[Key, Ticket] = {}
        """The waiters that will not queue, until another lock has said whether it is free."""
        self._held = {ticket.member for ticket in state.holders if ticket.member}
        self._on_offer = dict.fromkeys(filter(self._is_free, self.members))
        """Free members that a waiter may match. The other free ones match none."""
        self._weight = sizes.load(state)
        self._go_callers = sum(not t.request.id for t in (*state.holders, *state.waiters))
        self._due: float = 0
        """No lease ends and no grace period is over before this."""
        for ticket in state.waiters:
            self._enqueue(ticket)
        self.check()
        # Grants that there was no room to carry over.
        queued = {notice.token for notice in self.unsent if notice.kind == Notice.GRANTED}
        for ticket in self.holders.values():
            if not (ticket.grants_sent or ticket.free_at_ms or ticket.token in queued):
                self._tell(ticket, Notice.GRANTED)

    @classmethod
    def inherit(cls, state: State, now: int) -> Table:
        """Take over from a run that was stopped, and may not have told anyone anything."""
        table = cls(
            State(
                pool=state.pool,
                next_token=state.next_token,
                next_place=state.next_place,
                holders=state.holders,
                members=state.members,
                loans=state.loans,
            )
        )
        table.validity_changed = True
        for loan in list(table.loans.by_id.values()):
            table._return_if_due(loan)
        for ticket in table.holders.values():
            if ticket.grants_sent or ticket.free_at_ms:
                table._remind(ticket)
        for ticket in state.waiters:
            table._request(ticket, now)
            table._grant(now)
        return table

    def state(self) -> State:
        self.check()
        return State(
            version=VERSION,
            pool=self.pool,
            next_token=self.next_token,
            next_place=self.next_place,
            holders=self.holders.values(),
            waiters=self.waiters.values(),
            members=self.members.values(),
            loans=self.loans.by_member.values(),
            unsent=sizes.notices_that_fit(self.unsent, self._weight + self._room_for_grants()),
        )

    def check(self) -> None:
        places = [ticket.place for ticket in self.waiters.values()]
        members = [ticket.member for ticket in self.holders.values() if ticket.member]
        assert not self.holders.keys() & self.waiters.keys(), "a ticket both holds and waits"
        assert len(members) == len(set(members)), "a member has two holders"
        assert places == sorted(places), "waiters are out of order"
        assert self._next_grant() is None, "a waiter could be granted"
        assert all(0 < t.token < self.next_token for t in self.holders.values()), "a bad token"

    def validity(self) -> Validity:
        standing = {t.token: t.deadline_ms for t in self.holders.values() if not t.free_at_ms}
        return Validity(version=VERSION, through=self.next_token - 1, deadlines_ms=standing)

    @property
    def idle(self) -> bool:
        return self.loans.idle and not (self.holders or self.waiters or self.members or self.unsent)

    @property
    def borrower(self) -> Ticket | None:
        return borrower_of(self.holders.values())

    def recall(self) -> Recall:
        """What to tell the ``borrower``, again and again while anyone waits."""
        assert self.borrower is not None
        self.must_recall = False
        return Recall(
            version=VERSION,
            id=self.borrower.request.id,
            contended=len(self.waiters) > len(self._tries),
            place=self.next_place - 1 if self._tries else 0,
        )

    def borrow(self, new_id: Callable[[], str]) -> None:
        """Make a pool's loans fit its waiters. Once for each batch of signals is enough."""
        if not self.pool:
            return
        short = self.loans.borrow(self._queues, new_id)
        for key, ticket in list(self._tries.items()):
            wants = _wants(ticket)
            if wants in short and key not in islice(self._queues[wants], short[wants]):
                self._turn_away(ticket)
        self.loans.withdraw_unwanted(self._queues)

    def has_go_callers(self) -> bool:
        return self._go_callers > 0

    def is_too_full_for(self, entry: Ticket | Member) -> bool:
        if isinstance(entry, Ticket):
            more = sizes.of_ticket(entry) + self._room_for_grants(entry)
        else:
            more = sizes.of_member(entry) - self._member_weight(entry.name)
        return more > 0 and self._weight + more > sizes.MAX_LOAD

    def next_due(self) -> int | None:
        """When ``advance`` next has something to do."""
        times = [t.free_at_ms or t.deadline_ms for t in self.holders.values()]
        times.append((self.loans.first_to_end() or Loan()).ends_ms)
        return min(filter(None, times), default=None)

    def advance(self, now: int) -> None:
        if now >= self._due:
            for ticket in list(self.holders.values()):
                if 0 < ticket.deadline_ms <= now:
                    self._void(ticket, now, "its unlock_timeout passed")
                if 0 < ticket.free_at_ms <= now:
                    self._remove(key_of(ticket))
            self._due = self.next_due() or math.inf
        self._grant(now)

    def apply(self, signal: Signal, now: int) -> None:
        """Act on one signal. Any of them may be repeated, late or out of order."""
        match signal:
            case Ticket():
                self._request(signal, now)
            case Release():
                key = (signal.id, signal.run_id)
                if key in self.holders:
                    self.next_token = max(self.next_token, signal.next_token)
                if signal.unquiet and key in self.holders and not self.borrower:
                    self._void(self.holders[key], now, None)
                elif signal.id:
                    self._remove(key)
            case int():
                for ticket in self._with_token(signal):
                    self._remove(key_of(ticket))
            case Extend():
                self._extend(signal, now)
            case Revoke():
                reason = signal.reason or "an operator released it"
                for ticket in self._with_token(signal.token or None):
                    self._void(ticket, now, reason)
                if self.borrower:
                    self._tell(self.borrower, Notice.REVOKED, reason)
                    self.unsent[-1].token = signal.token
            case Member():
                self._change_member(signal)
            case InUse():
                if (signal.id, "") in self.holders:
                    for ticket in [t for t in self._tries.values() if t.place <= signal.place]:
                        self._turn_away(ticket)
            case Notice():
                self._hear_of_loan(signal, now)
            case Recall():
                self._answer_recall(signal)
            case str():
                self._leave_go_host(signal)
            case _:
                assert_never(signal)
        self._grant(now)

    def holder_closed(self, token: int, now: int) -> None:
        for ticket in self._with_token(token):
            self._void(ticket, now, None)

    def grant_undeliverable(self, token: int, now: int) -> None:
        for ticket in self._with_token(token):
            if ticket.grants_sent > 1:
                # An earlier copy may have arrived, and work may have begun.
                self._void(ticket, now, None)
            else:
                self._remove(key_of(ticket))
                self.validity_changed = True
        self._grant(now)

    def take_notice(self) -> Notice | None:
        """The next thing to tell a caller."""
        while self.unsent:
            notice = self.unsent.popleft()
            if notice.kind != Notice.GRANTED:
                return notice
            ticket = self.holders.get(
                (notice.id, notice.run_id if notice.id else str(notice.place))
            )
            if ticket is not None and ticket.token == notice.token and not ticket.free_at_ms:
                ticket.grants_sent += 1
                notice.contended = bool(self.waiters)
                return notice
        return None

    def _request(self, ticket: Ticket, now: int) -> None:
        """``ticket`` has a place already if it is inherited."""
        request = ticket.request
        if request.id and (key := key_of(ticket)) in self.holders:
            self._remind(self.holders[key])
            return
        if request.id and key in self.waiters:
            self.loans.repeat(now)
            return
        self.advance(now)
        ticket.place = ticket.place or self.next_place
        ticket.asked_ms = ticket.asked_ms or now
        self.next_place = max(self.next_place, ticket.place + 1)
        if (request.permits or 1) != (permits := self._permits(ticket)):
            self._tell(ticket, Notice.PERMITS_DIFFER, f"it is in use with permits={permits}")
            return
        if len(self.waiters) >= MAX_WAITERS or self.is_too_full_for(ticket):
            self._tell(ticket, Notice.QUEUE_FULL, f"{len(self.waiters):,} requests are waiting")
            return
        # If another waits for the same labels, no free member has them.
        behind_its_like = _wants(ticket) in self._queues
        self._enqueue(ticket)
        self._weight += sizes.of_ticket(ticket)
        self._go_callers += not request.id
        free = (member for member in self.members.values() if self._is_free(member.name))
        if not behind_its_like and (member := next((m for m in free if matches(m, ticket)), None)):
            self._on_offer[member.name] = None
        if self.borrower:
            self.must_recall |= request.only_if_free or len(self.waiters) == len(self._tries) + 1
        elif request.only_if_free and not self.pool:
            self._grant(now)
            if key_of(ticket) in self._tries:
                self._turn_away(ticket)

    def _turn_away(self, ticket: Ticket) -> None:
        self._remove(key_of(ticket))
        self._tell(ticket, Notice.BUSY)
        self.doubts_holder |= not self.borrower

    def _enqueue(self, ticket: Ticket) -> None:
        key = key_of(ticket)
        self.waiters[key] = self._queues.setdefault(_wants(ticket), OrderedDict())[key] = ticket
        if ticket.request.only_if_free:
            self._tries[key] = ticket

    def _dequeue(self, ticket: Ticket) -> None:
        key, wants = key_of(ticket), _wants(ticket)
        del self.waiters[key], self._queues[wants][key]
        self._tries.pop(key, None)
        if not self._queues[wants]:
            del self._queues[wants]
            self.loans.no_longer_wanted(wants)

    def _room_for_grants(self, newcomer: Ticket | None = None) -> int:
        """A ticket grows when it is granted. In a pool, each member's size allows for that."""
        tickets = len(self.holders) + len(self.waiters) + 1
        return 0 if self.pool else sizes.GRANT * min(self._permits(newcomer or Ticket()), tickets)

    def _member_weight(self, name: str) -> int:
        """One that has been removed still takes room in its holder's ticket."""
        if name in self.members or name in self._held:
            loan = self.loans.by_member.get(name)
            return sizes.of_member(self.members.get(name) or sizes.removed_member(name, loan))
        return 0

    def _permits(self, default: Ticket) -> int:
        """What those now in the table agree on."""
        ticket = next(iter((self.holders or self.waiters).values()), default)
        return ticket.request.permits or 1

    def _next_grant(self) -> tuple[Ticket, str] | None:
        if not self.pool:
            first = next(iter(self.waiters.values()), None)
            return (first, "") if first and len(self.holders) < self._permits(first) else None
        heads = (next(iter(queue.values())) for queue in self._queues.values())
        for ticket in sorted(heads, key=lambda head: head.place) if self._on_offer else ():
            for name in self._on_offer:
                if matches(self.members[name], ticket):
                    return ticket, name
        self._on_offer.clear()
        return None

    def _grant(self, now: int) -> None:
        while (loan := self.loans.first_to_end()) and loan.ends_ms <= now:
            self.loans.recall(loan)
            self._return_if_due(loan)
        while found := self._next_grant():
            ticket, member = found
            ticket.member, ticket.token, ticket.granted_ms = member, self.next_token, now
            ticket.deadline_ms = now + ticket.request.timeout_ms if ticket.request.timeout_ms else 0
            self._due = min(self._due, ticket.deadline_ms or math.inf)
            self.next_token += 1
            self._dequeue(ticket)
            self.holders[key_of(ticket)] = ticket
            if member:
                self.members[member] = self.members.pop(member)
                self._held.add(member)
                del self._on_offer[member]
            self._tell(ticket, Notice.GRANTED)
            if not self.pool:
                self.must_recall = False
                for other in list(self._tries.values()):
                    self._turn_away(other)

    def _extend(self, extend: Extend, now: int) -> None:
        self.advance(now)
        ticket = self.holders.get((extend.id, extend.run_id))
        if ticket is None or not extend.id or ticket.free_at_ms:
            return
        if 0 < ticket.deadline_ms < extend.deadline_ms:
            ticket.deadline_ms = extend.deadline_ms
            self.validity_changed = True
        self._tell(ticket, Notice.EXTENDED)

    def _change_member(self, member: Member) -> None:
        if not self.pool or (not member.remove and self.is_too_full_for(member)):
            return
        name = member.name
        self._weight -= self._member_weight(name)
        self.members.pop(name, None)
        self._on_offer.pop(name, None)
        if not member.remove:
            self.members[name] = member
        self.loans.member_changed(name)
        self._settle_member(name)

    def _settle_member(self, name: str) -> None:
        self._weight += self._member_weight(name)
        if loan := self.loans.by_member.get(name):
            self._return_if_due(loan)
        if self._is_free(name):
            self._on_offer[name] = None

    def _is_free(self, name: str) -> bool:
        return name in self.members and name not in self._held and self.loans.has(name)

    def _return_if_due(self, loan: Loan) -> None:
        name = loan.member
        if loan.ends_ms and name not in self._held and (loan.recalled or name not in self.members):
            self._on_offer.pop(name, None)
            self.loans.give_back(loan)

    def _hear_of_loan(self, notice: Notice, now: int) -> None:
        loan = self.loans.by_id.get(notice.id)
        if loan is None:
            if notice.kind == Notice.GRANTED and self.pool:
                self.loans.decline(notice.lock_id, notice.id)
        elif notice.kind == Notice.REVOKED:
            for ticket in self._with_token(notice.token or None):
                if ticket.member == loan.member:
                    self._void(ticket, now, notice.reason)
        elif notice.kind != Notice.GRANTED:
            self.loans.refused(loan)
        elif not loan.ends_ms:
            self.next_token = max(self.next_token, notice.token + 1)
            self.loans.granted(loan, now)
            # Even one that has been recalled serves a holder, or two pools could starve each other.
            if self._is_free(loan.member):
                self._on_offer[loan.member] = None
                self._grant(now)
            if notice.contended or loan.recalled:
                self.loans.recall(loan)
                self._return_if_due(loan)

    def _answer_recall(self, recall: Recall) -> None:
        loan = self.loans.by_id.get(recall.id)
        if loan is None:
            if self.pool:
                self.loans.decline(recall.lock_id, recall.id)
            return
        held = loan.member in self._held
        self.doubts_holder |= held
        if recall.contended or (loan.ends_ms and not held):
            self.loans.recall(loan)
            self._return_if_due(loan)
        if recall.place and recall.id in self.loans.by_id:
            self.loans.say_in_use(loan, recall.place)

    def _leave_go_host(self, release_name: str) -> None:
        """Its grant does not say which mutex it is from, so every unanswered loan is given up."""
        members = [self.members[loan.member] for loan in self.loans.unanswered]
        for loan in self.loans.unanswered:
            self.loans.give_back(loan, go_release=release_name)
        for wants, queue in list(self._queues.items()):
            for ticket in list(queue.values()) if any(suits(m, wants) for m in members) else ():
                self._remove(key_of(ticket))
                self._tell(ticket, Notice.GO_HOSTED)

    def _void(self, ticket: Ticket, now: int, reason: str | None) -> None:
        if not ticket.free_at_ms:
            ticket.free_at_ms = now + ticket.request.grace_ms
            self._due = min(self._due, ticket.free_at_ms)
            self.validity_changed = True
            if reason is not None:
                self._tell(ticket, Notice.REVOKED, reason)

    def _remove(self, key: Key) -> None:
        if ticket := self.waiters.get(key):
            self._dequeue(ticket)
        elif not (ticket := self.holders.pop(key, None)):
            return
        self._weight -= sizes.of_ticket(ticket)
        self._go_callers -= not ticket.request.id
        if ticket.member:
            self._weight -= self._member_weight(ticket.member)
            self._held.remove(ticket.member)
            self._settle_member(ticket.member)

    def _remind(self, ticket: Ticket) -> None:
        if ticket.free_at_ms:
            self._tell(ticket, Notice.REVOKED, "it has ended")
        elif ticket.request.id:
            # A Go caller would take a second copy for the answer to its next request.
            self._tell(ticket, Notice.GRANTED)

    def _tell(self, ticket: Ticket, kind: Notice.Kind, reason: str = "") -> None:
        if ticket.request.id or kind == Notice.GRANTED:
            self.unsent.append(
                Notice(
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
                )
            )
            if kind == Notice.GRANTED and (loan := self.loans.by_member.get(ticket.member)):
                self.unsent[-1].mutex_id = loan.mutex_id

    def _with_token(self, token: int | None) -> Iterable[Ticket]:
        """Never a loan, which only its pool's release may end."""
        return [t for t in self.holders.values() if token in (None, t.token) and not t.request.loan]


def matches(member: Member, ticket: Ticket) -> bool:
    """Whether a pool's member has every label that the ticket asks for."""
    return suits(member, ticket.request.labels.items())


def _wants(ticket: Ticket) -> Wants:
    return tuple(sorted(ticket.request.labels.items()))

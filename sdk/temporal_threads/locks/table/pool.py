"""What a pool's table adds to a mutex's: members, and the labels that requests ask for.

It grants only those members whose mutexes it has borrowed; loans.py has the rules.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from temporal_threads.locks.protocol import Signal
from temporal_threads.locks.table import sizes
from temporal_threads.locks.table.loans import Loans
from temporal_threads.locks.table.matching import Members, Queues, wants_of
from temporal_threads.locks.table.table import Key, Table, key_of
from temporal_threads.proto.locks_pb2 import Loan, Member, Notice, Recall, State, Ticket


def table_for(state: State) -> type[Table]:
    return PoolTable if state.pool else Table


class PoolTable(Table):
    def __init__(self, state: State) -> None:
        self._members = Members(state.members)
        self.members = self._members.by_name
        self.loans = Loans(state, self._members)
        self._queues: Queues[Key] = Queues(self._members)
        self._held = {ticket.member for ticket in state.holders}
        self._free = dict.fromkeys(filter(self._is_free, self.members))
        """Borrowed, and with no holder."""
        self._on_offer = dict(self._free)
        """The free members that a waiter may match. The others match none."""
        self._may_want_less = True
        # Only a recovered state has any that are due.
        for loan in list(self.loans.by_id.values()):
            self._return_if_due(loan)
        super().__init__(state)

    def state(self) -> State:
        state = super().state()
        state.pool = True
        state.members.extend(self.members.values())
        state.loans.extend(self.loans.by_member.values())
        state.returned.extend(sizes.returns_that_fit(self.loans.returned()))
        return state

    def check(self) -> None:
        super().check()
        assert len(self._held) == len(self.holders), "a member has two holders"

    @property
    def idle(self) -> bool:
        return super().idle and self.loans.idle and not self.members

    @property
    def awaited(self) -> bool:
        return super().awaited or any(loan.contended for loan in self.loans.by_id.values())

    def is_too_full_for(self, member: Member) -> bool:
        more = sizes.of_member(member) - self._member_weight(member.name)
        return more > 0 and self._weight + more > sizes.MAX_LOAD

    def next_due(self) -> int | None:
        loan = self.loans.first_to_end() or Loan()
        return min(filter(None, (super().next_due(), loan.ends_ms)), default=None)

    def apply(self, signal: Signal, now: int) -> None:
        match signal:
            case Ticket() if key_of(signal) in self.waiters:
                self.loans.repeat(now)
            case Member():
                self._change_member(signal)
            case Notice():
                self._hear_of_loan(signal, now)
            case Recall():
                self._answer_recall(signal)
            case str():
                self._leave_go_host(signal)
        super().apply(signal, now)

    def borrow(self, new_id: Callable[[], str]) -> None:
        """Make the loans fit the waiters. Once for each batch of signals is enough."""
        queues = self._queues.by_wants
        short = self.loans.borrow(queues, new_id)
        for key, ticket in list(self._tries.items()):
            wants = wants_of(ticket)
            if wants in short and key not in islice(queues[wants], short[wants]):
                self._turn_away(ticket)
        if self._may_want_less:
            self._may_want_less = False
            for loan in self.loans.unanswered:
                if not any(self._queues.suited_by(loan.member)):
                    self.loans.give_back(loan)

    def _admit(self, ticket: Ticket, now: int) -> None:
        self._enqueue(ticket)
        if name := next(self._members.suiting(wants_of(ticket), self._free), None):
            self._on_offer[name] = None

    def _enqueue(self, ticket: Ticket) -> None:
        super()._enqueue(ticket)
        self._queues.append(key_of(ticket), ticket)

    def _dequeue(self, ticket: Ticket) -> None:
        super()._dequeue(ticket)
        self._queues.remove(key_of(ticket), ticket)
        self._may_want_less |= wants_of(ticket) not in self._queues.by_wants

    def _room_for_grants(self, newcomer: Ticket | None = None) -> int:
        """Each member's size allows for that."""
        return 0

    def _next_grant(self) -> tuple[Ticket, str] | None:
        while name := next(iter(self._on_offer), None):
            if ticket := self._queues.earliest_for(name):
                return ticket, name
            del self._on_offer[name]
        return None

    def _grant(self, now: int) -> None:
        while (loan := self.loans.first_to_end()) and loan.ends_ms <= now:
            self.loans.recall(loan)
            self._return_if_due(loan)
        super()._grant(now)

    def _granted(self, ticket: Ticket) -> None:
        name = ticket.member
        self._members.put(self.members[name])
        self._held.add(name)
        self._take_off_offer(name)

    def _offer_if_free(self, name: str) -> None:
        if self._is_free(name):
            self._free[name] = self._on_offer[name] = None

    def _take_off_offer(self, name: str) -> None:
        self._free.pop(name, None)
        self._on_offer.pop(name, None)

    def _remove(self, key: Key) -> None:
        holder = self.holders.get(key)
        super()._remove(key)
        if holder is not None:
            self._weight -= self._member_weight(holder.member)
            self._held.remove(holder.member)
            self._settle_member(holder.member)

    def _tell(self, ticket: Ticket, kind: Notice.Kind, reason: str = "") -> None:
        super()._tell(ticket, kind, reason)
        if kind == Notice.GRANTED and (loan := self.loans.by_member.get(ticket.member)):
            self.unsent[-1].mutex_id = loan.mutex_id

    def _member_weight(self, name: str) -> int:
        """One that has been removed still takes room in its holder's ticket."""
        if name in self.members or name in self._held:
            loan = self.loans.by_member.get(name)
            return sizes.of_member(self.members.get(name) or sizes.removed_member(name, loan))
        return 0

    def _change_member(self, member: Member) -> None:
        if not member.remove and self.is_too_full_for(member):
            return
        name = member.name
        self._weight -= self._member_weight(name)
        self._members.discard(name)
        self._take_off_offer(name)
        self._may_want_less = True
        if not member.remove:
            self._members.put(member)
        self.loans.member_changed(name)
        self._settle_member(name)

    def _settle_member(self, name: str) -> None:
        self._weight += self._member_weight(name)
        if loan := self.loans.by_member.get(name):
            self._return_if_due(loan)
        self._offer_if_free(name)

    def _is_free(self, name: str) -> bool:
        return name in self.members and name not in self._held and self.loans.has(name)

    def _return_if_due(self, loan: Loan) -> None:
        name = loan.member
        if loan.ends_ms and name not in self._held and (loan.recalled or name not in self.members):
            self._take_off_offer(name)
            self.loans.give_back(loan)

    def _hear_of_loan(self, notice: Notice, now: int) -> None:
        loan = self.loans.by_id.get(notice.id)
        if loan is None:
            if notice.kind == Notice.GRANTED:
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
            self._offer_if_free(loan.member)
            self._grant(now)
            if notice.contended or loan.recalled:
                self.loans.recall(loan, contended=notice.contended)
                self._return_if_due(loan)

    def _answer_recall(self, recall: Recall) -> None:
        loan = self.loans.by_id.get(recall.id)
        if loan is None:
            self.loans.decline(recall.lock_id, recall.id)
            return
        held = loan.member in self._held
        self.doubts_holder |= held
        if recall.contended or (loan.ends_ms and not held):
            self.loans.recall(loan, contended=recall.contended)
            self._return_if_due(loan)
        if recall.place and recall.id in self.loans.by_id:
            self.loans.say_in_use(loan, recall.place)

    def _leave_go_host(self, release_name: str) -> None:
        """Its grant does not say which mutex it is from, so every unanswered loan is given up."""
        for loan in self.loans.unanswered:
            self.loans.give_back(loan, go_release=release_name)
            while ticket := self._queues.earliest_for(loan.member):
                self._remove(key_of(ticket))
                self._tell(ticket, Notice.GO_HOSTED)

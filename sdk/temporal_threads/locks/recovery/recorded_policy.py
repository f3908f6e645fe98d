"""The policy of a table that follows a history, instead of deciding for itself."""

from __future__ import annotations

from temporal_threads.locks.protocol import LockMessage
from temporal_threads.locks.table import loans, outcomes
from temporal_threads.locks.table.matching import member_after
from temporal_threads.locks.table.policy import GrantPolicy
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import may_leave
from temporal_threads.proto.locks_pb2 import (
    FreePermits,
    Loan,
    Member,
    Notice,
    Recall,
    Release,
    Request,
    Resize,
    State,
    Ticket,
)


class RecordedPolicy(GrantPolicy):
    """Grants nothing and asks for no loan, because the history says what the run really did.

    For a pool it keeps the members and loans. A loan exists from when the history shows its request
    being sent until it shows its release being sent. Whether it is due to go back is left to the
    successor's policy.
    """

    def __init__(self, table: Table, state: State) -> None:
        self._table = table
        self._is_pool = state.pool
        self.permits = state.permits if state.HasField("permits") else None
        """A semaphore's size, as in ``State``. With one, the holders' ``permits`` may differ."""
        self.free = FreePermits(lost=state.free.lost)
        """Only ``lost`` is to be trusted, as some leases end without a trace in the history."""
        self._counted: set[int] = set()
        """The tokens of the lost leases that ``free`` has been given."""
        self.members = {member.name: member for member in state.members}
        self.loans = {loan.mutex_id: loan for loan in state.loans}
        """By mutex ID, which is all that a sent signal says of its member."""
        self._member_names = {member.mutex_id: member.name for member in state.members}
        """By mutex ID. Removed members stay here, as a request for one may be sent afterwards."""
        self._member_names.update((loan.mutex_id, loan.member) for loan in state.loans)

    def receive(self, message: LockMessage, now: int) -> None:
        match message:
            case Resize() if not self._is_pool:
                self.permits = message.permits
            case Member(remove=True):
                self.members.pop(message.name, None)
            case Member() if self._is_pool:
                if member := member_after(message, self.members.get(message.name), now):
                    self.members[message.name] = member
                    self._member_names[member.mutex_id] = member.name
            case Notice(kind=Notice.GRANTED) if loan := self._loan(message.lock_id, message.id):
                loans.mark_granted(loan, now, self._table.config)
                self._table.raise_counters(next_token=message.token + 1)
                if message.contended:
                    loans.mark_recalled(loan, contended=True)
            case Recall(contended=True) if loan := self._loan(message.lock_id, message.id):
                loans.mark_recalled(loan, contended=True)

    def holder_removed(self, ticket: Ticket) -> None:
        if (
            not self._is_pool
            and ticket.outcome == Notice.LOST
            and ticket.token not in self._counted
        ):
            self._counted.add(ticket.token)
            outcomes.give_back(self.free, ticket)

    def count_losses(self, at: int) -> None:
        """Count the holders that had left the run's own table by that time. They stay in this."""
        for ticket in self._table.holders.values():
            if may_leave(ticket, at):
                self.holder_removed(ticket)

    def request_sent(self, mutex_id: str, request: Request) -> None:
        if not self._loan(mutex_id, request.id):
            member = self._member_names[mutex_id]
            self.loans[mutex_id] = loans.loan_asked_by(request, member, mutex_id)

    def release_sent(self, mutex_id: str, release: Release) -> None:
        if self._loan(mutex_id, release.id):
            del self.loans[mutex_id]

    def member_granted(self, name: str) -> None:
        """Move a member to the back, so that the successor goes on using the members in turn."""
        if name in self.members:
            self.members[name] = self.members.pop(name)

    def _loan(self, mutex_id: str, loan_id: str) -> Loan | None:
        loan = self.loans.get(mutex_id)
        return loan if loan and loan.id == loan_id else None

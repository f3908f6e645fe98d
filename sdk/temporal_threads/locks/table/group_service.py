"""Carrying out a pool's plans for its groups, and keeping loans for the members that they reserve.

A reserved member's loan stays after its term has ended, so that a long wait costs nothing. One that
somebody else wants goes back, so that a group which waits holds nobody up outside its pool. But
callers that lock the members directly could then starve it. So a group that has yielded several
times keeps its next loan, for as long again as it has waited. It keeps loans only in the order of
their mutexes' IDs, as ``lock_all`` does, and never for ever, so this causes no deadlock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from temporal_threads.locks.table.assignment import Readiness, Unclaimed
from temporal_threads.locks.table.groups import GROUP_IS_ARRIVING, Groups, is_grouped
from temporal_threads.locks.table.loans import Loans
from temporal_threads.locks.table.matching import Members, Queues
from temporal_threads.locks.table.planning import Plan, Planner, Reservation
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import key_of
from temporal_threads.proto.locks_pb2 import Loan, Notice, Ticket

_YIELDS_BEFORE_KEEPING = 3
_SHORTEST_KEEP_MS = 1_000


class GroupService:
    """The part of ``PoolPolicy`` that decides for all its waiters, while a group is among them."""

    def __init__(
        self,
        table: Table,
        members: Members,
        singles: Queues,
        loans: Loans,
        return_if_due: Callable[[Loan], None],
    ) -> None:
        self.groups = Groups(members, table.ranking)
        self.planned: deque[NextGrant] = deque()
        """The grants that the table has yet to make, of the plan that is being carried out."""
        self.kept = {loan.member: loan for loan in loans.by_id.values() if loan.kept_until_ms}
        """The loans that stay although they are due to go back. Each plan reviews them."""
        self._table = table
        self._members = members
        self._singles = singles
        self._loans = loans
        self._return_if_due = return_if_due
        self._reservations: dict[str, Reservation] = {}
        self._unplanned: set[str] = set()
        """The IDs of the loans that were granted after the latest plan."""

    @property
    def is_in_charge(self) -> bool:
        """Whether a complete group waits, so that only a plan may grant anything."""
        return bool(self.groups.by_shape)

    def end_batch(self, free: Iterable[str], new_id: Callable[[], str]) -> None:
        """Grant, borrow, return and refuse. ``free`` is a live view of the free members."""
        table = self._table
        for ticket in self.groups.stranded(table.ranking.now - table.config.group_arrival_ms):
            table.refuse(ticket, Notice.REVOKED, GROUP_IS_ARRIVING)
        is_settled = not (self.is_in_charge or self._reservations or self.kept or self._unplanned)
        while not is_settled:
            plan, has_returned = self._grant_by_plan(free)
            for name in plan.tries[: self._loans.room_for_tries]:
                self._loans.try_member(name, new_id())
            # A return or a refusal leaves members for another plan to claim.
            is_settled = not (self._refuse_hopeless_tries(plan) or has_returned)

    def _grant_by_plan(self, free: Iterable[str]) -> tuple[Plan, bool]:
        """Make a plan, its grants and its reservations. Also say whether a kept loan went back."""
        plan = self._plan(free) if self.is_in_charge else Plan()
        self._reservations = plan.reservations
        self.planned.extend(plan.grants)
        self._table.grant_waiters(self._table.ranking.now)
        self._unplanned.clear()
        kept = list(self.kept.values())
        for loan in kept:
            self._return_if_due(loan)
        return plan, len(self.kept) < len(kept)

    def granted(self, name: str) -> None:
        if self.planned:
            self.planned.popleft()
        self.stop_keeping(name)

    def loan_granted(self, loan: Loan) -> None:
        """Keep a new loan until a plan has had the chance to grant its member."""
        if self.is_in_charge:
            self._unplanned.add(loan.id)

    def keeps(self, loan: Loan, *, is_wanted: bool) -> bool:
        """Decide whether a loan that is due to go back stays for a group."""
        if loan.id in self._unplanned:
            self.kept[loan.member] = loan
            return True
        reservation, now = self._reservations.get(loan.member), self._table.ranking.now
        if reservation is None:
            return False
        if now >= loan.kept_until_ms:
            has_had_its_time, loan.kept_until_ms = loan.kept_until_ms > 0, 0
            leader = reservation.leader
            may_keep = reservation.is_in_order and leader.loans_yielded >= _YIELDS_BEFORE_KEEPING
            if is_wanted and (has_had_its_time or not may_keep):
                leader.loans_yielded = min(leader.loans_yielded + 1, _YIELDS_BEFORE_KEEPING)
                return False
            if is_wanted:
                loan.kept_until_ms = now + max(now - leader.asked_ms, _SHORTEST_KEEP_MS)
        self.kept[loan.member] = loan
        return True

    def stop_keeping(self, name: str) -> None:
        if loan := self.kept.pop(name, None):
            loan.kept_until_ms = 0

    def next_due(self) -> int | None:
        ranking = self._table.ranking
        times: list[int | None] = [loan.kept_until_ms for loan in self.kept.values()]
        if (since := self.groups.incomplete_since()) is not None:
            times.append(since + self._table.config.group_arrival_ms)
        if self._reservations and ranking.has_priorities:
            # A waiter that rises past a group may take what that has reserved.
            queues = (*self._singles.by_wants.values(), *self.groups.by_shape.values())
            times.append(ranking.next_rise(ticket for each in queues for ticket in each.heads()))
        return min(filter(None, times), default=None)

    def reserving_leaders(self) -> list[Ticket]:
        """Give the leader of each group that has reserved a member, and still waits."""
        leaders = {key_of(each.leader): each.leader for each in self._reservations.values()}
        waiting = (leader for key, leader in leaders.items() if key in self._table.waiters)
        return list(filter(self.groups.is_complete, waiting))

    def _plan(self, free: Iterable[str]) -> Plan:
        readiness = dict.fromkeys(self._loans.spare, Readiness.SPARE)
        readiness |= dict.fromkeys(self._loans.being_tried, Readiness.TRYING)
        for name in free:
            is_kept = self._loans.by_member[name].kept_until_ms
            readiness[name] = Readiness.KEPT if is_kept else Readiness.FREE
        for holder in self._table.holders.values():
            # A recovered holder may lack its loan.
            readiness.pop(holder.member, None)
        unclaimed = Unclaimed(self._members, readiness)
        planner = Planner(self._members, self._singles, self.groups, unclaimed)
        return planner.plan(self._table.ranking, self._loans.room_for_tries)

    def _refuse_hopeless_tries(self, plan: Plan) -> bool:
        """Refuse the requests that will not queue and would have to. Say whether there were any."""
        hopeless = [
            ticket
            for key, ticket in self._table.try_waiters.items()
            if plan.hopeful is not None and key not in plan.hopeful
            if not is_grouped(ticket) or self.groups.is_complete(ticket)
        ]
        for ticket in hopeless:
            self._table.refuse(ticket, Notice.BUSY)
        return bool(hopeless)

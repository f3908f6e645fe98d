"""The rules of a pool: its members, and the labels that requests ask for."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from itertools import islice

from temporal_threads.locks.protocol import GoHostGrant, GoHostRelease, LockMessage
from temporal_threads.locks.protocol.terms import (
    DEFAULT_PRIORITY,
    drains_or_restores,
    priority_of,
    stated_priority,
)
from temporal_threads.locks.table import sizes
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.effects import MutexMessage
from temporal_threads.locks.table.group_service import GroupService
from temporal_threads.locks.table.groups import is_grouped
from temporal_threads.locks.table.loans import Loans
from temporal_threads.locks.table.matching import Members, Queues, member_after, wants_of
from temporal_threads.locks.table.policies.permits import permits_conflict
from temporal_threads.locks.table.policy import GrantPolicy, NextGrant
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import key_of
from temporal_threads.proto.locks_pb2 import Loan, Member, Notice, Recall, State, Ticket


class PoolPolicy(GrantPolicy):
    """Grants each free member to the first waiter in rank whose labels it has.

    A member is free if it has no holder and the pool has borrowed its mutex; loans.py has the rules
    for borrowing. A member that is removed or drained keeps its holder, and is granted to nobody
    else. While a group waits, grants are made by ``GroupService`` instead, once for each batch.
    """

    def __init__(self, table: Table, state: State) -> None:
        self._table = table
        self.members = Members(each for each in state.members if not each.HasField("drain"))
        self.drained = {each.name: each for each in state.members if each.HasField("drain")}
        self.loans = Loans(state, self.members, table.config)
        self._queues = Queues(self.members, table.ranking)
        self._service = GroupService(
            table, self.members, self._queues, self.loans, self._return_if_due
        )
        self._groups = self._service.groups
        self._member_bytes = sizes.of_members(state)
        self._held = {ticket.member for ticket in state.holders}
        self._free = dict.fromkeys(filter(self._is_free, self.members.by_name))
        self._candidates = dict(self._free)
        """The free members that may match a waiter. The other free ones are known to match none."""
        self._demand_may_have_dropped = self._demand_may_be_more_urgent = True
        # A recovered state can have loans that should have been withdrawn or returned already.
        for name in self.drained:
            self.loans.member_changed(name)
        for loan in list(self.loans.by_id.values()):
            if loan.member not in self._service.kept:
                self._return_if_due(loan)

    # Decisions.

    def conflict(self, ticket: Ticket) -> str | None:
        if ticket.request.shared or ticket.request.count > 1:
            return "a pool has no shared mode, and grants one member for each request"
        in_group = self._groups.conflict(ticket) if is_grouped(ticket) else None
        return in_group or permits_conflict(self._table, ticket)

    def next_grant(self) -> NextGrant | None:
        if self._service.planned or self._service.is_in_charge:
            return next(iter(self._service.planned), None)
        while name := next(iter(self._candidates), None):
            if ticket := self._queues.first_for(name):
                return NextGrant(ticket, name)
            del self._candidates[name]
        return None

    def take_outcome(self, grant: NextGrant) -> Notice.Outcome:
        loan = self.loans.by_member[grant.member]
        outcome, loan.outcome = loan.outcome, Notice.UNKNOWN
        return outcome

    def reserved_bytes(self, newcomer: Ticket | None) -> int:
        # Each member's size allows for the growth of its holder's ticket.
        return self._member_bytes

    def is_too_full_for(self, member: Member) -> bool:
        """Say whether adding or relabelling ``member`` would take the table past its size limit."""
        more = sizes.of_member(member) - self._bytes_of(member.name)
        return more > 0 and self._table.used_bytes() + more > self._table.config.max_bytes

    def refused(self, changes: Iterable[Member]) -> list[Member]:
        """Give those of the ``changes``, which were sent, that the pool ignored for want of room.

        If it has room for one that it lacks, somebody else has since changed or removed that one.
        """
        refused = []
        for change in changes:
            present = self._member(change.name)
            wanted = member_after(change, present, self._table.ranking.now)
            if wanted and wanted != present and self.is_too_full_for(wanted):
                refused.append(change)
        return refused

    def unknown(self, changes: Iterable[Member]) -> list[str]:
        """Give the names that ``changes`` would drain or restore, and that are not members."""
        return [m.name for m in changes if drains_or_restores(m) and not self._member(m.name)]

    # What has happened in the table.

    def receive(self, message: LockMessage, now: int) -> None:
        match message:
            case Ticket() if key_of(message) in self._table.waiters:
                # A waiter has repeated its request, so the pool repeats its own to the mutexes.
                self.loans.repeat_requests(now)
            case Member():
                self._change_member(message, now)
            case Notice():
                self._on_mutex_notice(message, now)
            case Recall():
                self._on_recall(message)
            case GoHostGrant():
                self._on_go_host_grant(message)

    def advance(self, now: int) -> None:
        while (loan := self.loans.first_to_end()) and loan.ends_ms <= now:
            self.loans.recall(loan)
            self._return_if_due(loan)

    def enqueued(self, ticket: Ticket) -> None:
        (self._groups if is_grouped(ticket) else self._queues).append(ticket)
        self._demand_may_be_more_urgent = True

    def admitted(self, ticket: Ticket, now: int) -> None:
        if is_grouped(ticket) or self._service.is_in_charge:
            return
        if self._candidates:
            # Recovery is admitting several waiters before it grants any.
            self._candidates = dict(self._free)
        elif name := next(self.members.suiting(wants_of(ticket), self._free), None):
            self._candidates[name] = None

    def dequeued(self, ticket: Ticket) -> None:
        if is_grouped(ticket):
            self._groups.remove(ticket)
            self._demand_may_have_dropped = True
            if not self._service.is_in_charge:
                self._candidates = dict(self._free)
        else:
            self._queues.remove(ticket)
            self._demand_may_have_dropped |= wants_of(ticket) not in self._queues.by_wants

    def granted(self, ticket: Ticket) -> None:
        name = ticket.member
        self._service.granted(name)
        # The member goes to the back, so that the members are used in turn.
        self.members.put(self.members.by_name[name])
        self._held.add(name)
        self._mark_not_free(name)

    def holder_removed(self, ticket: Ticket) -> None:
        self._member_bytes -= self._bytes_of(ticket.member)
        self._held.remove(ticket.member)
        self._member_bytes += self._bytes_of(ticket.member)
        if loan := self.loans.by_member.get(ticket.member):
            loan.outcome = ticket.outcome
        self._return_or_free(ticket.member)

    def annotate_grant(self, notice: Notice) -> None:
        if loan := self.loans.by_member.get(notice.member):
            notice.mutex_id = loan.mutex_id

    # What the lock does in each step.

    def end_batch(self, new_id: Callable[[], str]) -> None:
        """Ask for the mutexes that the waiters need, and withdraw the requests that none needs."""
        if self._demand_may_be_more_urgent:
            self._demand_may_be_more_urgent = False
            self._withdraw_requests_of_lower_priority()
        self._service.end_batch(self._free, new_id)
        if not self._service.is_in_charge:
            self._borrow_for_singles(new_id)
        if self._demand_may_have_dropped:
            self._demand_may_have_dropped = False
            for loan in self.loans.unanswered:
                if not self._heads_suited_by(loan.member):
                    self.loans.give_back(loan)

    def _borrow_for_singles(self, new_id: Callable[[], str]) -> None:
        queues = self._queues.by_wants
        servable = self.loans.borrow(queues, new_id)
        for key, ticket in list(self._table.try_waiters.items()):
            wants = wants_of(ticket)
            if is_grouped(ticket) or wants not in servable:
                continue
            if key not in map(key_of, islice(queues[wants], servable[wants])):
                self._table.refuse(ticket, Notice.BUSY)

    def take_mutex_message(self, *, rolling_over: bool) -> MutexMessage | None:
        return self.loans.take_message(self._table.next_token, only_returns=rolling_over)

    def next_due(self) -> int | None:
        loan = self.loans.first_to_end()
        return min(
            filter(None, [loan.ends_ms if loan else None, self._service.next_due()]), default=None
        )

    def obstructing_waiters(self) -> list[Ticket]:
        return self._service.reserving_leaders()

    @property
    def idle(self) -> bool:
        return self.loans.idle and not self.members.by_name and not self.drained

    @property
    def has_settings(self) -> bool:
        return bool(self.drained)

    @property
    def needs_probes(self) -> bool:
        return any(loan.contended for loan in self.loans.by_id.values())

    # The policy's own state.

    def save(self, state: State) -> None:
        state.pool = True
        state.members.extend([*self.members.by_name.values(), *self.drained.values()])
        state.loans.extend(self.loans.by_member.values())
        state.returned.extend(
            sizes.returns_that_fit(self.loans.unsent_returns(), self._table.config)
        )

    def check(self) -> None:
        assert len(self._held) == len(self._table.holders), "a member has two holders"

    def other_occupants(self) -> str:
        holders, members = len(self._table.holders), len(self.members.by_name) + len(self.drained)
        return f"{holders:,} holders and {members:,} members" if members else ""

    def in_rank(self) -> Iterable[list[Ticket]] | None:
        if not self._table.ranking.has_priorities and not self._groups.parts.by_wants:
            return None
        queues = (*self._queues.by_wants.values(), *self._groups.by_shape.values())
        ranked = heapq.merge(*queues, key=self._table.ranking.key)
        return (self._groups.parts_with(t) if is_grouped(t) else [t] for t in ranked)

    def counts(self) -> dict[str, int]:
        drained = {"Drained": len(self.drained)} if self.drained else {}
        return {"Members": len(self.members.by_name) + len(self.drained), **drained}

    # Members.

    def _member(self, name: str) -> Member | None:
        return self.members.by_name.get(name) or self.drained.get(name)

    def _change_member(self, change: Member, now: int) -> None:
        name = change.name
        member = member_after(change, self._member(name), now)
        if member and self.is_too_full_for(member):
            return
        self._member_bytes -= self._bytes_of(name)
        self.members.discard(name)
        self.drained.pop(name, None)
        self._mark_not_free(name)
        self._demand_may_have_dropped = True
        if member and member.HasField("drain"):
            self.drained[name] = member
        elif member:
            self.members.put(member)
        self.loans.member_changed(name)
        self._member_bytes += self._bytes_of(name)
        self._return_or_free(name)

    def _bytes_of(self, name: str) -> int:
        """Give the room that a member takes. A removed one takes some for as long as it is held."""
        if member := self._member(name):
            return sizes.of_member(member)
        if name in self._held:
            return sizes.of_member(sizes.removed_member(name, self.loans.by_member.get(name)))
        return 0

    def _is_free(self, name: str) -> bool:
        return name in self.members.by_name and name not in self._held and self.loans.has(name)

    def _mark_if_free(self, name: str) -> None:
        if self._is_free(name):
            self._free[name] = self._candidates[name] = None

    def _mark_not_free(self, name: str) -> None:
        self._free.pop(name, None)
        self._candidates.pop(name, None)

    # Loans.

    def _return_or_free(self, name: str) -> None:
        """After a change to a member, return its loan if that is due, or see whether it is free."""
        if loan := self.loans.by_member.get(name):
            self._return_if_due(loan)
        self._mark_if_free(name)

    def _return_if_due(self, loan: Loan, *, is_asked_for: bool = False) -> None:
        """Return a granted loan with no holder, if it was recalled or its member is not granted."""
        name = loan.member
        may_grant = name in self.members.by_name
        if not loan.ends_ms or name in self._held or (may_grant and not loan.recalled):
            return
        if not (may_grant and self._service.keeps(loan, is_wanted=is_asked_for or loan.contended)):
            self._service.stop_keeping(name)
            self._mark_not_free(name)
            self.loans.give_back(loan)

    def _heads_suited_by(self, name: str) -> list[Ticket]:
        queues = (*self._queues.suited_by(name), *self._groups.parts.suited_by(name))
        return [ticket for queue in queues for ticket in queue.heads()]

    def _priority_for(self, name: str) -> int:
        """Give the priority of the most urgent waiter that a member could serve."""
        if not self._table.ranking.has_priorities or name not in self.members.by_name:
            return DEFAULT_PRIORITY
        priorities = (priority_of(ticket.request) for ticket in self._heads_suited_by(name))
        return min(priorities, default=DEFAULT_PRIORITY)

    def _withdraw_requests_of_lower_priority(self) -> None:
        """Make spare the members that a more urgent waiter needs, so that they are asked anew."""
        for loan in self.loans.unanswered:
            if loan.queued and self._priority_for(loan.member) < (
                loan.priority or DEFAULT_PRIORITY
            ):
                self.loans.give_back(loan)

    def _on_mutex_notice(self, notice: Notice, now: int) -> None:
        loan = self.loans.by_id.get(notice.id)
        if loan is None:
            if notice.kind == Notice.GRANTED:
                self.loans.decline(notice.lock_id, notice.id)
        elif notice.kind == Notice.REVOKED:
            # The mutex has passed on an operator's release.
            for ticket in self._table.leases(notice.token or None):
                if ticket.member == loan.member:
                    self._table.revoke(ticket, now, notice.reason, force=notice.force)
        elif notice.kind != Notice.GRANTED:
            self.loans.refused(loan, stated_priority(self._priority_for(loan.member)))
        elif not loan.ends_ms:
            self._table.raise_counters(next_token=notice.token + 1)
            self.loans.granted(loan, now)
            loan.outcome = notice.previous
            # Even a recalled loan serves one holder, or two pools could starve each other.
            self._mark_if_free(loan.member)
            self._table.grant_waiters(now)
            self._service.loan_granted(loan)
            if notice.contended or loan.recalled:
                self.loans.recall(loan, contended=notice.contended)
                self._return_if_due(loan)

    def _on_recall(self, recall: Recall) -> None:
        loan = self.loans.by_id.get(recall.id)
        if loan is None:
            self.loans.decline(recall.lock_id, recall.id)
            return
        held = loan.member in self._held
        if held:
            self._table.request_probe()
        if recall.contended or (loan.ends_ms and not held):
            self.loans.recall(loan, contended=recall.contended)
            self._return_if_due(loan, is_asked_for=True)
        if recall.place and recall.id in self.loans.by_id:
            self.loans.say_in_use(loan, recall.place)

    def _on_go_host_grant(self, grant: GoHostGrant) -> None:
        """Give up every unanswered loan, because the grant does not say which mutex sent it."""
        for loan in self.loans.unanswered:
            self.loans.give_back(loan, go_release=GoHostRelease(grant.release_name))
            for queues in (self._queues, self._groups.parts):
                while ticket := queues.first_for(loan.member):
                    self._table.refuse(ticket, Notice.GO_HOSTED)


def refused_by(pool: State, members: Iterable[Member], config: TableConfig) -> list[Member]:
    """Give what ``PoolPolicy.refused`` would, for a pool with this state."""
    policy = Table(pool, config.within_payload(pool.payload_bytes), PoolPolicy).policy
    assert isinstance(policy, PoolPolicy)
    return policy.refused(members)


def latest_for_each_member(holders: Iterable[Ticket]) -> list[Ticket]:
    """Give those of the recovered ``holders`` whose members were not granted again afterwards.

    A member has one holder at a time, so an earlier one must have left before the later grant.
    """
    in_order = sorted(holders, key=lambda ticket: ticket.token)
    return list({ticket.member or ticket.token: ticket for ticket in in_order}.values())

"""Finding deadlocks among the tables of several locks.

A set of waits is *stuck* if none would be granted even after every other waiter had gone, and every
holder had released whose release none of them blocks. The locks' own tables judge that, so a wait
behind another waiter counts as well as one behind a holder. A *cycle* is a stuck set that has no
wait to spare: if any one of them gives up, the others are no longer stuck.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from temporal_threads.locks.protocol.terms import priority_of
from temporal_threads.locks.protocol.waits import LeaseKey
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.groups import by_call
from temporal_threads.locks.table.matching import suits, wants_of
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import TicketKey, key_of
from temporal_threads.proto.locks_pb2 import Loan, Member, Request, State, Ticket

_NEVER_MS = 2**62

WaitKey = tuple[str, TicketKey]


@dataclass(frozen=True)
class LockView:
    """One lock's table, with the callers that really hold the lock."""

    state: State
    holders: Mapping[LeaseKey, Ticket]
    """This looks through loans: it has a borrowing pool's holder, and a member's direct holder."""


@dataclass(frozen=True, eq=False)
class Wait:
    """A request that will never give up, or all the requests of such a group."""

    lock_id: str
    tickets: Sequence[Ticket]
    blocks: frozenset[LeaseKey] = frozenset()
    """The leases that cannot be released before it is granted."""

    @property
    def key(self) -> WaitKey:
        return self.lock_id, key_of(self.tickets[0])

    @property
    def arrival(self) -> tuple[int, str, int]:
        """An order in which every search puts the same waits."""
        return self.tickets[0].asked_ms, self.lock_id, self.tickets[0].place


def waits_in(lock_id: str, state: State) -> list[Wait]:
    """Give the callers' requests that queue at a lock, as waits that block nothing."""
    queued = (t for t in state.waiters if not t.request.loan and not t.request.only_if_free)
    return [
        Wait(lock_id, sorted(tickets, key=lambda ticket: ticket.request.group.index))
        for tickets in by_call(queued)
    ]


def victim_of(cycle: Iterable[Wait]) -> Wait:
    """Choose the least urgent and then the latest wait, of those whose callers hold something."""
    return max(
        cycle,
        key=lambda wait: (bool(wait.blocks), priority_of(wait.tickets[0].request), wait.arrival),
    )


class DeadlockFinder:
    """Judges waits by the tables in ``locks``, which must include the lock of each."""

    def __init__(self, locks: Mapping[str, LockView], config: TableConfig) -> None:
        self._locks = locks
        self._config = config
        self._is_servable: dict[object, bool] = {}

    def cycles(self, waits: Iterable[Wait]) -> list[list[Wait]]:
        """Give cycles that block no lease in common, the one that closed first at the front.

        Searches that see more or less of the same waits therefore agree on them. A cycle that
        overlaps an earlier one is left out, as breaking that one may break it too.
        """
        found = []
        stuck = sorted(self.stuck(waits), key=lambda wait: wait.arrival)
        while stuck and (cycle := self._earliest_cycle(stuck)):
            found.append(cycle)
            leases = frozenset().union(*(wait.blocks for wait in cycle))
            stuck = self.stuck(w for w in stuck if w not in cycle and leases.isdisjoint(w.blocks))
        return found

    def stuck(self, waits: Iterable[Wait]) -> list[Wait]:
        """Give the largest stuck set among ``waits``, in their order."""
        stuck = list(filter(self._could_be_served, waits))
        while True:
            held = frozenset().union(*(wait.blocks for wait in stuck))
            by_lock: dict[str, list[Wait]] = defaultdict(list)
            for wait in stuck:
                by_lock[wait.lock_id].append(wait)
            left: set[Wait] = set()
            for lock_id, queue in by_lock.items():
                loans = self._loans_for(lock_id, by_lock)
                left.update(self._left_waiting(lock_id, queue, held, loans))
            if len(left) == len(stuck):
                return stuck
            stuck = [wait for wait in stuck if wait in left]

    def keeps_anyone_waiting(self, lock_id: str, held: Collection[LeaseKey]) -> bool:
        """Say whether any of a lock's waiters could be stuck, if only ``held`` stayed held."""
        state = self._locks[lock_id].state
        queue = list(filter(self._could_be_served, waits_in(lock_id, state)))
        loans = [ticket for ticket in state.waiters if ticket.request.loan]
        return bool(self._left_waiting(lock_id, queue, held, loans))

    def _earliest_cycle(self, stuck: Sequence[Wait]) -> list[Wait]:
        """The last wait of the shortest stuck start of the list is in the cycle, and so on."""
        cycle: list[Wait] = []
        while stuck and not self.stuck(cycle):
            last = bisect_left(
                range(len(stuck) - 1),
                True,
                key=lambda n: bool(self.stuck([*cycle, *stuck[: n + 1]])),
            )
            cycle.append(stuck[last])
            stuck = stuck[:last]
        return self.stuck(cycle)

    def _could_be_served(self, wait: Wait) -> bool:
        """A request that a pool's members could never serve waits for an operator, not a holder."""
        if not self._locks[wait.lock_id].state.pool:
            return True
        group = wait.tickets[0].request.group
        labels = tuple(frozenset(ticket.request.labels.items()) for ticket in wait.tickets)
        shape = wait.lock_id, labels, group.size, tuple(group.same)
        if shape not in self._is_servable:
            self._is_servable[shape] = not self._left_waiting(wait.lock_id, [wait], (), [])
        return self._is_servable[shape]

    def _loans_for(self, lock_id: str, waits: Mapping[str, list[Wait]]) -> list[Ticket]:
        """Give the pools that queue for a mutex, and will for as long as ``waits`` last."""
        return [
            loan
            for loan in self._locks[lock_id].state.waiters
            if loan.request.loan and loan.workflow_id in waits
            if any(
                member.mutex_id == lock_id and _suits_any(member, waits[loan.workflow_id])
                for member in self._locks[loan.workflow_id].state.members
            )
        ]

    def _left_waiting(
        self, lock_id: str, queue: Sequence[Wait], held: Collection[LeaseKey], loans: list[Ticket]
    ) -> list[Wait]:
        """Run a copy of the lock with these waiters, in which all but ``held`` release at once."""
        view = self._locks[lock_id]
        state = _pool_with(view, held) if view.state.pool else _permits_with(view, held)
        tickets = [*(ticket for wait in queue for ticket in wait.tickets), *loans]
        state.waiters.extend(sorted(tickets, key=lambda ticket: ticket.place))
        state.next_token, state.aged_ms = 1, view.state.aged_ms
        table, ids = Table(state, self._config, policy_for), map(str, count())
        staying = set(table.holders)
        while True:
            table.grant_waiters(state.aged_ms)
            table.policy.end_batch(ids.__next__)
            if not (granted := [key for key in table.holders if key not in staying]):
                return [wait for wait in queue if key_of(wait.tickets[0]) in table.waiters]
            for key in granted:
                table.remove(key)


def _suits_any(member: Member, waits: Iterable[Wait]) -> bool:
    return any(suits(member, wants_of(ticket)) for wait in waits for ticket in wait.tickets)


def _permits_with(view: LockView, held: Collection[LeaseKey]) -> State:
    state = State(holders=[ticket for key, ticket in view.holders.items() if key in held])
    if view.state.HasField("permits"):
        state.permits = view.state.permits
    return state


def _pool_with(view: LockView, held: Collection[LeaseKey]) -> State:
    """Give a pool that has borrowed all its members, and has a holder for each that stays held."""
    busy = {key.lock_id for key in view.holders if key in held}
    in_use = {key.lock_id for key in view.holders}
    ready = {loan.mutex_id for loan in view.state.loans if loan.ends_ms} - in_use
    state = State(pool=True)
    # A group has reserved members that are ready, and must choose the same ones in the copy.
    for member in sorted(view.state.members, key=lambda member: member.mutex_id not in ready):
        if not member.HasField("drain"):
            name = member.name
            state.members.append(member)
            state.loans.append(
                Loan(member=name, mutex_id=member.mutex_id, id=name, ends_ms=_NEVER_MS)
            )
            if member.mutex_id in busy:
                state.holders.append(Ticket(request=Request(id=name), member=name))
    return state

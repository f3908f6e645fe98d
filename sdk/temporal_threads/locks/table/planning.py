"""Sharing a pool's members out among its waiters, while a group is among them.

Each waiter in turn, by rank, claims the members that would serve it soonest. A group that cannot be
granted yet *reserves* those of its members that nobody holds, so later requests cannot starve it.
It also claims the busy ones. A later group that could be served only by those reserves nothing, so
ten groups that need the one host do not keep ten phones idle.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from temporal_threads.locks.table.assignment import Assignment, Readiness, Unclaimed
from temporal_threads.locks.table.groups import Groups, Shape
from temporal_threads.locks.table.matching import Members, Queues, Wants
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.locks.table.ranking import Ranking
from temporal_threads.locks.table.tickets import TicketKey, key_of
from temporal_threads.proto.locks_pb2 import Ticket


class Reservation(NamedTuple):
    """A group's claim on a member that nobody holds."""

    leader: Ticket
    is_in_order: bool
    """Whether the group has all of its members whose mutexes have lower IDs."""


@dataclass
class Plan:
    """What a pool should do now."""

    grants: list[NextGrant] = field(default_factory=list)
    tries: list[str] = field(default_factory=list)
    """The spare members whose mutexes to try, the most needed first."""
    reservations: dict[str, Reservation] = field(default_factory=dict)
    hopeful: set[TicketKey] | None = None
    """The waiters that need no holder to leave. None if not every waiter was considered."""


class Planner:
    """Makes one ``Plan``. It changes nothing but ``unclaimed``."""

    def __init__(
        self, members: Members, singles: Queues, groups: Groups, unclaimed: Unclaimed
    ) -> None:
        self._members = members
        self._singles = singles
        self._groups = groups
        self._unclaimed = unclaimed
        self._plan = Plan()
        self._hopeful: set[TicketKey] = set()

    def plan(self, ranking: Ranking, room_for_tries: int) -> Plan:
        """Go through the waiters by rank, until there is nothing left to grant or to try."""
        heads: list[tuple[tuple[int, int], Ticket, Wants | Shape, Iterator[Ticket]]] = []

        def add_next(asks_for: Wants | Shape, queue: Iterator[Ticket]) -> None:
            if ticket := next(queue, None):
                heapq.heappush(heads, (ranking.key(ticket), ticket, asks_for, queue))

        for wants, singles in self._singles.by_wants.items():
            add_next(wants, iter(singles))
        for shape, leaders in self._groups.by_shape.items():
            add_next(shape, iter(leaders))
        while heads:
            if len(self._plan.tries) > room_for_tries and not self._unclaimed.has_free_member:
                return self._plan
            _, ticket, asks_for, queue = heapq.heappop(heads)
            if isinstance(asks_for, Shape):
                may_serve_more = self._serve_group(ticket, asks_for)
            else:
                may_serve_more = self._serve_single(ticket, asks_for)
            if may_serve_more:
                add_next(asks_for, queue)
        self._plan.hopeful = self._hopeful
        return self._plan

    def _serve_single(self, ticket: Ticket, wants: Wants) -> bool:
        if (found := self._unclaimed.for_single(wants)) is None:
            return False
        self._unclaimed.claim(found.names)
        self._grant_or_hope([ticket], found)
        if found.readiness == [Readiness.SPARE]:
            self._plan.tries += found.names
        return True

    def _serve_group(self, leader: Ticket, shape: Shape) -> bool:
        found = self._unclaimed.for_group(shape)
        if found is None or found.has_only_busy_members:
            return False
        if found.has_no_busy_member or not leader.request.only_if_free:
            self._grant_or_hope(self._groups.parts_with(leader), found)
            if found.is_free:
                self._unclaimed.claim(found.names)
            else:
                self._reserve(leader, found)
        return True

    def _grant_or_hope(self, tickets: list[Ticket], found: Assignment) -> None:
        if found.is_free:
            self._plan.grants += map(NextGrant, tickets, found.names)
        elif found.has_no_busy_member:
            self._hopeful.update(map(key_of, tickets))

    def _reserve(self, leader: Ticket, found: Assignment) -> None:
        """Reserve a group's members, and try the spare ones.

        Once a group has had to give a loan back, it reserves in the order of the mutexes' IDs.
        Otherwise the groups of two pools could take a mutex from each other for ever. So could a
        group and a later waiter, whose loans the group would take only to give them back.
        """
        is_in_order = True
        for _, name, readiness in sorted(
            (self._members.by_name[name].mutex_id, name, readiness)
            for name, readiness in zip(found.names, found.readiness, strict=True)
        ):
            if readiness is Readiness.BUSY:
                self._unclaimed.claim([name])
            elif is_in_order or readiness is Readiness.KEPT or not leader.loans_yielded:
                self._unclaimed.claim([name])
                self._plan.reservations[name] = Reservation(leader, is_in_order)
                if readiness is Readiness.SPARE:
                    self._plan.tries.append(name)
            is_in_order &= readiness <= Readiness.FREE

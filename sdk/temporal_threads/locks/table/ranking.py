"""The order in which waiters are served: by priority level, and then by arrival.

A waiter rises one level for each ``ageing_ms`` that it has waited. That never reorders waiters of
one priority, so a queue keeps each priority in arrival order, and compares only their heads.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from temporal_threads.locks.protocol.terms import FIRST_PRIORITY, priority_of
from temporal_threads.locks.table.tickets import TicketKey, key_of
from temporal_threads.proto.locks_pb2 import Ticket


def level_of(waiter: Ticket, now: int, ageing_ms: int) -> int:
    """Give the priority level to which ``waiter`` has risen by ``now``."""
    risen = max(now - waiter.asked_ms, 0) // ageing_ms
    return max(priority_of(waiter.request) - risen, FIRST_PRIORITY)


class Ranking:
    """Ranks the waiters of one table, as of the latest time that it has seen."""

    def __init__(self, ageing_ms: int, now: int) -> None:
        self.now = now
        self._ageing_ms = ageing_ms
        self._with_priority = 0

    @property
    def has_priorities(self) -> bool:
        """Whether any waiter has stated a priority. If none has, only arrival counts."""
        return self._with_priority > 0

    def advance(self, now: int) -> None:
        self.now = max(self.now, now)

    def enqueued(self, ticket: Ticket) -> None:
        self._with_priority += bool(ticket.request.priority)

    def dequeued(self, ticket: Ticket) -> None:
        self._with_priority -= bool(ticket.request.priority)

    def key(self, waiter: Ticket) -> tuple[int, int]:
        """Give a key that is lowest for the waiter that goes first."""
        level = level_of(waiter, self.now, self._ageing_ms) if self._with_priority else 0
        return level, waiter.place

    def next_rise(self, waiters: Iterable[Ticket]) -> int | None:
        """Give when the first of ``waiters`` rises by a level, if that could change the order."""
        times = (
            waiter.asked_ms + (priority_of(waiter.request) - level + 1) * self._ageing_ms
            for waiter in waiters
            if (level := self.key(waiter)[0]) > FIRST_PRIORITY
        )
        return min(times, default=None)


class RankedQueue:
    """Waiters in the order of a ``Ranking``. No operation looks at more than five of them."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._by_priority: dict[int, OrderedDict[TicketKey, Ticket]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._by_priority.values()))

    def __iter__(self) -> Iterator[Ticket]:
        lanes = (lane.values() for lane in self._by_priority.values())
        return iter(heapq.merge(*lanes, key=self._ranking.key))

    def append(self, ticket: Ticket) -> None:
        lane = self._by_priority.setdefault(priority_of(ticket.request), OrderedDict())
        lane[key_of(ticket)] = ticket

    def remove(self, ticket: Ticket) -> None:
        priority = priority_of(ticket.request)
        del self._by_priority[priority][key_of(ticket)]
        if not self._by_priority[priority]:
            del self._by_priority[priority]

    def heads(self) -> list[Ticket]:
        """Give the earliest waiter of each priority."""
        return [next(iter(lane.values())) for lane in self._by_priority.values()]

    def first(self) -> Ticket | None:
        return min(self.heads(), key=self._ranking.key, default=None)

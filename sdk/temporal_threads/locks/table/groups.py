"""A pool's waiters that have to be granted together, as those of one ``acquire_all`` are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from temporal_threads.locks.table.matching import Members, Queues, Wants, wants_of
from temporal_threads.locks.table.ranking import RankedQueue, Ranking
from temporal_threads.proto.locks_pb2 import Ticket

GROUP_IS_ARRIVING = "the rest of its group has not arrived"

_GroupKey = tuple[str, str]


class Shape(NamedTuple):
    """What a group asks for. The same members could serve any group with the same shape."""

    slots: tuple[Wants, ...]
    same: tuple[str, ...]


def is_grouped(ticket: Ticket) -> bool:
    return ticket.request.HasField("group")


def key_of_group(ticket: Ticket) -> _GroupKey:
    group = ticket.request.group
    return group.id, "" if group.across_runs else ticket.request.run_id


def by_call(waiters: Iterable[Ticket]) -> Iterable[list[Ticket]]:
    """Put the requests of each group together, in order of arrival. Any other stands alone."""
    calls: dict[object, list[Ticket]] = {}
    for ticket in waiters:
        key = key_of_group(ticket) if is_grouped(ticket) else ticket.place
        calls.setdefault(key, []).append(ticket)
    return calls.values()


def _leader_of(parts: dict[int, Ticket]) -> Ticket:
    return next(reversed(parts.values()))


def _shape_of(parts: dict[int, Ticket]) -> Shape:
    slots = tuple(wants_of(parts[index]) for index in sorted(parts))
    return Shape(slots, tuple(_leader_of(parts).request.group.same))


class Groups:
    """The groups that wait for one pool.

    A group's requests arrive one by one, and it takes no part in the queue until it is *complete*.
    The last to arrive is its *leader*, whose rank is the group's.
    """

    def __init__(self, members: Members, ranking: Ranking) -> None:
        self.by_shape: dict[Shape, RankedQueue] = {}
        """The leaders of the complete groups. A queue exists only while it has one."""
        self.parts = Queues(members, ranking)
        """Every request of every group, to tell which members are in demand."""
        self._ranking = ranking
        self._complete: dict[_GroupKey, dict[int, Ticket]] = {}
        self._incomplete: dict[_GroupKey, dict[int, Ticket]] = {}

    def conflict(self, ticket: Ticket) -> str | None:
        """Say why a new request cannot join its group, if it cannot."""
        key, group = key_of_group(ticket), ticket.request.group
        parts = self._complete.get(key) or self._incomplete.get(key)
        if parts and (group.index in parts or group.size != _leader_of(parts).request.group.size):
            return "its group has another size, or already has a request with that index"
        return None

    def append(self, ticket: Ticket) -> None:
        self.parts.append(ticket)
        key = key_of_group(ticket)
        parts = self._incomplete.setdefault(key, {})
        parts[ticket.request.group.index] = ticket
        if len(parts) == ticket.request.group.size:
            self._complete[key] = self._incomplete.pop(key)
            self.by_shape.setdefault(_shape_of(parts), RankedQueue(self._ranking)).append(ticket)

    def remove(self, ticket: Ticket) -> None:
        self.parts.remove(ticket)
        key = key_of_group(ticket)
        if key in self._complete:
            parts = self._incomplete[key] = self._complete.pop(key)
            shape = _shape_of(parts)
            self.by_shape[shape].remove(_leader_of(parts))
            if not self.by_shape[shape]:
                del self.by_shape[shape]
        del self._incomplete[key][ticket.request.group.index]
        if not self._incomplete[key]:
            del self._incomplete[key]

    def parts_with(self, leader: Ticket) -> list[Ticket]:
        """Give the requests of a complete group, in the order of its shape's slots."""
        parts = self._complete[key_of_group(leader)]
        return [parts[index] for index in sorted(parts)]

    def is_complete(self, part: Ticket) -> bool:
        return key_of_group(part) in self._complete

    def incomplete_since(self) -> int | None:
        """Give the earliest time since which an incomplete group has had no new request."""
        return min(
            (_leader_of(parts).asked_ms for parts in self._incomplete.values()), default=None
        )

    def stranded(self, since_ms: int) -> list[Ticket]:
        """Give the requests of the incomplete groups that have had no new one after that time."""
        old = (each for each in self._incomplete.values() if _leader_of(each).asked_ms <= since_ms)
        return [ticket for parts in old for ticket in parts.values()]

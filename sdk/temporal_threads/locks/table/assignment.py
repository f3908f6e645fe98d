"""Choosing the members with which a pool could serve a request or a group soonest."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from temporal_threads.locks.table.groups import Shape
from temporal_threads.locks.table.matching import Members, Wants, suits

_NO_SHORTFALL: tuple[int, ...] = ()


class Readiness(IntEnum):
    """How near a pool is to being able to grant a member. Lower is nearer."""

    KEPT = 0
    """It is free, and a group has kept its loan against a recall."""
    FREE = 1
    TRYING = 2
    """Its mutex has been asked, and has yet to say whether it is free."""
    SPARE = 3
    """Its mutex has not been asked."""
    BUSY = 4
    """Somebody holds it, through this pool or not."""


class Assignment(NamedTuple):
    """A different member for each slot of a shape."""

    names: list[str]
    readiness: list[Readiness]

    @property
    def is_free(self) -> bool:
        return max(self.readiness) <= Readiness.FREE

    @property
    def has_no_busy_member(self) -> bool:
        return Readiness.BUSY not in self.readiness

    @property
    def has_only_busy_members(self) -> bool:
        return min(self.readiness) is Readiness.BUSY

    def shortfall(self) -> tuple[int, ...]:
        """Give a figure that is lowest for the assignment that is nearest to being granted."""
        if self.is_free:
            return _NO_SHORTFALL
        kept, free, busy = map(
            self.readiness.count, (Readiness.KEPT, Readiness.FREE, Readiness.BUSY)
        )
        return -kept, busy, -free


class _Choice(NamedTuple):
    """Values for a shape's ``same`` labels, with their best assignment once that is known."""

    shortfall: tuple[int, ...]
    shared: Wants
    best: Assignment | None = None


class Unclaimed:
    """The members of a pool that no earlier waiter has claimed, during one round of planning."""

    def __init__(self, members: Members, readiness: Mapping[str, Readiness]) -> None:
        """A member that is not in ``readiness`` is busy."""
        self._members = members
        self._readiness = {**dict.fromkeys(members.by_name, Readiness.BUSY), **readiness}
        self._by_readiness: dict[Readiness, dict[str, None]] = {each: {} for each in Readiness}
        for name, each in self._readiness.items():
            self._by_readiness[each][name] = None
        self._choices: dict[Shape, list[_Choice]] = {}
        """Each is a heap, so that a group need not look at every rack."""
        self._values: dict[tuple[Wants, tuple[str, ...]], set[Wants]] = {}

    @property
    def has_free_member(self) -> bool:
        return bool(self._by_readiness[Readiness.FREE] or self._by_readiness[Readiness.KEPT])

    def claim(self, names: Iterable[str]) -> None:
        for name in names:
            del self._by_readiness[self._readiness.pop(name)][name]

    def for_single(self, wants: Wants) -> Assignment | None:
        """Give the readiest member with those labels, unless they are all busy."""
        for each in (Readiness.FREE, Readiness.KEPT, Readiness.TRYING, Readiness.SPARE):
            if name := next(self._members.suiting(wants, self._by_readiness[each]), None):
                return Assignment([name], [each])
        return None

    def for_group(self, shape: Shape) -> Assignment | None:
        """Give the best assignment, or None if too few members are left, however long it waits."""
        if shape not in self._choices:
            self._choices[shape] = [_Choice(_NO_SHORTFALL, x) for x in self._shared_labels(shape)]
        choices = self._choices[shape]
        # Claims only take members away. So no choice is better than it was, and an assignment stays
        # the best of its choice while it is whole.
        while choices:
            _, shared, known = choices[0]
            if known is not None and all(name in self._readiness for name in known.names):
                return known
            if found := self._match([wants + shared for wants in shape.slots]):
                heapq.heapreplace(choices, _Choice(found.shortfall(), shared, found))
            else:
                heapq.heappop(choices)
        return None

    def _shared_labels(self, shape: Shape) -> list[Wants]:
        """Give, in order, the values for the ``same`` labels that each slot has a member with."""
        if not shape.same:
            return [()]
        fewest, *others = sorted((self._values_for(w, shape.same) for w in shape.slots), key=len)
        return sorted(fewest.intersection(*others))

    def _values_for(self, wants: Wants, same: tuple[str, ...]) -> set[Wants]:
        if (wants, same) not in self._values:
            names = self._members.suiting(wants, self._readiness)
            labels = (self._members.by_name[name].labels for name in names)
            having = (each for each in labels if all(name in each for name in same))
            values = {tuple((name, each[name]) for name in same) for each in having}
            self._values[wants, same] = values
        return self._values[wants, same]

    def _match(self, slots: list[Wants]) -> Assignment | None:
        """Fill every slot, with as many of the readier members as any assignment could have.

        Members are taken readiest first. One that has a slot may be moved to another slot to make
        room, but is never dropped. So a member that comes free never makes the result worse.
        """
        names: list[str] = [""] * len(slots)
        suitable: dict[str, list[int]] = {}

        def seat(name: str, tried: set[int]) -> bool:
            for index in sorted(suitable[name], key=lambda index: bool(names[index])):
                if index not in tried:
                    tried.add(index)
                    if not names[index] or seat(names[index], tried):
                        names[index] = name
                        return True
            return False

        for among in filter(None, self._by_readiness.values()):
            for wants in dict.fromkeys(slots):
                for name in islice(self._members.suiting(wants, among), len(slots)):
                    if name not in suitable:
                        member = self._members.by_name[name]
                        suitable[name] = [i for i, each in enumerate(slots) if suits(member, each)]
                        if seat(name, set()) and all(names):
                            return Assignment(names, [self._readiness[each] for each in names])
        return None

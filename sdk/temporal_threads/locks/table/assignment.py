"""Choosing the members with which a pool could serve a request or a group soonest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from temporal_threads.locks.table.groups import Shape
from temporal_threads.locks.table.matching import Members, Wants, suits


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

    def merit(self) -> tuple[bool, int, int, int]:
        """Give a figure that is highest for the assignment that is nearest to being granted."""
        kept, free, busy = map(
            self.readiness.count, (Readiness.KEPT, Readiness.FREE, Readiness.BUSY)
        )
        return self.is_free, kept, -busy, free


class Unclaimed:
    """The members of a pool that no earlier waiter has claimed, during one round of planning."""

    def __init__(self, members: Members, readiness: Mapping[str, Readiness]) -> None:
        """A member that is not in ``readiness`` is busy."""
        self._members = members
        self._readiness = {**dict.fromkeys(members.by_name, Readiness.BUSY), **readiness}
        self._by_readiness: dict[Readiness, dict[str, None]] = {each: {} for each in Readiness}
        for name, each in self._readiness.items():
            self._by_readiness[each][name] = None
        self._best: dict[Shape, dict[Wants, Assignment | None]] = {}
        """For each choice of values for a shape's ``same`` labels, its best assignment so far."""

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
        if shape not in self._best:
            self._best[shape] = dict.fromkeys(self._shared_labels(shape))
        choices, best = self._best[shape], None
        for shared, known in list(choices.items()):
            # Claims only take members away, so an assignment stays the best while it is whole.
            is_whole = known is not None and all(name in self._readiness for name in known.names)
            found = known if is_whole else self._match([wants + shared for wants in shape.slots])
            if found is None:
                del choices[shared]
                continue
            choices[shared] = found
            if found.is_free:
                return found
            if best is None or found.merit() > best.merit():
                best = found
        return best

    def _shared_labels(self, shape: Shape) -> list[Wants]:
        """Give each choice of values for the ``same`` labels that could serve the first slot."""
        if not shape.same:
            return [()]
        names = self._members.suiting(shape.slots[0], self._readiness)
        labels = (self._members.by_name[name].labels for name in names)
        having = (each for each in labels if all(name in each for name in shape.same))
        return sorted({tuple((name, each[name]) for name in shape.same) for each in having})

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

        for among in self._by_readiness.values():
            for wants in dict.fromkeys(slots):
                for name in islice(self._members.suiting(wants, among), len(slots)):
                    if name not in suitable:
                        member = self._members.by_name[name]
                        suitable[name] = [i for i, each in enumerate(slots) if suits(member, each)]
                        if seat(name, set()) and all(names):
                            return Assignment(names, [self._readiness[each] for each in names])
        return None

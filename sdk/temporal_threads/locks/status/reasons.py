"""Explaining why a pool has not granted a request."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from temporal_threads.locks.table.assignment import Unclaimed
from temporal_threads.locks.table.groups import GROUP_IS_ARRIVING, Shape, is_grouped
from temporal_threads.locks.table.matching import Members, Wants, wants_of
from temporal_threads.proto.locks_pb2 import Member, Ticket

_UNSERVED = "no worker serves the pool"


class PoolReasons:
    """Gives a reason for each waiter of one pool. It has to be asked in the order of the queue."""

    def __init__(self, members: Sequence[Member], free: Iterable[str], *, served: bool) -> None:
        self._all = Members(members)
        self._in_service = Members(each for each in members if not each.HasField("drain"))
        self._assignable = Unclaimed(self._all, {}), Unclaimed(self._in_service, {})
        self._free = dict.fromkeys(free)
        self._served = served
        self._group_is_ahead = False

    def for_next(self, parts: Sequence[Ticket]) -> str:
        """Explain the wait of one request, or of the requests of one group."""
        slots = tuple(map(wants_of, parts))
        for wants in slots:
            if not any(self._all.suiting(wants, self._all.by_name)):
                return why_nothing_matches(bool(self._all.by_name), dict(wants))
        if not is_grouped(parts[0]):
            return self._for_single(slots[0])
        group = parts[0].request.group
        if len(parts) < group.size:
            return GROUP_IS_ARRIVING
        return self._for_group(Shape(slots, tuple(group.same)))

    def _for_single(self, wants: Wants) -> str:
        matching = list(self._all.suiting(wants, self._all.by_name))
        drained = sum(name not in self._in_service.by_name for name in matching)
        free = next(self._all.suiting(wants, self._free), None)
        if not self._served:
            return _UNSERVED
        if free and self._group_is_ahead:
            return f"{free} is kept for a group that is ahead"
        how = "drained" if drained == len(matching) else "taken or drained" if drained else "taken"
        if len(matching) == 1:
            return f"the one member that matches, {matching[0]}, is {how}"
        return f"all {len(matching)} members that match are {how}"

    def _for_group(self, shape: Shape) -> str:
        among_all, among_in_service = self._assignable
        if among_all.for_group(shape) is None:
            same = f" and have the same {', '.join(shape.same)}" if shape.same else ""
            return f"no {len(shape.slots)} different members match{same}"
        if among_in_service.for_group(shape) is None:
            return "it needs a member that is drained"
        self._group_is_ahead = True
        return "the members that it needs are not all free" if self._served else _UNSERVED


def why_nothing_matches(has_members: bool, labels: Mapping[str, str]) -> str:
    """Explain why no member of a pool matches a request for ``labels``."""
    return f"no member has {labels_text(labels)}" if has_members else "the pool has no members"


def labels_text(labels: Mapping[str, str]) -> str:
    """Write labels as they are typed on the command line."""
    return ", ".join(f"{name}={value}" for name, value in sorted(labels.items()))


def wants_text(wants: Sequence[Mapping[str, str]], same: Sequence[str] = ()) -> str:
    """Say what a request asks of a pool, as in "kind=phone + kind=host; same rack"."""
    text = " + ".join(labels_text(each) or ("any" if wants[1:] else "") for each in wants)
    return f"{text}; same {', '.join(same)}" if same else text

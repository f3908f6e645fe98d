"""Matching a pool's members and requests by their labels, without looking at every pair."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from temporal_threads.locks.protocol.terms import drains_or_restores
from temporal_threads.locks.table.ranking import RankedQueue, Ranking
from temporal_threads.proto.locks_pb2 import Member, Ticket

Label = tuple[str, str]
Wants = tuple[Label, ...]
"""The labels that a request asks for, in sorted order."""


def wants_of(ticket: Ticket) -> Wants:
    return tuple(sorted(ticket.request.labels.items()))


def suits(member: Member, wants: Wants) -> bool:
    """Say whether ``member`` has every label in ``wants``."""
    return all(member.labels.get(name) == value for name, value in wants)


def member_after(change: Member, before: Member | None, now: int) -> Member | None:
    """Give a member as the message ``change`` leaves it, or None if there is then no such member.

    Adding a drained member again leaves it drained, since a bot may add itself at every start.
    Draining it again with no reason changes nothing.
    """
    if change.remove or (before is None and drains_or_restores(change)):
        return None
    after = Member()
    after.CopyFrom(before if before and drains_or_restores(change) else change)
    if change.restore:
        after.ClearField("drain")
    elif change.HasField("drain") and (change.drain.reason or not after.HasField("drain")):
        after.drain.CopyFrom(change.drain)
        is_repeat = before is not None and _drained_as(before, change)
        after.drain.at_ms = before.drain.at_ms if before and is_repeat else now
    elif before is not None and before.HasField("drain"):
        after.drain.CopyFrom(before.drain)
    return after


def _drained_as(member: Member, change: Member) -> bool:
    is_same = (member.drain.by, member.drain.reason) == (change.drain.by, change.drain.reason)
    return member.HasField("drain") and is_same


class Members:
    """The members that a pool may grant, indexed by name and by label."""

    def __init__(self, members: Iterable[Member]) -> None:
        self.by_name: dict[str, Member] = {}
        """The member that has been unused for longest comes first."""
        self._by_label: dict[Label, dict[str, None]] = {}
        for member in members:
            self.put(member)

    def put(self, member: Member) -> None:
        """Add ``member`` at the back, in place of any member that has its name."""
        self.discard(member.name)
        self.by_name[member.name] = member
        for label in member.labels.items():
            self._by_label.setdefault(label, {})[member.name] = None

    def discard(self, name: str) -> None:
        for label in self.by_name.pop(name, Member()).labels.items():
            del self._by_label[label][name]
            if not self._by_label[label]:
                del self._by_label[label]

    def having(self, label: Label) -> Collection[str]:
        """Give the names of the members that have ``label``."""
        return self._by_label.get(label, ())

    def suiting(self, wants: Wants, among: Collection[str]) -> Iterator[str]:
        """Give the names in ``among`` of the members that have every label in ``wants``."""
        shortest, *others = sorted([among, *map(self.having, wants)], key=len)
        names = iter(shortest)
        for other in others:
            names = filter(other.__contains__, names)
        return names


class Queues:
    """A pool's waiters, in one queue for each set of labels that is asked for.

    A queue exists only while it has a waiter.
    """

    def __init__(self, members: Members, ranking: Ranking) -> None:
        self._members = members
        self._ranking = ranking
        self.by_wants: dict[Wants, RankedQueue] = {}
        self._by_label: dict[Label | None, dict[Wants, None]] = {}
        """Each queue is indexed under the one of its labels that the fewest members had."""
        self._filed_under: dict[Wants, Label | None] = {}

    def append(self, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        if wants not in self.by_wants:
            rarest = min(wants, key=lambda label: len(self._members.having(label)), default=None)
            self.by_wants[wants], self._filed_under[wants] = RankedQueue(self._ranking), rarest
            self._by_label.setdefault(rarest, {})[wants] = None
        self.by_wants[wants].append(ticket)

    def remove(self, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        self.by_wants[wants].remove(ticket)
        if not self.by_wants[wants]:
            label = self._filed_under.pop(wants)
            del self.by_wants[wants], self._by_label[label][wants]
            if not self._by_label[label]:
                del self._by_label[label]

    def suited_by(self, name: str) -> Iterator[RankedQueue]:
        """Give the queues whose waiters the member ``name`` could serve."""
        member = self._members.by_name[name]
        for label in (None, *sorted(member.labels.items())):
            for wants in self._by_label.get(label, ()):
                if suits(member, wants):
                    yield self.by_wants[wants]

    def first_for(self, name: str) -> Ticket | None:
        """Give the waiter that goes first, of those that the member ``name`` could serve."""
        heads = (head for queue in self.suited_by(name) for head in queue.heads())
        return min(heads, key=self._ranking.key, default=None)

"""Matching a pool's members and requests by their labels, without looking at every pair."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

from temporal_threads.locks.table.tickets import TicketKey, key_of
from temporal_threads.proto.locks_pb2 import Member, Ticket

Label = tuple[str, str]
Wants = tuple[Label, ...]
"""The labels that a request asks for, in sorted order."""


def wants_of(ticket: Ticket) -> Wants:
    return tuple(sorted(ticket.request.labels.items()))


def suits(member: Member, wants: Wants) -> bool:
    """Say whether ``member`` has every label in ``wants``."""
    return all(member.labels.get(name) == value for name, value in wants)


class Members:
    """A pool's members, indexed by name and by label."""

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

    Each queue is in order of arrival, and exists only while it has a waiter.
    """

    def __init__(self, members: Members) -> None:
        self._members = members
        self.by_wants: dict[Wants, OrderedDict[TicketKey, Ticket]] = {}
        self._by_label: dict[Label | None, dict[Wants, None]] = {}
        """Each queue is indexed under the one of its labels that the fewest members had."""
        self._filed_under: dict[Wants, Label | None] = {}

    def append(self, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        if wants not in self.by_wants:
            rarest = min(wants, key=lambda label: len(self._members.having(label)), default=None)
            self.by_wants[wants], self._filed_under[wants] = OrderedDict(), rarest
            self._by_label.setdefault(rarest, {})[wants] = None
        self.by_wants[wants][key_of(ticket)] = ticket

    def remove(self, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        del self.by_wants[wants][key_of(ticket)]
        if not self.by_wants[wants]:
            label = self._filed_under.pop(wants)
            del self.by_wants[wants], self._by_label[label][wants]
            if not self._by_label[label]:
                del self._by_label[label]

    def suited_by(self, name: str) -> Iterator[OrderedDict[TicketKey, Ticket]]:
        """Give the queues whose waiters the member ``name`` could serve."""
        member = self._members.by_name[name]
        for label in (None, *sorted(member.labels.items())):
            for wants in self._by_label.get(label, ()):
                if suits(member, wants):
                    yield self.by_wants[wants]

    def earliest_for(self, name: str) -> Ticket | None:
        """Give the earliest waiter that the member ``name`` could serve."""
        heads = (next(iter(queue.values())) for queue in self.suited_by(name))
        return min(heads, key=lambda ticket: ticket.place, default=None)

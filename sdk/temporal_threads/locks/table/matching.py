"""Matching a pool's members and requests by their labels, without looking at every pair."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from temporal_threads.proto.locks_pb2 import Member, Ticket

Label = tuple[str, str]
Wants = tuple[Label, ...]
"""The labels that a request asks for."""

K = TypeVar("K", bound=Hashable)


def wants_of(ticket: Ticket) -> Wants:
    return tuple(sorted(ticket.request.labels.items()))


def suits(member: Member, wants: Wants) -> bool:
    return all(member.labels.get(name) == value for name, value in wants)


class Members:
    def __init__(self, members: Iterable[Member]) -> None:
        self.by_name: dict[str, Member] = {}
        """Longest unused first."""
        self._by_label: dict[Label, dict[str, None]] = {}
        for member in members:
            self.put(member)

    def put(self, member: Member) -> None:
        """At the back."""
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
        return self._by_label.get(label, ())

    def suiting(self, wants: Wants, among: Collection[str]) -> Iterator[str]:
        shortest, *others = sorted([among, *map(self.having, wants)], key=len)
        names = iter(shortest)
        for other in others:
            names = filter(other.__contains__, names)
        return names


class Queues(Generic[K]):
    """Waiters, in a queue for each set of labels that is asked for."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self.by_wants: dict[Wants, OrderedDict[K, Ticket]] = {}
        self._by_label: dict[Label | None, dict[Wants, None]] = {}
        """Each queue under one of its labels, that which the fewest members had."""
        self._filed_under: dict[Wants, Label | None] = {}

    def append(self, key: K, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        if wants not in self.by_wants:
            rarest = min(wants, key=lambda label: len(self._members.having(label)), default=None)
            self.by_wants[wants], self._filed_under[wants] = OrderedDict(), rarest
            self._by_label.setdefault(rarest, {})[wants] = None
        self.by_wants[wants][key] = ticket

    def remove(self, key: K, ticket: Ticket) -> None:
        wants = wants_of(ticket)
        del self.by_wants[wants][key]
        if not self.by_wants[wants]:
            label = self._filed_under.pop(wants)
            del self.by_wants[wants], self._by_label[label][wants]
            if not self._by_label[label]:
                del self._by_label[label]

    def suited_by(self, name: str) -> Iterator[OrderedDict[K, Ticket]]:
        member = self._members.by_name[name]
        for label in (None, *sorted(member.labels.items())):
            for wants in self._by_label.get(label, ()):
                if suits(member, wants):
                    yield self.by_wants[wants]

    def earliest_for(self, name: str) -> Ticket | None:
        heads = (next(iter(queue.values())) for queue in self.suited_by(name))
        return min(heads, key=lambda ticket: ticket.place, default=None)

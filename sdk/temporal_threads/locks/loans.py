"""The part of a pool's table that borrows its members' mutexes. It has no I/O and no clock.

A pool grants a member only while it holds that member's mutex. It keeps the mutex from one holder
to the next, so that a hand-off need not pass through it.

Exclusion rests on two rules. A mutex ends a loan only at the pool's release, whatever becomes of
either workflow. And a pool never again uses the ID of a loan that it has released, so it may
always release one that it does not know.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import islice
from typing import NamedTuple

from temporal_threads.locks.protocol import VERSION
from temporal_threads.proto.locks_pb2 import InUse, Loan, Member, Release, Request, State, Ticket

TERM_MS = 60_000
"""So that an unused mutex can end, and a terminated one is restarted before it is forgotten."""
_MAX_TRYING = 64
_REPEAT_MS = 10_000

Wants = tuple[tuple[str, str], ...]
"""The labels that a request asks for."""


class Letter(NamedTuple):
    """For a mutex. As text, the message is the name of a Go host's release signal."""

    mutex_id: str
    message: Request | Release | InUse | str
    member: str = ""
    """Set if the mutex is to be started, should it not be running."""


def suits(member: Member, wants: Iterable[tuple[str, str]]) -> bool:
    return all(member.labels.get(name) == value for name, value in wants)


def borrower_of(holders: Iterable[Ticket]) -> Ticket | None:
    """The pool that holds a mutex, if one does."""
    holder = next(iter(holders), None)
    return holder if holder and holder.request.loan else None


def holders_under(pool: State, loan_id: str) -> list[Ticket]:
    """Who has the member that the pool has borrowed with that request: one caller, or none."""
    members = {loan.member for loan in pool.loans if loan.id == loan_id}
    return [ticket for ticket in pool.holders if ticket.member in members]


class Loans:
    def __init__(self, loans: Iterable[Loan], members: Mapping[str, Member]) -> None:
        """``members`` is the table's own, and ``member_changed`` follows each change of it."""
        self._members = members
        self.by_member = {loan.member: loan for loan in loans}
        self.by_id = {loan.id: loan for loan in self.by_member.values()}
        running = (loan for loan in self.by_id.values() if loan.ends_ms and not loan.recalled)
        self._running = {loan.id: loan for loan in sorted(running, key=lambda x: x.ends_ms)}
        """In the order in which they end."""
        self._trying = {x.id: x for x in self.by_id.values() if not x.ends_ms and not x.queued}
        self._queued = {x.id: x for x in self.by_id.values() if not x.ends_ms and x.queued}
        self._spare = dict.fromkeys(name for name in members if name not in self.by_member)
        self._exhausted: set[Wants] = set()
        """No spare member suits these."""
        self._may_be_unwanted = True
        self._returns: deque[Letter] = deque()
        self._answers: deque[Letter] = deque()
        self._to_ask = self._trying | self._queued
        self._repeated_at = 0

    @property
    def idle(self) -> bool:
        return not (self.by_id or self._returns)

    @property
    def unanswered(self) -> list[Loan]:
        return [*self._trying.values(), *self._queued.values()]

    def has(self, name: str) -> bool:
        """Whether the pool holds that member's mutex."""
        return name in self.by_member and self.by_member[name].ends_ms > 0

    def first_to_end(self) -> Loan | None:
        return next(iter(self._running.values()), None)

    def member_changed(self, name: str) -> None:
        self._may_be_unwanted = True
        self._spare.pop(name, None)
        loan = self.by_member.get(name)
        if loan is None:
            self._make_spare(name)
        elif not loan.ends_ms and name not in self._members:
            self.give_back(loan)

    def no_longer_wanted(self, wants: Wants) -> None:
        self._may_be_unwanted = True
        self._exhausted.discard(wants)

    def borrow(self, queues: Mapping[Wants, Sized], new_id: Callable[[], str]) -> dict[Wants, int]:
        """Ask for a spare member for each waiter, and withdraw the requests that suit none.

        Gives the queues that cannot all be served, each with how many of it still may be.
        """
        short: dict[Wants, int] = {}
        unclaimed = {loan.member: None for loan in self._trying.values()}
        for wants, queue in queues.items():
            coming = self._suiting(unclaimed, wants, len(queue))
            for name in coming:
                del unclaimed[name]
            need = min(len(queue) - len(coming), _MAX_TRYING - len(self._trying))
            found = [] if wants in self._exhausted else self._suiting(self._spare, wants, need)
            for name in found:
                del self._spare[name]
                self._ask(Loan(member=name, mutex_id=self._members[name].mutex_id, id=new_id()))
            if len(found) < need or wants in self._exhausted:
                self._exhausted.add(wants)
                short[wants] = len(coming) + len(found)
        return short

    def withdraw_unwanted(self, wanted: Iterable[Wants]) -> None:
        if self._may_be_unwanted:
            self._may_be_unwanted = False
            for loan in self.unanswered:
                if not any(suits(self._members[loan.member], wants) for wants in wanted):
                    self.give_back(loan)

    def repeat(self, now: int) -> None:
        """A mutex that was terminated has no successor until it is asked again."""
        if now >= self._repeated_at + _REPEAT_MS:
            self._repeated_at = now
            self._to_ask = self._trying | self._queued

    def granted(self, loan: Loan, now: int) -> None:
        self._unlist(loan)
        loan.ends_ms = now + TERM_MS
        self._running[loan.id] = loan

    def refused(self, loan: Loan) -> None:
        """One that met a full queue stays as it is, and is repeated."""
        if loan.id in self._trying:
            self._forget(loan)
            self._ask(
                Loan(member=loan.member, mutex_id=loan.mutex_id, id=f"{loan.id}-q", queued=True)
            )

    def recall(self, loan: Loan) -> None:
        loan.recalled = True
        self._running.pop(loan.id, None)

    def say_in_use(self, loan: Loan, place: int) -> None:
        self._answers.append(Letter(loan.mutex_id, InUse(version=VERSION, id=loan.id, place=place)))

    def give_back(self, loan: Loan, *, go_release: str = "") -> None:
        self._forget(loan)
        self._make_spare(loan.member)
        if go_release:
            self._returns.append(Letter(loan.mutex_id, go_release))
        release = Release(version=VERSION, id=loan.id)
        self._returns.append(Letter(loan.mutex_id, release, loan.member))

    def decline(self, mutex_id: str, loan_id: str) -> None:
        self._returns.append(Letter(mutex_id, Release(version=VERSION, id=loan_id)))

    def take_letter(self, next_token: int, *, only_returns: bool) -> Letter | None:
        """Any but a return is sent again if need be, and so can be left behind at a rollover."""
        if self._returns:
            letter = self._returns.popleft()
            if isinstance(letter.message, Release):
                letter.message.next_token = next_token
            return letter
        if only_returns or not (self._answers or self._to_ask):
            return None
        if self._answers:
            return self._answers.popleft()
        loan = self._to_ask.pop(next(iter(self._to_ask)))
        request = Request(version=VERSION, id=loan.id, loan=True, only_if_free=not loan.queued)
        return Letter(loan.mutex_id, request, loan.member)

    def _suiting(self, names: Iterable[str], wants: Wants, count: int) -> list[str]:
        return list(islice((n for n in names if suits(self._members[n], wants)), max(count, 0)))

    def _ask(self, loan: Loan) -> None:
        self.by_member[loan.member] = self.by_id[loan.id] = self._to_ask[loan.id] = loan
        (self._queued if loan.queued else self._trying)[loan.id] = loan

    def _make_spare(self, name: str) -> None:
        if member := self._members.get(name):
            self._spare[name] = None
            self._exhausted = {wants for wants in self._exhausted if not suits(member, wants)}

    def _forget(self, loan: Loan) -> None:
        del self.by_member[loan.member], self.by_id[loan.id]
        self._unlist(loan)

    def _unlist(self, loan: Loan) -> None:
        for listed in (self._running, self._trying, self._queued, self._to_ask):
            listed.pop(loan.id, None)

"""The part of a pool's table that borrows its members' mutexes. It has no I/O and no clock.

A pool grants a member only while it holds that member's mutex. It keeps the mutex from one holder
to the next, so that a hand-off need not pass through it.

Exclusion rests on two rules. A mutex ends a loan only at the pool's release, whatever becomes of
either workflow. And a pool never again uses the ID of a loan that it has released, so it may
always release one that it does not know.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import NamedTuple

from temporal_threads.locks.protocol import VERSION
from temporal_threads.locks.table.matching import Members, Wants
from temporal_threads.proto.locks_pb2 import InUse, Loan, Release, Request, State, Ticket

TERM_MS = 60_000
"""So that an unused mutex can end, and a terminated one is restarted before it is forgotten."""
_AT_ONCE = 64
"""How many mutexes are tried, or asked again, together."""
_REPEAT_MS = 10_000


class Letter(NamedTuple):
    """For a mutex. As text, the message is the name of a Go host's release signal."""

    mutex_id: str
    message: Request | Release | InUse | str
    member: str = ""
    """Set if the mutex is to be started, should it not be running."""


def borrower_of(holders: Iterable[Ticket]) -> Ticket | None:
    """The pool that holds a mutex, if one does."""
    holder = next(iter(holders), None)
    return holder if holder and holder.request.loan else None


def borrowed_members(pool: State) -> set[str]:
    return {loan.member for loan in pool.loans if loan.ends_ms}


def holders_under(pool: State, loan_id: str) -> list[Ticket]:
    """Who has the member that the pool has borrowed with that request: one caller, or none."""
    members = {loan.member for loan in pool.loans if loan.id == loan_id}
    return [ticket for ticket in pool.holders if ticket.member in members]


def _release_of(loan: Loan) -> Letter:
    return Letter(loan.mutex_id, Release(version=VERSION, id=loan.id), loan.member)


class Loans:
    def __init__(self, state: State, members: Members) -> None:
        """``members`` is the table's own, and ``member_changed`` follows each change of it."""
        self._members = members
        self.by_member = {loan.member: loan for loan in state.loans}
        self.by_id = {loan.id: loan for loan in self.by_member.values()}
        running = (loan for loan in self.by_id.values() if loan.ends_ms and not loan.recalled)
        self._running = {loan.id: loan for loan in sorted(running, key=lambda x: x.ends_ms)}
        """In the order in which they end."""
        unanswered = [loan for loan in self.by_id.values() if not loan.ends_ms]
        self._trying = {loan.id: loan for loan in unanswered if not loan.queued}
        self._unanswered = {loan.id: loan for loan in unanswered}
        """Those that were repeated most recently last."""
        self._spare = dict.fromkeys(name for name in members.by_name if name not in self.by_member)
        self._returns = deque(map(_release_of, state.returned))
        self._answers: deque[Letter] = deque()
        self._to_ask = {loan.id: loan for loan in unanswered if not loan.sent}
        self._repeated_at = 0

    @property
    def idle(self) -> bool:
        return not (self.by_id or self._returns)

    @property
    def unanswered(self) -> list[Loan]:
        return list(self._unanswered.values())

    def returned(self) -> Iterator[Loan]:
        """A run that was reset sends nothing, and leaves these to the next."""
        for mutex_id, message, member in self._returns:
            if isinstance(message, Release):
                yield Loan(member=member, mutex_id=mutex_id, id=message.id)

    def has(self, name: str) -> bool:
        """Whether the pool holds that member's mutex."""
        return name in self.by_member and self.by_member[name].ends_ms > 0

    def first_to_end(self) -> Loan | None:
        return next(iter(self._running.values()), None)

    def member_changed(self, name: str) -> None:
        self._spare.pop(name, None)
        loan = self.by_member.get(name)
        if loan is None:
            self._make_spare(name)
        elif not loan.ends_ms and name not in self._members.by_name:
            self.give_back(loan)

    def borrow(self, queues: Mapping[Wants, Sized], new_id: Callable[[], str]) -> dict[Wants, int]:
        """Ask for a spare member for each waiter.

        Gives the queues that cannot all be served, each with how many of it still may be.
        """
        short: dict[Wants, int] = {}
        unclaimed = {loan.member: None for loan in self._trying.values()}
        for wants, queue in queues.items():
            coming = list(islice(self._members.suiting(wants, unclaimed), len(queue)))
            for name in coming:
                del unclaimed[name]
            need, room = len(queue) - len(coming), max(_AT_ONCE - len(self._trying), 0)
            # One more than there is room for shows whether any are left for later.
            found = list(islice(self._members.suiting(wants, self._spare), min(need, room + 1)))
            for name in found[:room]:
                del self._spare[name]
                mutex_id = self._members.by_name[name].mutex_id
                self._ask(Loan(member=name, mutex_id=mutex_id, id=new_id()))
            if len(found) < min(need, room + 1):
                short[wants] = len(coming) + len(found)
        return short

    def repeat(self, now: int) -> None:
        """A mutex that was terminated has no successor until it is asked again."""
        if now >= self._repeated_at + _REPEAT_MS:
            self._repeated_at = now
            for loan in self.unanswered[:_AT_ONCE]:
                self._to_ask[loan.id] = self._unanswered[loan.id] = self._unanswered.pop(loan.id)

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

    def recall(self, loan: Loan, *, contended: bool = False) -> None:
        loan.recalled = True
        loan.contended |= contended
        self._running.pop(loan.id, None)

    def say_in_use(self, loan: Loan, place: int) -> None:
        self._answers.append(Letter(loan.mutex_id, InUse(version=VERSION, id=loan.id, place=place)))

    def give_back(self, loan: Loan, *, go_release: str = "") -> None:
        self._forget(loan)
        self._make_spare(loan.member)
        if go_release:
            self._returns.append(Letter(loan.mutex_id, go_release))
        self._returns.append(_release_of(loan))

    def decline(self, mutex_id: str, loan_id: str) -> None:
        self._returns.append(_release_of(Loan(mutex_id=mutex_id, id=loan_id)))

    def take_letter(self, next_token: int, *, only_returns: bool) -> Letter | None:
        """A rollover waits only for returns: requests are carried, and a recall is repeated."""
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
        loan.sent = True
        request = Request(version=VERSION, id=loan.id, loan=True, only_if_free=not loan.queued)
        return Letter(loan.mutex_id, request, loan.member)

    def _ask(self, loan: Loan) -> None:
        self.by_member[loan.member] = self.by_id[loan.id] = loan
        self._unanswered[loan.id] = self._to_ask[loan.id] = loan
        if not loan.queued:
            self._trying[loan.id] = loan

    def _make_spare(self, name: str) -> None:
        if name in self._members.by_name:
            self._spare[name] = None

    def _forget(self, loan: Loan) -> None:
        del self.by_member[loan.member], self.by_id[loan.id]
        self._unlist(loan)

    def _unlist(self, loan: Loan) -> None:
        for listed in (self._running, self._trying, self._unanswered, self._to_ask):
            listed.pop(loan.id, None)

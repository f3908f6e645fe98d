"""How a pool borrows its members' mutexes.

A pool grants a member only while it holds that member's mutex, which is called a loan. It keeps the
loan from one holder to the next, so that a hand-off need not pass through the mutex.

Exclusion rests on two rules. A mutex ends a loan only at the pool's release, whatever becomes of
either workflow. And a pool never reuses the ID of a loan that it has released, so it may always
release a loan that it does not know.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice

from temporal_threads.locks.protocol import VERSION, GoHostRelease
from temporal_threads.locks.protocol.terms import version_of_request
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.effects import MutexMessage
from temporal_threads.locks.table.matching import Members, Wants
from temporal_threads.proto.locks_pb2 import InUse, Loan, Release, Request, State, Ticket

_MAX_REQUESTS_AT_ONCE = 64
"""How many mutexes a pool tries together, and how many of its requests it repeats together."""


def borrower_of(holders: Iterable[Ticket]) -> Ticket | None:
    """Give the ticket of the pool that has borrowed the mutex with these holders, if one has."""
    holder = next(iter(holders), None)
    return holder if holder and holder.request.loan else None


def borrowed_members(pool: State) -> set[str]:
    """Give the names of the members whose mutexes the pool holds."""
    return {loan.member for loan in pool.loans if loan.ends_ms}


def holders_under(pool: State, loan_id: str) -> list[Ticket]:
    """Give the holder, if there is one, of the member that the pool has borrowed as ``loan_id``."""
    members = {loan.member for loan in pool.loans if loan.id == loan_id}
    return [ticket for ticket in pool.holders if ticket.member in members]


def request_for(loan: Loan) -> Request:
    """Give the request with which a pool asks a mutex for ``loan``."""
    request = Request(id=loan.id, loan=True, only_if_free=not loan.queued, priority=loan.priority)
    request.version = version_of_request(request)
    return request


def loan_asked_by(request: Request, member: str, mutex_id: str) -> Loan:
    """Give the loan from which ``request_for`` made ``request``."""
    return Loan(
        member=member,
        mutex_id=mutex_id,
        id=request.id,
        queued=not request.only_if_free,
        priority=request.priority,
    )


def mark_granted(loan: Loan, now: int, config: TableConfig) -> None:
    """Start the loan's term. A repeated grant does not start it again."""
    loan.ends_ms = loan.ends_ms or now + config.loan_term_ms
    loan.priority = 0


def mark_recalled(loan: Loan, *, contended: bool) -> None:
    loan.recalled = True
    loan.contended |= contended


def _release_of(loan: Loan, *, unused: bool = False) -> MutexMessage:
    release = Release(version=VERSION, id=loan.id, outcome=loan.outcome, unused=unused)
    return MutexMessage(loan.mutex_id, release, loan.member)


class Loans:
    """One pool's loans, and the messages that it has yet to send to mutexes.

    A member has at most one loan. The pool first *tries* the mutex, with ``only_if_free``. If the
    mutex is busy, a second loan *queues* for it. Both are *unanswered* until the mutex grants them.
    A granted loan runs until it is recalled or its term ends, and ``PoolPolicy`` then gives it
    back as soon as the member has no holder. A member with no loan is *spare*.
    """

    def __init__(self, state: State, members: Members, config: TableConfig) -> None:
        """The caller owns ``members``, and must call ``member_changed`` after each change."""
        self._members = members
        self._config = config
        self.by_member = {loan.member: loan for loan in state.loans}
        self.by_id = {loan.id: loan for loan in self.by_member.values()}
        running = (loan for loan in self.by_id.values() if loan.ends_ms and not loan.recalled)
        self._running = {loan.id: loan for loan in sorted(running, key=lambda x: x.ends_ms)}
        """The granted loans that have not been recalled, in the order in which their terms end."""
        unanswered = [loan for loan in self.by_id.values() if not loan.ends_ms]
        self._trying = {loan.id: loan for loan in unanswered if not loan.queued}
        self._unanswered = {loan.id: loan for loan in unanswered}
        """A loan moves to the back of this when its request is repeated."""
        self._spare = dict.fromkeys(name for name in members.by_name if name not in self.by_member)
        self._returns_to_send = deque(map(_release_of, state.returned))
        self._answers_to_send: deque[MutexMessage] = deque()
        self._requests_to_send = {loan.id: loan for loan in unanswered if not loan.sent}
        self._repeated_at = 0

    @property
    def idle(self) -> bool:
        return not (self.by_id or self._returns_to_send)

    @property
    def unanswered(self) -> list[Loan]:
        return list(self._unanswered.values())

    @property
    def spare(self) -> Iterable[str]:
        """The members that have no loan."""
        return self._spare

    @property
    def being_tried(self) -> list[str]:
        """The members whose mutexes have yet to say whether they are free."""
        return [loan.member for loan in self._trying.values()]

    @property
    def room_for_tries(self) -> int:
        return max(_MAX_REQUESTS_AT_ONCE - len(self._trying), 0)

    def unsent_returns(self) -> Iterator[Loan]:
        """Give the loans whose releases have yet to be sent.

        A run that was reset sends nothing, and so has to carry these over to the next run.
        """
        for mutex_id, message, member in self._returns_to_send:
            if isinstance(message, Release):
                yield Loan(member=member, mutex_id=mutex_id, id=message.id)

    def has(self, name: str) -> bool:
        """Say whether the pool holds the mutex of the member ``name``."""
        return name in self.by_member and self.by_member[name].ends_ms > 0

    def first_to_end(self) -> Loan | None:
        """Give the running loan whose term ends first."""
        return next(iter(self._running.values()), None)

    def member_changed(self, name: str) -> None:
        """Note that a member was added, relabelled or removed."""
        self._spare.pop(name, None)
        loan = self.by_member.get(name)
        if loan is None:
            self._make_spare(name)
        elif not loan.ends_ms and name not in self._members.by_name:
            self.give_back(loan)

    def borrow(self, queues: Mapping[Wants, Sized], new_id: Callable[[], str]) -> dict[Wants, int]:
        """Try the mutex of one spare member for each waiter that no try is under way for.

        Gives the queues that are short of members, each with how many of its waiters may yet be
        served without waiting for a holder.
        """
        servable: dict[Wants, int] = {}
        unassigned = {loan.member: None for loan in self._trying.values()}
        for wants, queue in queues.items():
            being_tried = list(islice(self._members.suiting(wants, unassigned), len(queue)))
            for name in being_tried:
                del unassigned[name]
            need = len(queue) - len(being_tried)
            room = self.room_for_tries
            # Looking for one more than there is room for shows whether any are left for later.
            sought = min(need, room + 1)
            found = list(islice(self._members.suiting(wants, self._spare), sought))
            for name in found[:room]:
                self.try_member(name, new_id())
            if len(found) < sought:
                servable[wants] = len(being_tried) + len(found)
        return servable

    def try_member(self, name: str, loan_id: str) -> None:
        """Ask for the mutex of a spare member, if that is free."""
        del self._spare[name]
        self._ask(Loan(member=name, mutex_id=self._members.by_name[name].mutex_id, id=loan_id))

    def repeat_requests(self, now: int) -> None:
        """Send unanswered requests again. A terminated mutex has no successor until it is asked."""
        if now >= self._repeated_at + self._config.loan_repeat_ms:
            self._repeated_at = now
            for loan in self.unanswered[:_MAX_REQUESTS_AT_ONCE]:
                self._unanswered[loan.id] = self._unanswered.pop(loan.id)
                self._requests_to_send[loan.id] = loan

    def granted(self, loan: Loan, now: int) -> None:
        """Note that the mutex has granted ``loan``."""
        self._unlist(loan)
        mark_granted(loan, now, self._config)
        self._running[loan.id] = loan

    def refused(self, loan: Loan, priority: int) -> None:
        """Queue, with that ``priority``, for a mutex that refused a try.

        A queueing request is refused only by a full queue. It stays as it is, and is repeated.
        """
        if loan.id in self._trying:
            self._forget(loan)
            queued = Loan(member=loan.member, mutex_id=loan.mutex_id, id=f"{loan.id}-q")
            queued.queued, queued.priority = True, priority
            self._ask(queued)

    def recall(self, loan: Loan, *, contended: bool = False) -> None:
        """Note that ``loan`` has to go back once its member has no holder."""
        mark_recalled(loan, contended=contended)
        self._running.pop(loan.id, None)

    def say_in_use(self, loan: Loan, place: int) -> None:
        """Tell the mutex that it may answer its ``only_if_free`` requests up to ``place`` BUSY."""
        in_use = InUse(version=VERSION, id=loan.id, place=place)
        self._answers_to_send.append(MutexMessage(loan.mutex_id, in_use))

    def give_back(self, loan: Loan, *, go_release: GoHostRelease | None = None) -> None:
        """Release a granted loan, or withdraw an unanswered one."""
        self._forget(loan)
        self._make_spare(loan.member)
        if go_release:
            self._returns_to_send.append(MutexMessage(loan.mutex_id, go_release))
        self._returns_to_send.append(_release_of(loan, unused=not loan.ends_ms))

    def decline(self, mutex_id: str, loan_id: str) -> None:
        """Release a loan that a mutex has mentioned and the pool does not know."""
        self._returns_to_send.append(_release_of(Loan(mutex_id=mutex_id, id=loan_id)))

    def take_message(self, next_token: int, *, only_returns: bool) -> MutexMessage | None:
        """Give the next message to send: returns first, then answers to recalls, then requests.

        A rollover needs only the returns to be sent. Unsent requests are carried over, and a mutex
        repeats a recall that gets no answer.
        """
        if self._returns_to_send:
            outgoing = self._returns_to_send.popleft()
            if isinstance(outgoing.message, Release):
                outgoing.message.next_token = next_token
            return outgoing
        if only_returns or not (self._answers_to_send or self._requests_to_send):
            return None
        if self._answers_to_send:
            return self._answers_to_send.popleft()
        loan = self._requests_to_send.pop(next(iter(self._requests_to_send)))
        loan.sent = True
        return MutexMessage(loan.mutex_id, request_for(loan), loan.member)

    def _ask(self, loan: Loan) -> None:
        self.by_member[loan.member] = self.by_id[loan.id] = loan
        self._unanswered[loan.id] = self._requests_to_send[loan.id] = loan
        if not loan.queued:
            self._trying[loan.id] = loan

    def _make_spare(self, name: str) -> None:
        if name in self._members.by_name:
            self._spare[name] = None

    def _forget(self, loan: Loan) -> None:
        del self.by_member[loan.member], self.by_id[loan.id]
        self._unlist(loan)

    def _unlist(self, loan: Loan) -> None:
        for listed in (self._running, self._trying, self._unanswered, self._requests_to_send):
            listed.pop(loan.id, None)

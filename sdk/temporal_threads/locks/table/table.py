"""Every decision that a mutex or a semaphore makes, as a state machine with no I/O and no clock.

Invariants, which ``check`` tests whenever the table is carried over or restored:
- no ticket both holds and waits;
- waiters are in order of place, and no waiter could be granted;
- every token is below ``next_token``.

No step looks at every waiter: thousands of signals can arrive in one workflow task.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Self

from temporal_threads.locks.protocol import VERSION, Signal
from temporal_threads.locks.table import sizes
from temporal_threads.locks.table.loans import borrower_of
from temporal_threads.proto.locks_pb2 import (
    Extend,
    InUse,
    Notice,
    Recall,
    Release,
    Revoke,
    State,
    Ticket,
    Validity,
)

MAX_WAITERS = 5_000

Key = tuple[str, str]
Queue = OrderedDict[Key, Ticket]


def key_of(ticket: Ticket) -> Key:
    request = ticket.request
    return (request.id, request.run_id) if request.id else ("", str(ticket.place))


class Table:
    def __init__(self, state: State) -> None:
        self.next_token = state.next_token
        self.next_place = max(state.next_place, 1)
        self.holders = {key_of(ticket): ticket for ticket in state.holders}
        """With those whose lease has ended, until the grace period is over."""
        self.waiters: Queue = OrderedDict()
        self.unsent = deque(state.unsent)
        self.validity_changed = False
        self.doubts_holder = False
        """A request was turned away, though the holder may have closed."""
        self.must_recall = False
        """A pool has this mutex, and has yet to hear that somebody wants it."""
        self._tries: dict[Key, Ticket] = {}
        """The waiters that will not queue, until another lock has said whether it is free."""
        self._weight = sizes.load(state)
        self._go_callers = sum(not t.request.id for t in (*state.holders, *state.waiters))
        self._due: float = 0
        """No lease ends and no grace period is over before this."""
        for ticket in state.waiters:
            self._enqueue(ticket)
        self.check()
        # Grants that there was no room to carry over.
        queued = {notice.token for notice in self.unsent if notice.kind == Notice.GRANTED}
        for ticket in self.holders.values():
            if not (ticket.grants_sent or ticket.free_at_ms or ticket.token in queued):
                self._tell(ticket, Notice.GRANTED)

    @classmethod
    def inherit(cls, state: State, now: int) -> Self:
        """Take over from a run that was stopped, and may not have told anyone anything."""
        held = State()
        held.CopyFrom(state)
        del held.waiters[:], held.unsent[:]
        table = cls(held)
        table.validity_changed = True
        for ticket in table.holders.values():
            if ticket.grants_sent or ticket.free_at_ms:
                table._remind(ticket)
        for ticket in state.waiters:
            table._request(ticket, now)
            table._grant(now)
        return table

    def state(self) -> State:
        self.check()
        return State(
            version=VERSION,
            next_token=self.next_token,
            next_place=self.next_place,
            holders=self.holders.values(),
            waiters=self.waiters.values(),
            unsent=sizes.notices_that_fit(self.unsent, self._weight + self._room_for_grants()),
        )

    def check(self) -> None:
        places = [ticket.place for ticket in self.waiters.values()]
        assert not self.holders.keys() & self.waiters.keys(), "a ticket both holds and waits"
        assert places == sorted(places), "waiters are out of order"
        assert self._next_grant() is None, "a waiter could be granted"
        assert all(0 < t.token < self.next_token for t in self.holders.values()), "a bad token"

    def validity(self) -> Validity:
        standing = {t.token: t.deadline_ms for t in self.holders.values() if not t.free_at_ms}
        return Validity(version=VERSION, through=self.next_token - 1, deadlines_ms=standing)

    @property
    def idle(self) -> bool:
        return not (self.holders or self.waiters or self.unsent)

    @property
    def awaited(self) -> bool:
        """Whether anyone would gain by its finding that a holder has closed."""
        return bool(self.waiters) or self.doubts_holder

    @property
    def queued_since(self) -> int | None:
        """When the first waiter asked, unless one is there that will not queue."""
        first = next(iter(self.waiters.values()), None)
        return first.asked_ms if first and not self._tries else None

    @property
    def borrower(self) -> Ticket | None:
        return borrower_of(self.holders.values())

    def recall(self) -> Recall:
        """What to tell the ``borrower``, again and again while anyone waits."""
        assert self.borrower is not None
        self.must_recall = False
        return Recall(
            version=VERSION,
            id=self.borrower.request.id,
            contended=len(self.waiters) > len(self._tries),
            place=self.next_place - 1 if self._tries else 0,
        )

    def has_go_callers(self) -> bool:
        return self._go_callers > 0

    def next_due(self) -> int | None:
        """When ``advance`` next has something to do."""
        times = (t.free_at_ms or t.deadline_ms for t in self.holders.values())
        return min(filter(None, times), default=None)

    def advance(self, now: int) -> None:
        if now >= self._due:
            for ticket in list(self.holders.values()):
                if 0 < ticket.deadline_ms <= now:
                    self._void(ticket, now, "its unlock_timeout passed")
                if 0 < ticket.free_at_ms <= now:
                    self._remove(key_of(ticket))
            self._due = self.next_due() or math.inf
        self._grant(now)

    def apply(self, signal: Signal, now: int) -> None:
        """Act on one signal. Any of them may be repeated, late or out of order."""
        match signal:
            case Ticket():
                self._request(signal, now)
            case Release():
                key = (signal.id, signal.run_id)
                if key in self.holders:
                    self.next_token = max(self.next_token, signal.next_token)
                if signal.unquiet and key in self.holders and not self.borrower:
                    self._void(self.holders[key], now, None)
                elif signal.id:
                    self._remove(key)
            case int():
                for ticket in self._with_token(signal):
                    self._remove(key_of(ticket))
            case Extend():
                self._extend(signal, now)
            case Revoke():
                reason = signal.reason or "an operator released it"
                for ticket in self._with_token(signal.token or None):
                    self._void(ticket, now, reason)
                if self.borrower:
                    self._tell(self.borrower, Notice.REVOKED, reason)
                    self.unsent[-1].token = signal.token
            case InUse():
                if (signal.id, "") in self.holders:
                    for ticket in [t for t in self._tries.values() if t.place <= signal.place]:
                        self._turn_away(ticket)
        self._grant(now)

    def holder_closed(self, token: int, now: int) -> None:
        for ticket in self._with_token(token):
            self._void(ticket, now, None)

    def grant_undeliverable(self, token: int, now: int) -> None:
        for ticket in self._with_token(token):
            if ticket.grants_sent > 1:
                # An earlier copy may have arrived, and work may have begun.
                self._void(ticket, now, None)
            else:
                self._remove(key_of(ticket))
                self.validity_changed = True
        self._grant(now)

    def take_notice(self) -> Notice | None:
        """The next thing to tell a caller."""
        while self.unsent:
            notice = self.unsent.popleft()
            if notice.kind != Notice.GRANTED:
                return notice
            ticket = self.holders.get(
                (notice.id, notice.run_id if notice.id else str(notice.place))
            )
            if ticket is not None and ticket.token == notice.token and not ticket.free_at_ms:
                ticket.grants_sent += 1
                notice.contended = bool(self.waiters)
                return notice
        return None

    def _request(self, ticket: Ticket, now: int) -> None:
        """``ticket`` has a place already if it is inherited."""
        request = ticket.request
        if request.id and (key := key_of(ticket)) in self.holders:
            self._remind(self.holders[key])
            return
        if request.id and key in self.waiters:
            return
        self.advance(now)
        ticket.place = ticket.place or self.next_place
        ticket.asked_ms = ticket.asked_ms or now
        self.next_place = max(self.next_place, ticket.place + 1)
        if (request.permits or 1) != (permits := self._permits(ticket)):
            self._tell(ticket, Notice.PERMITS_DIFFER, f"it is in use with permits={permits}")
            return
        more = sizes.of_ticket(ticket) + self._room_for_grants(ticket)
        if len(self.waiters) >= MAX_WAITERS or self._weight + more > sizes.MAX_LOAD:
            self._tell(ticket, Notice.QUEUE_FULL, f"{len(self.waiters):,} requests are waiting")
            return
        self._weight += sizes.of_ticket(ticket)
        self._go_callers += not request.id
        self._admit(ticket, now)

    def _admit(self, ticket: Ticket, now: int) -> None:
        self._enqueue(ticket)
        only_if_free = ticket.request.only_if_free
        if self.borrower:
            self.must_recall |= only_if_free or len(self.waiters) == len(self._tries) + 1
        elif only_if_free:
            self._grant(now)
            if key_of(ticket) in self._tries:
                self._turn_away(ticket)

    def _turn_away(self, ticket: Ticket) -> None:
        self._remove(key_of(ticket))
        self._tell(ticket, Notice.BUSY)
        self.doubts_holder |= not self.borrower

    def _enqueue(self, ticket: Ticket) -> None:
        self.waiters[key_of(ticket)] = ticket
        if ticket.request.only_if_free:
            self._tries[key_of(ticket)] = ticket

    def _dequeue(self, ticket: Ticket) -> None:
        del self.waiters[key_of(ticket)]
        self._tries.pop(key_of(ticket), None)

    def _room_for_grants(self, newcomer: Ticket | None = None) -> int:
        """A ticket grows when it is granted."""
        tickets = len(self.holders) + len(self.waiters) + 1
        return sizes.GRANT * min(self._permits(newcomer or Ticket()), tickets)

    def _permits(self, default: Ticket) -> int:
        """What those now in the table agree on."""
        ticket = next(iter((self.holders or self.waiters).values()), default)
        return ticket.request.permits or 1

    def _next_grant(self) -> tuple[Ticket, str] | None:
        """Who is to be granted now, and in a pool which member."""
        first = next(iter(self.waiters.values()), None)
        return (first, "") if first and len(self.holders) < self._permits(first) else None

    def _grant(self, now: int) -> None:
        while found := self._next_grant():
            ticket, member = found
            ticket.member, ticket.token, ticket.granted_ms = member, self.next_token, now
            ticket.deadline_ms = now + ticket.request.timeout_ms if ticket.request.timeout_ms else 0
            self._due = min(self._due, ticket.deadline_ms or math.inf)
            self.next_token += 1
            self._dequeue(ticket)
            self.holders[key_of(ticket)] = ticket
            self._tell(ticket, Notice.GRANTED)
            self._granted(ticket)

    def _granted(self, ticket: Ticket) -> None:
        self.must_recall = False
        for other in list(self._tries.values()):
            self._turn_away(other)

    def _extend(self, extend: Extend, now: int) -> None:
        self.advance(now)
        ticket = self.holders.get((extend.id, extend.run_id))
        if ticket is None or not extend.id or ticket.free_at_ms:
            return
        if 0 < ticket.deadline_ms < extend.deadline_ms:
            ticket.deadline_ms = extend.deadline_ms
            self.validity_changed = True
        self._tell(ticket, Notice.EXTENDED)

    def _void(self, ticket: Ticket, now: int, reason: str | None) -> None:
        if not ticket.free_at_ms:
            ticket.free_at_ms = now + ticket.request.grace_ms
            self._due = min(self._due, ticket.free_at_ms)
            self.validity_changed = True
            if reason is not None:
                self._tell(ticket, Notice.REVOKED, reason)

    def _remove(self, key: Key) -> None:
        if ticket := self.waiters.get(key):
            self._dequeue(ticket)
        elif not (ticket := self.holders.pop(key, None)):
            return
        self._weight -= sizes.of_ticket(ticket)
        self._go_callers -= not ticket.request.id

    def _remind(self, ticket: Ticket) -> None:
        if ticket.free_at_ms:
            self._tell(ticket, Notice.REVOKED, "it has ended")
        elif ticket.request.id:
            # A Go caller would take a second copy for the answer to its next request.
            self._tell(ticket, Notice.GRANTED)

    def _tell(self, ticket: Ticket, kind: Notice.Kind, reason: str = "") -> None:
        if ticket.request.id or kind == Notice.GRANTED:
            self.unsent.append(
                Notice(
                    version=VERSION,
                    kind=kind,
                    workflow_id=ticket.workflow_id,
                    run_id=ticket.request.run_id,
                    id=ticket.request.id,
                    token=ticket.token,
                    deadline_ms=ticket.deadline_ms,
                    member=ticket.member,
                    place=ticket.place,
                    reason=reason,
                )
            )

    def _with_token(self, token: int | None) -> Iterable[Ticket]:
        """Never a loan, which only its pool's release may end."""
        return [t for t in self.holders.values() if token in (None, t.token) and not t.request.loan]

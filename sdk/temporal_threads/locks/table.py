"""Every decision that a lock makes, as a state machine with no I/O and no clock.

Invariants, which ``check`` tests whenever the table is carried over or restored:
- no ticket both holds and waits, and no member has two holders;
- waiters are in order of place, and no waiter could be granted;
- every token is below ``next_token``.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import assert_never

from temporal_threads.locks.protocol import VERSION, Signal
from temporal_threads.proto.locks_pb2 import (
    Extend,
    Member,
    Notice,
    Release,
    Revoke,
    State,
    Ticket,
    Validity,
)

MAX_WAITERS = 5_000
MAX_STATE_BYTES = 1_900_000
"""The table must fit one payload to be carried over."""

Key = tuple[str, str]


def key_of(ticket: Ticket) -> Key:
    request = ticket.request
    return (request.id, request.run_id) if request.id else ("", str(ticket.place))


def weight(entry: Ticket | Member) -> int:
    """A bound on the size of an entry as JSON."""
    if isinstance(entry, Member):
        texts, labels, fixed = [entry.name], entry.labels, 40
    else:
        request = entry.request
        texts, labels = (
            [entry.workflow_id, request.id, request.holder, request.pool_id, entry.member],
            request.labels,
        )
        fixed = 400 if entry.token else 230
    text = "".join([*texts, *labels, *labels.values()])
    escaped = 0 if text.isprintable() else 5 * len(text)
    return (
        fixed + len(text.encode()) + text.count('"') + text.count("\\") + escaped + 6 * len(labels)
    )


class Table:
    def __init__(self, state: State) -> None:
        self.pool = state.pool
        self.next_token = state.next_token
        self.next_place = max(state.next_place, 1)
        self.holders = {key_of(ticket): ticket for ticket in state.holders}
        """With those whose lease has ended, until the grace period is over."""
        self.waiters = OrderedDict((key_of(ticket), ticket) for ticket in state.waiters)
        self.members = {member.name: member for member in state.members}
        self.unsent = deque(state.unsent)
        self.validity_changed = False
        self.doubts_holder = False
        """A request was turned away, though the holder may have closed."""
        self._weight = sum(map(weight, [*state.holders, *state.waiters]))
        self._weight += sum(map(weight, state.members))
        self.check()

    @classmethod
    def inherit(cls, state: State, now: int) -> Table:
        """Take over from a run that was stopped, and may not have told anyone anything."""
        table = cls(
            State(
                pool=state.pool,
                next_token=state.next_token,
                next_place=state.next_place,
                holders=state.holders,
                members=state.members,
            )
        )
        table.validity_changed = True
        for ticket in table.holders.values():
            table._remind(ticket)
        for ticket in state.waiters:
            ticket.request.place = ticket.place
            table.apply(ticket, now)
        return table

    def state(self) -> State:
        self.check()
        return State(
            version=VERSION,
            pool=self.pool,
            next_token=self.next_token,
            next_place=self.next_place,
            holders=self.holders.values(),
            waiters=self.waiters.values(),
            members=self.members.values(),
            unsent=self.unsent,
        )

    def check(self) -> None:
        places = [ticket.place for ticket in self.waiters.values()]
        members = [ticket.member for ticket in self.holders.values() if ticket.member]
        assert not self.holders.keys() & self.waiters.keys(), "a ticket both holds and waits"
        assert len(members) == len(set(members)), "a member has two holders"
        assert places == sorted(places), "waiters are out of order"
        assert self._next_grant() is None, "a waiter could be granted"
        assert all(0 < t.token < self.next_token for t in self.holders.values()), "a bad token"

    def validity(self) -> Validity:
        standing = {t.token: t.deadline_ms for t in self.holders.values() if not t.free_at_ms}
        return Validity(version=VERSION, through=self.next_token - 1, deadlines_ms=standing)

    @property
    def idle(self) -> bool:
        return not (self.holders or self.waiters or self.members or self.unsent)

    def has_go_callers(self) -> bool:
        return any(not key[0] for tickets in (self.holders, self.waiters) for key in tickets)

    def is_too_full_for(self, entry: Ticket | Member) -> bool:
        return self._weight + weight(entry) > MAX_STATE_BYTES

    def next_due(self) -> int | None:
        """When ``advance`` next has something to do."""
        times = (t.free_at_ms or t.deadline_ms for t in self.holders.values())
        return min(filter(None, times), default=None)

    def advance(self, now: int) -> None:
        for ticket in list(self.holders.values()):
            if 0 < ticket.deadline_ms <= now:
                self._void(ticket, now, "its unlock_timeout passed")
            if 0 < ticket.free_at_ms <= now:
                self._remove(key_of(ticket))
        self._grant(now)

    def apply(self, signal: Signal, now: int) -> None:
        """Act on one signal. Any of them may be repeated, late or out of order."""
        match signal:
            case Ticket():
                self._request(signal, now)
            case Release():
                key = (signal.id, signal.run_id)
                if signal.unquiet and key in self.holders:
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
            case Member():
                self._change_member(signal)
            case _:
                assert_never(signal)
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
            ticket = self.holders.get((notice.id, notice.run_id or str(notice.place)))
            if ticket is not None and ticket.token == notice.token and not ticket.free_at_ms:
                ticket.grants_sent += 1
                notice.contended = bool(self.waiters)
                return notice
        return None

    def _request(self, ticket: Ticket, now: int) -> None:
        request = ticket.request
        if request.id and (key := key_of(ticket)) in self.holders:
            self._remind(self.holders[key])
            return
        if request.id and key in self.waiters:
            return
        self.advance(now)
        keeps_place = 0 < request.place < self.next_place
        ticket.place = request.place if keeps_place else self.next_place
        ticket.asked_ms = ticket.asked_ms or now
        self.next_place += not keeps_place
        if (request.permits or 1) != (permits := self._permits(ticket)):
            self._tell(ticket, Notice.PERMITS_DIFFER, f"it is in use with permits={permits}")
            return
        if len(self.waiters) >= MAX_WAITERS or self.is_too_full_for(ticket):
            self._tell(ticket, Notice.QUEUE_FULL, f"{len(self.waiters):,} requests are waiting")
            return
        last = next(reversed(self.waiters.values()), ticket)
        self.waiters[key_of(ticket)] = ticket
        self._weight += weight(ticket)
        if last.place > ticket.place:
            self.waiters = OrderedDict(sorted(self.waiters.items(), key=lambda w: w[1].place))
        if request.only_if_free:
            self._grant(now)
            if not ticket.token:
                self._remove(key_of(ticket))
                self._tell(ticket, Notice.BUSY)
                self.doubts_holder = True

    def _permits(self, default: Ticket) -> int:
        """What those now in the table agree on."""
        ticket = next(iter((self.holders or self.waiters).values()), default)
        return ticket.request.permits or 1

    def _next_grant(self) -> tuple[Ticket, str] | None:
        if not self.waiters:
            return None
        if not self.pool:
            first = next(iter(self.waiters.values()))
            return (first, "") if len(self.holders) < self._permits(first) else None
        held = {ticket.member for ticket in self.holders.values()}
        free = [member for member in self.members.values() if member.name not in held]
        for ticket in self.waiters.values() if free else ():
            for member in free:
                if matches(member, ticket):
                    return ticket, member.name
        return None

    def _grant(self, now: int) -> None:
        while found := self._next_grant():
            ticket, member = found
            self._weight -= weight(ticket)
            ticket.member, ticket.token, ticket.granted_ms = member, self.next_token, now
            ticket.deadline_ms = now + ticket.request.timeout_ms if ticket.request.timeout_ms else 0
            self._weight += weight(ticket)
            self.next_token += 1
            self.holders[key_of(ticket)] = self.waiters.pop(key_of(ticket))
            if member:
                self.members[member] = self.members.pop(member)
            self._tell(ticket, Notice.GRANTED)

    def _extend(self, extend: Extend, now: int) -> None:
        self.advance(now)
        ticket = self.holders.get((extend.id, extend.run_id))
        if ticket is None or not extend.id or ticket.free_at_ms:
            return
        if 0 < ticket.deadline_ms < extend.deadline_ms:
            ticket.deadline_ms = extend.deadline_ms
            self.validity_changed = True
        self._tell(ticket, Notice.EXTENDED)
        if ticket.member not in self.members or not matches(self.members[ticket.member], ticket):
            self.unsent[-1].member = ""

    def _change_member(self, member: Member) -> None:
        if member.remove or (self.pool and not self.is_too_full_for(member)):
            if old := self.members.pop(member.name, None):
                self._weight -= weight(old)
            if not member.remove:
                self.members[member.name] = member
                self._weight += weight(member)

    def _void(self, ticket: Ticket, now: int, reason: str | None) -> None:
        if not ticket.free_at_ms:
            ticket.free_at_ms = now + ticket.request.grace_ms
            self.validity_changed = True
            if reason is not None:
                self._tell(ticket, Notice.REVOKED, reason)

    def _remove(self, key: Key) -> None:
        ticket = self.holders.pop(key, None) or self.waiters.pop(key, None)
        if ticket is not None:
            self._weight -= weight(ticket)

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
        return [ticket for ticket in self.holders.values() if token in (None, ticket.token)]


def matches(member: Member, ticket: Ticket) -> bool:
    """Whether a pool's member has every label that the ticket asks for."""
    return all(member.labels.get(name) == value for name, value in ticket.request.labels.items())

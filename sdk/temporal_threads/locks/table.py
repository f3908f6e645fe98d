"""Every decision that a lock makes, as a state machine with no I/O and no clock.

Invariants, which ``check`` tests whenever the table is carried over or restored:
- no ticket both holds and waits, and no member has two holders;
- waiters are in order of place, and no waiter could be granted;
- every token is below ``next_token``.

No step looks at every waiter: thousands of signals can arrive in one workflow task.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import takewhile
from typing import assert_never

from temporal_threads.locks import sizes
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

Key = tuple[str, str]
Queue = OrderedDict[Key, Ticket]


def key_of(ticket: Ticket) -> Key:
    request = ticket.request
    return (request.id, request.run_id) if request.id else ("", str(ticket.place))


class Table:
    def __init__(self, state: State) -> None:
        self.pool = state.pool
        self.next_token = state.next_token
        self.next_place = max(state.next_place, 1)
        self.holders = {key_of(ticket): ticket for ticket in state.holders}
        """With those whose lease has ended, until the grace period is over."""
        self.waiters: Queue = OrderedDict()
        self.members = {member.name: member for member in state.members}
        self.unsent = deque(state.unsent)
        self.validity_changed = False
        self.doubts_holder = False
        """A request was turned away, though the holder may have closed."""
        self._queues: dict[tuple[tuple[str, str], ...], Queue] = {}
        """The waiters again, by the labels that they ask for."""
        self._held = {ticket.member for ticket in state.holders if ticket.member}
        self._on_offer = dict.fromkeys(name for name in self.members if name not in self._held)
        """Free members that a waiter may match. The other free ones match none."""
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
            if ticket.grants_sent or ticket.free_at_ms:
                table._remind(ticket)
        for ticket in state.waiters:
            table._request(ticket, ticket.place, now)
            table._grant(now)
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
            unsent=sizes.notices_that_fit(self.unsent, self._weight + self._room_for_grants()),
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
        return self._go_callers > 0

    def is_too_full_for(self, entry: Ticket | Member) -> bool:
        if isinstance(entry, Ticket):
            more = sizes.of_ticket(entry) + self._room_for_grants(entry)
        else:
            more = sizes.of_member(entry) - self._member_weight(entry.name)
        return more > 0 and self._weight + more > sizes.MAX_LOAD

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
                self._request(signal, signal.request.place, now)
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

    def _request(self, ticket: Ticket, place: int, now: int) -> None:
        request = ticket.request
        if request.id and (key := key_of(ticket)) in self.holders:
            self._remind(self.holders[key])
            return
        if request.id and key in self.waiters:
            return
        self.advance(now)
        keeps_place = 0 < place < self.next_place
        ticket.place = place if keeps_place else self.next_place
        ticket.asked_ms = ticket.asked_ms or now
        self.next_place += not keeps_place
        if (request.permits or 1) != (permits := self._permits(ticket)):
            self._tell(ticket, Notice.PERMITS_DIFFER, f"it is in use with permits={permits}")
            return
        if len(self.waiters) >= MAX_WAITERS or self.is_too_full_for(ticket):
            self._tell(ticket, Notice.QUEUE_FULL, f"{len(self.waiters):,} requests are waiting")
            return
        # If another waits for the same labels, no free member has them.
        behind_its_like = _wants(ticket) in self._queues
        self._enqueue(ticket)
        self._weight += sizes.of_ticket(ticket)
        self._go_callers += not request.id
        free = (member for member in self.members.values() if member.name not in self._held)
        if not behind_its_like and (member := next((m for m in free if matches(m, ticket)), None)):
            self._on_offer[member.name] = None
        if request.only_if_free:
            self._grant(now)
            if not ticket.token:
                self._remove(key_of(ticket))
                self._tell(ticket, Notice.BUSY)
                self.doubts_holder = True

    def _enqueue(self, ticket: Ticket) -> None:
        _insert(self.waiters, ticket)
        _insert(self._queues.setdefault(_wants(ticket), OrderedDict()), ticket)

    def _dequeue(self, ticket: Ticket) -> None:
        key, wants = key_of(ticket), _wants(ticket)
        del self.waiters[key], self._queues[wants][key]
        if not self._queues[wants]:
            del self._queues[wants]

    def _room_for_grants(self, newcomer: Ticket | None = None) -> int:
        """A ticket grows when it is granted. In a pool, each member's size allows for that."""
        tickets = len(self.holders) + len(self.waiters) + 1
        return 0 if self.pool else sizes.GRANT * min(self._permits(newcomer or Ticket()), tickets)

    def _member_weight(self, name: str) -> int:
        """One that has been removed still takes room in its holder's ticket."""
        if name in self.members or name in self._held:
            return sizes.of_member(self.members.get(name) or Member(name=name))
        return 0

    def _permits(self, default: Ticket) -> int:
        """What those now in the table agree on."""
        ticket = next(iter((self.holders or self.waiters).values()), default)
        return ticket.request.permits or 1

    def _next_grant(self) -> tuple[Ticket, str] | None:
        if not self.pool:
            first = next(iter(self.waiters.values()), None)
            return (first, "") if first and len(self.holders) < self._permits(first) else None
        heads = (next(iter(queue.values())) for queue in self._queues.values())
        for ticket in sorted(heads, key=lambda head: head.place) if self._on_offer else ():
            for name in self._on_offer:
                if matches(self.members[name], ticket):
                    return ticket, name
        self._on_offer.clear()
        return None

    def _grant(self, now: int) -> None:
        while found := self._next_grant():
            ticket, member = found
            ticket.member, ticket.token, ticket.granted_ms = member, self.next_token, now
            ticket.deadline_ms = now + ticket.request.timeout_ms if ticket.request.timeout_ms else 0
            self._due = min(self._due, ticket.deadline_ms or math.inf)
            self.next_token += 1
            self._dequeue(ticket)
            self.holders[key_of(ticket)] = ticket
            if member:
                self.members[member] = self.members.pop(member)
                self._held.add(member)
                del self._on_offer[member]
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
        if not self.pool or (not member.remove and self.is_too_full_for(member)):
            return
        name = member.name
        self._weight -= self._member_weight(name)
        self.members.pop(name, None)
        self._on_offer.pop(name, None)
        if not member.remove:
            self.members[name] = member
        self._settle_member(name)

    def _settle_member(self, name: str) -> None:
        self._weight += self._member_weight(name)
        if name in self.members and name not in self._held:
            self._on_offer[name] = None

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
        if ticket.member:
            self._weight -= self._member_weight(ticket.member)
            self._held.remove(ticket.member)
            self._settle_member(ticket.member)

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


def _wants(ticket: Ticket) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(ticket.request.labels.items()))


def _insert(queue: Queue, ticket: Ticket) -> None:
    """Keep ``queue`` in order of place. A ticket belongs at the back, or else near the front."""
    last = next(reversed(queue.values()), ticket)
    queue[key_of(ticket)] = ticket
    if last.place > ticket.place:
        ahead = takewhile(lambda key: queue[key].place <= ticket.place, queue)
        for key in reversed([*ahead, key_of(ticket)]):
            queue.move_to_end(key, last=False)

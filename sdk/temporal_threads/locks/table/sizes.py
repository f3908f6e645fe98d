"""Bounds on a lock table's size as JSON. It has to fit one payload to be carried over."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator

from google.protobuf.message import Message

from temporal_threads.proto.locks_pb2 import Loan, Member, Notice, State, Ticket

MAX_LOAD = 1_900_000
"""For tickets and members. The rest of the payload is for notices that have yet to be sent."""
_MAX_BYTES = 2_050_000
_RETURNS = 30_000
"""On top of that."""

GRANT = 190
"""What a ticket gains by being granted, apart from its member's name."""
_TICKET = 85
_LOAN = 160


def of_ticket(ticket: Ticket) -> int:
    """As a waiter."""
    return _TICKET + _of_text(ticket.workflow_id) + _of_fields(ticket.request)


def of_member(member: Member) -> int:
    """With its loan, and what its holder's ticket gains, so that a grant never needs more room."""
    loan = _LOAN + _of_text(member.name) + _of_text(member.mutex_id)
    return _of_fields(member) + loan + _of_text(member.name) + GRANT


def removed_member(name: str, loan: Loan | None) -> Member:
    """What to count for one that is still held."""
    return Member(name=name, mutex_id=loan.mutex_id if loan else "")


def held_members(state: State) -> dict[str, Member]:
    loans = {loan.member: loan for loan in state.loans}
    names = (ticket.member for ticket in state.holders if ticket.member)
    return {name: removed_member(name, loans.get(name)) for name in names}


def load(state: State) -> int:
    """Of the tickets and members, which include those removed but still held."""
    members = held_members(state) | {member.name: member for member in state.members}
    tickets = (*state.holders, *state.waiters)
    return sum(map(of_ticket, tickets)) + sum(map(of_member, members.values()))


def notices_that_fit(notices: Collection[Notice], beside: int) -> list[Notice]:
    """Those to carry over, in their order.

    Nothing else tells a holder that its lease was revoked, so such notices get room first. The next
    run makes up a grant that was left out, and a caller that has no answer asks again.
    """
    room, kept = _MAX_BYTES - beside, set()
    for index, notice in sorted(enumerate(notices), key=lambda n: n[1].kind != Notice.REVOKED):
        if (room := room - _of_fields(notice)) < 0:
            break
        kept.add(index)
    return [notice for index, notice in enumerate(notices) if index in kept]


def returns_that_fit(loans: Iterable[Loan]) -> Iterator[Loan]:
    """A loan whose release is left out goes back when its mutex recalls it."""
    room = _RETURNS
    for loan in loans:
        if (room := room - _of_fields(loan)) < 0:
            return
        yield loan


def _of_fields(message: Message) -> int:
    size = 3
    for field, value in message.ListFields():
        size += len(field.name) + 4
        if isinstance(value, str):
            size += _of_text(value)
        elif isinstance(value, int):
            # A number may be quoted, and a bool or an enum is a word.
            size += 18 if field.enum_type else max(len(str(value)), 2) + 2
        else:
            size += 2 + sum(_of_text(name) + _of_text(text) + 2 for name, text in value.items())
    return size


def _of_text(text: str) -> int:
    return len(_quote(text).encode())


_quote = json.JSONEncoder(ensure_ascii=False).encode

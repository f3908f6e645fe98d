"""Upper bounds on the size of a lock's state as JSON, which has to fit one payload.

Tickets and members may take ``TableConfig.max_bytes``, and a full pool's tickets a little more.
Unsent notices and returns get the rest. The figures here are for the default limit on a payload,
and are scaled to a lower one.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator

from google.protobuf.message import Message

from temporal_threads.locks.table import reports
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.proto.locks_pb2 import Loan, Member, Notice, State, Ticket

_MAX_BYTES_WITH_NOTICES = 2_050_000
_MAX_BYTES_OF_RETURNS = 30_000
"""This comes on top of ``_MAX_BYTES_WITH_NOTICES``."""
_MAX_BYTES_OF_REPORTS = 10_000
"""So does this."""

GRANT_BYTES = 190
"""How much a ticket grows when it is granted, apart from its member's name and named reports."""
OUTCOME_BYTES = 22
"""A holder's ticket grows by this too. It comes out of the room for notices."""
_TICKET_BYTES = 85
_LOAN_BYTES = 160
_CUSTODY_BYTES = 120
_GROUP_BYTES = 60
"""This is for a group's count of yielded loans, and for the time until which it keeps one."""


def of_ticket(ticket: Ticket) -> int:
    """Give the size of a ticket while it waits, with room for the custody of a carried lease."""
    fixed = _TICKET_BYTES + (_CUSTODY_BYTES if ticket.request.carry else 0)
    fixed += _GROUP_BYTES if ticket.request.HasField("group") else 0
    return fixed + _of_text(ticket.workflow_id) + _of_fields(ticket.request)


def of_member(member: Member) -> int:
    """Give the size of a member, its loan and the growth of its holder's ticket.

    All three are counted from the start, so that a grant never needs more room.
    """
    loan = _LOAN_BYTES + _of_text(member.name) + _of_text(member.mutex_id)
    return _of_fields(member) + loan + _of_text(member.name) + GRANT_BYTES


def removed_member(name: str, loan: Loan | None) -> Member:
    """Give a stand-in by which to count a member that has been removed and is still held."""
    return Member(name=name, mutex_id=loan.mutex_id if loan else "")


def held_members(state: State) -> dict[str, Member]:
    """Give a ``removed_member`` for each member that has a holder, by name."""
    loans = {loan.member: loan for loan in state.loans}
    names = (ticket.member for ticket in state.holders if ticket.member)
    return {name: removed_member(name, loans.get(name)) for name in names}


def of_members(state: State) -> int:
    """Give the size of all the members, including those that were removed and are still held."""
    members = held_members(state) | {member.name: member for member in state.members}
    return sum(map(of_member, members.values()))


def notices_that_fit(
    notices: Collection[Notice], used_bytes: int, config: TableConfig
) -> list[Notice]:
    """Give the notices to carry over beside ``used_bytes`` of tickets and members, in order.

    Nothing else tells a holder that its lease was revoked, so such notices get room first. The next
    run makes a grant again if it was left out, and a caller that has no answer asks again.
    """
    room, kept = config.scaled(_MAX_BYTES_WITH_NOTICES) - used_bytes, set()
    for index, notice in sorted(enumerate(notices), key=lambda n: n[1].kind != Notice.REVOKED):
        if (room := room - _of_fields(notice)) < 0:
            break
        kept.add(index)
    return [notice for index, notice in enumerate(notices) if index in kept]


def returns_that_fit(loans: Iterable[Loan], config: TableConfig) -> Iterator[Loan]:
    """Give the returns to carry over. A loan that is left out goes back at its next recall."""
    room = config.scaled(_MAX_BYTES_OF_RETURNS)
    for loan in loans:
        if (room := room - _of_fields(loan)) < 0:
            return
        yield loan


def fit_reports(holders: Iterable[Ticket], config: TableConfig) -> None:
    """Shrink those reports of the saved ``holders`` for which a payload has no room."""
    room = config.scaled(_MAX_BYTES_OF_REPORTS)
    for holder in holders:
        if (room := room - sum(map(_of_fields, holder.running))) < 0:
            reports.forget_names(holder)


def _of_fields(message: Message) -> int:
    size = 3
    for field, value in message.ListFields():
        size += len(field.name) + 4
        if isinstance(value, str):
            size += _of_text(value)
        elif isinstance(value, int | float):
            # A number may be quoted, and a bool or an enum is a word.
            size += 18 if field.enum_type else max(len(str(value)), 2) + 2
        elif isinstance(value, Message):
            size += _of_fields(value)
        elif field.message_type:
            size += 2 + sum(_of_text(name) + _of_text(text) + 2 for name, text in value.items())
        else:
            size += 2 + sum(_of_text(text) + 1 for text in value)
    return size


def _of_text(text: str) -> int:
    return len(_quote(text).encode())


_quote = json.JSONEncoder(ensure_ascii=False).encode

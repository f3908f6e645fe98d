"""Turning the tables that were read into the plain values of ``results``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from temporal_threads.locks.protocol.terms import priority_of
from temporal_threads.locks.status.holders import LockHolder
from temporal_threads.locks.status.rates import rate_status
from temporal_threads.locks.status.reader import LockReading
from temporal_threads.locks.status.reasons import PoolReasons
from temporal_threads.locks.status.results import (
    DrainStatus,
    HolderStatus,
    LockStatus,
    MemberState,
    MemberStatus,
    WaiterStatus,
)
from temporal_threads.locks.table.custody import is_unclaimed
from temporal_threads.locks.table.groups import by_call
from temporal_threads.locks.table.ranking import level_of
from temporal_threads.locks.table.reports import descriptions
from temporal_threads.proto.locks_pb2 import Ticket

_EPOCH = datetime.fromtimestamp(0, UTC)
# An extension can ask for any deadline, but a datetime cannot go past the year 9999.
_LAST_MS = 253_402_300_799_000


def status_of(reading: LockReading) -> LockStatus:
    """Describe a lock as of now."""
    address, state, read_at = reading.address, reading.state, datetime.now(UTC)
    now = round(read_at.timestamp() * 1000)
    in_order = sorted(reading.holders, key=lambda each: (each.member, each.ticket.token))
    holders = [(each, _holder(each, address.resource, now)) for each in in_order]
    members = _members(reading, holders)
    stated = (ticket.request.permits for ticket in (*state.holders, *state.waiters))
    return LockStatus(
        kind=address.kind,
        namespace=address.namespace,
        name=address.resource,
        read_at=read_at,
        task_queue=reading.task_queue,
        served=reading.served,
        permits=(state.permits or next(stated, None)) if address.kind == "semaphore" else None,
        resized=bool(state.permits),
        holders=tuple(status for _, status in holders),
        waiters=_waiters(reading, members, now),
        members=members,
        rate=rate_status(state, now),
        deadlock=reading.deadlock,
    )


def moment(ms: int) -> datetime:
    """Give the time that the lock protocol writes as ``ms``."""
    return _EPOCH + timedelta(milliseconds=min(ms, _LAST_MS))


def who(ticket: Ticket) -> str:
    """Name a caller: by its process if it is a script or an activity, and else by its workflow."""
    return ticket.request.holder or ticket.workflow_id


def sorted_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return dict(sorted(labels.items()))


def _holder(holder: LockHolder, resource: str, now: int) -> HolderStatus:
    ticket = holder.ticket
    ending = ticket.free_at_ms or 0 < ticket.deadline_ms <= now
    return HolderStatus(
        who=who(ticket),
        workflow_id=ticket.workflow_id,
        resource=holder.member or resource,
        token=ticket.token,
        state="ending" if ending else "unclaimed" if is_unclaimed(ticket) else "held",
        shared=ticket.request.shared,
        count=ticket.request.count or 1,
        priority=priority_of(ticket.request),
        granted_at=moment(ticket.granted_ms),
        deadline=moment(ticket.deadline_ms) if ticket.deadline_ms else None,
        grace_ends_at=moment(ticket.free_at_ms) if ticket.free_at_ms else None,
        still_running=tuple(descriptions(ticket, now)),
    )


def _members(
    reading: LockReading, holders: Sequence[tuple[LockHolder, HolderStatus]]
) -> tuple[MemberStatus, ...]:
    members = {member.name: member for member in reading.state.members}
    earliest = {holder.member: (holder, status) for holder, status in reversed(holders)}
    granted = {ticket.member for ticket in reading.state.holders if ticket.member}
    found = []
    for name in sorted(members.keys() | granted):
        member, (holder, status) = members.get(name), earliest.get(name, (None, None))
        drain = None
        if member is not None and member.HasField("drain"):
            by, reason = member.drain.by, member.drain.reason
            drain = DrainStatus(by=by, at=moment(member.drain.at_ms), reason=reason)
        state: MemberState
        if member is None:
            state = "removed"
        elif holder is None:
            state = "drained" if drain else "free"
        else:
            state = "held" if holder.granted_by == reading.address.lock_id else "held directly"
        labels = sorted_labels(member.labels) if member else {}
        found.append(
            MemberStatus(name=name, labels=labels, state=state, holder=status, drain=drain)
        )
    return tuple(found)


def _waiters(
    reading: LockReading, members: Sequence[MemberStatus], now: int
) -> tuple[WaiterStatus, ...]:
    def rank(parts: list[Ticket]) -> tuple[int, int]:
        # A group has the rank of the last of its requests to arrive.
        return level_of(parts[-1], now, reading.ageing_ms), parts[-1].place

    is_pool, found = reading.address.kind == "pool", []
    free = [member.name for member in members if member.state == "free"]
    reasons = PoolReasons(reading.state.members, free, served=reading.served)
    for arrived in sorted(by_call(reading.state.waiters), key=rank):
        first, request = arrived[0], arrived[0].request
        parts = sorted(arrived, key=lambda ticket: ticket.request.group.index)
        found.append(
            WaiterStatus(
                who=who(first),
                workflow_id=first.workflow_id,
                asked_at=moment(first.asked_ms),
                priority=priority_of(request),
                level=rank(arrived)[0],
                shared=request.shared,
                count=request.group.size or request.count or 1,
                wants=tuple(sorted_labels(t.request.labels) for t in parts) if is_pool else (),
                same=tuple(request.group.same),
                why=reasons.for_next(parts) if is_pool else None,
            )
        )
    return tuple(found)

"""A lock's status as the commands report it. Its field names are the keys of ``--json``."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from temporal_threads.locks.status.reader import LockStatus
from temporal_threads.locks.table.custody import is_unclaimed
from temporal_threads.locks.table.matching import Members, wants_of
from temporal_threads.locks.table.reports import descriptions
from temporal_threads.proto.locks_pb2 import Ticket

MemberState = Literal["free", "held", "held directly", "removed"]
"""A member is "held directly" if its holder did not get it from this pool, and "removed" if it has
left the pool but is still held."""


@dataclass(frozen=True)
class HolderReport:
    """A caller that holds the lock, or one of a pool's members."""

    who: str
    """A process's identity, or a workflow's ID."""
    workflow_id: str
    resource: str
    token: int
    state: Literal["held", "unclaimed", "ending"]
    """A holder is "ending" when it has lost the lease and the lock is giving it time to stop.

    A lease is "unclaimed" if it was carried over continue-as-new, and the new run has not asked
    for it.
    """
    held_seconds: float
    left_seconds: float | None
    """The time until the lease or its grace period ends, or None if it has no limit.

    An ending lease has no limit while work is reported to be running.
    """
    still_running: list[str]
    """The work that is reported to be running, for which the lock will wait."""


@dataclass(frozen=True)
class WaiterReport:
    """A request in the lock's queue."""

    who: str
    workflow_id: str
    waited_seconds: float
    labels: dict[str, str]
    why: str | None
    """Why a pool cannot grant this request yet. None for the other kinds of lock."""


@dataclass(frozen=True)
class MemberReport:
    """A member of a pool."""

    name: str
    labels: dict[str, str]
    state: MemberState


@dataclass(frozen=True)
class LockReport:
    """One lock, with its holders and members in order of name and its waiters in queue order."""

    kind: str
    namespace: str
    name: str
    task_queue: str
    served: bool
    permits: int | None
    holders: list[HolderReport]
    waiters: list[WaiterReport]
    members: list[MemberReport]

    @property
    def capacity(self) -> int:
        """How many callers may hold the lock at once."""
        return len(self.members) if self.kind == "pool" else self.permits or 1


def report_of(status: LockStatus) -> LockReport:
    """Turn a status into a report, with durations measured from now."""
    address, state, now = status.address, status.state, time.time()
    tickets = [*state.holders, *state.waiters]
    permits = tickets[0].request.permits if tickets and address.kind == "semaphore" else None
    by_member = sorted(status.holders, key=lambda holder: holder.member)
    holders = [_holder(each.ticket, each.member or address.resource, now) for each in by_member]
    if address.kind == "pool":
        waiters = _pool_waiters(status, now)
    else:
        waiters = [_waiter(ticket, None, now) for ticket in state.waiters]
    return LockReport(
        address.kind,
        address.namespace,
        address.resource,
        status.task_queue,
        status.served,
        permits,
        holders,
        waiters,
        _members(status),
    )


def _who(ticket: Ticket) -> str:
    return ticket.request.holder or ticket.workflow_id


def _holder(ticket: Ticket, resource: str, now: float) -> HolderReport:
    ends = (ticket.free_at_ms or ticket.deadline_ms) / 1000
    ending = ticket.free_at_ms or 0 < ends <= now
    running = descriptions(ticket, round(now * 1000))
    return HolderReport(
        _who(ticket),
        ticket.workflow_id,
        resource,
        ticket.token,
        "ending" if ending else "unclaimed" if is_unclaimed(ticket) else "held",
        _seconds_between(ticket.granted_ms / 1000, now),
        _seconds_between(now, ends) if ends and not (ending and running) else None,
        running,
    )


def _waiter(ticket: Ticket, why: str | None, now: float) -> WaiterReport:
    waited = _seconds_between(ticket.asked_ms / 1000, now)
    return WaiterReport(
        _who(ticket), ticket.workflow_id, waited, _sorted(ticket.request.labels), why
    )


def _pool_waiters(status: LockStatus, now: float) -> list[WaiterReport]:
    state, waiters = status.state, []
    members = Members(state.members)
    for ticket in state.waiters:
        matching = list(members.suiting(wants_of(ticket), members.by_name))
        if not matching:
            why = why_nothing_matches(bool(state.members), ticket.request.labels)
        elif not status.served:
            why = "no worker serves the pool"
        elif len(matching) == 1:
            why = f"the one member that matches, {matching[0]}, is taken"
        else:
            why = f"all {len(matching)} members that match are taken"
        waiters.append(_waiter(ticket, why, now))
    return waiters


def why_nothing_matches(has_members: bool, labels: Mapping[str, str]) -> str:
    """Explain why no member of a pool matches a request for ``labels``."""
    return f"no member has {labels_text(labels)}" if has_members else "the pool has no members"


def _members(status: LockStatus) -> list[MemberReport]:
    labels = {member.name: member.labels for member in status.state.members}
    granted = {ticket.member for ticket in status.state.holders if ticket.member}
    states: dict[str, MemberState] = dict.fromkeys(labels, "free")
    for holder in status.holders:
        if holder.member in labels:
            by_this_pool = holder.granted_by == status.address.lock_id
            states[holder.member] = "held" if by_this_pool else "held directly"
    states.update(dict.fromkeys(granted - labels.keys(), "removed"))
    return [
        MemberReport(name, _sorted(labels.get(name, {})), states[name]) for name in sorted(states)
    ]


def _seconds_between(start: float, end: float) -> float:
    """Return at least zero, since this machine's clock may differ from the server's."""
    return round(max(end - start, 0), 3)


def _sorted(labels: Mapping[str, str]) -> dict[str, str]:
    return dict(sorted(labels.items()))


def labels_text(labels: Mapping[str, str]) -> str:
    """Write labels as they are typed on the command line."""
    return ", ".join(f"{name}={value}" for name, value in sorted(labels.items()))

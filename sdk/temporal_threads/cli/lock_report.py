"""A lock as the commands tell of it. ``Report``'s fields are what ``--json`` prints."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rich.cells import cell_len, set_cell_size

from temporal_threads.cli.output import printable
from temporal_threads.locks.admin import Reading
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.table.matching import Members, wants_of
from temporal_threads.proto.locks_pb2 import Ticket

_NAMED_HOLDERS = 3

MemberState = Literal["free", "held", "held directly", "removed"]


@dataclass(frozen=True)
class Holder:
    who: str
    """A process's identity, or a workflow's ID."""
    workflow_id: str
    resource: str
    token: int
    state: Literal["held", "ending"]
    """Ending: it has lost the lease, and has time to stop."""
    held_seconds: float
    left_seconds: float | None


@dataclass(frozen=True)
class Waiter:
    who: str
    workflow_id: str
    waited_seconds: float
    labels: dict[str, str]
    why: str | None
    """For a pool."""


@dataclass(frozen=True)
class Member:
    name: str
    labels: dict[str, str]
    state: MemberState


@dataclass(frozen=True)
class Report:
    kind: str
    namespace: str
    name: str
    task_queue: str
    served: bool
    permits: int | None
    holders: list[Holder]
    waiters: list[Waiter]
    members: list[Member]

    @property
    def capacity(self) -> int:
        return len(self.members) if self.kind == "pool" else self.permits or 1

    def obstacle(self, labels: Mapping[str, str], ahead: int = 0) -> str:
        """What stands between a request and the lock, in a few words."""
        wanted = {m.name for m in self.members if labels.items() <= m.labels.items()}
        if self.kind == "pool" and not wanted:
            return one_line(_nothing_matches(bool(self.members), labels))
        holders = [h for h in self.holders if self.kind != "pool" or h.resource in wanted]
        named = [f"{h.who} for {span(h.held_seconds)}" for h in holders[:_NAMED_HOLDERS]]
        if more := len(holders) - len(named):
            named.append(f"{more} more")
        text = f"held by {', '.join(named)}" if named else "not granted yet"
        if not self.served:
            text += f"; no worker serves the lock task queue {self.task_queue}"
        return one_line(f"{text}; {ahead} ahead in the queue" if ahead else text)


def report_of(reading: Reading) -> Report:
    address, state, now = reading.address, reading.state, time.time()
    tickets = [*state.holders, *state.waiters]
    permits = tickets[0].request.permits if tickets and address.kind == "semaphore" else None
    holdings = sorted(reading.holdings, key=lambda holding: holding.resource)
    holders = [_holder(holding.ticket, holding.resource, now) for holding in holdings]
    if address.kind == "pool":
        waiters = _pool_waiters(reading, now)
    else:
        waiters = [_waiter(ticket, None, now) for ticket in state.waiters]
    return Report(
        address.kind,
        address.namespace,
        address.resource,
        reading.task_queue,
        reading.served,
        permits,
        holders,
        waiters,
        _members(reading),
    )


def who(ticket: Ticket) -> str:
    return ticket.request.holder or ticket.workflow_id


def _holder(ticket: Ticket, resource: str, now: float) -> Holder:
    ends = (ticket.free_at_ms or ticket.deadline_ms) / 1000
    ending = ticket.free_at_ms or 0 < ends <= now
    return Holder(
        who(ticket),
        ticket.workflow_id,
        resource,
        ticket.token,
        "ending" if ending else "held",
        _between(ticket.granted_ms / 1000, now),
        _between(now, ends) if ends else None,
    )


def _waiter(ticket: Ticket, why: str | None, now: float) -> Waiter:
    waited = _between(ticket.asked_ms / 1000, now)
    return Waiter(who(ticket), ticket.workflow_id, waited, _sorted(ticket.request.labels), why)


def _pool_waiters(reading: Reading, now: float) -> list[Waiter]:
    state, waiters = reading.state, []
    members = Members(state.members)
    for ticket in state.waiters:
        matching = list(members.suiting(wants_of(ticket), members.by_name))
        if not matching:
            why = _nothing_matches(bool(state.members), ticket.request.labels)
        elif not reading.served:
            why = "no worker serves the pool"
        elif len(matching) == 1:
            why = f"the one member that matches, {matching[0]}, is taken"
        else:
            why = f"all {len(matching)} members that match are taken"
        waiters.append(_waiter(ticket, why, now))
    return waiters


def _nothing_matches(has_members: bool, labels: Mapping[str, str]) -> str:
    return f"no member has {labels_text(labels)}" if has_members else "the pool has no members"


def _members(reading: Reading) -> list[Member]:
    labels = {member.name: member.labels for member in reading.state.members}
    own = {ticket.member for ticket in reading.state.holders if ticket.member}
    states: dict[str, MemberState] = dict.fromkeys(labels, "free")
    for holding in reading.holdings:
        if holding.resource in labels:
            states[holding.resource] = (
                "held" if holding.lock_id == reading.address.lock_id else "held directly"
            )
    states.update(dict.fromkeys(own - labels.keys(), "removed"))
    return [Member(name, _sorted(labels.get(name, {})), states[name]) for name in sorted(states)]


def _between(start: float, end: float) -> float:
    """Never negative, as it may come out where this machine's clock and the server's differ."""
    return round(max(end - start, 0), 3)


def _sorted(labels: Mapping[str, str]) -> dict[str, str]:
    return dict(sorted(labels.items()))


def title(address: Address) -> str:
    return one_line(f"{address.kind} {address.namespace}/{address.resource}")


def labels_text(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(labels.items()))


def span(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def one_line(text: str) -> str:
    """So that a name cannot pass for a row or a column of its own."""
    return printable(text).replace("\n", r"\u000a").replace("\t", r"\u0009")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Never wrapped or cut, so that names can be copied and rows searched."""
    cells = [[one_line(str(cell)) or "-" for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
    return "\n".join("".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def as_text(report: Report) -> str:
    pool = report.kind == "pool"
    summary = f"{len(report.holders)} holding, {len(report.waiters)} waiting"
    if pool:
        summary = f"{len(report.members)} in the pool, {summary}"
    elif report.permits:
        summary = f"{report.permits} permits, {summary}"
    elif not report.holders and not report.waiters:
        summary = "free"
    parts = [one_line(f"{report.kind} {report.namespace}/{report.name}: {summary}")]
    if report.members:
        rows: list[Sequence[object]] = [
            [m.name, m.state, labels_text(m.labels)] for m in report.members
        ]
        parts.append(table(["MEMBER", "STATE", "LABELS"], rows))
    if report.holders:
        rows = [
            [h.who, h.resource, h.token, span(h.held_seconds), _time_left(h), h.state]
            for h in report.holders
        ]
        parts.append(table(["HOLDER", "RESOURCE", "TOKEN", "HELD", "LEFT", "STATE"], rows))
    if report.waiters:
        header = ["WAITER", "WAITED", "WANTS", "WHY"][: 4 if pool else 2]
        rows = [
            [w.who, span(w.waited_seconds), labels_text(w.labels), w.why][: len(header)]
            for w in report.waiters
        ]
        parts.append(table(header, rows))
    if not report.served:
        parts.append(unserved(report.task_queue))
    return "\n\n".join(parts)


def _time_left(holder: Holder) -> str:
    return "no limit" if holder.left_seconds is None else span(holder.left_seconds)


def unserved(task_queue: str) -> str:
    return one_line(
        f"No worker serves the lock task queue {task_queue}: nothing is granted or expires until "
        "one does. `lock run` and `temporal-threads worker` each serve it."
    )

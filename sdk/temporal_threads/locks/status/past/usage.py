"""How busy a pool's members were, and how long its callers waited."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from temporal_threads.locks.protocol.terms import priority_of
from temporal_threads.locks.status.past.ledger import Period, RequestRecord
from temporal_threads.locks.status.past.reader import LockPast, Window
from temporal_threads.locks.status.summary import moment, sorted_labels, who

WaitOutcome = Literal["granted", "waiting", "gave up", "refused"]
_Span = tuple[int, int]


@dataclass(frozen=True)
class MemberUsage:
    """How one member spent its time in the pool. The four kinds of seconds add up to that time."""

    name: str
    labels: Mapping[str, str]
    utilisation: float | None
    """The share that was held or locked directly, of the time in which it was not drained."""
    held_seconds: float
    """The time under this pool's leases, including their grace periods."""
    direct_seconds: float
    """The time in which its mutex was locked directly, or through another pool."""
    drained_seconds: float
    """The time in which it was drained, after its holder had finished."""
    idle_seconds: float
    leases: int
    lost: int


@dataclass(frozen=True)
class Wait:
    """One call's wait, from its start, even if that was before the window."""

    who: str
    workflow_id: str
    asked_at: datetime
    seconds: float
    outcome: WaitOutcome
    """How it stood at the end of the window."""
    priority: int
    wants: tuple[Mapping[str, str], ...]
    same: tuple[str, ...]
    members: tuple[str, ...]


@dataclass(frozen=True)
class WaitFigures:
    """Counts by outcome. The median and the 95th percentile are of the waits that were granted."""

    granted: int
    waiting: int
    gave_up: int
    refused: int
    median_seconds: float | None
    p95_seconds: float | None
    longest_seconds: float | None
    """The longest wait, whatever its outcome."""


@dataclass(frozen=True)
class DemandFigures:
    """The waits of all the calls that asked for the same thing."""

    wants: tuple[Mapping[str, str], ...]
    same: tuple[str, ...]
    waits: WaitFigures


@dataclass(frozen=True)
class PoolUsage:
    """The answer of ``pool report``. Its field names are the keys of ``--json``."""

    namespace: str
    name: str
    since: datetime
    until: datetime
    cut_short: bool
    notes: list[str]
    utilisation: float | None
    members: list[MemberUsage]
    waits: WaitFigures
    by_labels: list[DemandFigures]
    """Those with the longest wait come first."""
    longest_waits: list[Wait]


def usage_of(past: LockPast, *, longest: int) -> PoolUsage:
    """Add up a pool's past, and list that many of the ``longest`` waits."""
    members = member_usages(past)
    waits = [wait_of(parts, past.window) for parts in past.waits()]
    waits.sort(key=lambda wait: -wait.seconds)
    alike: dict[object, list[Wait]] = {}
    for wait in waits:
        alike.setdefault((*(tuple(w.items()) for w in wait.wants), wait.same), []).append(wait)
    busy = sum(member.held_seconds + member.direct_seconds for member in members)
    return PoolUsage(
        namespace=past.address.namespace,
        name=past.address.resource,
        since=moment(past.window.since_ms),
        until=moment(past.window.until_ms),
        cut_short=past.is_cut_short,
        notes=past.notes,
        utilisation=_share(busy, sum(member.idle_seconds for member in members)),
        members=members,
        waits=figures_of(waits),
        by_labels=[DemandFigures(w[0].wants, w[0].same, figures_of(w)) for w in alike.values()],
        longest_waits=waits[:longest],
    )


def leases_by_member(past: LockPast) -> dict[str, list[RequestRecord]]:
    """Give the leases that the lock itself granted, and that were held in the window."""
    found: dict[str, list[RequestRecord]] = {}
    for record in past.requests:
        if record.granted_ms and past.window.overlaps(record.granted_ms, record.freed_ms):
            found.setdefault(record.member, []).append(record)
    return found


def member_usages(past: LockPast) -> list[MemberUsage]:
    """Give the usage of each name that was a member in the window, or was still held as one."""
    window, by_member, found = past.window, leases_by_member(past), []
    for name in sorted(past.members.keys() | by_member.keys(), key=_natural_order):
        member, leases = past.members.get(name), by_member.get(name, [])
        held = _lease_spans(leases, window)
        present = held + _period_spans(member.memberships if member else (), window)
        if not (present_ms := _covered(present)):
            continue
        # Each moment counts once, as the first of these that it is: held, drained, locked directly.
        or_drained = held + _period_spans(member.drains if member else (), window)
        or_direct = or_drained + _lease_spans(past.other_leases.get(name, ()), window)
        first, second, third = (
            _covered(spans) + present_ms - _covered(spans + present)
            for spans in (held, or_drained, or_direct)
        )
        found.append(
            MemberUsage(
                name=name,
                labels=member.labels if member else {},
                utilisation=_share(first + third - second, present_ms - third),
                held_seconds=first / 1000,
                direct_seconds=(third - second) / 1000,
                drained_seconds=(second - first) / 1000,
                idle_seconds=(present_ms - third) / 1000,
                leases=len(leases),
                lost=sum(is_lost_within(lease, window) for lease in leases),
            )
        )
    return found


def is_lost_within(lease: RequestRecord, window: Window) -> bool:
    return lease.outcome == "lost" and lease.ended_ms <= window.until_ms


def wait_of(parts: Sequence[RequestRecord], window: Window) -> Wait:
    """Describe the wait of one call, given its requests in order of arrival."""
    first, in_order = parts[0], sorted(parts, key=lambda part: part.ticket.request.group.index)
    ended_ms = first.granted_ms or first.ended_ms
    outcome: WaitOutcome
    if not 0 < ended_ms <= window.until_ms:
        outcome, ended_ms = "waiting", window.until_ms
    elif first.granted_ms:
        outcome = "granted"
    else:
        outcome = "refused" if any(part.outcome == "refused" for part in parts) else "gave up"
    return Wait(
        who=who(first.ticket),
        workflow_id=first.ticket.workflow_id,
        asked_at=moment(first.asked_ms),
        seconds=max(ended_ms - first.asked_ms, 0) / 1000,
        outcome=outcome,
        priority=priority_of(first.ticket.request),
        wants=tuple(sorted_labels(part.ticket.request.labels) for part in in_order),
        same=tuple(first.ticket.request.group.same),
        members=tuple(part.member for part in in_order if part.member and outcome == "granted"),
    )


def figures_of(waits: Sequence[Wait]) -> WaitFigures:
    granted = sorted(wait.seconds for wait in waits if wait.outcome == "granted")
    outcomes = [wait.outcome for wait in waits]
    return WaitFigures(
        granted=len(granted),
        waiting=outcomes.count("waiting"),
        gave_up=outcomes.count("gave up"),
        refused=outcomes.count("refused"),
        median_seconds=round(statistics.median(granted), 3) if granted else None,
        # This is the nearest rank, so it is a wait that somebody really had.
        p95_seconds=granted[math.ceil(len(granted) * 95 / 100) - 1] if granted else None,
        longest_seconds=max((wait.seconds for wait in waits), default=None),
    )


def _natural_order(name: str) -> tuple[str, str]:
    """Give a key by which bot-9 comes before bot-10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name), name


def _lease_spans(leases: Iterable[RequestRecord], window: Window) -> list[_Span]:
    return [window.clip(lease.granted_ms, lease.freed_ms) for lease in leases]


def _period_spans(periods: Iterable[Period], window: Window) -> list[_Span]:
    return [window.clip(period.began_ms, period.ended_ms) for period in periods]


def _covered(spans: Iterable[_Span]) -> int:
    """Give the length of the time that is in at least one of ``spans``."""
    total = reached = 0
    for began, ended in sorted(spans):
        if ended > max(began, reached):
            total, reached = total + ended - max(began, reached), ended
    return total


def _share(busy: float, idle: float) -> float | None:
    return round(busy / (busy + idle), 4) if busy + idle else None

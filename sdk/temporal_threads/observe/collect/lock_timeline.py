"""The timeline of a pool or a lock: a lane for each member or holder, and lanes for the queue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY
from temporal_threads.locks.status.past.ledger import Period, RequestRecord
from temporal_threads.locks.status.past.reader import LockPast, Window
from temporal_threads.locks.status.past.usage import (
    Wait,
    figures_of,
    is_lost_within,
    leases_by_member,
    member_usages,
    wait_of,
)
from temporal_threads.locks.status.reasons import labels_text, wants_text
from temporal_threads.locks.status.summary import who
from temporal_threads.observe.collect.crowding import merge_crowded_bars, rows_of
from temporal_threads.observe.lanes import Bar, BarKind, Lane, Section, Timeline
from temporal_threads.runtime.text import clip

_MAX_CALLER_LANES = 200
_MAX_DEMAND_LANES = 30
_MEMBERS_ON_A_SCREEN = 25
_SILENT_LOSS = "its holder closed, went silent or ran out of time"


def timeline_of(past: LockPast, *, trim: bool = False) -> Timeline:
    """With ``trim``, leave out any time before the lock's first request or member."""
    if trim:
        joins = (each.memberships[0].began_ms for each in past.members.values())
        others = (lease for leases in past.other_leases.values() for lease in leases)
        first_ms = min([*joins, *(r.asked_ms for r in (*past.requests, *others))], default=0)
        if past.window.since_ms < first_ms < past.window.until_ms:
            past = replace(past, window=Window(first_ms, past.window.until_ms))
    address, window, notes = past.address, past.window, list(past.notes)
    waits = [wait_of(parts, window) for parts in past.waits()]
    if address.kind == "pool":
        sections = [_members(past), _demands(waits, window)]
        if len(sections[0].lanes) > _MEMBERS_ON_A_SCREEN:
            sections.reverse()
    else:
        sections = _holders(past, waits, notes)
    timeline = Timeline(
        f"{address.kind} {address.namespace}/{address.resource}",
        window.until_ms / 1000,
        [section for section in sections if section.lanes],
        notes,
        since=window.since_ms / 1000,
    )
    merge_crowded_bars(timeline)
    return timeline


def _members(past: LockPast) -> Section:
    window, leases, usages = past.window, leases_by_member(past), member_usages(past)
    section = Section("Members", "and how busy each was")
    for usage in usages:
        share = "drained" if usage.utilisation is None else f"{usage.utilisation:.0%}"
        lane = section.lanes[usage.name] = Lane("", clip(usage.name), share)
        lane.details = [labels_text(usage.labels)] if usage.labels else []
        lane.bars += _lease_bars("hold", leases.get(usage.name, ()), window)
        lane.bars += _lease_bars("direct", past.other_leases.get(usage.name, ()), window)
        if member := past.members.get(usage.name):
            drains = (d for d in member.drains if window.overlaps(d.began_ms, d.ended_ms))
            lane.bars += (_drain_bar(period, window) for period in drains)
            lane.bars += _absences(member.memberships, window)
    return section


def _demands(waits: Sequence[Wait], window: Window) -> Section:
    """Give a lane to each thing that was asked for. The rarest share one if there are too many."""
    alike: dict[str, list[Wait]] = {}
    for wait in waits:
        alike.setdefault(wants_text(wait.wants, wait.same) or "any member", []).append(wait)
    ranked = sorted(alike.items(), key=lambda item: -sum(wait.seconds for wait in item[1]))
    if rest := ranked[_MAX_DEMAND_LANES:]:
        others = [wait for _, each in rest for wait in each]
        ranked[_MAX_DEMAND_LANES:] = [(f"{len(rest):,} other sets of labels", others)]
    section = Section("Waits", f"by what was asked for: {_outcomes(waits)}")
    for name, each in ranked:
        section.lanes[name] = _queue(name, each, window)
    return section


def _queue(name: str, waits: Sequence[Wait], window: Window) -> Lane:
    bars = [_wait_bar(wait, window) for wait in waits]
    deepest = len(rows_of(bars, window.until_ms / 1000))
    return Lane("", clip(name), f"up to {deepest:,}", details=[_outcomes(waits)], bars=bars)


def _holders(past: LockPast, waits: Sequence[Wait], notes: list[str]) -> list[Section]:
    window = past.window
    leases = [
        *leases_by_member(past).get("", ()),
        *past.other_leases.get(past.address.resource, ()),
    ]
    leases = [lease for lease in leases if window.overlaps(lease.granted_ms, lease.freed_ms)]
    whole = Section("The lock", _outcomes(waits))
    whole.lanes["held"] = Lane("", "Held", f"{len(leases):,} in all")
    whole.lanes["held"].bars = _lease_bars("hold", leases, window)
    whole.lanes["queue"] = _queue("Waiting", waits, window)

    callers: dict[str, list[Bar]] = {}
    for wait in waits:
        callers.setdefault(wait.who, []).append(_wait_bar(wait, window))
    for lease in leases:
        callers.setdefault(who(lease.ticket), []).extend(_lease_bars("hold", [lease], window))

    def importance(name: str) -> tuple[bool, float]:
        bars, now = callers[name], window.until_ms / 1000
        return any(bar.failure for bar in bars), sum((b.ended or now) - b.began for b in bars)

    shown = sorted(callers, key=importance, reverse=True)[:_MAX_CALLER_LANES]
    if len(shown) < len(callers):
        notes.append(
            f"Of {len(callers):,} callers, {len(shown)} have a lane of their own: those that lost "
            "a lease, or held and waited longest. The top two lanes have them all."
        )
    each = Section("Callers", "in order of arrival")
    for name in sorted(shown, key=lambda name: min(bar.began for bar in callers[name])):
        each.lanes[name] = Lane("", clip(name), bars=callers[name])
    return [whole, each]


def _outcomes(waits: Sequence[Wait]) -> str:
    figures = figures_of(waits)
    others = {"waiting": figures.waiting, "gave up": figures.gave_up, "refused": figures.refused}
    counts = (f"{count:,} {what}" for what, count in others.items() if count)
    return ", ".join([f"{figures.granted:,} granted", *counts])


def _bar(kind: BarKind, label: str, began_ms: int, ended_ms: int, window: Window) -> Bar:
    """Make a bar. One that goes on after the window has no end."""
    ended = ended_ms / 1000 if ended_ms <= window.until_ms else 0
    return Bar(kind, clip(label), began_ms / 1000, ended)


def _lease_bars(kind: BarKind, leases: Iterable[RequestRecord], window: Window) -> list[Bar]:
    bars = []
    for lease in leases:
        request, holder = lease.ticket.request, who(lease.ticket)
        if window.overlaps(lease.granted_ms, lease.ended_ms):
            bar = _bar(kind, holder, lease.granted_ms, lease.ended_ms, window)
            terms = ", shared" if request.shared else ""
            terms += f", {request.count} permits" if request.count else ""
            terms += ", through another pool" if lease.member and kind == "direct" else ""
            bar.details = [f"Token {lease.token}{terms}"]
            if is_lost_within(lease, window):
                bar.outcome, bar.failure = "lost", clip(lease.reason or _SILENT_LOSS)
            bars.append(bar)
        lingers = lease.ended_ms and lease.ended_ms != lease.freed_ms
        if lingers and window.overlaps(lease.ended_ms, lease.freed_ms):
            bars.append(_bar("grace", holder, lease.ended_ms, lease.freed_ms, window))
    return bars


def _wait_bar(wait: Wait, window: Window) -> Bar:
    asked_ms = round(wait.asked_at.timestamp() * 1000)
    ended_ms = 0 if wait.outcome == "waiting" else asked_ms + round(wait.seconds * 1000)
    gave_up = wait.outcome in ("gave up", "refused")
    bar = _bar("unserved" if gave_up else "wait", wait.who, asked_ms, ended_ms, window)
    bar.outcome = wait.outcome
    if wants := wants_text(wait.wants, wait.same):
        bar.details.append(clip(f"Asked for {wants}"))
    if wait.members:
        bar.details.append(clip(f"Got {', '.join(wait.members)}"))
    if wait.priority != DEFAULT_PRIORITY:
        bar.details.append(f"Priority {wait.priority}")
    return bar


def _drain_bar(period: Period, window: Window) -> Bar:
    assert period.drain is not None
    label = period.drain.reason or "no reason was given"
    bar = _bar("drain", label, period.began_ms, period.ended_ms, window)
    bar.details = [clip(f"By {period.drain.by}")]
    return bar


def _absences(memberships: Sequence[Period], window: Window) -> list[Bar]:
    """Give bars for the time in which a name was not a member, which would otherwise look idle."""
    lefts = [window.since_ms, *(period.ended_ms for period in memberships)]
    joins = [*(period.began_ms for period in memberships), window.until_ms + 1]
    return [
        _bar("absent", "not in the pool", max(left, window.since_ms), joined, window)
        for left, joined in zip(lefts, joins, strict=True)
        if 0 < left <= window.until_ms and joined > max(left, window.since_ms)
    ]

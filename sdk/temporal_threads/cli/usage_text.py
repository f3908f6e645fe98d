"""What ``pool report`` prints for people to read."""

from __future__ import annotations

from collections.abc import Sequence

from temporal_threads.cli.lock_text import duration, one_line, table, time_text
from temporal_threads.locks.status.past.usage import PoolUsage, Wait, WaitFigures
from temporal_threads.locks.status.reasons import labels_text, wants_text

_MAX_DEMANDS = 20


def usage_text(usage: PoolUsage) -> str:
    length = duration((usage.until - usage.since).total_seconds())
    window = f"{time_text(usage.since)} to {time_text(usage.until)} ({length})"
    heading = [
        f"pool {usage.namespace}/{usage.name}, {window}",
        *usage.notes,
        f"Utilisation: {_percent(usage.utilisation)}",
        f"Waits: {_waits_summary(usage.waits)}",
    ]
    parts = ["\n".join(map(one_line, heading))]
    rows: list[Sequence[object]]
    if rows := [
        [
            m.name,
            _percent(m.utilisation),
            *(
                _time(each or None)
                for each in (m.held_seconds, m.direct_seconds, m.drained_seconds)
            ),
            m.leases,
            m.lost,
            labels_text(m.labels),
        ]
        for m in usage.members
    ]:
        header = ["MEMBER", "BUSY", "HELD", "DIRECT", "DRAINED", "LEASES", "LOST", "LABELS"]
        parts.append(table(header, rows))
    if rows := [
        [wants_text(each.wants, each.same) or "any", *_figures(each.waits)]
        for each in usage.by_labels[:_MAX_DEMANDS]
    ]:
        header = ["WANTS", "GRANTED", "MEDIAN", "P95", "LONGEST", "WAITING", "GAVE UP"]
        more = len(usage.by_labels) - len(rows)
        parts.append(table(header, rows) + (f"\nand {more:,} more, in --json" if more else ""))
    if rows := list(map(_wait_row, usage.longest_waits)):
        header = ["LONGEST WAITS", "WAITED", "SINCE", "PRIORITY", "WANTS", "OUTCOME"]
        parts.append(table(header, rows))
    return "\n\n".join(parts)


def _waits_summary(waits: WaitFigures) -> str:
    text = f"{waits.granted:,} granted"
    if waits.granted:
        text += (
            f", median {_time(waits.median_seconds)}, 95th percentile {_time(waits.p95_seconds)}"
        )
    others = {"still waiting": waits.waiting, "gave up": waits.gave_up, "refused": waits.refused}
    return "; ".join([text, *(f"{count:,} {what}" for what, count in others.items() if count)])


def _figures(waits: WaitFigures) -> list[object]:
    times = (waits.median_seconds, waits.p95_seconds, waits.longest_seconds)
    return [waits.granted, *map(_time, times), waits.waiting, waits.gave_up]


def _wait_row(wait: Wait) -> list[object]:
    outcome = f"got {', '.join(wait.members)}" if wait.members else wait.outcome
    wants = wants_text(wait.wants, wait.same) or "any"
    return [wait.who, _time(wait.seconds), time_text(wait.asked_at), wait.priority, wants, outcome]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.2f}s" if seconds < 10 else duration(seconds)

"""Lock reports as text for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from temporal_threads.cli.lock_report import (
    HolderReport,
    LockReport,
    labels_text,
    why_nothing_matches,
)
from temporal_threads.cli.output import printable
from temporal_threads.locks.protocol import Address

_NAMED_HOLDERS = 3

STILL_RUNNING_HINT = (
    "The lock waits for work that is still running. Stop that work, or override it with "
    "`lock release --force`."
)
UNCLAIMED_HINT = (
    "An unclaimed lease was carried over continue-as-new, and the new run has not asked for it. "
    "It ends with that run, or at `lock release`."
)


def title(address: Address) -> str:
    """Name a lock, as in "mutex builds/linux"."""
    return one_line(f"{address.kind} {address.namespace}/{address.resource}")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def one_line(text: str) -> str:
    """Escape line breaks and tabs too, so that a name cannot pass for a row or a column."""
    return printable(text).replace("\n", r"\u000a").replace("\t", r"\u0009")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out columns without wrapping or cutting, so that names can be copied and searched for."""
    cells = [[one_line(str(cell)) or "-" for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
    return "\n".join("".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def report_text(report: LockReport) -> str:
    """Return what ``lock status`` prints: a summary, then the members, holders and waiters."""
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
            [h.who, h.resource, h.token, _duration(h.held_seconds), _time_left(h), h.state]
            for h in report.holders
        ]
        parts.append(table(["HOLDER", "RESOURCE", "TOKEN", "HELD", "LEFT", "STATE"], rows))
    if any(h.state == "unclaimed" for h in report.holders):
        parts.append(UNCLAIMED_HINT)
    if rows := [[what, h.who, h.token] for h in report.holders for what in h.still_running]:
        parts += [table(["STILL RUNNING", "HOLDER", "TOKEN"], rows), STILL_RUNNING_HINT]
    if report.waiters:
        header = ["WAITER", "WAITED", "WANTS", "WHY"][: 4 if pool else 2]
        rows = [
            [w.who, _duration(w.waited_seconds), labels_text(w.labels), w.why][: len(header)]
            for w in report.waiters
        ]
        parts.append(table(header, rows))
    if not report.served:
        parts.append(unserved_warning(report.task_queue))
    return "\n\n".join(parts)


def _time_left(holder: HolderReport) -> str:
    return "no limit" if holder.left_seconds is None else _duration(holder.left_seconds)


def unserved_warning(task_queue: str) -> str:
    """Explain what it means that no worker serves a lock task queue."""
    return one_line(
        f"No worker serves the lock task queue {task_queue}: nothing is granted or expires until "
        "one does. `lock run` and `temporal-threads worker` each serve it."
    )


def why_waiting(report: LockReport, labels: Mapping[str, str], ahead: int = 0) -> str:
    """Say in a few words what keeps a request, with ``ahead`` others before it, from the lock."""
    wanted = {m.name for m in report.members if labels.items() <= m.labels.items()}
    if report.kind == "pool" and not wanted:
        return one_line(why_nothing_matches(bool(report.members), labels))
    holders = [h for h in report.holders if report.kind != "pool" or h.resource in wanted]
    named = [f"{h.who} for {_duration(h.held_seconds)}" for h in holders[:_NAMED_HOLDERS]]
    if more := len(holders) - len(named):
        named.append(f"{more} more")
    text = f"held by {', '.join(named)}" if named else "not granted yet"
    if running := [what for holder in holders for what in holder.still_running]:
        text += f"; still running: {', '.join(running[:_NAMED_HOLDERS])}"
    if not report.served:
        text += f"; no worker serves the lock task queue {report.task_queue}"
    return one_line(f"{text}; {ahead} ahead in the queue" if ahead else text)

"""The status of locks as text for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime

from rich.cells import cell_len, set_cell_size

from temporal_threads.cli.lock_json import seconds_between, seconds_left
from temporal_threads.cli.output import printable
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY
from temporal_threads.locks.status.reasons import labels_text, wants_text, why_nothing_matches
from temporal_threads.locks.status.results import HolderStatus, LockStatus, WaiterStatus

_NAMED_HOLDERS = 3

DEADLOCK_HEADING = "Deadlock, in which the first request is to get DeadlockError:"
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


def duration(seconds: float) -> str:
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


def columns(cells: Mapping[str, Sequence[object]]) -> str:
    """Lay out a table that is given by column."""
    return table(list(cells), list(zip(*cells.values(), strict=True)))


def status_text(status: LockStatus) -> str:
    """Return what ``lock status`` prints: a summary, then the members, holders and waiters."""
    parts = [one_line(f"{status.kind} {status.namespace}/{status.name}: {_summary(status)}")]
    rows: list[Sequence[object]]
    if rows := [[m.name, m.state, labels_text(m.labels)] for m in status.members]:
        parts.append(table(["MEMBER", "STATE", "LABELS"], rows))
    if rows := [
        [m.name, m.drain.by, time_text(m.drain.at), m.drain.reason]
        for m in status.members
        if m.drain
    ]:
        parts.append(table(["DRAINED", "BY", "SINCE", "REASON"], rows))
    if status.holders:
        parts.append(_holders_table(status))
    if any(h.state == "unclaimed" for h in status.holders):
        parts.append(UNCLAIMED_HINT)
    if rows := [[what, h.who, h.token] for h in status.holders for what in h.still_running]:
        parts += [table(["STILL RUNNING", "HOLDER", "TOKEN"], rows), STILL_RUNNING_HINT]
    if status.waiters:
        parts.append(_waiters_table(status))
    if status.deadlock is not None:
        lines = (f"  {one_line(line)}" for line in status.deadlock.lines())
        parts.append("\n".join([DEADLOCK_HEADING, *lines]))
    if not status.served:
        parts.append(unserved_warning(status.task_queue))
    return "\n\n".join(parts)


def list_text(statuses: Sequence[LockStatus]) -> str:
    """Return what ``lock list`` prints."""
    rows = [
        [s.kind, s.namespace, s.name, _occupancy(s), len(s.waiters), _holder_names(s.holders)]
        for s in statuses
    ]
    header = ["KIND", "NAMESPACE", "NAME", "HELD", "WAITING", "HOLDERS"]
    unserved = sorted({status.task_queue for status in statuses if not status.served})
    listed = table(header, rows) if rows else "No lock is in use."
    return "\n\n".join([listed, *map(unserved_warning, unserved)])


def time_text(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def _summary(status: LockStatus) -> str:
    callers = f"{len(status.holders)} holding, {len(status.waiters)} waiting"
    if status.kind == "pool":
        drained = sum(member.drain is not None for member in status.members)
        note = f" ({drained} drained)" if drained else ""
        return f"{len(status.members)} in the pool{note}, {callers}"
    if rate := status.rate:
        terms = f"{rate.rate:.12g} per {rate.per:.12g} s"
        return (
            f"{terms}, {rate.available} of {rate.burst} tokens left, {len(status.waiters)} waiting"
        )
    if status.permits:
        return f"{status.permits} permits{' (resized)' if status.resized else ''}, {callers}"
    return callers if status.holders or status.waiters else "free"


def _occupancy(status: LockStatus) -> str:
    if status.kind == "pool":
        drained = sum(member.drain is not None for member in status.members)
        held = sum(member.holder is not None for member in status.members)
        return f"{held}/{len(status.members)}" + (f", {drained} drained" if drained else "")
    if status.rate:
        return f"{status.rate.burst - status.rate.available}/{status.rate.burst}"
    if any(holder.shared for holder in status.holders):
        return f"{len(status.holders)} shared"
    return f"{sum(holder.count for holder in status.holders)}/{status.permits or 1}"


def _holder_names(holders: Sequence[HolderStatus]) -> str:
    names = list(dict.fromkeys(holder.who for holder in holders))
    return ", ".join(names[:_NAMED_HOLDERS]) + (", ..." if names[_NAMED_HOLDERS:] else "")


def _time_left(holder: HolderStatus, now: datetime) -> str:
    if (seconds := seconds_left(holder, now)) is not None:
        return duration(seconds)
    return "until its work stops" if holder.state == "ending" else "no limit"


def _holders_table(status: LockStatus) -> str:
    holders, now = status.holders, status.read_at
    return columns(
        {
            "HOLDER": [h.who for h in holders],
            "RESOURCE": [h.resource for h in holders],
            "TOKEN": [h.token for h in holders],
            "HELD": [duration(seconds_between(h.granted_at, now)) for h in holders],
            "LEFT": [_time_left(h, now) for h in holders],
            "STATE": [h.state for h in holders],
            **_terms_columns(status, holders),
        }
    )


def _waiters_table(status: LockStatus) -> str:
    waiters, now = status.waiters, status.read_at
    cells: dict[str, Sequence[object]] = {
        "WAITER": [w.who for w in waiters],
        "WAITED": [duration(seconds_between(w.asked_at, now)) for w in waiters],
    }
    if any(w.priority != DEFAULT_PRIORITY for w in waiters):
        cells["PRIORITY"] = [
            w.priority if w.level == w.priority else f"{w.level} (from {w.priority})"
            for w in waiters
        ]
    if status.kind != "pool":
        return columns({**cells, **_terms_columns(status, waiters)})
    cells["WANTS"] = [wants_text(w.wants, w.same) for w in waiters]
    return columns({**cells, "WHY": [w.why for w in waiters]})


def _terms_columns(
    status: LockStatus, callers: Sequence[HolderStatus | WaiterStatus]
) -> dict[str, Sequence[object]]:
    """Give the columns for readers and counts, if anybody at this lock uses those."""
    everybody: list[HolderStatus | WaiterStatus] = [*status.holders, *status.waiters]
    cells: dict[str, Sequence[object]] = {}
    if any(each.shared for each in everybody):
        cells["MODE"] = ["shared" if each.shared else "exclusive" for each in callers]
    if status.kind in ("semaphore", "rate") and any(each.count > 1 for each in everybody):
        cells["COUNT"] = [each.count for each in callers]
    return cells


def unserved_warning(task_queue: str) -> str:
    """Explain what it means that no worker serves a lock task queue."""
    return one_line(
        f"No worker serves the lock task queue {task_queue}: nothing is granted or expires until "
        "one does. `lock run` and `temporal-threads worker` each serve it."
    )


def why_waiting(
    status: LockStatus, wants: Sequence[Mapping[str, str]], ahead: int = 0, *, queued: bool = False
) -> str:
    """Say in a few words what keeps a request, with ``ahead`` others before it, from the lock.

    ``wants`` has the labels of each member that it asks for, if the lock is a pool.
    """
    holders, drained = status.holders, []
    if status.kind == "pool":
        wanted: set[str] = set()
        for labels in wants:
            matching = {m.name for m in status.members if labels.items() <= m.labels.items()}
            if not matching:
                return one_line(why_nothing_matches(bool(status.members), labels))
            wanted |= matching
        holders = tuple(h for h in holders if h.resource in wanted)
        drained = [m.name for m in status.members if m.drain and m.name in wanted]
    named = [
        f"{h.who} for {duration(seconds_between(h.granted_at, status.read_at))}" for h in holders
    ]
    text = f"held by {_first_few(named)}" if named else "not granted yet"
    if queued and len(wants) > 1 and (why := status.waiters[ahead].why):
        text = f"{why}; {text}" if named else why
    if status.rate:
        text = f"{status.rate.available} of {status.rate.burst} tokens are left"
    if drained:
        text += f"; drained: {_first_few(drained)}"
    if running := [what for holder in holders for what in holder.still_running]:
        text += f"; still running: {', '.join(running[:_NAMED_HOLDERS])}"
    if not status.served:
        text += f"; no worker serves the lock task queue {status.task_queue}"
    return one_line(f"{text}; {ahead} ahead in the queue" if ahead else text)


def _first_few(texts: Sequence[str]) -> str:
    more = [f"{len(texts) - _NAMED_HOLDERS} more"] if texts[_NAMED_HOLDERS:] else []
    return ", ".join([*texts[:_NAMED_HOLDERS], *more])

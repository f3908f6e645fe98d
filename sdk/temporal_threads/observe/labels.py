"""What Temporal's Web UI shows of threads and locks. It reads summaries and details as Markdown."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice

from temporal_threads.errors import ThreadInfo
from temporal_threads.locks.pool_table import PoolTable
from temporal_threads.locks.table import Table
from temporal_threads.observe.code import clip
from temporal_threads.proto.locks_pb2 import Ticket

HOUSEKEEPING = "temporal-threads"
"""The summary of a timer that the library keeps for itself."""
LAST_SECOND = 253_402_300_799
"""The last that a ``datetime`` can hold."""

# The server's default limit is 400 bytes, for the payload after the codec.
_SUMMARY_BYTES = 200
_LISTED = 10
_PLAIN = re.compile(r"[A-Za-z0-9]+([ _-][A-Za-z0-9]+)*")
_LABEL = re.compile(r"thread (\d+(?:\.\d+)*) \((?:(`+) ?(.*?) ?\2|([^`()]*))\)(?:: (.*))?", re.S)


def literal(text: str, most: int) -> str:
    """Markdown that shows ``text`` as it is. Only a code span also stops links from forming."""
    text = clip(text, most)
    if _PLAIN.fullmatch(text):
        return text
    if not text.isprintable() or not text:
        text = "".join(c if c.isprintable() else "\ufffd" for c in text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def summary(thread: ThreadInfo, own: str | None) -> str:
    """The label, then the user's ``own`` summary, whose Markdown therefore cannot reach into it.

    One that leaves no room for the label is kept as it is.
    """
    for width in (30, 15, 8):
        label = f"thread {clip(thread.path, 60)} ({literal(thread.name, width)})"
        if _fits(label):
            break
    if not own:
        return label
    both = f"{label}: {own}"
    return both if _fits(both) else own


def _fits(text: str) -> bool:
    # As the default converter writes it, in which a character takes up to 12 bytes.
    return len(json.dumps(text)) <= _SUMMARY_BYTES


def timer(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"timer of {seconds / length:.4g} {unit}"
    return f"timer of {seconds:.4g} s"


def read_summary(text: str) -> tuple[ThreadInfo | None, str]:
    """Undoes ``summary``."""
    if match := _LABEL.fullmatch(text):
        return ThreadInfo.at(match[1], match[3] or match[4] or ""), match[5] or ""
    return None, text


def lock_details(table: Table) -> str:
    """It costs the same however long the queue is."""
    lines = ["**Held by**" if table.holders else "**Free**", ""]
    lines += _listed((f"- {_holder(t)}" for t in table.holders.values()), len(table.holders))
    if table.waiters:
        lines += [f"**Queue of {len(table.waiters):,}**", ""]
        queue = enumerate(table.waiters.values(), 1)
        entries = (f"{n}. {_who(t)}, since {_time(t.asked_ms)}" for n, t in queue)
        lines += _listed(entries, len(table.waiters))
    if isinstance(table, PoolTable):
        lines.append(f"Members: {len(table.members):,}")
    return "\n".join(lines).strip()


def _listed(entries: Iterable[str], count: int) -> list[str]:
    more = [f"and {count - _LISTED:,} more", ""] if count > _LISTED else []
    return [*islice(entries, _LISTED), "", *more]


def _who(ticket: Ticket) -> str:
    if ticket.request.loan:
        return f"the pool {literal(ticket.workflow_id, 255)}"
    process = ticket.request.holder
    if process:
        return f"process {literal(process, 255)}"
    return f"workflow {literal(ticket.workflow_id, 255)}"


def _holder(ticket: Ticket) -> str:
    member = f" has {literal(ticket.member, 100)}" if ticket.member else ""
    text = f"{_who(ticket)}{member}, token {ticket.token}, since {_time(ticket.granted_ms)}"
    if ticket.free_at_ms:
        return f"{text}; the lease has ended, and the lock moves on by {_time(ticket.free_at_ms)}"
    return f"{text}, until {_time(ticket.deadline_ms)}" if ticket.deadline_ms else text


def _time(ms: int) -> str:
    # An extension can ask for any deadline, and a date has its last year.
    moment = datetime.fromtimestamp(min(max(ms // 1000, 0), LAST_SECOND), UTC)
    return f"{moment.isoformat(' ')[:19]} UTC"

"""What a lock's own workflow shows in the Web UI and in the metrics."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice

from temporalio import workflow

from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.locks.table.reports import descriptions
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import has_ended
from temporal_threads.observe.labels import LAST_SECOND, literal
from temporal_threads.observe.record.metrics import instruments, lock_attributes
from temporal_threads.proto.locks_pb2 import Ticket
from temporal_threads.runtime.run import Run

_MAX_LISTED = 10
# The same waiters are described again after every step.
_literal = lru_cache(maxsize=1024)(literal)


class TableRecorder(TableObserver):
    """Keeps the workflow's current details and the queue-length metric up to date."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiters = 0

    def lock_changed(self, table: Table, namespace: str) -> None:
        workflow.set_current_details(lock_details(table))
        waiters, self._waiters = self._waiters, len(table.waiters)
        if waiters != self._waiters and (meters := instruments(self._run)):
            kind = self._run.info.workflow_id.partition(":")[0]
            meters.queue_length.record(self._waiters, lock_attributes(kind, namespace))


def lock_details(table: Table) -> str:
    """Describe the holders and the head of the queue in Markdown, at a cost that is bounded."""
    lines = ["**Held by**" if table.holders else "**Free**", ""]
    lines += _listed((f"- {_holder(t)}" for t in table.holders.values()), len(table.holders))
    if table.waiters:
        lines += [f"**Queue of {len(table.waiters):,}**", ""]
        queue = enumerate(table.waiters.values(), 1)
        entries = (f"{n}. {_who(t)}, since {_time(t.asked_ms)}" for n, t in queue)
        lines += _listed(entries, len(table.waiters))
    lines += [f"{caption}: {count:,}" for caption, count in table.policy.counts().items()]
    return "\n".join(lines).strip()


def _listed(entries: Iterable[str], count: int) -> list[str]:
    more = [f"and {count - _MAX_LISTED:,} more", ""] if count > _MAX_LISTED else []
    return [*islice(entries, _MAX_LISTED), "", *more]


def _who(ticket: Ticket) -> str:
    if ticket.request.loan:
        return f"the pool {_literal(ticket.workflow_id, 255)}"
    process = ticket.request.holder
    if process:
        return f"process {_literal(process, 255)}"
    return f"workflow {_literal(ticket.workflow_id, 255)}"


def _holder(ticket: Ticket) -> str:
    member = f" has {literal(ticket.member, 100)}" if ticket.member else ""
    text = f"{_who(ticket)}{member}, token {ticket.token}, since {_time(ticket.granted_ms)}"
    if has_ended(ticket) and ticket.running:
        running = literal(", ".join(descriptions(ticket, now=0)), 255)
        return f"{text}; the lease has ended, and the lock waits for {running}"
    if has_ended(ticket):
        return f"{text}; the lease has ended, and the lock moves on by {_time(ticket.free_at_ms)}"
    return f"{text}, until {_time(ticket.deadline_ms)}" if ticket.deadline_ms else text


@lru_cache(maxsize=1024)
def _time(ms: int) -> str:
    # An extension can ask for any deadline, but a datetime cannot go past the year 9999.
    moment = datetime.fromtimestamp(min(max(ms // 1000, 0), LAST_SECOND), UTC)
    return f"{moment.isoformat(' ')[:19]} UTC"

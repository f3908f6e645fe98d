"""What a lock's own workflow shows in the Web UI and in the metrics."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice

from temporalio import workflow

from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.locks.table.policies.pool import PoolPolicy
from temporal_threads.locks.table.reports import descriptions
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import has_ended
from temporal_threads.observe.labels import LAST_SECOND, literal
from temporal_threads.observe.record.metrics import instruments, lock_attributes
from temporal_threads.proto.locks_pb2 import Member, Request, Ticket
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
    lines = [f"**{table.policy.headline() or ('Held by' if table.holders else 'Free')}**", ""]
    lines += _listed(
        (f"- {_holder(t)}" for t in table.holders.values()), len(table.holders) - _MAX_LISTED
    )
    if table.waiters:
        lines += [f"**Queue of {len(table.waiters):,}**", ""]
        in_rank = table.policy.in_rank() or ([ticket] for ticket in table.waiters.values())
        head = list(islice(in_rank, _MAX_LISTED))
        entries = (f"{n}. {_waiter(parts)}" for n, parts in enumerate(head, 1))
        lines += _listed(entries, len(table.waiters) - sum(map(len, head)))
    if isinstance(table.policy, PoolPolicy) and (drained := table.policy.drained):
        lines += ["**Drained**", ""]
        lines += _listed(map(_drained, drained.values()), len(drained) - _MAX_LISTED)
    lines += [f"{caption}: {count:,}" for caption, count in table.policy.counts().items()]
    return "\n".join(lines).strip()


def _listed(entries: Iterable[str], left_out: int) -> list[str]:
    more = [f"and {left_out:,} more", ""] if left_out > 0 else []
    return [*islice(entries, _MAX_LISTED), "", *more]


def _who(ticket: Ticket) -> str:
    if ticket.request.loan:
        return f"the pool {_literal(ticket.workflow_id, 255)}"
    process = ticket.request.holder
    if process:
        return f"process {_literal(process, 255)}"
    return f"workflow {_literal(ticket.workflow_id, 255)}"


def _terms(request: Request) -> str:
    if request.HasField("rate"):
        return f", {request.count:,} tokens" if request.count > 1 else ""
    return ", shared" if request.shared else f", {request.count} permits" if request.count else ""


def _waiter(parts: list[Ticket]) -> str:
    """Describe one request, or the requests of one group."""
    first, request = parts[0], parts[0].request
    members = f", {len(parts)} members together" if len(parts) > 1 else ""
    priority = f", priority {request.priority}" if request.priority else ""
    return f"{_who(first)}{_terms(request)}{members}{priority}, since {_time(first.asked_ms)}"


def _drained(member: Member) -> str:
    drain = member.drain
    reason = f": {_literal(drain.reason, 255)}" if drain.reason else ""
    by = f"by {_literal(drain.by, 255)}, since {_time(drain.at_ms)}"
    return f"- {_literal(member.name, 100)}, {by}{reason}"


def _holder(ticket: Ticket) -> str:
    member = f" has {literal(ticket.member, 100)}" if ticket.member else ""
    holds = f"{_who(ticket)}{member}{_terms(ticket.request)}"
    text = f"{holds}, token {ticket.token}, since {_time(ticket.granted_ms)}"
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

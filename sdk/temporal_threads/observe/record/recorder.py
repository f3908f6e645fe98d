"""The observers of threads, leases and fan-outs, which feed the journal, spans and metrics."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from temporal_threads.errors import LockTimeoutError
from temporal_threads.fanout.workflow.observer import FanOutObserver
from temporal_threads.locks.in_workflow.attachment import LeaseAttachment
from temporal_threads.locks.in_workflow.observer import LeaseObserver, WaitResult
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.locks.tokens import Tokens
from temporal_threads.observe.record.journal import Journal
from temporal_threads.observe.record.metrics import instruments, lock_attributes
from temporal_threads.observe.record.tracing import Tracing
from temporal_threads.runtime.run import Run
from temporal_threads.threads.steering import OperatorWait
from temporal_threads.threads.tree import AnyThread, ThreadObserver

_OUTCOME = "temporal_threads.outcome"


class ThreadRecorder(ThreadObserver):
    """Gives each thread a span, and keeps those that have ended in the journal."""

    def __init__(self, run: Run, tracing: Tracing | None) -> None:
        self._run = run
        self._journal = run.part(Journal)
        self._tracing = tracing

    def thread_began(self, thread: AnyThread) -> None:
        if self._tracing and not self._run.evicted:
            self._tracing.thread_began(thread)

    def thread_ended(self, thread: AnyThread) -> None:
        self._journal.thread_ended(thread)
        if self._tracing and self._run.alive():
            self._tracing.thread_ended(thread)

    def operator_wait_began(self, thread: AnyThread, kind: OperatorWait) -> None:
        self._journal.operator_wait_began(thread, kind)

    def operator_wait_ended(self, thread: AnyThread, kind: OperatorWait, outcome: str) -> None:
        self._journal.operator_wait_ended(thread, kind, outcome)


class LeaseRecorder(LeaseObserver):
    """Records each wait for a lock, and each lease from its grant to its end.

    Each becomes an interval in the journal, a span if tracing is on, and a duration in the metrics.
    Nothing is recorded as ended while the run is being evicted, as the workflow is not over then.
    """

    def __init__(self, run: Run, tracing: Tracing | None) -> None:
        self._run = run
        self._journal = run.part(Journal)
        self._tracing = tracing
        self._held: dict[LeaseAttachment, Address] = {}

    def wait_began(self, thread: AnyThread, address: Address) -> Callable[[WaitResult], None]:
        def wait_ended(result: WaitResult) -> None:
            if not self._run.alive():
                return
            outcome = _outcome_of(result)
            error = type(result).__name__ if outcome in ("timed_out", "failed") else None
            seconds = self._end(wait_ended, outcome, error)
            if meters := instruments(self._run):
                meters.lock_wait.record(seconds, {**_attributes(address), _OUTCOME: outcome})
            if isinstance(result, LeaseAttachment):
                self._held[result] = address
                self._begin(result, "lock hold", thread, address, result)

        # The function is unique to this wait, so it also serves as the wait's key.
        self._begin(wait_ended, "lock wait", thread, address, None)
        return wait_ended

    def lease_ended(self, lease: LeaseAttachment, *, carried: bool = False) -> None:
        if lease not in self._held or not self._run.alive():
            return
        attributes, lost = _attributes(self._held.pop(lease)), bool(lease.loss_reason)
        outcome = "lost" if lost else "carried" if carried else "released"
        seconds = self._end(lease, outcome, "LockLostError" if lost else None)
        if meters := instruments(self._run):
            meters.lock_hold.record(seconds, {**attributes, _OUTCOME: outcome})
            # Adding 0 creates the series, so that an alert sees its first rise.
            meters.leases_lost.add(int(lost), attributes)

    def _begin(
        self,
        key: object,
        name: str,
        thread: AnyThread,
        address: Address,
        lease: LeaseAttachment | None,
    ) -> None:
        """Begin a wait, or with ``lease`` a hold, which ``_end`` will find under ``key``."""
        lock_id = lease.locked_id if lease else address.lock_id
        self._journal.interval_began(key, thread, lock_id, lease.token if lease else 0)
        if self._tracing:
            attributes: dict[str, str | int] = {**_attributes(address)}
            resource = lease.resource if lease else fit(address.resource)
            attributes["temporal_threads.lock.resource"] = resource
            if lease:
                attributes["temporal_threads.lock.token"] = lease.token
            self._tracing.begin(key, name, thread, attributes)

    def _end(self, key: object, outcome: str, error_type: str | None) -> float:
        """End the wait or hold that began under ``key``, and give its length in seconds."""
        if self._tracing:
            self._tracing.end(key, {_OUTCOME: outcome}, error_type)
        interval = self._journal.interval_ended(key, outcome)
        return interval.ended - interval.began


class FanOutRecorder(FanOutObserver):
    """Counts a fan-out's items in the metrics."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def items_ended(self, activity: str, succeeded: int, failed: int) -> None:
        if meters := instruments(self._run):
            for outcome, count in (("succeeded", succeeded), ("failed", failed)):
                attributes = {"temporal_threads.fan_out.activity": activity, _OUTCOME: outcome}
                meters.items.add(count, attributes)


def _outcome_of(result: WaitResult) -> str:
    match result:
        case LeaseAttachment() | Tokens():
            return "granted"
        case None:
            return "busy"
        case LockTimeoutError():
            return "timed_out"
        case asyncio.CancelledError():
            return "cancelled"
    return "failed"


def _attributes(address: Address) -> dict[str, str]:
    return lock_attributes(address.kind, address.namespace)

"""Passes what happens in a run on to its journal, its spans and the metrics."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from temporal_threads import compat
from temporal_threads.errors import LockTimeoutError
from temporal_threads.fanout.interceptor import WORKFLOW_TYPE as FAN_OUT
from temporal_threads.locks.in_workflow.lease import WorkflowLease
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.observe import labels
from temporal_threads.observe.record import tracing
from temporal_threads.observe.record.journal import Journal
from temporal_threads.observe.record.metrics import instruments, lock_attributes
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.observer import Observer
from temporal_threads.runtime.run import NOWHERE, PLACE, Run
from temporal_threads.runtime.waiting import Alarm
from temporal_threads.threads.tree import ThreadNode, look_here

_OUTCOME = "temporal_threads.outcome"


class Recorder(Observer):
    def __init__(self, run: Run) -> None:
        self._run = run
        self.journal = run.part(Journal)
        self.tracing = tracing.Tracing(run) if tracing.is_on() else None
        self._held: dict[WorkflowLease, Address] = {}

    def first_use(self) -> None:
        compat.intercept_timers(self._run.loop, self._start_timer)

    def _start_timer(
        self,
        start: Callable[[str | None], asyncio.TimerHandle],
        own: str | None,
        delay: float,
        callback: Callable[..., object],
    ) -> asyncio.TimerHandle:
        # These serve the whole run, whichever thread happens to set them.
        shared = isinstance(getattr(callback, "__self__", None), Alarm | Budget)
        if shared or PLACE.get() is NOWHERE or self._run.info.workflow_type == FAN_OUT:
            return start(own or labels.HOUSEKEEPING)
        thread = look_here(self._run).thread.info
        # The Web UI shows a summary in place of the length.
        timer = start(labels.summary(thread, own or labels.timer(delay)))
        self.journal.timer_began(thread.path, timer)
        return timer

    def thread_began(self, thread: ThreadNode[Any]) -> None:
        thread.began = self._run.loop.time()
        if self.tracing and not self._run.dead:
            self.tracing.thread_began(thread)

    def thread_ended(self, thread: ThreadNode[Any]) -> None:
        self.journal.thread_ended(thread)
        if self.tracing and self._run.alive():
            self.tracing.thread_ended(thread)

    def lock_asked(self, thread: ThreadNode[Any], address: Address) -> Callable[[object], None]:
        def answered(answer: object) -> None:
            if not self._run.alive():
                return
            outcome = _outcome_of(answer)
            error = type(answer).__name__ if outcome in ("timed_out", "failed") else None
            seconds = self._end(answered, outcome, error)
            if meters := instruments():
                meters.lock_wait.record(seconds, {**_kind_of(address), _OUTCOME: outcome})
            if isinstance(answer, WorkflowLease):
                self._held[answer] = address
                self._begin(answer, "lock hold", thread, address, answer)

        self._begin(answered, "lock wait", thread, address, None)
        return answered

    def lease_ended(self, lease: WorkflowLease) -> None:
        if lease not in self._held or not self._run.alive():
            return
        kind, lost = _kind_of(self._held.pop(lease)), bool(lease.hold.lost)
        outcome = "lost" if lost else "released"
        seconds = self._end(lease, outcome, "LockLostError" if lost else None)
        if meters := instruments():
            meters.lock_hold.record(seconds, {**kind, _OUTCOME: outcome})
            # Adding 0 makes the series, so that an alert sees its first rise.
            meters.leases_lost.add(int(lost), kind)

    def _begin(
        self,
        key: object,
        name: str,
        thread: ThreadNode[Any],
        address: Address,
        lease: WorkflowLease | None,
    ) -> None:
        lock_id = lease.hold.locked_id if lease else address.lock_id
        self.journal.spell_began(key, thread, lock_id, lease.token if lease else 0)
        if self.tracing:
            attributes: dict[str, str | int] = {**_kind_of(address)}
            attributes["temporal_threads.lock.resource"] = fit((lease or address).resource)
            if lease:
                attributes["temporal_threads.lock.token"] = lease.token
            self.tracing.begin(key, name, thread, attributes)

    def _end(self, key: object, outcome: str, error_type: str | None) -> float:
        if self.tracing:
            self.tracing.end(key, {_OUTCOME: outcome}, error_type)
        spell = self.journal.spell_ended(key, outcome)
        return spell.ended - spell.began

    def items_ended(self, activity: str, succeeded: int, failed: int) -> None:
        if meters := instruments():
            for outcome, count in (("succeeded", succeeded), ("failed", failed)):
                attributes = {"temporal_threads.fan_out.activity": activity, _OUTCOME: outcome}
                meters.items.add(count, attributes)


def _outcome_of(answer: object) -> str:
    match answer:
        case WorkflowLease():
            return "granted"
        case None:
            return "busy"
        case LockTimeoutError():
            return "timed_out"
        case asyncio.CancelledError():
            return "cancelled"
    return "failed"


def _kind_of(address: Address) -> dict[str, str]:
    return lock_attributes(address.kind, address.namespace)

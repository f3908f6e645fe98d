"""Finding and fetching the runs that some locks have had since a given time.

Visibility lists them, but it lags. So each lock's latest run is looked up too, and each run's
link to the one before it is followed.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from temporal_threads import compat
from temporal_threads.client.lookup import describe, is_missing_workflow, quoted
from temporal_threads.locks.recovery.predecessor import copied_by_reset, is_go_hosts_grant, start_of
from temporal_threads.locks.status.summary import moment

_LOCKS_PER_LISTING = 50
_RECEIVED: Final = "workflow_execution_signaled_event_attributes"
_KEPT_EVENTS = {
    _RECEIVED,
    "workflow_execution_started_event_attributes",
    "marker_recorded_event_attributes",
    "signal_external_workflow_execution_initiated_event_attributes",
    "signal_external_workflow_execution_failed_event_attributes",
    "workflow_properties_modified_event_attributes",
}
_CLOSING_EVENTS = {
    f"workflow_execution_{how}_event_attributes"
    for how in ("completed", "continued_as_new", "terminated", "canceled", "failed", "timed_out")
}


@dataclass(frozen=True)
class RunHistory:
    """The events of one run that say something about its lock."""

    events: Sequence[HistoryEvent]
    has_table: bool
    """Whether the run began with a table or recovered one, and was not made by a reset."""
    own_signals: Sequence[HistoryEvent]
    """If it has no table, the signals that it received and that no reset copied into it."""
    go_hosted: bool
    began_ms: int
    closed_ns: float
    """When it closed, or infinity if it is open."""
    earlier_run_id: str
    continues: bool
    """Whether the earlier run continued as new into this one."""

    @classmethod
    def of(cls, events: Sequence[HistoryEvent]) -> RunHistory:
        start, copied = start_of(events), copied_by_reset(events)
        continued = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        resets = (e.workflow_task_failed_event_attributes.base_run_id for e in events[:copied])
        reset_from = [run_id for run_id in resets if run_id]
        recovered = any(map(compat.local_activity_result, events))
        has_table = not copied and (start.HasField("state") or recovered)
        is_closed = events[-1].WhichOneof("attributes") in _CLOSING_EVENTS
        # Copying the few events that matter lets the rest of a long history be freed.
        kept = History(events=[e for e in events if e.WhichOneof("attributes") in _KEPT_EVENTS])
        signals = (e for e in kept.events if e.event_id > copied and e.HasField(_RECEIVED))
        return cls(
            events=kept.events,
            has_table=has_table,
            own_signals=[] if has_table else list(signals),
            go_hosted=any(map(is_go_hosts_grant, kept.events)),
            began_ms=events[max(copied - 1, 0)].event_time.ToMilliseconds(),
            closed_ns=events[-1].event_time.ToNanoseconds() if is_closed else math.inf,
            earlier_run_id=reset_from[-1] if reset_from else continued or start.previous_run_id,
            continues=bool(continued and not copied),
        )


@dataclass(frozen=True)
class LockRuns:
    """The runs of one lock, oldest first."""

    runs: list[RunHistory]
    complete_from_ms: int
    """When the latest run began that continues one which is not among ``runs``, or else 0."""


class RunFinder:
    """Fetches the runs that were open at or after ``since_ms``, and any that those depend on."""

    def __init__(self, client: Client, since_ms: int, slots: asyncio.Semaphore) -> None:
        self._client = client
        self._since_ms = since_ms
        self._slots = slots

    async def listed(self, lock_ids: Sequence[str]) -> dict[str, list[WorkflowExecutionInfo]]:
        """Ask visibility for the runs of many locks in few calls, since it allows few."""
        found: dict[str, list[WorkflowExecutionInfo]] = {lock_id: [] for lock_id in lock_ids}
        since = quoted(moment(self._since_ms).isoformat())
        for start in range(0, len(lock_ids), _LOCKS_PER_LISTING):
            names = ", ".join(map(quoted, lock_ids[start : start + _LOCKS_PER_LISTING]))
            recent = f"ExecutionStatus = 'Running' OR CloseTime >= {since}"
            async for run in self._client.list_workflows(f"WorkflowId IN ({names}) AND ({recent})"):
                # Some stores ignore the case of an ID.
                found.get(run.id, []).append(run.raw_info)
        return found

    async def fetch(self, lock_id: str, listed: Sequence[WorkflowExecutionInfo]) -> LockRuns:
        """Fetch the ``listed`` runs of one lock, and those that visibility has missed."""
        wanted = {run.execution.run_id for run in listed}
        if (latest := await self._describe(lock_id, "")) and self._matters(latest, has_heir=False):
            wanted.add(latest.execution.run_id)
        runs: dict[str, RunHistory | None] = {}
        while batch := list(wanted - runs.keys()):
            fetched = await asyncio.gather(*(self._fetch_run(lock_id, each) for each in batch))
            runs.update(zip(batch, fetched, strict=True))
            for run in filter(None, fetched):
                is_needed = run.began_ms > self._since_ms or not run.has_table
                if is_needed and run.earlier_run_id and run.earlier_run_id not in wanted:
                    earlier = await self._describe(lock_id, run.earlier_run_id)
                    if earlier and (
                        run.continues or self._matters(earlier, has_heir=run.has_table)
                    ):
                        wanted.add(run.earlier_run_id)
        # The order is by close time, because a reset keeps the start time.
        found = sorted(filter(None, runs.values()), key=lambda run: run.closed_ns)
        orphans = (run for run in found if run.continues and not runs.get(run.earlier_run_id))
        return LockRuns(found, max((run.began_ms for run in orphans), default=0))

    def _matters(self, run: WorkflowExecutionInfo, *, has_heir: bool) -> bool:
        """Say whether a run was open in the window, or left a table that no other has taken."""
        if not run.HasField("close_time") or run.close_time.ToMilliseconds() >= self._since_ms:
            return True
        return not has_heir and run.status != WorkflowExecutionStatus.COMPLETED.value

    async def _describe(self, lock_id: str, run_id: str) -> WorkflowExecutionInfo | None:
        async with self._slots:
            run = await describe(self._client, lock_id, run_id)
        return run.raw_info if run else None

    async def _fetch_run(self, lock_id: str, run_id: str) -> RunHistory | None:
        """Give None if the server no longer has the run."""
        handle = self._client.get_workflow_handle(lock_id, run_id=run_id)
        async with self._slots:
            try:
                return RunHistory.of((await handle.fetch_history(skip_archival=True)).events)
            except RPCError as error:
                if is_missing_workflow(error):
                    return None
                raise

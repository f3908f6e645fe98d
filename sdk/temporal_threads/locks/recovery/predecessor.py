"""Finding the earlier run whose history a new lock workflow has to recover from."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Final

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, quoted
from temporal_threads.locks import protocol
from temporal_threads.locks.recovery.rebuild import rebuild_state
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.proto.locks_pb2 import Start, State

_VISIBILITY_SECONDS = 30.0
_RECEIVED: Final = "workflow_execution_signaled_event_attributes"
_SENT: Final = "signal_external_workflow_execution_initiated_event_attributes"


async def inherited_state(
    client: Client, lock_id: str, run_id: str, start: Start, config: TableConfig
) -> State:
    """Give the state that the run ``run_id`` has to take over from the lock's earlier runs.

    With an empty ``run_id``, give the state that a run which started now would take over.
    """
    events: Sequence[HistoryEvent] = ()
    unread: list[HistoryEvent] = []
    candidates = await _earlier_runs(client, lock_id, run_id, start)
    while candidates:
        previous = await describe(client, lock_id, candidates.pop(0))
        if previous is None:
            continue
        if previous.status == WorkflowExecutionStatus.COMPLETED:
            # That run ended because the lock was idle, so it left no holder or waiter.
            break
        history = await _history(client, lock_id, previous.run_id)
        continued = history[-1].workflow_execution_continued_as_new_event_attributes
        # Only our own workflow writes this memo, and it does so once it has a table.
        had_table = protocol.VALIDITY_MEMO in previous.raw_info.memo.fields
        if had_table and continued.new_execution_run_id:
            candidates, unread = [continued.new_execution_run_id], []
            continue
        copied = _copied_by_reset(history)
        if had_table and not copied:
            events = history
            break
        # Either the run was stopped while it was recovering, at its start or after a reset, or a Go
        # worker hosted it. Its signals still count, unless it sent any and so had acted on them.
        if not any(event.HasField(_SENT) for event in history[copied:]):
            unread[:0] = [event for event in history[copied:] if event.HasField(_RECEIVED)]
    return await asyncio.to_thread(rebuild_state, events, config, unread=unread, pool=start.pool)


async def copied_signals(client: Client, lock_id: str, run_id: str) -> int:
    """Count the signals in a reset run's history that the reset copied from earlier runs."""
    history = await _history(client, lock_id, run_id)
    return sum(event.HasField(_RECEIVED) for event in history[: _copied_by_reset(history)])


async def _history(client: Client, lock_id: str, run_id: str) -> Sequence[HistoryEvent]:
    return (await client.get_workflow_handle(lock_id, run_id=run_id).fetch_history()).events


def _copied_by_reset(history: Sequence[HistoryEvent]) -> int:
    """Count the events at the start of ``history`` that a reset put there.

    A reset fails a workflow task, adds the signals that came later, and schedules another task.
    """
    cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
    copied, copying = 0, False
    for number, event in enumerate(history, 1):
        copying |= event.workflow_task_failed_event_attributes.cause == cause
        copied = number if copying else copied
        copying &= not event.HasField("workflow_task_scheduled_event_attributes")
    return copied


async def _earlier_runs(client: Client, lock_id: str, run_id: str, start: Start) -> list[str]:
    """Give the IDs of the lock's other runs, the latest first.

    The server does not link a new run to the one before it, so there are two sources, each of which
    covers for the other. Visibility lists the runs, but lags. Our callers name the run that they
    saw before they started this one, but another run can have come in between. A Go caller names
    none, so then visibility is given time to catch up.
    """
    hint = [start.previous_run_id] if start.previous_run_id else []
    give_up = time.monotonic() + _VISIBILITY_SECONDS
    while True:
        listing = client.list_workflows(
            f"WorkflowId = {quoted(lock_id)}",
            limit=20,
            rpc_timeout=timedelta(seconds=2) if start.looked else None,
        )
        try:
            runs = [run async for run in listing]
        except RPCError:
            if start.looked:
                return hint
            raise
        # Sort by close time, because a reset keeps the start time. An earlier run that is still
        # listed as running has only just closed, and so is the latest.
        runs.sort(key=lambda run: (run.close_time is None, run.close_time or run.start_time))
        listed = [run.run_id for run in reversed(runs)]
        if start.looked or run_id in listed or time.monotonic() > give_up:
            earlier = [run for run in listed if run != run_id]
            return [run for run in hint if run not in earlier] + earlier
        await asyncio.sleep(0.02)

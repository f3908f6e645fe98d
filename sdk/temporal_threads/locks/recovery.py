"""What a new lock workflow takes over from one that was terminated, cancelled or failed.

It is read from that run's history and not by a query, so it needs no replay, and works even if
the run was terminated for being unable to replay.
"""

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
from temporal_threads.locks.ledger import rebuild
from temporal_threads.proto.locks_pb2 import (
    Start,
    State,
)

_VISIBILITY_SECONDS = 30.0
_RECEIVED: Final = "workflow_execution_signaled_event_attributes"
_SENT: Final = "signal_external_workflow_execution_initiated_event_attributes"


async def inherited_state(client: Client, lock_id: str, run_id: str, start: Start) -> State:
    """What the run ``run_id`` has to honour; with no ID, what a new run would."""
    events: Sequence[HistoryEvent] = ()
    unread: list[HistoryEvent] = []
    candidates = await _earlier_runs(client, lock_id, run_id, start)
    while candidates:
        previous = await describe(client, lock_id, candidates.pop(0))
        if previous is None:
            continue
        if previous.status == WorkflowExecutionStatus.COMPLETED:
            break
        history = await _history(client, lock_id, previous.run_id)
        continued = history[-1].workflow_execution_continued_as_new_event_attributes
        ours = protocol.VALIDITY_MEMO in previous.raw_info.memo.fields
        if ours and continued.new_execution_run_id:
            candidates, unread = [continued.new_execution_run_id], []
            continue
        copied = _copied_by_reset(history)
        if ours and not copied:
            events = history
            break
        # It granted nothing of ours: it was stopped while it was itself recovering, from a reset
        # or at its start. Or Go hosted it, and may have acted on its signals.
        if not any(event.HasField(_SENT) for event in history[copied:]):
            unread[:0] = [event for event in history[copied:] if event.HasField(_RECEIVED)]
    return await asyncio.to_thread(rebuild, events, unread, pool=start.pool)


async def copied_signals(client: Client, lock_id: str, run_id: str) -> int:
    """How many of a run's signals its reset has brought along from earlier runs."""
    history = await _history(client, lock_id, run_id)
    return sum(event.HasField(_RECEIVED) for event in history[: _copied_by_reset(history)])


async def _history(client: Client, lock_id: str, run_id: str) -> Sequence[HistoryEvent]:
    return (await client.get_workflow_handle(lock_id, run_id=run_id).fetch_history()).events


def _copied_by_reset(history: Sequence[HistoryEvent]) -> int:
    """How many events. A reset fails a task, adds the later signals, and schedules another."""
    cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
    copied, copying = 0, False
    for number, event in enumerate(history, 1):
        copying |= event.workflow_task_failed_event_attributes.cause == cause
        copied = number if copying else copied
        copying &= not event.HasField("workflow_task_scheduled_event_attributes")
    return copied


async def _earlier_runs(client: Client, lock_id: str, run_id: str, start: Start) -> list[str]:
    """Latest first. The server links a run to no earlier one, so they have to be looked for.

    Visibility lags, and our callers' hint can be overtaken between their look and their start.
    Each covers for the other. A Go caller gives no hint, so then visibility gets time to catch up.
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
        # Not by start time, which a reset keeps. One that is listed as running closed just now.
        runs.sort(key=lambda run: (run.close_time is None, run.close_time or run.start_time))
        listed = [run.run_id for run in reversed(runs)]
        if start.looked or run_id in listed or time.monotonic() > give_up:
            earlier = [run for run in listed if run != run_id]
            return [run for run in hint if run not in earlier] + earlier
        await asyncio.sleep(0.02)

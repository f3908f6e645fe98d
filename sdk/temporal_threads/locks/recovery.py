"""What a new lock workflow takes over from one that was terminated, cancelled or failed.

It is read from that run's history and not by a query, so it needs no replay, and works even if
the run was terminated for being unable to replay.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from datetime import timedelta

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from temporal_threads.locks import protocol
from temporal_threads.locks.ledger import rebuild
from temporal_threads.locks.lookup import describe, quoted
from temporal_threads.proto.locks_pb2 import (
    Start,
    State,
)

_VISIBILITY_SECONDS = 30.0


async def inherited_state(client: Client, lock_id: str, run_id: str, start: Start) -> State:
    """What the run ``run_id`` has to honour."""
    state = State()
    candidates = await _earlier_runs(client, lock_id, run_id, start)
    while candidates:
        previous = await describe(client, lock_id, candidates.pop(0))
        if previous is None:
            continue
        if previous.status == WorkflowExecutionStatus.COMPLETED:
            break
        # Without our memo it granted nothing of ours: it was stopped while it was itself
        # recovering, or Go hosted it.
        if protocol.VALIDITY_MEMO not in previous.raw_info.memo.fields:
            continue
        history = await client.get_workflow_handle(lock_id, run_id=previous.run_id).fetch_history()
        continued = history.events[-1].workflow_execution_continued_as_new_event_attributes
        if continued.new_execution_run_id:
            candidates = [continued.new_execution_run_id]
            continue
        if was_reset(history.events):
            continue
        state = await asyncio.to_thread(rebuild, history.events)
        break
    state.pool |= start.pool
    return state


def was_reset(events: Iterable[HistoryEvent]) -> bool:
    """Such a run has an old copy of another's history, and tells nobody anything."""
    cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
    return any(event.workflow_task_failed_event_attributes.cause == cause for event in events)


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

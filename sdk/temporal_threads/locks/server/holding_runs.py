"""Asking the server whether the run that has a lease is still open."""

from __future__ import annotations

from temporalio.api.enums.v1 import ContinueAsNewInitiator
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowHistoryEventFilterType

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.table.custody import HoldingRun

_STARTED_BY_SERVER = (
    ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_RETRY,
    ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE,
)


async def open_holder(client: Client, holder: HoldingRun) -> HoldingRun | None:
    """Give the open run that has the lease, or None if there is none.

    This follows one link at most. The next run tells the lock before it hands the lease on.
    """
    run = await describe(client, holder.workflow_id, holder.run_id)
    if is_running(run):
        return holder
    continued = run is not None and run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW
    if holder.hands_over and continued and (next_run_id := await _next_run_id(client, holder)):
        return await open_holder(client, HoldingRun(holder.workflow_id, next_run_id, False))
    return None


async def _next_run_id(client: Client, closed: HoldingRun) -> str:
    """Give the run that ``closed`` continued as, unless that is a retry or a cron run."""
    handle = client.get_workflow_handle(closed.workflow_id, run_id=closed.run_id)
    history = await handle.fetch_history(
        event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT, skip_archival=True
    )
    link = history.events[-1].workflow_execution_continued_as_new_event_attributes
    return "" if link.initiator in _STARTED_BY_SERVER else link.new_execution_run_id

"""Telling from a signal's history whether the server's pacing held it up.

Distance, a busy worker and a busy server all make a signal slow too, and a wake helps with none of
them. Pacing has a mark of its own in the server's timestamps. One pass of the transfer queue
delivers the signal, and the next, 50 ms later, dispatches the sender's workflow task. Reading a
history is not billed.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeAlias

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client
from temporalio.service import RPCError

Events: TypeAlias = Sequence[HistoryEvent]
"""The end of a history, in order."""

_PASS_MS = 50
_PASS_TOLERANCE_MS = 8
# A queue that is not paced takes a task sooner than this.
_MIN_WAIT_MS = 15
_BATCHES_READ = 8


async def was_paced(client: Client, sender: WorkflowExecution, receiver: WorkflowExecution) -> bool:
    """Return whether a wake would have sped up the signal that ``sender`` has just sent."""
    try:
        began = time.monotonic()
        sent = await _last_events(client, sender)
        # From further away, the task that a wake causes is in the way when the real signal comes.
        is_near = time.monotonic() - began < _PASS_MS / 1000
        if not (is_near and signal_took_two_passes(sent)):
            return False
        # Each shard has a queue of its own, and the receiver's may have no backlog.
        return tasks_wait_for_passes(await _last_events(client, receiver))
    except RPCError:
        return False


def signal_took_two_passes(events: Events) -> bool:
    """Return whether the last signal waited for one pass, and its sender's task for the next."""
    at = {event.event_id: _ms(event) for event in events}
    task_started = None
    for event in reversed(events):
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED:
            task_started = _ms(event)
        elif task_started and event.HasField(
            "external_workflow_execution_signaled_event_attributes"
        ):
            signal = event.external_workflow_execution_signaled_event_attributes
            waited = _ms(event) - at.get(signal.initiated_event_id, _ms(event))
            return (
                _MIN_WAIT_MS <= waited <= _PASS_MS + _PASS_TOLERANCE_MS
                and abs(task_started - _ms(event) - _PASS_MS) <= _PASS_TOLERANCE_MS
            )
    return False


def tasks_wait_for_passes(events: Events) -> bool:
    """Return whether any of these workflow tasks waited to be dispatched."""
    at = {event.event_id: _ms(event) for event in events}
    return any(
        _ms(event) - at[scheduled] >= _MIN_WAIT_MS
        for event in events
        if (scheduled := event.workflow_task_started_event_attributes.scheduled_event_id) in at
    )


async def _last_events(client: Client, execution: WorkflowExecution) -> Events:
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution, maximum_page_size=_BATCHES_READ
    )
    answer = await client.workflow_service.get_workflow_execution_history_reverse(
        request, timeout=timedelta(seconds=1)
    )
    return answer.history.events[::-1]


def _ms(event: HistoryEvent) -> float:
    return event.event_time.ToMicroseconds() / 1000

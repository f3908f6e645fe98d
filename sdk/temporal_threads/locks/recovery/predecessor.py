"""Reading the history that a new lock workflow has to recover from."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Final

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowHistoryEventFilterType
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_missing_workflow, is_running
from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import go
from temporal_threads.locks.protocol.address import is_rate_limit
from temporal_threads.locks.protocol.rates import is_from_process
from temporal_threads.locks.recovery.earlier_runs import EarlierRun, EarlierRuns
from temporal_threads.locks.recovery.rebuild import rebuild_state
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.proto.locks_pb2 import Bucket, FreePermits, Start, State
from temporal_threads.runtime import wire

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
    earlier = EarlierRuns(client, lock_id, run_id)
    previous = await earlier.before(start)
    # A run that completed was idle, so it left no holder or waiter.
    is_idle_exit = previous is not None and previous.status == WorkflowExecutionStatus.COMPLETED
    was_stopped = previous is not None and not is_idle_exit
    while previous is not None and previous.status != WorkflowExecutionStatus.COMPLETED:
        history = await _history(client, lock_id, previous.run_id)
        continued = history[-1].workflow_execution_continued_as_new_event_attributes
        # Our own code writes this memo once a run has a table. A starter cannot know the host.
        has_memo = protocol.VALIDITY_MEMO in previous.raw_info.memo.fields
        had_table = has_memo and not any(map(is_go_hosts_grant, history))
        if had_table and continued.new_execution_run_id:
            following = await describe(client, lock_id, continued.new_execution_run_id)
            previous = EarlierRun(following.raw_info) if following else None
            continue
        copied = copied_by_reset(history)
        if had_table and not copied:
            events = history
            break
        # Either the run was stopped while it was recovering, at its start or after a reset, or a Go
        # worker hosted it. Its signals still count, unless it sent any and so had acted on them.
        if not any(event.HasField(_SENT) for event in history[copied:]):
            unread[:0] = [event for event in history[copied:] if event.HasField(_RECEIVED)]
        previous = await earlier.before(Start() if copied else start_of(history))
    state = await asyncio.to_thread(rebuild_state, events, config, unread=unread, pool=start.pool)
    if is_rate_limit(lock_id):
        # A rate limit ends by itself only once its bucket is full.
        state.bucket.CopyFrom(Bucket(starts_empty=was_stopped or start.was_reset))
        state.version = protocol.LAB_VERSION
        await _drop_closed_first_waiters(client, state)
    elif is_idle_exit and previous is not None and not start.pool:
        state.free.CopyFrom(await _free_permits(client, lock_id, previous.run_id))
    return state


async def copied_signals(client: Client, lock_id: str, run_id: str) -> int:
    """Count the signals in a reset run's history that the reset copied from earlier runs."""
    history = await _history(client, lock_id, run_id)
    return sum(event.HasField(_RECEIVED) for event in history[: copied_by_reset(history)])


async def _history(client: Client, lock_id: str, run_id: str) -> Sequence[HistoryEvent]:
    return (await client.get_workflow_handle(lock_id, run_id=run_id).fetch_history()).events


async def _drop_closed_first_waiters(client: Client, state: State) -> None:
    """A rate limit's first waiter sets its successor's terms, so it must be one that runs."""
    while state.waiters and not is_from_process(first := state.waiters[0]):
        if is_running(await describe(client, first.workflow_id, first.request.run_id)):
            return
        del state.waiters[0]


async def _free_permits(client: Client, lock_id: str, run_id: str) -> FreePermits:
    """Give the result of a run that has completed. That of an older host, or of Go's, is empty."""
    try:
        history = await client.get_workflow_handle(lock_id, run_id=run_id).fetch_history(
            event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT
        )
    except RPCError as error:
        # Visibility can list a run that retention has deleted.
        if is_missing_workflow(error):
            return FreePermits()
        raise
    result = history.events[-1].workflow_execution_completed_event_attributes.result
    try:
        return wire.decode(result.payloads[0], FreePermits)
    except (IndexError, ValueError):
        return FreePermits()


def copied_by_reset(history: Sequence[HistoryEvent]) -> int:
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


def is_go_hosts_grant(event: HistoryEvent) -> bool:
    """Our grants name a release signal that has the token in it, and a Go host's do not."""
    sent = event.signal_external_workflow_execution_initiated_event_attributes
    if sent.signal_name != protocol.ACQUIRE_LOCK_SIGNAL_NAME:
        return False
    return protocol.released_token(go.read_release_name(sent.input.payloads[0])) is None


def start_of(history: Sequence[HistoryEvent]) -> Start:
    """Give what the starter of that run knew of earlier ones. A Go caller knows nothing."""
    try:
        started = history[0].workflow_execution_started_event_attributes
        return protocol.read_start(started.input.payloads)[0]
    except ValueError:
        return Start()

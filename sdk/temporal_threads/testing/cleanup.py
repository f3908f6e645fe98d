"""Cleaning up after a test, so that it does not affect the next test on the same server."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress

from temporalio.api.command.v1 import Command, CompleteWorkflowExecutionCommandAttributes
from temporalio.api.enums.v1 import CommandType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    PollWorkflowTaskQueueRequest,
    RespondWorkflowTaskCompletedRequest,
)
from temporalio.client import Client, WorkflowHistory
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks import protocol
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.proto.locks_pb2 import Ticket

_LOCK_TYPES = frozenset(map(compat.workflow_type, LOCK_WORKFLOWS))


async def clean_up(
    client: Client, histories: Mapping[RunKey, WorkflowHistory], own_name: str
) -> None:
    """End what a test started, and nothing else, as the server may have other users.

    ``histories`` are those on the test's task queues, oldest first. ``own_name`` starts the name of
    each task queue that is the test's alone.
    """
    own = _started_by_test(histories, client.identity, own_name)
    await terminate(client, own)
    await _reset_locks(client, own, own_name)


def _started_by_test(
    histories: Mapping[RunKey, WorkflowHistory], identity: str, own_name: str
) -> dict[RunKey, WorkflowHistory]:
    """Leave out the runs that the test's workers only came upon, on a shared task queue."""
    own: dict[RunKey, WorkflowHistory] = {}
    for run, history in histories.items():
        start = events.start_of(history)
        parent = start.parent_workflow_execution
        origins = (parent.workflow_id, parent.run_id), (run[0], start.continued_execution_run_id)
        has_origin = any(map(all, origins))
        if start.task_queue.name.startswith(own_name) or (
            any(origin in own for origin in origins) if has_origin else start.identity == identity
        ):
            own[run] = history
    return own


async def terminate(client: Client, histories: Mapping[RunKey, WorkflowHistory]) -> None:
    """Terminate the runs among ``histories`` that are still open."""

    async def end(workflow_id: str, run_id: str) -> None:
        with suppress(RPCError):
            handle = client.get_workflow_handle(workflow_id, run_id=run_id)
            await handle.terminate(reason="its test has ended")

    await asyncio.gather(*(end(*run) for run, h in histories.items() if not events.is_closed(h)))


async def _reset_locks(
    client: Client, histories: Mapping[RunKey, WorkflowHistory], own_name: str
) -> None:
    """Make each lock among ``histories`` forget its holders and members.

    A new run of a lock recovers that state from a terminated run, but not from a completed one. So
    each lock gets one last run that completes at once. A lock whose ID contains ``own_name`` is
    skipped, because no other test can use it. So is one that somebody else still uses, or has
    started again. Its next run keeps that holder, and drops the test's, whose runs have closed.
    """
    lock_ids = {h.workflow_id for h in histories.values() if events.workflow_type(h) in _LOCK_TYPES}
    task_queue = f"{own_name}-cleanup"
    own_ids = {workflow_id for workflow_id, _ in histories}
    for lock_id in (each for each in lock_ids if own_name not in each):
        runs = (h for h in histories.values() if h.workflow_id == lock_id)
        others = {caller for history in runs for caller in _callers(history)} - own_ids
        if any([is_running(await describe(client, caller)) for caller in others]):
            continue
        latest = await describe(client, lock_id)
        if latest is None or not latest.task_queue.startswith(own_name):
            continue
        await client.start_workflow(
            "temporal-threads.reset-lock",
            id=lock_id,
            task_queue=task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )
        await _complete_next_workflow(client, task_queue)


def _callers(history: WorkflowHistory) -> Iterator[str]:
    """Yield the ID of each workflow that has asked this run of a lock for a lease."""
    for event in history.events:
        signal = event.workflow_execution_signaled_event_attributes
        with suppress(ValueError):
            message = protocol.read_signal(signal.signal_name, signal.input.payloads, 0)
            if isinstance(message, Ticket):
                yield message.workflow_id


async def _complete_next_workflow(client: Client, task_queue: str) -> None:
    """Take the next workflow task on ``task_queue``, and complete its workflow.

    These two calls are many times faster than starting and stopping a worker.
    """
    service, namespace = client.workflow_service, client.namespace
    poll = PollWorkflowTaskQueueRequest(namespace=namespace, task_queue=TaskQueue(name=task_queue))
    while not (task := await service.poll_workflow_task_queue(poll, retry=True)).task_token:
        pass
    complete = Command(
        command_type=CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION,
        complete_workflow_execution_command_attributes=CompleteWorkflowExecutionCommandAttributes(),
    )
    await service.respond_workflow_task_completed(
        RespondWorkflowTaskCompletedRequest(
            namespace=namespace, task_token=task.task_token, commands=[complete]
        ),
        retry=True,
    )

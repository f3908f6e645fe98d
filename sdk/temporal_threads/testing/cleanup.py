"""Cleaning up after a test, so that it does not affect the next test on the same server."""

import asyncio
from collections.abc import Mapping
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
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS

_LOCK_TYPES = frozenset(map(compat.workflow_type, LOCK_WORKFLOWS))


async def terminate(client: Client, histories: Mapping[RunKey, WorkflowHistory]) -> None:
    """Terminate the runs among ``histories`` that are still open."""

    async def end(workflow_id: str, run_id: str) -> None:
        with suppress(RPCError):
            handle = client.get_workflow_handle(workflow_id, run_id=run_id)
            await handle.terminate(reason="its test has ended")

    await asyncio.gather(*(end(*run) for run, h in histories.items() if not events.is_closed(h)))


async def reset_locks(
    client: Client, histories: Mapping[RunKey, WorkflowHistory], own_name: str
) -> None:
    """Make each lock among ``histories`` forget its holders and members.

    A new run of a lock recovers that state from a terminated run, but not from a completed one. So
    each lock gets one last run that completes at once. A lock whose ID contains ``own_name`` is
    skipped, because no other test can use it.
    """
    lock_ids = {h.workflow_id for h in histories.values() if events.workflow_type(h) in _LOCK_TYPES}
    task_queue = f"{own_name}-cleanup"
    for lock_id in (each for each in lock_ids if own_name not in each):
        await client.start_workflow(
            "temporal-threads.reset-lock",
            id=lock_id,
            task_queue=task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )
        await _complete_next_workflow(client, task_queue)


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

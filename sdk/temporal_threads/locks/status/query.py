"""Asking a lock's workflow for its table, and asking the server whether anybody could answer."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.client.lookup import is_missing_workflow
from temporal_threads.client.querying import query_raw
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.locks import protocol
from temporal_threads.proto.locks_pb2 import State
from temporal_threads.runtime import wire

# The server's answer to a query of a run that closed before its first workflow task.
_NEVER_RAN = "closed before WorkflowTaskStarted"
RECOVERY_POLL_SECONDS = 0.05


async def query_state(client: Client, lock_id: str) -> State | None:
    """Return the lock's table, or None if the lock has never run a workflow task.

    A worker has to serve the lock's task queue, so callers set their own timeout.
    """
    handle = client.get_workflow_handle(lock_id)
    while True:
        try:
            answer = await query_raw(client, handle, protocol.STATUS_QUERY)
        except RPCError as error:
            if is_missing_workflow(error) or _NEVER_RAN in error.message:
                return None
            raise
        state = wire.decode(answer, State)
        if state.next_token:
            return state
        # A lock has no next token while it is still recovering its previous run's table.
        await asyncio.sleep(RECOVERY_POLL_SECONDS)


async def has_pollers(client: Client, task_queue: str, *, besides: str = "") -> bool:
    """Return whether a worker has polled ``task_queue`` for workflow tasks in the last minutes.

    One with the identity ``besides`` does not count. The time-skipping server cannot tell, so there
    the answer is always yes.
    """
    if await is_time_skipping_server(client):
        return True
    return any(poller.identity != besides for poller in await recent_pollers(client, task_queue))


async def recent_pollers(client: Client, task_queue: str) -> Sequence[PollerInfo]:
    """Return the workers that have polled ``task_queue`` for workflow tasks in the last minutes."""
    answer = await client.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
    )
    return answer.pollers

"""Reading the progress of a workflow's fan-outs. This module runs in a client."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.fanout.names import PROGRESS_QUERY, WORKFLOW_TYPE
from temporal_threads.proto.fanout_pb2 import ProgressReply
from temporal_threads.runtime import wire

_CONCURRENT_CALLS = 8
_QUERY_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Progress:
    """How far one fan-out has come.

    ``name`` is the activity type of its function, and ``workflow_id`` is the ID of the child
    workflow that runs it.
    """

    workflow_id: str
    name: str
    succeeded: int
    failed: int
    total: int | None
    """The number of items. It is None until a paged input ends, unless ``paged`` was given it."""
    rate: float
    """The average number of items that have ended each second, since the fan-out started."""

    @property
    def done(self) -> int:
        """The number of items that have succeeded or failed."""
        return self.succeeded + self.failed


async def fan_out_progress(client: Client, workflow_id: str) -> list[Progress]:
    """Give the progress of each fan-out that is running in a workflow or in its descendants.

    The list is ordered by workflow ID. Reading it adds nothing to any history. Like any query it
    needs a worker, and raises ``RPCError`` if none answers.
    """
    slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def search(workflow_id: str) -> list[Progress]:
        handle = client.get_workflow_handle(workflow_id)
        async with slots:
            run = await handle.describe()
            if run.close_time is not None:
                return []
            if run.workflow_type == WORKFLOW_TYPE:
                reply = await handle.query(
                    PROGRESS_QUERY, result_type=RawValue, rpc_timeout=_QUERY_TIMEOUT
                )
                return [_from_reply(workflow_id, wire.decode(reply, ProgressReply))]
        children = sorted(child.workflow_id for child in run.raw_description.pending_children)
        return [
            each for found in await asyncio.gather(*map(search_child, children)) for each in found
        ]

    async def search_child(workflow_id: str) -> list[Progress]:
        try:
            return await search(workflow_id)
        except WorkflowQueryFailedError:
            # The child was closed before its first workflow task, so it cannot answer a query.
            return []
        except RPCError as error:
            # A child that its parent lists as pending may not have started yet.
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return []

    return await search(workflow_id)


def _from_reply(workflow_id: str, reply: ProgressReply) -> Progress:
    total = reply.total if reply.HasField("total") else None
    return Progress(workflow_id, reply.name, reply.succeeded, reply.failed, total, reply.rate)

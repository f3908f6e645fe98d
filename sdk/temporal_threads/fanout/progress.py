"""How far a workflow's fan-outs have come, for a client."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.fanout.names import WORKFLOW_TYPE
from temporal_threads.proto import fanout_pb2
from temporal_threads.runtime import wire

PROGRESS_QUERY = "temporal-threads.progress"

_CONCURRENT_CALLS = 8
_QUERY_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Progress:
    """One fan-out, of the function called ``name``, which runs as workflow ``workflow_id``."""

    workflow_id: str
    name: str
    succeeded: int
    failed: int
    total: int | None
    """None while a paged input has not ended, unless ``paged`` was told it."""
    rate: float
    """Items a second, since the start."""

    @property
    def done(self) -> int:
        return self.succeeded + self.failed


async def fan_out_progress(client: Client, workflow_id: str) -> list[Progress]:
    """The fan-outs now running in a workflow and in its descendants, ordered by workflow ID.

    It adds nothing to any history. Like any query it needs a worker, and raises ``RPCError``
    if none answers.
    """
    slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def look(workflow_id: str) -> list[Progress]:
        handle = client.get_workflow_handle(workflow_id)
        async with slots:
            run = await handle.describe()
            if run.close_time is not None:
                return []
            if run.workflow_type == WORKFLOW_TYPE:
                sent = await handle.query(
                    PROGRESS_QUERY, result_type=RawValue, rpc_timeout=_QUERY_TIMEOUT
                )
                return [_read(workflow_id, wire.decode(sent, fanout_pb2.Progress))]
        children = sorted(child.workflow_id for child in run.raw_description.pending_children)
        return [
            each for found in await asyncio.gather(*map(look_at_child, children)) for each in found
        ]

    async def look_at_child(workflow_id: str) -> list[Progress]:
        try:
            return await look(workflow_id)
        except WorkflowQueryFailedError:
            # It was closed before its first task.
            return []
        except RPCError as error:
            # A pending child need not have started yet.
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return []

    return await look(workflow_id)


def _read(workflow_id: str, sent: fanout_pb2.Progress) -> Progress:
    total = sent.total if sent.HasField("total") else None
    return Progress(workflow_id, sent.name, sent.succeeded, sent.failed, total, sent.rate)

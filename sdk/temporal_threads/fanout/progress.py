"""Reading the progress of a workflow's fan-outs. This module runs in a client."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.common import RawValue

from temporal_threads.fanout.finder import FanOutFinder, FoundFanOut
from temporal_threads.fanout.names import PROGRESS_QUERY
from temporal_threads.proto.fanout_pb2 import ProgressReply
from temporal_threads.runtime import wire

_QUERY_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Progress:
    """How far one fan-out has come, as ``fan_out_progress`` and ``FanOutControl`` report it.

    ``concurrency``, ``running`` and ``retrying`` are None for a fan-out that the first release of
    the library started.
    """

    workflow_id: str
    """The ID of the fan-out's own workflow, which stays the same until the fan-out ends."""
    name: str
    """The activity type or workflow type of the fan-out's function."""
    succeeded: int
    """The number of items that have succeeded."""
    failed: int
    """The number of items that have failed and have no attempt left."""
    total: int | None
    """The number of items. It is None until a paged input ends, unless ``paged`` was given it."""
    rate: float
    """The average number of items that have ended each second, since the fan-out started."""
    paused_by: tuple[str, ...] = ()
    """Why the fan-out starts no items. It is empty if the fan-out is not paused.

    ``"operator"`` stands for a pause of the fan-out itself. ``"thread"`` stands for an interrupt,
    or for a pause of the fan-out's thread or of an ancestor.
    """
    concurrency: int | None = None
    """The most activities, or ``@thread`` items, that may run at once."""
    running: int | None = None
    """How many activities, or ``@thread`` items, are running. An activity may hold a batch."""
    retrying: int | None = None
    """How many items are waiting for another attempt.

    An item that runs in an activity of its own is retried by the server, and counts as running.
    """

    @property
    def done(self) -> int:
        """The number of items that have succeeded or failed."""
        return self.succeeded + self.failed

    @property
    def paused(self) -> bool:
        """Whether the fan-out starts no items, for any of the reasons in ``paused_by``."""
        return bool(self.paused_by)


async def fan_out_progress(
    client: Client, workflow_id: str, *, max_items: int | None = None
) -> list[Progress]:
    """Return the progress of each fan-out that is running in a workflow or in its descendants.

    Reading the progress adds nothing to any history, but like any query it needs a worker. A tool
    in another language can send the query ``temporal-threads.progress`` to the fan-out's own
    workflow. If the answer has ``handed_over``, the current figures are with the workflow that its
    ``leader_id`` names.

    Args:
        client: A client in the workflow's namespace.
        workflow_id: The ID of your workflow.
        max_items: How many of each fan-out's running ``@thread`` items to search for nested
            fan-outs, oldest first. Each takes a call to the server. Default: all.

    Returns:
        A list in the order of the workflow IDs, with nested fan-outs after the fan-out that runs
            them. It is empty if no fan-out is running.

    Raises:
        RPCError: There is no such workflow, or no worker answered.
    """
    if max_items is not None and max_items < 0:
        raise ValueError(f"max_items must not be negative, but is {max_items}")
    finder = FanOutFinder(client, partial(_ask, client), max_items=max_items)
    if found := await finder.search(workflow_id):
        return [progress_of(each) for each in found]
    # The finder passes over a workflow that does not exist, which is an error only for this one.
    await client.get_workflow_handle(workflow_id).describe()
    return []


def progress_of(found: FoundFanOut) -> Progress:
    """Make the public form of a fan-out's answer."""
    reply = found.reply
    pauses = {"operator": reply.paused, "thread": reply.thread_is_paused}
    return Progress(
        workflow_id=found.first.id,
        name=reply.name,
        succeeded=reply.succeeded,
        failed=reply.failed,
        total=reply.total if reply.HasField("total") else None,
        rate=reply.rate,
        paused_by=tuple(cause for cause, holds in pauses.items() if holds),
        concurrency=reply.concurrency if reply.version else None,
        running=reply.running if reply.version else None,
        retrying=reply.retrying if reply.version else None,
    )


async def _ask(client: Client, run: WorkflowExecutionDescription) -> ProgressReply | None:
    handle = client.get_workflow_handle(run.id, run_id=run.run_id)
    try:
        answer = await handle.query(
            PROGRESS_QUERY, result_type=RawValue, rpc_timeout=_QUERY_TIMEOUT
        )
    except WorkflowQueryFailedError:
        # The workflow was closed before its first task, so it cannot answer a query.
        return None
    return wire.decode(answer, ProgressReply)

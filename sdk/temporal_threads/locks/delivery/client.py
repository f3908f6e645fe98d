"""Sending a message to a lock with a client, and starting the lock if it is not running."""

from __future__ import annotations

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import describe
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.messages import Delivery
from temporal_threads.locks.protocol import VERSION
from temporal_threads.locks.status.query import query_state
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.policies.pool import is_too_full_for
from temporal_threads.proto.locks_pb2 import Start
from temporal_threads.runtime.tuning import Tuning


async def deliver(client: Client, task_queue: str, delivery: Delivery, sender: str = "") -> None:
    """Signal the lock. If it is not running, start it on ``task_queue`` with that signal.

    For a request, ``sender`` is the ID of the workflow that asks.
    """
    message = getattr(delivery, delivery.WhichOneof("message") or "")
    signal, args = protocol.signal_for(message, sender)
    try:
        await client.get_workflow_handle(delivery.lock_id).signal(signal, args=args)
        return
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
    # The new run has to honour what the previous run granted, and the server does not link them.
    previous = await describe(client, delivery.lock_id)
    start = Start(version=VERSION, pool=delivery.pool, looked=True)
    start.previous_run_id = previous.run_id if previous else ""
    await client.start_workflow(
        protocol.WORKFLOW_TYPE,
        args=protocol.start_args(
            delivery.namespace, delivery.resource, start, protocol.DEFAULT_GO_TIMEOUT_MS
        ),
        id=delivery.lock_id,
        task_queue=task_queue,
        start_signal=signal,
        start_signal_args=args,
    )


async def change_member(client: Client, task_queue: str, delivery: Delivery, tuning: Tuning) -> str:
    """Add or remove a pool's member. Return why the pool refused it, or "" if it did not."""
    await deliver(client, task_queue, delivery)
    member = delivery.member
    state = None if member.remove else await query_state(client, delivery.lock_id)
    if state is None or member in state.members:
        return ""
    # If the pool has room, it took the member, and somebody else has since changed or removed it.
    return "it is full" if is_too_full_for(state, member, TableConfig.of(tuning)) else ""

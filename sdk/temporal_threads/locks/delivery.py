"""Signalling a lock from outside workflow code, starting it if it is not running."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import compat
from temporal_threads.client.lookup import describe
from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import VERSION, Address, encode, fit
from temporal_threads.locks.table.loans import borrower_of, holders_under
from temporal_threads.locks.table.pool import PoolTable
from temporal_threads.proto.locks_pb2 import (
    Deliveries,
    Extend,
    Member,
    Recall,
    Release,
    Request,
    Start,
    State,
)
from temporal_threads.runtime import wire

DELIVER_ACTIVITY = "temporal-threads.signal-locks"
DELIVERIES_PER_CALL = 25

Delivery = Deliveries.Delivery

_NEVER_RAN = "closed before WorkflowTaskStarted"
# Unlike a script, a workflow waits for its worker's credentials to be renewed.
_FINAL = (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED)


def delivery_of(
    address: Address, message: Request | Release | Extend | Member | Recall, lock_id: str = ""
) -> Delivery:
    """A lock knows its own namespace only as shortened, and so gives the other's ``lock_id``."""
    delivery = Delivery(
        lock_id=lock_id or address.lock_id,
        namespace=fit(address.namespace),
        resource=fit(address.resource),
        pool=address.kind == "pool",
    )
    getattr(delivery, type(message).__name__.lower()).CopyFrom(message)
    return delivery


async def deliver(client: Client, task_queue: str, delivery: Delivery, sender: str = "") -> None:
    """``sender`` is the ID of the workflow that a request is from."""
    message = getattr(delivery, delivery.WhichOneof("message") or "")
    signal, args = protocol.signal_for(message, sender)
    try:
        await client.get_workflow_handle(delivery.lock_id).signal(signal, args=args)
        return
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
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


async def status(client: Client, lock_id: str) -> State | None:
    """The lock's table; None if it has never run, or its last run closed before a task.

    A worker has to serve it.
    """
    while True:
        try:
            answer = await client.get_workflow_handle(lock_id).query(
                protocol.STATUS_QUERY, result_type=RawValue
            )
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND or _NEVER_RAN in error.message:
                return None
            raise
        state = wire.decode(answer, State)
        if state.next_token:
            return state
        # It is still reading what its predecessor left.
        await asyncio.sleep(0.05)


async def status_through_loan(client: Client, lock_id: str) -> State | None:
    """``status``, with the pool's own holder, if any, in place of a pool that has this mutex."""
    state = await status(client, lock_id)
    if state and (borrower := borrower_of(state.holders)):
        pool = await status(client, borrower.workflow_id) or State()
        holders = holders_under(pool, borrower.request.id)
        del state.holders[:]
        state.holders.extend(holders)
    return state


async def change_member(client: Client, task_queue: str, delivery: Delivery) -> str:
    """Add or remove a pool's member. Gives "", or why the pool could not take it."""
    await deliver(client, task_queue, delivery)
    member = delivery.member
    state = None if member.remove else await status(client, delivery.lock_id)
    if state is None or member in state.members:
        return ""
    # Otherwise somebody else has changed it since.
    return "it is full" if PoolTable(state).is_too_full_for(member) else ""


async def is_served(client: Client, task_queue: str) -> bool:
    """Whether a worker has polled ``task_queue`` for workflow tasks in the last few minutes."""
    answer = await client.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
    )
    return bool(answer.pollers)


async def call_courier(deliveries: Sequence[Delivery]) -> list[str]:
    """From workflow code. Gives the server's refusal of each, or ""."""
    try:
        outcome = await workflow.execute_local_activity(
            DELIVER_ACTIVITY,
            encode(Deliveries(deliveries=deliveries)),
            result_type=RawValue,
            start_to_close_timeout=compat.local_activity_timeout(),
            local_retry_threshold=timedelta(milliseconds=1),
            retry_policy=RetryPolicy(
                timedelta(milliseconds=100), maximum_interval=timedelta(seconds=10)
            ),
        )
    except FailureError as error:
        return [str(error.cause or error)] * len(deliveries)
    return [delivery.refusal for delivery in wire.decode(outcome, Deliveries).deliveries]


class Courier:
    """The local activity through which workflows reach locks."""

    def __init__(self, task_queue: str) -> None:
        self._task_queue = task_queue

    @activity.defn(name=DELIVER_ACTIVITY)
    async def deliver_all(self, sent: RawValue) -> RawValue:
        client, outcome = activity.client(), Deliveries()
        deliveries = wire.decode(sent, Deliveries).deliveries
        for delivery in deliveries:
            result = outcome.deliveries.add()
            try:
                if delivery.HasField("member"):
                    result.refusal = await change_member(client, self._task_queue, delivery)
                else:
                    sender = activity.info().workflow_id or ""
                    await deliver(client, self._task_queue, delivery, sender)
            except RPCError as error:
                if error.status not in _FINAL:
                    raise
                result.refusal = error.message or error.status.name
        if any(d.again for d in deliveries) and not await is_served(client, self._task_queue):
            activity.logger.warning(
                "No worker serves the lock task queue %r, so no lock can be granted: run a worker "
                "with ThreadsPlugin(host_locks=True), or `temporal-threads worker`",
                self._task_queue,
            )
        return encode(outcome)

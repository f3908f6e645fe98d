"""Sending messages to locks, and starting a lock that is not running.

``messages`` addresses a message, and ``client`` sends it. Workflow code has no client, so it calls
``workflow``, which runs the local activity that is defined here.
"""

from __future__ import annotations

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.locks.delivery.client import change_member, deliver
from temporal_threads.locks.delivery.messages import (
    DELIVER_ACTIVITY,
    DELIVERIES_PER_CALL,
    Delivery,
    delivery_of,
)
from temporal_threads.locks.delivery.workflow import deliver_from_workflow
from temporal_threads.locks.protocol import encode
from temporal_threads.locks.status.holders import query_occupancy
from temporal_threads.locks.status.query import has_pollers, query_state
from temporal_threads.proto.locks_pb2 import Deliveries, State
from temporal_threads.runtime import wire

# These statuses are reported to the workflow, and any other makes the activity retry.
# UNAUTHENTICATED is left out on purpose: unlike a script, a workflow can wait until its worker's
# credentials have been renewed.
_REFUSALS_OF_A_MESSAGE = (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED)


class DeliveryActivity:
    """The local activity that signals locks, since a workflow cannot signal-with-start by itself.

    A lock that is not running is started on ``task_queue``.
    """

    def __init__(self, task_queue: str) -> None:
        self._task_queue = task_queue

    @activity.defn(name=DELIVER_ACTIVITY)
    async def deliver_all(self, sent: RawValue) -> RawValue:
        """Send each message in order, and return a ``Deliveries`` with the refusal of each."""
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
                if error.status not in _REFUSALS_OF_A_MESSAGE:
                    raise
                result.refusal = error.message or error.status.name
        # A message is sent again when it has had no answer, which suggests that no host is up.
        if any(d.again for d in deliveries) and not await has_pollers(client, self._task_queue):
            activity.logger.warning(
                "No worker serves the lock task queue %r, so no lock can be granted: run a worker "
                "with ThreadsPlugin(host_locks=True), or `temporal-threads worker`",
                self._task_queue,
            )
        return encode(outcome)


# The rest of this module keeps former names importable, until their users import the new ones.
__all__ = [
    "DELIVERIES_PER_CALL",
    "DELIVER_ACTIVITY",
    "Courier",
    "Delivery",
    "DeliveryActivity",
    "call_courier",
    "deliver",
    "delivery_of",
    "status",
    "status_through_loan",
]

Courier = DeliveryActivity
call_courier = deliver_from_workflow
status = query_state


async def status_through_loan(client: Client, lock_id: str) -> State | None:
    """Return the lock's table, with the holders that ``query_occupancy`` finds."""
    occupancy = await query_occupancy(client, lock_id)
    if occupancy is None:
        return None
    del occupancy.state.holders[:]
    occupancy.state.holders.extend(holder.ticket for holder in occupancy.holders)
    return occupancy.state

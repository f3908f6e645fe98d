"""The local activity through which workflows signal locks."""

from __future__ import annotations

from temporalio import activity
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.locks.delivery.client import change_member, deliver
from temporal_threads.locks.delivery.messages import (
    DELIVER_ACTIVITY,
)
from temporal_threads.locks.protocol import encode
from temporal_threads.locks.status.query import has_pollers
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire
from temporal_threads.runtime.tuning import Tuning

# These statuses are reported to the workflow, and any other makes the activity retry.
# UNAUTHENTICATED is left out on purpose: unlike a script, a workflow can wait until its worker's
# credentials have been renewed.
_REFUSALS_OF_A_MESSAGE = (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED)


class DeliveryActivity:
    """The local activity that signals locks, since a workflow cannot signal-with-start by itself.

    A lock that is not running is started on ``task_queue``.
    """

    def __init__(self, task_queue: str, tuning: Tuning) -> None:
        self._task_queue = task_queue
        self._tuning = tuning

    @activity.defn(name=DELIVER_ACTIVITY)
    async def deliver_all(self, sent: RawValue) -> RawValue:
        """Send each message in order, and return a ``Deliveries`` with the refusal of each."""
        client, outcome = activity.client(), Deliveries()
        deliveries = wire.decode(sent, Deliveries).deliveries
        for delivery in deliveries:
            result = outcome.deliveries.add()
            try:
                if delivery.HasField("member"):
                    result.refusal = await change_member(
                        client, self._task_queue, delivery, self._tuning
                    )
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

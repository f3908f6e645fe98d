"""The local activity through which workflows signal locks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import is_missing_workflow, plain_client
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.members import POOL_IS_FULL, refused_members
from temporal_threads.locks.delivery.messages import DELIVER_ACTIVITY, Delivery, running_work_notice
from temporal_threads.locks.delivery.other_queues import OtherQueues
from temporal_threads.locks.delivery.own_clocks import OWN_CLOCK, OwnClocks
from temporal_threads.locks.delivery.settings import UNCONFIRMED, is_setting, refusal_of_setting
from temporal_threads.locks.protocol import NOTICE_SIGNAL, encode
from temporal_threads.locks.status.query import has_pollers
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire
from temporal_threads.runtime.tuning import Tuning

_HINT_SECONDS = 1.0


class DeliveryActivity:
    """The local activity that signals locks, since a workflow cannot signal-with-start by itself.

    A lock that is not running is started on ``task_queue``. Only a message that the server calls
    invalid is refused. Any other error is retried, which includes those for expired credentials: a
    workflow can wait until its worker has new ones.
    """

    def __init__(self, task_queue: str, tuning: Tuning) -> None:
        self._task_queue = task_queue
        self._tuning = tuning
        self._other_queues = OtherQueues(task_queue, tuning)
        self._own_clocks = OwnClocks()

    @activity.defn(name=DELIVER_ACTIVITY)
    async def deliver_all(self, sent: RawValue) -> RawValue:
        """Send the messages of a ``Deliveries``, or warn the holders of a ``Leases``.

        Return a ``Deliveries`` with the refusal of each message. One that there was no time for
        has ``again`` set instead, because an attempt that timed out would start from the first.
        A setting that was sent, and is not confirmed yet, has both.
        """
        # A lock is shared, so nothing of this client's may shape it: not its codec, and not an
        # interceptor, such as the one that gives each workflow a clock of its own.
        client = plain_client(activity.client())
        for lease in wire.decode(sent, Leases).leases:
            await _warn_holder(client, lease)
        origin = wire.decode(sent, Deliveries)
        deliveries = origin.deliveries
        outcome = Deliveries(deliveries=[Delivery(again=True) for _ in deliveries])
        by_lock: dict[str, list[tuple[Delivery, Delivery]]] = {}
        for delivery, result in zip(deliveries, outcome.deliveries, strict=True):
            by_lock.setdefault(delivery.lock_id, []).append((delivery, result))
        timeout = activity.info().start_to_close_timeout or timedelta(seconds=1)
        stop_at = time.monotonic() + timeout.total_seconds() / 2
        errors = await asyncio.gather(
            *(self._deliver_in_order(client, origin, each, stop_at) for each in by_lock.values()),
            return_exceptions=True,
        )
        error = next(filter(None, errors), None)
        if error is not None and all(
            each.again and not each.refusal for each in outcome.deliveries
        ):
            raise error
        # A message is sent again when it has had no answer, which suggests that no host is up.
        if any(delivery.again for delivery in deliveries):
            await self._warn_if_unserved(client)
        return encode(outcome)

    async def _deliver_in_order(
        self,
        client: Client,
        origin: Deliveries,
        messages: Sequence[tuple[Delivery, Delivery]],
        stop_at: float,
    ) -> None:
        """Send one lock's messages and fill in their results, until the monotonic ``stop_at``."""
        for delivery, result in messages:
            try:
                refusal = await self._deliver(client, origin, delivery, stop_at)
            except RPCError as error:
                if error.status != RPCStatusCode.INVALID_ARGUMENT:
                    raise
                refusal = error.message or error.status.name
            if refusal is None:
                return
            result.again, result.refusal = refusal == UNCONFIRMED, refusal
            if result.again or time.monotonic() >= stop_at:
                return

    async def _deliver(
        self, client: Client, origin: Deliveries, delivery: Delivery, stop_at: float
    ) -> str | None:
        """Give why the message was refused, "" if it was sent, or None if the time ran out."""
        if is_setting(delivery) and delivery.again:
            # A second copy could undo what an operator has set since the first.
            return await refusal_of_setting(client, delivery, stop_at - time.monotonic())
        is_new_deadline = delivery.request.timeout_ms and not delivery.again
        if is_new_deadline and await self._own_clocks.caller_has_one(client, origin.now_ms):
            return OWN_CLOCK
        if delivery.WhichOneof("message") in ("request", "member"):
            refusal = await self._other_queues.refusal(client, delivery.lock_id, stop_at)
            if refusal != "":
                return refusal
        await deliver(client, self._task_queue, delivery, activity.info().workflow_id or "", origin)
        if is_setting(delivery):
            return await refusal_of_setting(client, delivery, stop_at - time.monotonic())
        if delivery.HasField("member") and not delivery.member.remove:
            refused = await refused_members(
                client, delivery.lock_id, [delivery.member], self._tuning
            )
            return POOL_IS_FULL if refused else ""
        return ""

    async def _warn_if_unserved(self, client: Client) -> None:
        # This is only a hint, so a server that will not tell must not hold up the messages.
        with suppress(RPCError, TimeoutError):
            async with asyncio.timeout(_HINT_SECONDS):
                if not await has_pollers(client, self._task_queue):
                    activity.logger.warning(
                        "No worker serves the lock task queue %r, so no lock can be granted: run a "
                        "worker with ThreadsPlugin(host_locks=True), or `temporal-threads worker`",
                        self._task_queue,
                    )


async def _warn_holder(client: Client, lease: Leases.LeaseRef) -> None:
    holder = client.get_workflow_handle(lease.workflow_id, run_id=lease.run_id)
    try:
        await holder.signal(NOTICE_SIGNAL, running_work_notice(lease))
    except RPCError as error:
        # If the holder has closed or cannot be told, there is nothing more to try.
        if not is_missing_workflow(error) and error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise

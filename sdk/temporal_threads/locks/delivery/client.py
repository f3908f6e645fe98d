"""Sending a message to a lock with a client, and starting the lock if it is not running."""

from __future__ import annotations

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.messages import Delivery
from temporal_threads.locks.protocol import LAB_VERSION, VERSION
from temporal_threads.locks.protocol.address import is_rate_limit
from temporal_threads.proto.locks_pb2 import Bucket, Deliveries, Start, State, Validity


async def deliver(
    client: Client,
    task_queue: str,
    delivery: Delivery,
    sender: str = "",
    origin: Deliveries | None = None,
) -> None:
    """Signal the lock. If it is not running, start it on ``task_queue`` with that signal.

    For a request, ``sender`` is the ID of the workflow that asks. ``origin`` has the time and the
    limits of the workflow that sends, if one does. They spare a lock's first run its recovery.
    """
    message = getattr(delivery, delivery.WhichOneof("message") or "")
    signal, args = protocol.signal_for(message, sender)
    # An older host must stop at a rate limit's start, whatever message comes with it.
    version, bucket = (
        (LAB_VERSION, Bucket()) if is_rate_limit(delivery.lock_id) else (VERSION, None)
    )

    async def signal_with_start(start: Start, reuse: WorkflowIDReusePolicy) -> None:
        start.version, start.pool, start.looked = version, delivery.pool, True
        memo = None
        if start.HasField("state"):
            validity = Validity(version=VERSION, through=start.state.next_token - 1)
            memo = {protocol.VALIDITY_MEMO: protocol.encode(validity)}
        await client.start_workflow(
            protocol.WORKFLOW_TYPE,
            args=protocol.start_args(
                delivery.namespace, delivery.resource, start, protocol.DEFAULT_GO_TIMEOUT_MS
            ),
            id=delivery.lock_id,
            task_queue=task_queue,
            id_reuse_policy=reuse,
            memo=memo,
            start_signal=signal,
            start_signal_args=args,
        )

    first = Start(is_first=True)
    if origin is not None:
        first.limits.CopyFrom(origin.limits)
        first.state.CopyFrom(
            State(
                version=version, pool=delivery.pool, bucket=bucket, next_token=origin.now_ms * 1000
            )
        )
    try:
        # This reaches a lock that is running, and starts one only if its ID has never been used.
        await signal_with_start(first, WorkflowIDReusePolicy.REJECT_DUPLICATE)
    except WorkflowAlreadyStartedError as closed:
        # The new run has to honour what that one granted, and the server does not link them.
        later = Start(previous_run_id=closed.run_id, looked_after_ms=origin.now_ms if origin else 0)
        await signal_with_start(later, WorkflowIDReusePolicy.ALLOW_DUPLICATE)

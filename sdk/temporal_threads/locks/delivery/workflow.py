"""Sending messages to locks from workflow code. This module must stay deterministic."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.locks.delivery.messages import DELIVER_ACTIVITY, Delivery
from temporal_threads.locks.protocol import encode
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire


async def deliver_from_workflow(deliveries: Sequence[Delivery]) -> list[str]:
    """Send the messages in order, through a local activity that is retried without limit.

    Return one string for each message: why it was refused, or "" if it was sent.
    """
    try:
        outcome = await workflow.execute_local_activity(
            DELIVER_ACTIVITY,
            encode(Deliveries(deliveries=deliveries)),
            result_type=RawValue,
            start_to_close_timeout=compat.local_activity_timeout(),
            # Every retry waits on a timer, so that retries never keep a workflow task open.
            local_retry_threshold=timedelta(milliseconds=1),
            retry_policy=RetryPolicy(
                timedelta(milliseconds=100), maximum_interval=timedelta(seconds=10)
            ),
        )
    except FailureError as error:
        return [str(error.cause or error)] * len(deliveries)
    return [delivery.refusal for delivery in wire.decode(outcome, Deliveries).deliveries]

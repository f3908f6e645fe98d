"""Sending messages to locks from workflow code. This module must stay deterministic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.locks.delivery.messages import DELIVER_ACTIVITY, Delivery
from temporal_threads.locks.protocol import encode
from temporal_threads.locks.table.config import host_limits
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import find_run
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS


async def deliver_from_workflow(
    deliveries: Sequence[Delivery], after_pause: Callable[[], object]
) -> list[str]:
    """Send the messages, through a local activity that is retried without limit.

    Those for one lock go in order. Return one string for each message: why it was refused, or ""
    if it was sent. ``after_pause`` is called in each later task that starts another activity.
    """
    refusals = [""] * len(deliveries)
    unsent = list(range(len(deliveries)))
    confirm_by = workflow.time() + find_run().settings.tuning.try_answer_seconds
    while True:
        try:
            outcome = await _call(
                Deliveries(
                    deliveries=[deliveries[index] for index in unsent],
                    now_ms=workflow.time_ns() // 1_000_000,
                    limits=host_limits(find_run().settings.limits),
                )
            )
        except FailureError as error:
            for index in unsent:
                refusals[index] = str(error.cause or error)
            return refusals
        results = dict(zip(unsent, wire.decode(outcome, Deliveries).deliveries, strict=True))
        for index, result in results.items():
            refusals[index] = result.refusal
            if result.again and result.refusal:
                # This setting has been sent, so a later call only waits for its confirmation.
                deliveries[index].again = True
                result.again = workflow.time() < confirm_by
        unsent = [index for index, result in results.items() if result.again]
        if not unsent:
            return refusals
        # The activity ran out of time, so this workflow task has lasted long enough.
        await workflow.sleep(SHORTEST_TIMER_SECONDS)
        after_pause()


async def warn_holders(leases: Sequence[Leases.LeaseRef]) -> None:
    """Tell the holders that work under ``leases`` may still run, within this workflow task."""
    with suppress(FailureError):
        await _call(Leases(leases=leases))


async def _call(argument: Deliveries | Leases) -> RawValue:
    outcome: RawValue = await workflow.execute_local_activity(
        DELIVER_ACTIVITY,
        encode(argument),
        result_type=RawValue,
        start_to_close_timeout=compat.local_activity_timeout(),
        # Every retry waits on a timer, so that retries never keep a workflow task open.
        local_retry_threshold=timedelta(milliseconds=1),
        retry_policy=RetryPolicy(
            timedelta(milliseconds=100), maximum_interval=timedelta(seconds=10)
        ),
    )
    return outcome

"""Turning an ``ActivitySpec`` into the keyword arguments of ``workflow.start_activity``."""

from __future__ import annotations

from datetime import timedelta
from typing import TypedDict

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy

from temporal_threads.fanout.options import priority_of
from temporal_threads.fanout.retries import retry_policy
from temporal_threads.proto.fanout_pb2 import ActivitySpec, EarlierAttempts

_MERGE_TIMEOUT = timedelta(minutes=5)
_MERGE_ATTEMPTS = 10
_NO_TIMEOUT = timedelta(days=3650)
_PACED_HEARTBEAT_TIMEOUT = timedelta(seconds=10)


class StartOptions(TypedDict):
    """The keyword arguments of ``workflow.start_activity`` that an ``ActivitySpec`` decides."""

    start_to_close_timeout: timedelta | None
    schedule_to_close_timeout: timedelta | None
    schedule_to_start_timeout: timedelta | None
    heartbeat_timeout: timedelta | None
    task_queue: str | None
    retry_policy: RetryPolicy
    cancellation_type: workflow.ActivityCancellationType
    summary: str | None
    priority: Priority


def item_seconds(spec: ActivitySpec) -> float:
    """Give the longest that one attempt at one item may take."""
    return min(filter(None, (spec.start_to_close_seconds, spec.schedule_to_close_seconds)))


def first_attempt(spec: ActivitySpec) -> StartOptions:
    """Give the options for a loader, or for a single item that has all its attempts left."""
    return StartOptions(
        start_to_close_timeout=_timeout(spec.start_to_close_seconds),
        schedule_to_close_timeout=_timeout(spec.schedule_to_close_seconds),
        schedule_to_start_timeout=_timeout(spec.schedule_to_start_seconds),
        heartbeat_timeout=_timeout(spec.heartbeat_seconds),
        task_queue=spec.task_queue or None,
        retry_policy=retry_policy(spec.retry, attempts_used=0),
        cancellation_type=workflow.ActivityCancellationType(spec.cancellation_type),
        summary=spec.summary or None,
        priority=priority_of(spec),
    )


def merge(spec: ActivitySpec) -> StartOptions:
    """Give the options for an activity that combines subtotals, and so runs no item."""
    options = first_attempt(spec)
    options["start_to_close_timeout"] = max(_MERGE_TIMEOUT, timedelta(seconds=item_seconds(spec)))
    options["schedule_to_close_timeout"] = options["schedule_to_start_timeout"] = None
    # What ``combine`` raises is never retried, so only the deaths of workers use these up.
    options["retry_policy"] = RetryPolicy(maximum_attempts=_MERGE_ATTEMPTS)
    options["summary"] = "combining results"
    return options


def later_attempt(spec: ActivitySpec, earlier: EarlierAttempts) -> StartOptions:
    """Give the options for a single item that has used some of its attempts and its time."""
    options = first_attempt(spec)
    options["retry_policy"] = retry_policy(spec.retry, attempts_used=earlier.charged)
    if earlier.seconds < spec.schedule_to_close_seconds:
        left = spec.schedule_to_close_seconds - earlier.seconds
        options["schedule_to_close_timeout"] = timedelta(seconds=max(left, 0.001))
    return options


def whole_batch(spec: ActivitySpec, slice_seconds: float) -> StartOptions:
    """Give the options for a batch of several items, which starts items for ``slice_seconds``.

    The server does not retry a batch, because the workflow splits a failed one instead. The
    timeouts are longer, so that the last item to start still has its full timeout.
    """
    options = first_attempt(spec)
    options["retry_policy"] = RetryPolicy(maximum_attempts=1)
    for name in ("start_to_close_timeout", "schedule_to_close_timeout"):
        if (timeout := options[name]) is not None:
            # The extra second lets the batch report that its last item timed out.
            options[name] = timeout + timedelta(seconds=slice_seconds + 1)
    return options


def paced(options: StartOptions, *, alone: bool) -> tuple[StartOptions, float]:
    """Give options that let an activity wait for tokens, and the timeout that its worker enforces.

    A single item keeps its schedule-to-close timeout, as only the server sees all its attempts.
    """
    timeouts = options["start_to_close_timeout"], options["schedule_to_close_timeout"]
    options = options.copy()
    options["start_to_close_timeout"] = _NO_TIMEOUT
    options["heartbeat_timeout"] = options["heartbeat_timeout"] or _PACED_HEARTBEAT_TIMEOUT
    if not alone:
        options["schedule_to_close_timeout"] = None
    return options, min(filter(None, timeouts)).total_seconds()


def _timeout(seconds: float) -> timedelta | None:
    return timedelta(seconds=seconds) if seconds else None

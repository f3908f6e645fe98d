"""The retry policy of an item whose attempts are spread over several activities."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import NamedTuple

from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError, TimeoutError, TimeoutType

from temporal_threads.proto.fanout_pb2 import BatchRequest, RetrySpec

# Items that share their next batch wait for the longest of their delays, which is at most this many
# times their own. Delays below the shortest count as the same.
_DELAY_SPREAD = 1.1
_SHORTEST_DELAY_SECONDS = 0.01
# They are also charged the longest of their durations, which differ by at most this part of their
# schedule-to-close timeout.
_DURATION_SPREAD = 0.01
# The server's name for a start-to-close timeout among a policy's non-retryable types.
SERVER_TIMEOUT_TYPE = "TemporalTimeout:StartToClose"


class Retry(NamedTuple):
    """The next attempt at an item that has failed in a batch."""

    delay: float
    ran_seconds: float
    """How much of the item's schedule-to-close timeout the failed attempt took, if it has one."""
    group: tuple[object, ...]
    """A key that is the same for items that can share their next batch."""


def next_retry(request: BatchRequest, error: BaseException, seconds: float) -> Retry | None:
    """Decide as the server would what follows an attempt that raised ``error`` after ``seconds``.

    Gives None if the item has failed for good.
    """
    options, earlier = request.item_options, request.earlier
    delay = retry_delay(options.retry, earlier.charged, error)
    timed_out = isinstance(error, TimeoutError) and error.type == TimeoutType.START_TO_CLOSE
    if delay is None or (timed_out and SERVER_TIMEOUT_TYPE in options.retry.non_retryable_types):
        return None
    delay = max(delay, 0)
    step = math.ceil(math.log(max(delay / _SHORTEST_DELAY_SECONDS, 1), _DELAY_SPREAD))
    if not (total := options.schedule_to_close_seconds):
        return Retry(delay, 0, (step, 0))
    left, spread = total - earlier.seconds - seconds, total * _DURATION_SPREAD
    if delay >= left:
        return None
    if max(delay * _DELAY_SPREAD, _SHORTEST_DELAY_SECONDS) + spread >= left:
        # Waiting for a slower item could take the time that this one has left.
        return Retry(delay, seconds, ("exactly", delay, seconds))
    return Retry(delay, seconds, (step, int(seconds / spread)))


def retry_delay(retry: RetrySpec, earlier_attempts: int, error: BaseException) -> float | None:
    """Give the delay that the policy puts after ``error``, or None if it allows no retry."""
    if 0 < retry.attempts <= earlier_attempts + 1:
        return None
    if isinstance(error, ApplicationError):
        if error.non_retryable or error.type in retry.non_retryable_types:
            return None
        if error.next_retry_delay:
            return error.next_retry_delay.total_seconds()
    elif not isinstance(error, FailureError) and type(error).__name__ in retry.non_retryable_types:
        return None
    return backoff_seconds(retry, earlier_attempts) if earlier_attempts else retry.initial_seconds


def backoff_seconds(retry: RetrySpec, earlier_retries: int) -> float:
    """Give the delay before a retry that follows ``earlier_retries`` others."""
    try:
        delay = retry.initial_seconds * retry.coefficient**earlier_retries
    except OverflowError:
        return retry.maximum_seconds
    return min(delay, retry.maximum_seconds)


def retry_policy(retry: RetrySpec, attempts_used: int) -> RetryPolicy:
    """Give the policy for the attempts that are left, of which there is always at least one."""
    return RetryPolicy(
        initial_interval=timedelta(seconds=backoff_seconds(retry, attempts_used)),
        backoff_coefficient=retry.coefficient,
        maximum_interval=timedelta(seconds=retry.maximum_seconds),
        maximum_attempts=retry.attempts and max(retry.attempts - attempts_used, 1),
        non_retryable_error_types=list(retry.non_retryable_types),
    )

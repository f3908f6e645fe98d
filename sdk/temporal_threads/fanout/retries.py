"""The retry policy of an item whose attempts are spread over several activities."""

from __future__ import annotations

from datetime import timedelta

from temporalio.common import RetryPolicy

from temporal_threads.proto.fanout_pb2 import RetrySpec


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

"""The activity failures that end a fan-out, however many failed items it tolerates."""

from __future__ import annotations

from contextlib import suppress

from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import compat
from temporal_threads.errors import FanOutError, LimitError, LockLostError, ThreadsError
from temporal_threads.proto.fanout_pb2 import BatchResult, FanOutJob
from temporal_threads.runtime import wire
from temporal_threads.threads.failures import unpack


def raise_if_fatal(wrapper: ActivityError, subject: str | None) -> None:
    """Raise the error of the library's own with which the plugin failed an activity.

    Retrying or running other items would not help. ``subject`` names the item or page, for an
    activity that does not know its index and so could not put that in the message itself.
    """
    error = wrapper.cause
    if not isinstance(error, ApplicationError) or not error.non_retryable:
        return
    original = unpack(error)
    if isinstance(original, LimitError) and subject:
        raise LimitError(f"{subject}: {original.message}", limit=original.limit)
    if isinstance(original, FanOutError | LimitError | LockLostError):
        raise original


def raise_if_unregistered(wrapper: ActivityError, suffix: str = "") -> None:
    """Raise ``ThreadsError`` if the worker that took the activity does not know its type.

    ``suffix`` is what the user must write after the function's name to register it.
    """
    error, name = wrapper.cause, wrapper.activity_type
    if compat.says_unregistered(error):
        raise ThreadsError(
            f"{name}() is not registered on the worker that took it: add {name}{suffix} to the "
            "activities of every worker on its task queue",
            non_retryable=True,
        ) from error


def needs_newer_worker(job: FanOutJob) -> bool:
    """Whether an activity worker of the first release would get the job's items wrong."""
    return job.per_batch or job.combines or job.HasField("rate")


def paced_result(job: FanOutJob, result: RawValue) -> BatchResult:
    """Read what a paced ordinary activity returned. Raise if its worker has not paced it."""
    with suppress(ValueError):
        batch = wire.decode(result, BatchResult)
        if batch.version and batch.HasField("waited_seconds"):
            return batch
    raise FanOutError(
        f"the worker that took {job.work.activity}() has ignored rate=, because it has no "
        "ThreadsPlugin or an older temporal-threads: every worker on its task queue needs this one",
        non_retryable=True,
    )


def raise_if_worker_is_too_old(job: FanOutJob, batch: BatchResult) -> None:
    """Raise ``FanOutError`` if the worker has handed back a batch that it does not understand."""
    if needs_newer_worker(job) and not batch.version:
        raise FanOutError(
            f"the worker that took {job.work.activity}() has an older temporal-threads, without "
            "@per_batch, map_reduce() and rate=: upgrade every worker on its task queue",
            non_retryable=True,
        )

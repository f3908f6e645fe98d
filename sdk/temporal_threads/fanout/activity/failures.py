"""Describing, logging and serializing the errors that come up in a batch."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence

from temporalio import activity, exceptions
from temporalio.converter import PayloadConverter

from temporal_threads.errors import FanOutError, LimitError, LockLostError
from temporal_threads.fanout import values

# Formatting a traceback takes as long as running hundreds of quick items.
_TRACEBACKS_PER_BATCH = 3
_MAX_SUMMARY_LENGTH = 300


class FailureLog:
    """The log of one batch's errors: a traceback for the first few, and one line for all."""

    def __init__(self, *, every_traceback: bool) -> None:
        self._every_traceback = every_traceback
        self._counts: Counter[tuple[int, str]] = Counter()
        """The number of failed items, by log level and type of error."""
        self._has_split = False
        self._seen = {logging.DEBUG: 0, logging.WARNING: 0}

    def item_failed(self, index: int, error: BaseException) -> None:
        level = _level(error)
        self._counts[level, _type_name(error)] += 1
        self._seen[level] += 1
        if self._seen[level] <= _TRACEBACKS_PER_BATCH or self._every_traceback:
            activity.logger.log(level, "Item %d failed", index, exc_info=error)

    def call_raised(self, count: int, error: BaseException) -> None:
        """Log the first call that is split. The tracebacks are kept for the culprits."""
        if not self._has_split:
            self._has_split = True
            message = "A call with %d items failed, and is split: %s"
            activity.logger.log(_level(error), message, count, summarize(error))

    def close(self) -> None:
        """Log the numbers of failed items, if some of them have not been logged."""
        for level, seen in self._seen.items():
            counts = [f"{n} with {name}" for (at, name), n in self._counts.items() if at == level]
            if counts and seen > _TRACEBACKS_PER_BATCH and not self._every_traceback:
                activity.logger.log(level, "Items that failed in this batch: %s", ", ".join(counts))


def _level(error: BaseException) -> int:
    benign = getattr(error, "category", None) is exceptions.ApplicationErrorCategory.BENIGN
    return logging.DEBUG if benign else logging.WARNING


def _type_name(error: BaseException) -> str:
    given = error.type if isinstance(error, exceptions.ApplicationError) else None
    return given or type(error).__name__


def summarize(error: BaseException) -> str:
    """Give an error's type and the beginning of its message."""
    message = error.message if isinstance(error, exceptions.FailureError) else str(error)
    return f"{_type_name(error)}: {message}"[:_MAX_SUMMARY_LENGTH]


def looks_fatal(error: BaseException) -> bool:
    """Whether the fan-out would end if an activity failed with ``error``."""
    return isinstance(error, FanOutError | LimitError | LockLostError) and error.non_retryable


def timeout_error(heartbeat: Sequence[object] = ()) -> exceptions.TimeoutError:
    """Make the error that the server would give for an item that timed out while running alone."""
    return exceptions.TimeoutError(
        "activity StartToClose timeout",
        type=exceptions.TimeoutType.START_TO_CLOSE,
        last_heartbeat_details=[*heartbeat],
    )


def serialize_error(converter: PayloadConverter, error: BaseException, max_size: int) -> bytes:
    """Serialize ``error``, or the converter's refusal if it cannot write the error's details."""
    try:
        return values.serialize_failure(converter, error, max_size)
    except Exception as refusal:
        if activity.is_cancelled():
            raise
        # Its context would be ``error`` again, if this is called while that is being handled.
        refusal.__suppress_context__ = True
        return values.serialize_failure(converter, refusal, max_size)


def portable(converter: PayloadConverter, error: BaseException, max_size: int) -> BaseException:
    """Give an error that temporalio reports as it would ``error``, and that is safe to send.

    It fits in a payload, and it keeps its fields and its cause on the way out of a process pool.
    """
    return values.deserialize_failure(converter, serialize_error(converter, error, max_size))

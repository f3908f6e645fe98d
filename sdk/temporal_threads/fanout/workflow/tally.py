"""What each activity's end means for its items: done, to run again, failed, or the job's end."""

from __future__ import annotations

import bisect

from temporalio import exceptions, workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import compat
from temporal_threads.errors import ItemFailedError, LimitError, LockLostError, ThreadsError
from temporal_threads.fanout import values
from temporal_threads.fanout.report import LISTED_FAILURES
from temporal_threads.fanout.workflow.backlog import Backlog, Piece, observe
from temporal_threads.fanout.workflow.outbox import Outbox
from temporal_threads.proto.fanout_pb2 import Outcome, State
from temporal_threads.runtime import wire
from temporal_threads.threads.failures import unpack

# Counted as time, so that batches shrink until few of them end early for their failures.
_FAILURE_SECONDS = 0.02


class Tally:
    def __init__(self, state: State, backlog: Backlog, outbox: Outbox, sizes: values.Sizes) -> None:
        self._state = state
        self._job = state.job
        self._backlog = backlog
        self._outbox = outbox
        self._sizes = sizes
        self._converter = workflow.payload_converter()

    def completed(self, piece: Piece, result: RawValue) -> None:
        if self._job.batched:
            return self._batch_completed(piece, wire.decode(result, Outcome))
        self._state.succeeded += 1
        size = 0
        if self._job.keep_results:
            value = result.payload.SerializeToString(deterministic=True)
            if (size := len(value)) > self._sizes.value:
                what = f"the result of {self._job.work.activity}() for item {piece.first}"
                raise values.too_large(what, size, self._sizes.value)
            self._outbox.add([piece.first], [value])
        observe(self._state.speed, 1, 0, size)

    def _batch_completed(self, piece: Piece, outcome: Outcome) -> None:
        failures = values.unpack_indexed(outcome.failures)
        results = values.unpack(outcome.results)
        self._state.succeeded += outcome.ran - len(failures)
        if self._job.keep_results:
            ran = range(piece.first, piece.first + outcome.ran)
            self._outbox.add((index for index in ran if index not in failures), results)
        seconds = outcome.seconds + len(failures) * _FAILURE_SECONDS
        observe(self._state.speed, outcome.ran, seconds, values.weigh(results))
        self._backlog.add(piece.after(outcome.ran))
        for index, failure in failures.items():
            error = values.deserialize_failure(self._converter, failure)
            delay = self._retry_delay(error)
            if delay is None:
                self._give_up(index, error)
            else:
                item = piece.items[index - piece.first]
                self._backlog.add(Piece(index, [item], retry_at=workflow.time() + delay))

    def _retry_delay(self, error: BaseException) -> float | None:
        """What the server would decide after a first attempt."""
        retry = self._job.work.retry
        if retry.attempts == 1:
            return None
        if isinstance(error, ApplicationError):
            if error.non_retryable or error.type in retry.non_retryable_types:
                return None
            if error.next_retry_delay:
                return error.next_retry_delay.total_seconds()
        return retry.initial_seconds

    def failed(self, piece: Piece, wrapper: ActivityError) -> None:
        error = wrapper.cause or wrapper
        alone = len(piece.items) == 1
        raise_if_fatal(wrapper, f"item {piece.first}" if not self._job.batched else None)
        if alone:
            raise_if_unregistered(wrapper, ".activity" * self._job.batched)
        never_started = (
            isinstance(error, exceptions.TimeoutError)
            and error.type == exceptions.TimeoutType.SCHEDULE_TO_START
        )
        if alone or never_started:
            for offset in range(len(piece.items)):
                self._give_up(piece.first + offset, error)
        else:
            self._backlog.add(piece.split())

    def _give_up(self, index: int, error: BaseException) -> None:
        state, job = self._state, self._job
        state.failed += 1
        if job.HasField("tolerated_failures") and state.failed > job.tolerated_failures:
            message = f"{job.work.activity}() failed for item {index}: {str(error)[:300]}"
            if job.tolerated_failures:
                message += f" (that makes {state.failed}, and {job.tolerated_failures} may fail)"
            raise ItemFailedError(message, index=index, failed=state.failed) from error
        place = bisect.bisect(state.listed, index)
        if place < LISTED_FAILURES:
            state.listed.insert(place, index)
            del state.listed[LISTED_FAILURES:]
            failure = values.serialize_failure(self._converter, error, self._sizes.batch // 8)
            self._outbox.add([index], [failure], failed=True)


def raise_if_fatal(wrapper: ActivityError, subject: str | None) -> None:
    """Raise what the plugin refused an activity with: no other item would fare better."""
    error = wrapper.cause
    if not isinstance(error, ApplicationError) or not error.non_retryable:
        return
    ours = unpack(error)
    if isinstance(ours, LimitError) and subject:
        raise LimitError(f"{subject}: {ours.message}", limit=ours.limit)
    if isinstance(ours, LimitError | LockLostError):
        raise ours


def raise_if_unregistered(wrapper: ActivityError, suffix: str = "") -> None:
    error, name = wrapper.cause, wrapper.activity_type
    if compat.says_unregistered(error):
        raise ThreadsError(
            f"{name}() is not registered on the worker that took it: add {name}{suffix} to the "
            "activities of every worker on its task queue",
            non_retryable=True,
        ) from error

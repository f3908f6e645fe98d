"""Deciding what the end of a work activity means for each of its items."""

from __future__ import annotations

import asyncio
import bisect

from temporalio import exceptions, workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError

from temporal_threads.errors import ItemFailedError
from temporal_threads.fanout import values
from temporal_threads.fanout.report import LISTED_FAILURES
from temporal_threads.fanout.sizes import PayloadSizes, packed_size, too_large
from temporal_threads.fanout.values import payload_bytes
from temporal_threads.fanout.workflow.backlog import ItemRange
from temporal_threads.fanout.workflow.batching import record_speed
from temporal_threads.fanout.workflow.fatal_errors import raise_if_fatal, raise_if_unregistered
from temporal_threads.fanout.workflow.observer import FanOutObserver
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.proto.fanout_pb2 import BatchResult, FanOutState
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run

# Each failure counts as this much running time. A batch stops early once it has many failures, and
# this makes batches shrink until few of them do.
_FAILURE_SECONDS = 0.02


class ItemOutcomes:
    """The part of the workflow that counts each item as succeeded or failed, or has it run again.

    Results and listed failures go to the outbox, and items that must run again go to
    ``Reruns``. It owns the state's ``succeeded``, ``failed`` and ``listed``.
    """

    def __init__(
        self,
        run: Run,
        state: FanOutState,
        reruns: Reruns,
        outbox: ResultOutbox,
        sizes: PayloadSizes,
    ) -> None:
        self._run = run
        self._state = state
        self._job = state.job
        self._reruns = reruns
        self._outbox = outbox
        self._sizes = sizes
        self._converter = workflow.payload_converter()

    def record(self, span: ItemRange, activity: asyncio.Future[RawValue]) -> None:
        """Handle the end of the activity that ran ``span``. Raises if that ends the fan-out."""
        state = self._state
        succeeded, failed = state.succeeded, state.failed
        try:
            result = activity.result()
        except ActivityError as error:
            self._activity_failed(span, error)
        else:
            if self._job.batched:
                self._batch_completed(span, wire.decode(result, BatchResult))
            else:
                self._ordinary_activity_completed(span.first, result)
        finally:
            self._run.part(FanOutObserver).items_ended(
                self._job.work.activity, state.succeeded - succeeded, state.failed - failed
            )

    def _ordinary_activity_completed(self, index: int, result: RawValue) -> None:
        self._state.succeeded += 1
        size = 0
        if self._job.keep_results:
            value = payload_bytes(result.payload)
            if (size := len(value)) > self._sizes.value:
                what = f"the result of {self._job.work.activity}() for item {index}"
                raise too_large(what, size, self._sizes.value)
            self._outbox.add([index], [value])
        record_speed(self._state.speed, 1, 0, size)

    def _batch_completed(self, span: ItemRange, batch: BatchResult) -> None:
        if batch.dead_attempt and self._reruns.retry_reported_death(span, batch):
            return
        failures = values.unpack_indexed(batch.failures)
        results = values.unpack(batch.results)
        self._state.succeeded += batch.ran - len(failures)
        if self._job.keep_results:
            ran = range(span.first, span.first + batch.ran)
            self._outbox.add((index for index in ran if index not in failures), results)
        seconds = batch.seconds + len(failures) * _FAILURE_SECONDS
        record_speed(self._state.speed, batch.ran, seconds, packed_size(results))
        self._reruns.add_unfinished(span, batch)
        checkpoints = values.unpack_indexed(batch.checkpoints)
        durations = dict(zip(failures, batch.failure_seconds, strict=False))
        for index, failure in failures.items():
            error = values.deserialize_failure(self._converter, failure)
            checkpoint, seconds = checkpoints.get(index, b""), durations.get(index, 0)
            if not self._reruns.retry_failed(span, index, error, checkpoint, seconds):
                self._give_up(index, error)

    def _activity_failed(self, span: ItemRange, wrapper: ActivityError) -> None:
        error = wrapper.cause or wrapper
        alone = len(span.items) == 1
        raise_if_fatal(wrapper, f"item {span.first}" if not self._job.batched else None)
        if alone:
            raise_if_unregistered(wrapper, ".activity" if self._job.batched else "")
        never_started = (
            isinstance(error, exceptions.TimeoutError)
            and error.type == exceptions.TimeoutType.SCHEDULE_TO_START
        )
        if alone and self._reruns.retry_if_died(span, wrapper):
            return
        if alone or never_started:
            # The server has already retried a single item, and it never retries an activity that
            # timed out before it started.
            for offset in range(len(span.items)):
                self._give_up(span.first + offset, error)
        else:
            # Nothing tells which item is to blame, so they all run again in smaller batches.
            self._reruns.split(span, error)

    def _give_up(self, index: int, error: BaseException) -> None:
        """Count an item as finally failed. Raises ``ItemFailedError`` if that is one too many."""
        state, job = self._state, self._job
        state.failed += 1
        if job.HasField("tolerated_failures") and state.failed > job.tolerated_failures:
            message = f"{job.work.activity}() failed for item {index}: {str(error)[:300]}"
            if job.tolerated_failures:
                message += f" (that makes {state.failed}, and {job.tolerated_failures} may fail)"
            raise ItemFailedError(message, index=index, failed=state.failed) from error
        # The report lists only the failures with the lowest indexes, so no others are sent.
        position = bisect.bisect(state.listed, index)
        if position < LISTED_FAILURES:
            state.listed.insert(position, index)
            del state.listed[LISTED_FAILURES:]
            failure = values.serialize_failure(self._converter, error, self._sizes.batch // 8)
            self._outbox.add([index], [failure], failed=True)

"""Deciding what the end of a work activity, or of an item's thread, means for its items."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import exceptions, workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, RetryState

from temporal_threads.fanout import values
from temporal_threads.fanout.names import TIMEOUT_ERROR_TYPE
from temporal_threads.fanout.sizes import PayloadSizes, packed_size, too_large
from temporal_threads.fanout.values import payload_bytes
from temporal_threads.fanout.workflow.backlog import ItemRange
from temporal_threads.fanout.workflow.batching import record_speed
from temporal_threads.fanout.workflow.fatal_errors import (
    paced_result,
    raise_if_fatal,
    raise_if_unregistered,
    raise_if_worker_is_too_old,
)
from temporal_threads.fanout.workflow.item_traffic import too_many_calls
from temporal_threads.fanout.workflow.observer import FanOutObserver
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.fanout.workflow.tally import Tally
from temporal_threads.proto.fanout_pb2 import BatchResult, FanOutState
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.ancestor_client import is_refused_call
from temporal_threads.threads.failures import pack

# A batch stops early once its failures fill its result, or in the first release after 32 of them.
# Counting each as this much running time makes batches shrink until few of them do.
_FAILURE_SECONDS = 0.004
_FIRST_RELEASE_FAILURE_SECONDS = 0.02


class ItemOutcomes:
    """The part of the workflow that passes each ended item to the ``Tally``, or to ``Reruns``.

    Its methods raise if an outcome ends the fan-out.
    """

    def __init__(
        self, run: Run, state: FanOutState, reruns: Reruns, tally: Tally, sizes: PayloadSizes
    ) -> None:
        self._run = run
        self._state = state
        self._job = state.job
        self._reruns = reruns
        self._tally = tally
        self._sizes = sizes
        self._converter = workflow.payload_converter()
        self.stopping = False
        """Whether the fan-out has cancelled its items. One that is cut short has not failed."""

    def activity_ended(
        self, span: ItemRange, activity: asyncio.Future[RawValue]
    ) -> BatchResult | None:
        """Handle the end of the activity that ran ``span``, and give its ``BatchResult`` if any."""
        batch = None
        with self._counting():
            try:
                result = activity.result()
            except ActivityError as error:
                self._activity_failed(span, error)
            else:
                if self._job.batched:
                    self._batch_completed(span, batch := wire.decode(result, BatchResult))
                elif self._job.HasField("rate"):
                    self._batch_completed(span, batch := paced_result(self._job, result))
                else:
                    self._item_succeeded(span.first, result)
        return batch

    def thread_ended(self, span: ItemRange, outcome: RawValue | BaseException) -> None:
        """Handle the result or the error of the thread that ran the one item of ``span``."""
        with self._counting():
            if isinstance(outcome, RawValue):
                self._item_succeeded(span.first, outcome)
            elif isinstance(outcome, exceptions.CancelledError | exceptions.TerminatedError):
                # An operator who ends an item does not want it started again.
                if not self.stopping:
                    self._give_up(span, outcome)
            elif is_refused_call(outcome):
                # The calls of the later items would be refused too, and each refusal takes room.
                raise too_many_calls(self._job, outcome)
            elif self._is_rejected_duplicate(span, outcome) or not self._reruns.retry_failed(
                span, span.first, outcome
            ):
                self._give_up(span, pack(outcome))

    def _is_rejected_duplicate(self, span: ItemRange, error: BaseException) -> bool:
        """Whether the item's ID has been used before. A retry would take that run for its own."""
        return (
            isinstance(error, exceptions.WorkflowAlreadyStartedError)
            and error.workflow_type == self._job.work.activity
            and self._job.threads.id_reuse_policy == WorkflowIDReusePolicy.REJECT_DUPLICATE
            and not span.earlier.count
        )

    @contextmanager
    def _counting(self) -> Iterator[None]:
        state = self._state
        succeeded, failed = state.succeeded, state.failed
        try:
            yield
        finally:
            self._run.part(FanOutObserver).items_ended(
                self._job.work.activity, state.succeeded - succeeded, state.failed - failed
            )
        self._tally.raise_if_too_many()

    def _item_succeeded(self, index: int, result: RawValue) -> None:
        value = payload_bytes(result.payload) if self._job.keep_results else b""
        if len(value) > self._sizes.value:
            what = f"the result of {self._job.work.activity}() for item {index}"
            raise too_large(what, len(value), self._sizes.value)
        self._tally.add_successes(1, [index], [value])
        record_speed(self._state.speed, 1, 0, len(value))

    def _batch_completed(self, span: ItemRange, batch: BatchResult) -> None:
        if batch.dead_attempt and self._reruns.retry_reported_death(span, batch):
            return
        raise_if_worker_is_too_old(self._job, batch)
        if batch.handed_back_attempt:
            return self._reruns.put_back(span, batch)
        failures, results = values.unpack_indexed(batch.failures), values.unpack(batch.results)
        failed = {*failures, *(index for group in batch.retries for index in group.indexes)}
        succeeded = (index for index in span.indexes[: batch.ran] if index not in failed)
        self._tally.add_successes(batch.ran - len(failed), succeeded, results)
        penalty = _FAILURE_SECONDS if batch.version else _FIRST_RELEASE_FAILURE_SECONDS
        seconds = batch.seconds + len(failures) * penalty
        record_speed(self._state.speed, batch.ran, seconds, packed_size(results))
        self._reruns.add_unfinished(span, batch)
        if batch.version:
            self._reruns.add_retries(span, batch)
            for index, failure in failures.items():
                self._tally.add_failure(index, span.item(index), failure)
        else:
            self._retry_or_give_up(span, batch, failures)

    def _retry_or_give_up(
        self, span: ItemRange, batch: BatchResult, failures: dict[int, bytes]
    ) -> None:
        """Decide on each failure of a batch that has followed the first release's rules."""
        checkpoints = values.unpack_indexed(batch.checkpoints)
        durations = dict(zip(failures, batch.failure_seconds, strict=False))
        for index, failure in failures.items():
            error = values.deserialize_failure(self._converter, failure)
            checkpoint, seconds = checkpoints.get(index, b""), durations.get(index, 0)
            if not self._reruns.retry_failed(span, index, error, checkpoint, seconds):
                self._tally.add_failure(index, span.item(index), error)
                if not self._job.version:
                    # Going on could ask a gate, where the first release had already stopped.
                    self._tally.raise_if_too_many()

    def _activity_failed(self, span: ItemRange, wrapper: ActivityError) -> None:
        error = wrapper.cause or wrapper
        if isinstance(error, exceptions.ApplicationError) and error.type == TIMEOUT_ERROR_TYPE:
            error = error.cause or error
        if self.stopping and (
            isinstance(error, exceptions.CancelledError)
            or wrapper.retry_state == RetryState.CANCEL_REQUESTED
        ):
            return
        alone = len(span.items) == 1 and not span.was_cut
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
            self._give_up(span, error)
        else:
            # Nothing tells which item is to blame, so they all run again in smaller batches.
            self._reruns.split(span, error)

    def _give_up(self, span: ItemRange, error: BaseException) -> None:
        for index, item in zip(span.indexes, span.items, strict=True):
            self._tally.add_failure(index, item, error)

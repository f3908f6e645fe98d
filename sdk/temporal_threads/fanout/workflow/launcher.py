"""Starting the activity or the thread that runs some items."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from temporalio.common import RawValue

from temporal_threads.fanout import token_life, values
from temporal_threads.fanout.workflow import start_options
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.backlog import ItemRange
from temporal_threads.fanout.workflow.batching import SLICE_SECONDS
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.children import RunningChildren
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.fatal_errors import needs_newer_worker
from temporal_threads.fanout.workflow.headers import RoleHeaders
from temporal_threads.fanout.workflow.outcomes import ItemOutcomes
from temporal_threads.fanout.workflow.pace import Pace
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.thread_items import ThreadItems
from temporal_threads.proto.fanout_pb2 import ActivitySpec, BatchRequest, FanOutState, Pacing
from temporal_threads.runtime import wire


class ItemLauncher:
    """The part of the workflow that starts what the dispatcher has chosen, and reports its end."""

    def __init__(
        self,
        state: FanOutState,
        *,
        events: EventQueue,
        activities: RunningActivities,
        children: RunningChildren,
        reservations: ResultReservations,
        reruns: Reruns,
        outcomes: ItemOutcomes,
        pace: Pace,
        headers: RoleHeaders,
        bounds: RunBounds,
    ) -> None:
        self._state = state
        job = self._job = state.job
        self._activities = activities
        self._children = children
        self._reservations = reservations
        self._reruns = reruns
        self._outcomes = outcomes
        self._pace = pace
        self._headers = headers
        self._bounds = bounds
        self._threads = ThreadItems(state, events, children) if job.HasField("threads") else None
        self._spans: dict[str, ItemRange] = {}
        self._shared_args = [*map(values.raw, values.unpack(job.work.args))]
        self._slice_seconds = SLICE_SECONDS
        if job.HasField("rate"):
            self._slice_seconds = token_life.SLICE_SECONDS
        elif job.batched and (job.batch_size or job.per_batch):
            self._slice_seconds = max(SLICE_SECONDS, start_options.item_seconds(job.work))
        self._first_attempt = start_options.first_attempt(job.work)
        self._whole_batch = start_options.whole_batch(job.work, self._slice_seconds)
        self._item_options = ActivitySpec(
            schedule_to_close_seconds=job.work.schedule_to_close_seconds, retry=job.work.retry
        )

    @property
    def any_started(self) -> bool:
        """Whether this run has ever started an activity or a thread."""
        return self._activities.any_started or self._children.any_started

    def items_of(self, activity_id: str) -> ItemRange | None:
        """Give the items of an activity, unless its end has been handled."""
        return self._spans.get(activity_id)

    def start(self, span: ItemRange, on_end: Callable[[], None]) -> None:
        """Start ``span``. The coordinator's loop calls ``on_end``, then handles the outcome."""

        def thread_ended(outcome: RawValue | BaseException) -> None:
            on_end()
            self._outcomes.thread_ended(span, outcome)

        def activity_ended(activity: asyncio.Future[RawValue]) -> None:
            on_end()
            del self._spans[activity_id]
            batch = self._outcomes.activity_ended(span, activity)
            self._pace.ended(activity_id, batch)

        job = self._job
        if self._threads is not None:
            self._pace.started("", 1)
            return self._threads.start(span, self._reservations.allowance, thread_ended)
        options, header = self._options(span), ExitStack()
        with header:
            if job.HasField("rate"):
                options, timeout = start_options.paced(options, alone=len(span.items) == 1)
                pacing = self._pacing(span, timeout)
                header.enter_context(self._headers.pacing(job.work.activity, pacing))
            activity_id = self._activities.start(
                job.work.activity, self._arguments(span), options, activity_ended
            )
        self._spans[activity_id] = span
        self._pace.started(activity_id, len(span.items))
        if job.keep_results or job.combines:
            self._reservations.open(activity_id)

    def _pacing(self, span: ItemRange, timeout: float) -> Pacing:
        job = self._job
        pacing = Pacing(
            rate=job.rate, tokens=len(span.items), timeout_seconds=timeout, per_batch=job.per_batch
        )
        if not job.batched:
            pacing.item.retry.CopyFrom(job.work.retry)
            pacing.item.heartbeat_seconds = job.work.heartbeat_seconds
            pacing.earlier_attempts = span.earlier.count
        return pacing

    def _options(self, span: ItemRange) -> start_options.StartOptions:
        if len(span.items) > 1:
            return self._whole_batch
        if span.retry_at or span.earlier.charged:
            return start_options.later_attempt(self._job.work, span.earlier)
        return self._first_attempt

    def _arguments(self, span: ItemRange) -> list[RawValue]:
        job, sizes, alone = self._job, self._bounds.sizes, len(span.items) == 1
        if not job.batched:
            return [values.raw(span.items[0]), *self._shared_args]
        request = BatchRequest(
            first=span.first,
            args=job.work.args,
            alone=alone,
            item_seconds=start_options.item_seconds(job.work),
            slice_seconds=self._slice_seconds,
            outcome_bytes=sizes.batch,
            value_bytes=sizes.total if job.combines else sizes.value * job.keep_results,
            first_run_id=self._state.lineage.first_run_id,
            item_options=self._item_options,
            earlier=span.earlier if span.earlier.count else None,
            report_death=alone and self._reruns.wants_deaths_reported,
            failure_bytes=self._bounds.failure_bytes(len(span.items)) if job.version else 0,
            version=job.version,
            combines=job.combines,
            paced=job.HasField("rate"),
        )
        if needs_newer_worker(job) or (span.earlier.charged and not alone):
            request.newer_items = span.packed()
        else:
            request.items = span.packed()
        return [wire.encode(request)]

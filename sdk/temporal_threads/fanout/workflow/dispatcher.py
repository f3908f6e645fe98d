"""Taking items from the backlog, and starting the activities that process them."""

from __future__ import annotations

import asyncio
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.fanout import values
from temporal_threads.fanout.workflow import start_options
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.fanout.workflow.batching import SLICE_SECONDS, batch_size
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.outcomes import ItemOutcomes
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.warm_up import WarmUp
from temporal_threads.proto.fanout_pb2 import ActivitySpec, BatchRequest, FanOutState
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run

# No work starts while the caller is more than this many deliveries behind.
_MAX_PENDING_DELIVERIES = 4


class BatchDispatcher:
    """The part of the workflow that decides which items start when, and how many run together.

    A *slot* is room for one work activity. There are ``bounds.concurrency`` slots, or fewer during
    the warm-up, while results are large, while the caller is behind with collecting them, and
    while items are suspected of killing a worker.
    """

    def __init__(
        self,
        run: Run,
        state: FanOutState,
        *,
        bounds: RunBounds,
        events: EventQueue,
        activities: RunningActivities,
        reservations: ResultReservations,
        backlog: Backlog,
        outbox: ResultOutbox,
    ) -> None:
        self._run = run
        self._state = state
        job = self._job = state.job
        self._bounds = bounds
        self._events = events
        self._activities = activities
        self._reservations = reservations
        self._backlog = backlog
        self._outbox = outbox
        self._reruns = Reruns(job, backlog, bounds.sizes)
        self._outcomes = ItemOutcomes(run, state, self._reruns, outbox, bounds.sizes)
        self._warm_up = WarmUp(run, state, events, lambda: self.running)

        self._shared_args = [*map(values.raw, values.unpack(job.work.args))]
        self._slice_seconds = SLICE_SECONDS
        if job.batch_size:
            self._slice_seconds = max(SLICE_SECONDS, start_options.item_seconds(job.work))
        self._first_attempt = start_options.first_attempt(job.work)
        self._whole_batch = start_options.whole_batch(job.work, self._slice_seconds)
        self._item_options = ActivitySpec(
            schedule_to_close_seconds=job.work.schedule_to_close_seconds, retry=job.work.retry
        )

        self.running = 0
        """The number of work activities whose end has not been handled yet."""
        self._running_items = self._running_size = 0
        self._crowds: dict[int, int] = {}
        """The ``crowd`` of each running item that has one, by the item's index."""
        self.peak_running_size = 0
        """The most bytes of items that have been running at once in this run."""
        # The length of the history identifies the current workflow task.
        self._task_history_length = self._starts_in_task = 0

    def begin_warm_up(self) -> None:
        """Hold back all but a few items, if the job needs measuring. Only the first run does."""
        self._warm_up.begin_if_useful(self._bounds.concurrency)

    def fill_slots(self, winding_down: bool) -> None:
        """Start activities for as many items as may start now, with due retries first.

        A run that is ``winding_down`` starts items only until the rest can be carried over.
        """
        backlog, bounds, now = self._backlog, self._bounds, workflow.time()
        self._warm_up.end_if_complete()
        if (length := self._run.info.get_current_history_length()) != self._task_history_length:
            self._task_history_length, self._starts_in_task = length, 0
        while (free := self._free_slots()) > 0 and not (winding_down and bounds.can_carry(backlog)):
            if self._starts_in_task == self._run.settings.tuning.fan_out_starts_per_task:
                # Go on in the next workflow task, which the timer brings about.
                return self._events.wake_by(now)
            if backlog.is_crowded_out(now, self.running):
                return
            span = backlog.take_retry(now)
            # New items are held back while retries fill half the window, as they may fail too.
            if span is None and backlog.retry_count < bounds.window_items / 2:
                span = backlog.take(self._batch_size(free), bounds.sizes.batch)
            if span is None:
                if backlog.retry_count:
                    self._events.wake_by(backlog.next_retry_at)
                return
            self._start(span)
            self._starts_in_task += 1

    def needs_items(self) -> bool:
        """Whether the window has room, and the ready items would fill the slots at most twice."""
        backlog, bounds = self._backlog, self._bounds
        ready = backlog.item_count - backlog.retry_count
        return (
            backlog.item_count + self._running_items <= bounds.window_items
            and backlog.size + self._running_size <= bounds.window_bytes
            and ready <= 2 * bounds.concurrency * self._batch_size(1)
        )

    def _free_slots(self) -> int:
        outbox, window_bytes = self._outbox, self._bounds.window_bytes
        if outbox.size > window_bytes or outbox.deliveries_needed > _MAX_PENDING_DELIVERIES:
            return 0
        slots, speed = min([self._bounds.concurrency, *self._crowds.values()]), self._state.speed
        if speed.result_bytes:
            # Every running activity will add its results to the history, so run only as many as
            # keep the expected results within the window.
            items_each = max(self._running_items / max(self.running, 1), 1)
            bytes_each = items_each * speed.result_bytes / speed.items
            slots = min(slots, max(int(window_bytes / bytes_each), 1))
        return self._warm_up.cap(slots - self.running)

    def _batch_size(self, free_slots: int) -> int:
        if self._reruns.singly:
            return 1
        if not self._job.batched or self._job.batch_size:
            return self._job.batch_size or 1
        if self._warm_up.active:
            return 1
        waiting = self._backlog.item_count
        return batch_size(self._state.speed, waiting, free_slots, self._bounds.sizes.batch)

    def _start(self, span: ItemRange) -> None:
        if len(span.items) > 1:
            options = self._whole_batch
        elif span.retry_at:
            options = start_options.later_attempt(self._job.work, span.earlier)
        else:
            options = self._first_attempt
        activity_id = self._activities.start(
            self._job.work.activity, self._arguments(span), options, partial(self._on_end, span)
        )
        if self._job.keep_results:
            self._reservations.open(activity_id)
        self._count_running(span, 1)
        if span.earlier.crowd:
            self._crowds[span.first] = span.earlier.crowd
        self._reruns.note_running(self.running)
        self.peak_running_size = max(self.peak_running_size, self._running_size)
        self._warm_up.activity_started()

    def _arguments(self, span: ItemRange) -> list[RawValue]:
        job, sizes = self._job, self._bounds.sizes
        if not job.batched:
            return [values.raw(span.items[0]), *self._shared_args]
        request = BatchRequest(
            first=span.first,
            items=values.pack(span.items),
            args=job.work.args,
            alone=len(span.items) == 1,
            item_seconds=start_options.item_seconds(job.work),
            slice_seconds=self._slice_seconds,
            outcome_bytes=sizes.batch,
            value_bytes=sizes.value if job.keep_results else 0,
            first_run_id=self._run.info.first_execution_run_id,
            item_options=self._item_options,
            earlier=span.earlier if span.earlier.count else None,
            report_death=len(span.items) == 1 and self._reruns.wants_deaths_reported,
        )
        return [wire.encode(request)]

    def _on_end(self, span: ItemRange, activity: asyncio.Future[RawValue]) -> None:
        self._count_running(span, -1)
        self._crowds.pop(span.first, None)
        self._outcomes.record(span, activity)

    def _count_running(self, span: ItemRange, sign: int) -> None:
        self.running += sign
        self._running_items += sign * len(span.items)
        self._running_size += sign * span.size

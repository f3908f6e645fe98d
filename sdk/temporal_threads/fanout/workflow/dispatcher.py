"""Deciding which items of the backlog start when."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from temporalio import workflow

from temporal_threads.fanout.names import GIVE_BACK_SIGNAL
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.fanout.workflow.batching import MAX_BATCH, batch_size, rows_per_call
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.launcher import ItemLauncher
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.pace import Pace
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.fanout.workflow.warm_up import WarmUp
from temporal_threads.proto.fanout_pb2 import FanOutState, ItemsGivenBack
from temporal_threads.runtime.run import Run

# No work starts while the caller is more than this many deliveries behind.
_MAX_PENDING_DELIVERIES = 4


class BatchDispatcher:
    """The part of the workflow that decides which items start when, and how many run together.

    A *slot* is room for one work activity, or for one item's thread. There are
    ``bounds.concurrency`` slots, or fewer during the warm-up, while results are large, while they
    pile up, and while items are suspected of killing a worker. Former leaders may use some.

    ``unhandled_bytes`` gives the size of the subtotals and the dead letters that are waiting.
    """

    def __init__(
        self,
        run: Run,
        state: FanOutState,
        *,
        bounds: RunBounds,
        events: EventQueue,
        launcher: ItemLauncher,
        pace: Pace,
        reruns: Reruns,
        backlog: Backlog,
        outbox: ResultOutbox,
        unhandled_bytes: Callable[[], int],
    ) -> None:
        self._run = run
        self._state = state
        self._job = state.job
        self._bounds = bounds
        self._events = events
        self._launcher = launcher
        self._pace = pace
        self._reruns = reruns
        self._backlog = backlog
        self._outbox = outbox
        self._unhandled_bytes = unhandled_bytes
        self._warm_up = WarmUp(run, state, events, lambda: self.running)

        self.running = 0
        """The number of this run's activities or threads whose end has not been handled yet."""
        self._running_items = self._running_size = 0
        self._crowds: dict[int, int] = {}
        """The ``crowd`` of each running item that has one, by the item's index."""
        self.peak_running_size = 0
        """The most bytes of items that have been running at once in this run."""
        # The length of the history identifies the current workflow task.
        self._task_history_length = self._starts_in_task = 0

    @property
    def any_started(self) -> bool:
        return self._launcher.any_started

    @property
    def slots_in_use(self) -> int:
        return self.running + self._state.lineage.running_elsewhere

    @property
    def runs_suspect_apart(self) -> bool:
        """Whether an item is running that may have no other beside it, as a death would cost it."""
        return 1 in self._crowds.values()

    def listen(self) -> None:
        """Start to take back the items that batches give back."""
        GIVE_BACK_SIGNAL.listen(lambda given: self._events.post(partial(self._take_back, given)))

    def begin_warm_up(self) -> None:
        """Hold back all but a few items, if the job needs measuring. Only the first run does."""
        self._warm_up.begin_if_useful(self._bounds.concurrency)

    def fill_slots(self, winding_down: bool, caller_is_busy: bool) -> None:
        """Start as many items as may start now, with due retries first."""
        backlog, now = self._backlog, workflow.time()
        self._warm_up.end_if_complete()
        if winding_down or self._state.paused:
            self._pace.give_up_tokens()
        if (length := self._run.info.get_current_history_length()) != self._task_history_length:
            self._task_history_length, self._starts_in_task = length, 0
        while (free := self._free_slots()) > 0 and not self._is_held(winding_down, caller_is_busy):
            if self._starts_in_task == self._run.settings.tuning.fan_out_starts_per_task:
                # Go on in the next workflow task, which the timer brings about.
                return self._events.wake_by(now)
            if backlog.is_crowded_out(now, self.slots_in_use):
                return
            if not self._pace.admits(free, self._count_due):
                if backlog.retry_count and backlog.next_retry_at > now:
                    self._events.wake_by(backlog.next_retry_at)
                return
            count = self._pace.cap(self._batch_size(free))
            span = backlog.take_retry(now, count)
            if span is None and not self._retries_fill_half_the_window():
                span = backlog.take(count, self._batch_bytes())
            if span is None:
                if backlog.retry_count:
                    self._events.wake_by(backlog.next_retry_at)
                return
            self._start(span)
            self._starts_in_task += 1

    def needs_items(self) -> bool:
        """Whether the window has room, and the ready items would fill the slots at most twice."""
        backlog, bounds, state = self._backlog, self._bounds, self._state
        if state.paused or state.lineage.items_in_transit:
            return False
        ready, held = backlog.item_count - backlog.retry_count, backlog.item_count
        held += self._running_items
        has_room = held <= bounds.window_items
        if self._job.version and not self._job.streams:
            # A run that can hand over need not keep room for an activity for each of its items.
            has_room = (
                ready + backlog.retry_ranges + self.running <= bounds.window_items
                and held <= bounds.batched_items
            )
        return (
            has_room
            and backlog.size + self._running_size <= bounds.window_bytes
            and ready <= 2 * bounds.concurrency * self._pace.cap(self._batch_size(1))
        )

    def _is_held(self, winding_down: bool, caller_is_busy: bool) -> bool:
        """Whether nothing may start, however many slots are free."""
        job, bounds, outbox = self._job, self._bounds, self._outbox
        # A job of the first release cannot hand over, so it runs the items that it cannot carry.
        if winding_down and (job.version or bounds.can_carry(self._backlog.size)):
            return True
        return (
            self._state.paused
            or outbox.size + self._unhandled_bytes() > bounds.window_bytes
            or outbox.deliveries_needed > _MAX_PENDING_DELIVERIES
            or (job.streams and caller_is_busy and len(outbox) >= bounds.concurrency)
        )

    def _count_due(self) -> int:
        """Give how many items could start now, if there were slots for all."""
        backlog = self._backlog
        ready = backlog.item_count - backlog.retry_count
        due = backlog.count_due_retries(workflow.time())
        return due if self._retries_fill_half_the_window() else due + ready

    def _retries_fill_half_the_window(self) -> bool:
        """New items are then held back, as they may fail too."""
        backlog, half = self._backlog, self._bounds.window_items / 2
        return backlog.retry_ranges >= half or (
            backlog.retry_count >= half and not self._bounds.can_carry(2 * backlog.retry_size)
        )

    def _free_slots(self) -> int:
        slots, speed = min([self._bounds.concurrency, *self._crowds.values()]), self._state.speed
        if speed.result_bytes:
            # Every running activity will add its results to the history, so run only as many as
            # keep the expected results within the window.
            items_each = max(self._running_items / max(self.running, 1), 1)
            bytes_each = items_each * speed.result_bytes / speed.items
            slots = min(slots, max(int(self._bounds.window_bytes / bytes_each), 1))
        return self._warm_up.cap(slots - self.slots_in_use)

    def _batch_size(self, free_slots: int) -> int:
        job, speed, outcome_bytes = self._job, self._state.speed, self._bounds.sizes.batch
        if self._reruns.singly:
            return 1
        if not job.batched or job.batch_size:
            return job.batch_size or 1
        if self._warm_up.active:
            return 1
        if job.per_batch:
            return rows_per_call(speed, outcome_bytes) if job.keep_results else MAX_BATCH
        return batch_size(speed, self._backlog.item_count, free_slots, outcome_bytes)

    def _batch_bytes(self) -> int:
        sizes = self._bounds.sizes
        return sizes.value if self._job.per_batch and self._job.batch_size else sizes.batch

    def _start(self, span: ItemRange) -> None:
        self._launcher.start(span, partial(self._on_end, span))
        self._count_running(span, 1)
        if span.earlier.crowd:
            self._crowds[span.first] = span.earlier.crowd
        self._reruns.note_running(self.slots_in_use)
        self.peak_running_size = max(self.peak_running_size, self._running_size)
        self._warm_up.activity_started()

    def _take_back(self, given: ItemsGivenBack) -> None:
        span = self._launcher.items_of(given.activity_id)
        if span is not None and 0 < given.kept < len(span.items):
            self._count_running(span, -1)
            self._backlog.add(span.cut(given.kept))
            self._count_running(span, 1)

    def _on_end(self, span: ItemRange) -> None:
        self._count_running(span, -1)
        self._crowds.pop(span.first, None)

    def _count_running(self, span: ItemRange, sign: int) -> None:
        self.running += sign
        self._running_items += sign * len(span.items)
        self._running_size += sign * span.size

"""The workflow that runs one fan-out, as a child thread of its caller.

It keeps a window of items, runs them, and continues as new before its history grows long. All its
decisions are made in one loop, so a pause or a cancel of the thread stops all of it.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior
from temporalio.exceptions import ActivityError, FailureError

from temporal_threads.errors import ThreadsError
from temporal_threads.fanout import options, values
from temporal_threads.fanout.claims import Claims, overflow
from temporal_threads.fanout.names import WORKFLOW_TYPE
from temporal_threads.fanout.observer import FanOutObserver
from temporal_threads.fanout.progress import PROGRESS_QUERY
from temporal_threads.fanout.workflow.backlog import Backlog, Piece, batch_size, observe
from temporal_threads.fanout.workflow.headers import KeepHeaders, RoleHeaders
from temporal_threads.fanout.workflow.outbox import DELIVERY, SUPPLY, Outbox
from temporal_threads.fanout.workflow.tally import Tally, raise_if_fatal, raise_if_unregistered
from temporal_threads.proto.fanout_pb2 import Batch, Delivery, Progress, State, Supply
from temporal_threads.runtime import shares, signals, wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.continuation import Continuation
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import Alarm
from temporal_threads.runtime.waiting import resolve, wait_ignoring_cancel
from temporal_threads.threads.child.placement import thread
from temporal_threads.threads.lifecycle import ContinuationRule

_SLICE_SECONDS = 1.0
# A few items go first, to show whether batches pay and how large results are. Slow ones are not
# waited for.
_PROBES = 4
_PROBE_SECONDS = 0.25
# So few that a history holds their results, however large.
_NO_NEED_TO_PROBE = 24


@thread(name=WORKFLOW_TYPE)
async def fan_out(state: RawValue) -> RawValue:
    return await _Pump(wire.decode(state, State)).run()


@thread(name=WORKFLOW_TYPE, versioning_behavior=VersioningBehavior.PINNED)
async def pinned_fan_out(state: RawValue) -> RawValue:
    """For a versioned worker that has no default behaviour, and so needs one named."""
    return await fan_out(state)


class _Pump:
    def __init__(self, state: State) -> None:
        run = self._run = current_run()
        self._state = state
        job = self._job = state.job
        budget = run.part(Budget)
        limits = self._limits = budget.limits
        self._sizes = values.Sizes(budget.max_payload)

        self._window_items = max(int(limits.history_events * shares.FAN_OUT_WINDOW_ITEMS), 1)
        self._window_bytes = int(limits.history_bytes * shares.FAN_OUT_WINDOW_BYTES)
        self._concurrency = min(job.concurrency, limits.pending, self._window_items)
        at_once = min(self._concurrency, state.loaded) if state.exhausted else self._concurrency
        self._claims = Claims(budget, max(at_once, 1))
        run.part(ContinuationRule).allow_in_child_workflow()
        run.part(Continuation).join(KeepHeaders(run))
        run.part(RoleHeaders).describe(job, self._sizes, self._claims.allowance)
        self._backlog = Backlog(state.pieces)
        del state.pieces[:]
        self._outbox = Outbox(self._sizes.value)
        self._tally = Tally(state, self._backlog, self._outbox, self._sizes)

        self._args = [*map(values.raw, values.unpack(job.work.args))]
        self._slice = _SLICE_SECONDS
        if job.batch_size:
            self._slice = max(_SLICE_SECONDS, options.item_seconds(job.work))
        self._first_attempt = options.first_attempt(job.work)
        self._second_attempt = options.second_attempt(job.work)
        self._whole_batch = options.whole_batch(job.work, self._slice)

        self._activities: dict[asyncio.Future[Any], None] = {}
        self._running = self._running_items = self._running_weight = 0
        self._peak_weight = 0
        self._loading = self._delivering = False
        self._worked = False
        self._task = self._starts = self._calls = 0
        self._probes_left: int | None = None
        """None once the first results are in, or overdue."""
        self._probe_timer: asyncio.TimerHandle | None = None
        self._events: deque[Callable[[], None]] = deque()
        self._wake: asyncio.Future[None] = run.loop.create_future()
        self._alarm = Alarm(run, lambda: resolve(self._wake))

    async def run(self) -> RawValue:
        workflow.set_query_handler(PROGRESS_QUERY, self._progress)
        SUPPLY.listen(lambda supply: self._post(partial(self._on_answer, supply)))
        if self._run.info.continued_run_id is None:
            self._begin()
        try:
            while not self._step():
                self._wake = self._run.loop.create_future()
                await self._wake
        except (asyncio.CancelledError, FailureError):
            if self._run.alive():
                await self._stop_activities()
            raise
        if self._all_done():
            return wire.encode(self._next_delivery())
        self._state.pieces.extend(self._backlog.carry())
        workflow.continue_as_new(wire.encode(self._state))

    def _begin(self) -> None:
        state, job = self._state, self._job
        few = state.exhausted and state.loaded <= min(self._concurrency, _NO_NEED_TO_PROBE)
        if not few and (job.keep_results or (job.batched and not job.batch_size)):
            self._probes_left = _PROBES
        self._run.loop.call_later(
            self._run.settings.tuning.fan_out_silence_seconds, self._explain_silence
        )

    def _step(self) -> bool:
        """Act on what has happened. Says whether this run is over."""
        while self._events:
            self._events.popleft()()
        winding_down = self._worked and self._history_is_long()
        self._start_work(winding_down)
        wants_items = not winding_down and self._wants_items()
        if wants_items and self._job.HasField("loader"):
            self._load_page()
            wants_items = False
        settled = not self._running and not self._loading
        if self._all_done():
            deliver = len(self._outbox) > 1 and self._outbox.messages > 1
            over = not deliver
        else:
            leaving = winding_down and settled and self._can_carry()
            deliver = wants_items or self._outbox.messages >= 1 or (leaving and bool(self._outbox))
            over = leaving and not deliver
        if self._delivering:
            return False
        if deliver:
            self._deliver(wants_items)
        return over

    def _all_done(self) -> bool:
        return self._state.exhausted and not self._running and not self._backlog.items

    def _can_carry(self) -> bool:
        return self._backlog.weight <= self._sizes.carried

    def _history_is_long(self) -> bool:
        info, limits = self._run.info, self._limits
        # Large items get a longer run, or it would end before their slots had filled.
        size = limits.history_bytes * shares.FAN_OUT_RUN_BYTES + min(
            2 * self._peak_weight, self._window_bytes
        )
        return (
            info.get_current_history_length() > limits.history_events * shares.FAN_OUT_RUN_EVENTS
            or info.get_current_history_size() > size
        )

    def _start_work(self, winding_down: bool) -> None:
        backlog, now = self._backlog, workflow.time()
        if self._probes_left == 0 and not self._running:
            self._end_probing()
        if (task := self._run.info.get_current_history_length()) != self._task:
            self._task, self._starts = task, 0
        while (free := self._free_slots()) > 0 and not (winding_down and self._can_carry()):
            if self._starts == self._run.settings.tuning.fan_out_starts_per_task:
                return self._alarm.ring_by(now)
            piece = backlog.take_retry(now)
            if piece is None and backlog.retries < self._window_items / 2:
                piece = backlog.take(self._batch_size(free), self._sizes.batch)
            if piece is None:
                if backlog.retries:
                    self._alarm.ring_by(backlog.next_retry)
                return
            self._start(piece)
            self._starts += 1

    def _free_slots(self) -> int:
        if self._outbox.weight > self._window_bytes or self._outbox.messages > 4:
            return 0
        slots, speed = self._concurrency, self._state.speed
        if speed.result_bytes:
            # Every running activity is about to add its results to the history.
            items = max(self._running_items / max(self._running, 1), 1)
            each = items * speed.result_bytes / speed.items
            slots = min(slots, max(int(self._window_bytes / each), 1))
        free = slots - self._running
        return free if self._probes_left is None else min(free, self._probes_left)

    def _batch_size(self, free_slots: int) -> int:
        if not self._job.batched or self._job.batch_size:
            return self._job.batch_size or 1
        if self._probes_left is not None:
            return 1
        return batch_size(self._state.speed, self._backlog.items, free_slots, self._sizes.batch)

    def _start(self, piece: Piece) -> None:
        job, alone = self._job, len(piece.items) == 1
        keywords = self._second_attempt if piece.retry_at else self._first_attempt
        if job.batched:
            batch = Batch(
                first=piece.first,
                items=values.pack(piece.items),
                args=job.work.args,
                alone=alone,
                item_seconds=options.item_seconds(job.work),
                slice_seconds=self._slice,
                outcome_bytes=self._sizes.batch,
                value_bytes=self._sizes.value if job.keep_results else 0,
            )
            args = [wire.encode(batch)]
        else:
            args = [values.raw(piece.items[0]), *self._args]
        keywords = keywords if alone else self._whole_batch
        started = self._call(job.work.activity, args, keywords, partial(self._on_work_ended, piece))
        if job.keep_results:
            self._claims.open(started)
        self._count_running(piece, 1)
        self._peak_weight = max(self._peak_weight, self._running_weight)
        if self._probes_left is not None:
            self._probes_left -= 1
            self._probe_timer = self._probe_timer or self._run.loop.call_later(
                _PROBE_SECONDS, self._post, self._end_probing
            )

    def _count_running(self, piece: Piece, sign: int) -> None:
        self._running += sign
        self._running_items += sign * len(piece.items)
        self._running_weight += sign * piece.weight

    def _on_work_ended(self, piece: Piece, activity: asyncio.Future[RawValue]) -> None:
        self._count_running(piece, -1)
        state = self._state
        succeeded, failed = state.succeeded, state.failed
        try:
            result = activity.result()
        except ActivityError as error:
            self._tally.failed(piece, error)
        else:
            self._tally.completed(piece, result)
        finally:
            self._run.part(FanOutObserver).items_ended(
                self._job.work.activity, state.succeeded - succeeded, state.failed - failed
            )

    def _end_probing(self) -> None:
        if self._probes_left is not None:
            self._probes_left = None
            if self._running and self._state.speed.items:
                # The quick ones that did come back are no guide to the rest.
                observe(self._state.speed, self._running, self._running * _SLICE_SECONDS, 0)

    def _wants_items(self) -> bool:
        backlog = self._backlog
        return (
            not self._state.exhausted
            and not self._loading
            and backlog.items + self._running_items <= self._window_items
            and backlog.weight + self._running_weight <= self._window_bytes
            and backlog.items - backlog.retries <= 2 * self._concurrency * self._batch_size(1)
        )

    def _load_page(self) -> None:
        loader, cursor = self._job.loader, self._state.cursor
        args = [values.raw(cursor) if cursor else None, self._job.page_size]
        args += map(values.raw, values.unpack(loader.args))
        self._call(loader.activity, args, options.first_attempt(loader), self._on_page)
        self._loading = True

    def _on_page(self, activity: asyncio.Future[RawValue]) -> None:
        self._loading = False
        try:
            supply = wire.decode(activity.result(), Supply)
        except ActivityError as error:
            raise_if_fatal(error, f"the page from item {self._state.loaded} on")
            raise_if_unregistered(error)
            raise
        except ValueError:
            supply = Supply()
        if not supply.packed:
            raise ThreadsError(
                f"the worker that ran {self._job.loader.activity}() needs the plugin too: pass "
                "plugins=[ThreadsPlugin()] to its Client.connect()",
                non_retryable=True,
            )
        self._state.cursor = supply.cursor
        self._accept(supply)

    def _accept(self, supply: Supply) -> None:
        items = values.unpack(supply.items)
        self._backlog.add(Piece(self._state.loaded, items))
        self._state.loaded += len(items)
        self._state.exhausted |= supply.last

    def _next_delivery(self) -> Delivery:
        delivery, state = self._outbox.take(), self._state
        state.deliveries += 1
        delivery.workflow_id, delivery.number = self._run.info.workflow_id, state.deliveries
        delivery.succeeded, delivery.failed = state.succeeded, state.failed
        return delivery

    def _deliver(self, wants_items: bool) -> None:
        delivery = self._next_delivery()
        if wants_items:
            delivery.wants_from = self._state.loaded
        assert self._run.info.parent is not None
        caller, envelope = self._run.info.parent.workflow_id, DELIVERY.of(delivery)
        if self._job.keep_results and not self._claims.fits(envelope.size):
            raise overflow(self._job.work.activity)
        sending = self._run.spawn_system_task(signals.send(caller, envelope))
        sending.add_done_callback(lambda _: self._post(sending.result))
        self._delivering = True

    def _on_answer(self, supply: Supply) -> None:
        # A caller that was reset answers again.
        if self._delivering and supply.answers == self._state.deliveries:
            self._delivering = False
            self._accept(supply)

    def _call(
        self,
        name: str,
        args: Sequence[Any],
        keywords: dict[str, Any],
        on_end: Callable[[asyncio.Future[RawValue]], None],
    ) -> str:
        """Start an activity, and give its ID."""
        self._calls += 1
        activity_id = f"call-{self._calls}"

        def ended(activity: asyncio.Future[RawValue]) -> None:
            del self._activities[activity]
            self._claims.close(activity_id)
            if not activity.cancelled():
                # Marks it as seen, for when the job has already failed.
                activity.exception()
            self._post(partial(on_end, activity))

        activity = workflow.start_activity(
            name, args=args, result_type=RawValue, activity_id=activity_id, **keywords
        )
        activity.add_done_callback(ended)
        self._activities[activity] = None
        self._worked = True
        return activity_id

    def _post(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        resolve(self._wake)

    async def _stop_activities(self) -> None:
        for activity in self._activities:
            activity.cancel()
        while self._activities:
            await wait_ignoring_cancel(self._run, next(iter(self._activities)))
            await asyncio.sleep(0)

    def _explain_silence(self) -> None:
        # Only a hint: another worker may serve it, and be busy or on its way.
        state, job = self._state, self._job
        call = job.work if state.loaded else job.loader
        silent = not (state.succeeded or state.failed) and self._activities
        if silent and call.activity not in self._run.settings.activity_types:
            workflow.logger.warning(
                "Nothing has come of %s() yet, and this worker does not serve it. Unless another "
                "worker on task queue %r does, add %s to the worker's activities",
                call.activity,
                call.task_queue or self._run.info.task_queue,
                call.activity + ".activity" * (job.batched and bool(state.loaded)),
            )

    def _progress(self) -> RawValue:
        state, job = self._state, self._job
        elapsed = workflow.time() - job.started_at
        progress = Progress(
            name=job.work.activity,
            succeeded=state.succeeded,
            failed=state.failed,
            rate=(state.succeeded + state.failed) / elapsed if elapsed > 0 else 0,
        )
        if state.exhausted or job.HasField("total"):
            progress.total = state.loaded if state.exhausted else job.total
        return wire.encode(progress)

"""The workflow that runs one fan-out, as a child-workflow thread of its caller.

Items move through it in this order:

1. ``ItemSource`` reads a page of them, from the loader or from the caller, into the ``Backlog``.
2. ``BatchDispatcher`` takes them from the backlog, and starts activities or threads for them.
3. ``ItemOutcomes`` returns the items that must run again to the backlog, and passes the others to
   the ``Tally``.
4. From there, ``CallerLink`` sends results to the caller, ``Subtotals`` combines them, and
   ``DeadLetters`` gives failed items to ``on_failed``.

Before its history grows long, the workflow *winds down*: it stops reading and starting items. If
its activities end soon, it continues as new with its backlog. Otherwise it hands over to a new
workflow, as ``hand_over`` describes.
"""

from __future__ import annotations

import asyncio

from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior
from temporalio.exceptions import FailureError

from temporal_threads.errors import ItemFailedError
from temporal_threads.fanout import values
from temporal_threads.fanout.names import COMMAND_SIGNAL, PROGRESS_QUERY, WORKFLOW_TYPE
from temporal_threads.fanout.state import decode_state, encode_state
from temporal_threads.fanout.workflow.headers import KeepHeaders
from temporal_threads.fanout.workflow.item_traffic import watch_item_traffic
from temporal_threads.fanout.workflow.parts import FanOutParts
from temporal_threads.fanout.workflow.status import (
    describe_progress,
    describe_wait,
    warn_if_unserved,
)
from temporal_threads.proto.fanout_pb2 import FanOutCommand, FanOutState
from temporal_threads.runtime import wire
from temporal_threads.runtime.continuation import Continuation
from temporal_threads.runtime.driver import waiting_for
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.placement import thread
from temporal_threads.threads.continuing import ContinuationRule
from temporal_threads.threads.tree import LocalTree


@thread(name=WORKFLOW_TYPE)
async def fan_out(state: RawValue) -> RawValue:
    """Run a fan-out from a ``FanOutState``, and return its last ``ResultDelivery``."""
    return await _FanOutCoordinator(decode_state(state)).run()


@thread(name=WORKFLOW_TYPE, versioning_behavior=VersioningBehavior.PINNED)
async def pinned_fan_out(state: RawValue) -> RawValue:
    """``fan_out`` for a versioned worker with no default behaviour, which needs one to be named."""
    return await fan_out(state)


class _FanOutCoordinator:
    """The loop that drives the parts of one run of a fan-out's workflow.

    Every decision is made in that one loop, so pausing or cancelling the thread stops the whole
    fan-out. The parts keep what must outlive the run in ``state``, which the next run starts from.
    """

    def __init__(self, state: FanOutState) -> None:
        run = self._run = current_run()
        self._state = state
        run.part(ContinuationRule).allow_in_child_workflow()
        run.part(Continuation).join(KeepHeaders(run))
        self._parts = FanOutParts(run, state, fan_out)
        self._hand_over_at: float | None = None
        self._state_is_carried = False

    async def run(self) -> RawValue:
        """Process items until all have ended, or until this run has made way for another."""
        parts, state = self._parts, self._state
        self._begin()
        try:
            with waiting_for(self._run, lambda: describe_wait(state, parts)):
                while not self._step():
                    await parts.events.wait()
        except (asyncio.CancelledError, FailureError) as error:
            # A run that is being evicted from the worker's cache must not send commands.
            if self._run.alive():
                await self._stop(error)
            raise
        if parts.courier.forwards:
            return wire.encode(parts.hand_over.last_delivery)
        if self._is_complete():
            last = parts.caller.next_delivery()
            last.total = b"".join(parts.subtotals.take(parts.subtotals.size))
            return wire.encode(last)
        state.pieces.extend(parts.backlog.carry())
        state.subtotals = values.pack(parts.subtotals.take(parts.subtotals.size))
        self._state_is_carried = True
        workflow.continue_as_new(encode_state(state))

    def _begin(self) -> None:
        run, parts = self._run, self._parts
        workflow.set_query_handler(PROGRESS_QUERY, self._answer_progress_query)
        parts.caller.listen()
        if self._state.job.version:
            COMMAND_SIGNAL.listen(self._obey)
            parts.dispatcher.listen()
            parts.courier.listen()
            parts.remainders.listen()
            parts.hand_over.begin()
        if self._state.job.HasField("threads"):
            watch_item_traffic(run, self._state.job, parts.events, parts.children)
        if self._state.lineage.number:
            scope = run.part(LocalTree).top.scope
            scope.add_last_finalizer(parts.courier, parts.courier.return_late_signals)
        elif run.info.continued_run_id is None:
            parts.dispatcher.begin_warm_up()
            run.loop.call_later(run.settings.tuning.fan_out_silence_seconds, self._warn_if_unserved)

    def _step(self) -> bool:
        """Handle what has happened, start what can start, and say whether this run is over."""
        parts = self._parts
        while True:
            parts.events.handle_all()
            parts.dead_letters.deliver()
            over = not parts.courier.forwards and self._lead()
            if parts.courier.forwards:
                over = self._finish_own_items()
            if not parts.events.pending:
                return over

    def _lead(self) -> bool:
        parts, version = self._parts, self._state.job.version
        source, dispatcher, outbox = parts.source, parts.dispatcher, parts.outbox
        winding_down = self._must_wind_down()
        dispatcher.fill_slots(winding_down, parts.caller.awaiting_acknowledgement)

        needs_items = not winding_down and source.can_read and dispatcher.needs_items()
        ask_caller = needs_items and not source.has_loader
        if needs_items and source.has_loader:
            source.load_page()

        can_carry = parts.bounds.can_carry(parts.backlog.size + parts.subtotals.size)
        parts.subtotals.merge(now=self._all_items_ended() or (winding_down and not can_carry))
        if self._is_complete():
            # The last delivery is the workflow's result, so signal only what will not fit in it.
            room = 0.5 if parts.subtotals else 1
            deliver = len(outbox) + len(parts.subtotals) > 1 and outbox.deliveries_needed > room
            over = not deliver
        else:
            can_continue = winding_down and can_carry and not (parts.is_busy or source.loading)
            if version and winding_down and not can_continue and self._hand_over_if_due():
                return False
            # The outbox is not carried over, so it has to be emptied before the run continues.
            deliver = (
                ask_caller or parts.caller.has_results_due() or (can_continue and bool(outbox))
            )
            over = can_continue and not deliver
        if parts.caller.awaiting_acknowledgement:
            return False
        if deliver:
            parts.caller.deliver(ask_for_items=ask_caller)
        return over

    def _must_wind_down(self) -> bool:
        # Every run starts at least one activity or thread, or a run that began with a large
        # argument could continue as new for ever.
        parts = self._parts
        peak_size = max(parts.dispatcher.peak_running_size, parts.remainders.peak_size)
        # A run has to wait for its loader, and a slow one should not leave the slots empty.
        stretch = 2 if self._state.job.version and parts.source.loading else 1
        return parts.dispatcher.any_started and parts.bounds.history_is_long(peak_size, stretch)

    def _hand_over_if_due(self) -> bool:
        """Hand over, unless the activities may yet end in time or an answer is on its way here."""
        parts, now = self._parts, workflow.time()
        has_threads = self._state.job.HasField("threads")
        if self._state.exhausted and not parts.backlog.item_count and not has_threads:
            # A new leader would have nothing to start. Threads get one all the same: they may wait
            # for days, and this run needs the rest of its history for their pauses and variables.
            return False
        if self._hand_over_at is None:
            # Threads seldom end together, so waiting for them would only leave their slots empty.
            wait = 0 if has_threads else self._run.settings.tuning.fan_out_wind_down_seconds
            self._hand_over_at = now + wait
        if parts.is_busy and now < self._hand_over_at:
            parts.events.wake_by(self._hand_over_at)
            return False
        expects_answer = parts.source.loading or parts.caller.awaiting_acknowledgement
        # The server would start no leader beside so many threads, and no slot is free anyway.
        is_full = parts.children.count >= self._run.settings.limits.pending
        # A new leader would only pile up more of what ``on_failed`` or the caller has yet to take.
        is_behind = parts.dead_letters.size > 0 or parts.outbox.deliveries_needed >= 1
        if expects_answer or is_full or is_behind or parts.dispatcher.runs_suspect_apart:
            return False
        parts.remainders.begin_sending(parts.dispatcher.running)
        parts.hand_over.hand_over()
        return True

    def _finish_own_items(self) -> bool:
        """Take a former leader's step, and say whether nothing is left for it to do."""
        parts = self._parts
        parts.hand_over.start_next_leader()
        parts.remainders.send_next(parts.dispatcher.running, more_will_come=parts.is_busy)
        parts.courier.send_next()
        if parts.hand_over.has_children:
            return False
        fan_out_has_ended = parts.hand_over.last_delivery.number > 0
        return fan_out_has_ended or (parts.remainders.all_sent and not parts.courier.busy)

    async def _stop(self, cause: BaseException) -> None:
        """Cancel the items and wait for them. Then give ``on_failed`` those that have failed."""
        parts = self._parts
        parts.outcomes.stopping = True
        parts.pace.give_up_tokens()
        parts.children.cancel()
        await parts.activities.cancel_and_wait()
        await parts.children.wait()
        if self._state.job.HasField("on_failed"):
            parts.events.handle_all_despite_failures()
            error = await parts.dead_letters.deliver_all()
            if error is not None and isinstance(cause, ItemFailedError):
                # The caller would take this cause to mean that its item has been stored.
                raise error

    def _all_items_ended(self) -> bool:
        parts = self._parts
        none_here = not parts.dispatcher.running and not parts.backlog.item_count
        return self._state.exhausted and none_here and parts.remainders.all_received

    def _is_complete(self) -> bool:
        return (
            self._all_items_ended() and not self._parts.is_busy and len(self._parts.subtotals) < 2
        )

    def _obey(self, command: FanOutCommand) -> None:
        if self._state_is_carried:
            # The next run would not have the change. Left unconfirmed, the command is sent again.
            return
        if command.HasField("paused"):
            self._state.paused = command.paused
        if command.concurrency:
            self._state.concurrency = command.concurrency
            self._parts.share_room_for_results()
        self._parts.events.wake()

    def _answer_progress_query(self) -> RawValue:
        return wire.encode(describe_progress(self._run, self._state, self._parts))

    def _warn_if_unserved(self) -> None:
        if self._parts.activities.any_running:
            warn_if_unserved(self._run, self._state)

"""The workflow that runs one fan-out, as a child-workflow thread of its caller.

Items move through it in this order:

1. ``ItemSource`` reads a page of them, from the loader or from the caller, into the ``Backlog``.
2. ``BatchDispatcher`` takes them from the backlog, and starts activities for them.
3. ``ItemOutcomes`` puts each result or final failure in the ``ResultOutbox``, and returns the
   items that must run again to the backlog.
4. ``CallerLink`` sends the contents of the outbox to the caller.

Before its history grows long, the workflow *winds down*: it stops reading items, lets its
activities end, and continues as new with its backlog.
"""

from __future__ import annotations

import asyncio

from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior
from temporalio.exceptions import FailureError

from temporal_threads.fanout.names import PROGRESS_QUERY, WORKFLOW_TYPE
from temporal_threads.fanout.state import decode_state, encode_state
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.backlog import Backlog
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.caller_link import CallerLink
from temporal_threads.fanout.workflow.dispatcher import BatchDispatcher
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.headers import KeepHeaders, RoleHeaders
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.source import ItemSource
from temporal_threads.fanout.workflow.status import describe_progress, warn_if_unserved
from temporal_threads.proto.fanout_pb2 import FanOutState
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.continuation import Continuation
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.placement import thread
from temporal_threads.threads.continuing import ContinuationRule


@thread(name=WORKFLOW_TYPE)
async def fan_out(state: RawValue) -> RawValue:
    """Run a fan-out from a ``FanOutState``, and return its last ``ResultDelivery``."""
    return await _FanOutCoordinator(decode_state(state)).run()


@thread(name=WORKFLOW_TYPE, versioning_behavior=VersioningBehavior.PINNED)
async def pinned_fan_out(state: RawValue) -> RawValue:
    """``fan_out`` for a versioned worker with no default behaviour, which needs one to be named."""
    return await fan_out(state)


class _FanOutCoordinator:
    """One run of a fan-out's workflow: its parts, and the loop that drives them.

    Every decision is made in that one loop, so pausing or cancelling the thread stops the whole
    fan-out. The parts keep what must outlive the run in ``state``, which the next run starts from.
    """

    def __init__(self, state: FanOutState) -> None:
        run = self._run = current_run()
        self._state = state
        bounds = self._bounds = RunBounds(run, state.job)
        # A job with fewer items than slots can give each activity a larger allowance.
        at_once = min(bounds.concurrency, state.loaded) if state.exhausted else bounds.concurrency
        reservations = ResultReservations(run.part(Budget), max(at_once, 1))
        run.part(ContinuationRule).allow_in_child_workflow()
        run.part(Continuation).join(KeepHeaders(run))
        run.part(RoleHeaders).configure(state.job, bounds.sizes, reservations.allowance)

        for each in state.pieces:
            # A worker of the first release may have begun this run, and it ignores these fields.
            if (each.earlier.crowd or each.earlier.checkpoint) and not ReplayGate.FAN_OUT.is_open():
                each.ClearField("earlier")
        backlog = self._backlog = Backlog(state.pieces)
        del state.pieces[:]
        outbox = self._outbox = ResultOutbox(bounds.sizes.value)
        events = self._events = EventQueue(run)
        activities = self._activities = RunningActivities(run, events, reservations)
        source = self._source = ItemSource(state, backlog, activities, bounds.sizes)
        self._dispatcher = BatchDispatcher(
            run,
            state,
            bounds=bounds,
            events=events,
            activities=activities,
            reservations=reservations,
            backlog=backlog,
            outbox=outbox,
        )
        self._caller = CallerLink(
            run, state, events=events, reservations=reservations, outbox=outbox, source=source
        )

    async def run(self) -> RawValue:
        """Process items until all have ended, or until it is time to continue as new."""
        workflow.set_query_handler(PROGRESS_QUERY, self._answer_progress_query)
        self._caller.listen()
        if self._run.info.continued_run_id is None:
            self._dispatcher.begin_warm_up()
            self._run.loop.call_later(
                self._run.settings.tuning.fan_out_silence_seconds, self._warn_if_unserved
            )
        try:
            while not self._step():
                await self._events.wait()
        except (asyncio.CancelledError, FailureError):
            # A run that is being evicted from the worker's cache must not send commands.
            if self._run.alive():
                await self._activities.cancel_and_wait()
            raise
        if self._all_items_ended():
            return wire.encode(self._caller.next_delivery())
        self._state.pieces.extend(self._backlog.carry())
        workflow.continue_as_new(encode_state(self._state))

    def _step(self) -> bool:
        """Handle what has happened, start what can start, and say whether this run is over."""
        source, dispatcher, outbox = self._source, self._dispatcher, self._outbox
        self._events.handle_all()
        # Every run starts at least one activity, or a run that began with a large argument could
        # continue as new for ever.
        winding_down = self._activities.any_started and self._bounds.history_is_long(
            dispatcher.peak_running_size
        )
        dispatcher.fill_slots(winding_down)

        needs_items = not winding_down and source.can_read and dispatcher.needs_items()
        ask_caller = needs_items and not source.has_loader
        if needs_items and source.has_loader:
            source.load_page()

        if self._all_items_ended():
            # The last delivery is the workflow's result, so signal only what will not fit in it.
            deliver = len(outbox) > 1 and outbox.deliveries_needed > 1
            over = not deliver
        else:
            idle = not dispatcher.running and not source.loading
            can_continue = winding_down and idle and self._bounds.can_carry(self._backlog)
            # The outbox is not carried over, so it has to be emptied before the run continues.
            deliver = ask_caller or outbox.deliveries_needed >= 1 or (can_continue and bool(outbox))
            over = can_continue and not deliver
        if self._caller.awaiting_acknowledgement:
            return False
        if deliver:
            self._caller.deliver(ask_for_items=ask_caller)
        return over

    def _all_items_ended(self) -> bool:
        return (
            self._state.exhausted and not self._dispatcher.running and not self._backlog.item_count
        )

    def _answer_progress_query(self) -> RawValue:
        return wire.encode(describe_progress(self._state))

    def _warn_if_unserved(self) -> None:
        if self._activities.any_running:
            warn_if_unserved(self._run, self._state)

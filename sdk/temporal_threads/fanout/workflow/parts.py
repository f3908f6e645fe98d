"""Making the parts of one run of a fan-out's workflow, and connecting them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from temporalio.common import RawValue

from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.backlog import Backlog
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.caller_link import CallerLink
from temporal_threads.fanout.workflow.children import RunningChildren
from temporal_threads.fanout.workflow.courier import Courier
from temporal_threads.fanout.workflow.dead_letters import DeadLetters
from temporal_threads.fanout.workflow.dispatcher import BatchDispatcher
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.hand_over import HandOver
from temporal_threads.fanout.workflow.headers import RoleHeaders
from temporal_threads.fanout.workflow.launcher import ItemLauncher
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.outcomes import ItemOutcomes
from temporal_threads.fanout.workflow.pace import ActivityPace, Pace
from temporal_threads.fanout.workflow.remainders import Remainders
from temporal_threads.fanout.workflow.reruns import Reruns
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.source import ItemSource
from temporal_threads.fanout.workflow.subtotals import Subtotals
from temporal_threads.fanout.workflow.tally import Tally
from temporal_threads.fanout.workflow.thread_pace import ThreadPace
from temporal_threads.proto.fanout_pb2 import FanOutState
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run


class FanOutParts:
    """The parts of one run, which take the backlog and the subtotals out of ``state``.

    ``fan_out`` is the workflow's own function, with which later leaders are started.
    """

    def __init__(
        self, run: Run, state: FanOutState, fan_out: Callable[[RawValue], Awaitable[RawValue]]
    ) -> None:
        self._run = run
        self._state = state
        _note_origin(run, state)
        bounds = self.bounds = RunBounds(run, state)
        sizes = bounds.sizes
        reservations = self._reservations = ResultReservations(run.part(Budget))
        self.share_room_for_results()

        events = self.events = EventQueue(run)
        activities = self.activities = RunningActivities(run, events, reservations)
        children = self.children = RunningChildren(events)
        courier = self.courier = Courier(run, events)

        backlog = self.backlog = _take_backlog(state)
        outbox = self.outbox = ResultOutbox(sizes.value)
        subtotals = self.subtotals = Subtotals(state, activities, reservations, sizes)
        on_failed = RunningActivities(run, events, reservations, prefix="on-failed")
        dead_letters = self.dead_letters = DeadLetters(
            state.job.on_failed, events, on_failed, sizes
        )

        tally = Tally(state, outbox, subtotals, dead_letters, bounds)
        reruns = Reruns(state.job, backlog, sizes)
        outcomes = self.outcomes = ItemOutcomes(run, state, reruns, tally, sizes)
        source = self.source = ItemSource(state, backlog, activities, sizes)
        pace = self.pace = _pace_of(run, state, events)
        launcher = ItemLauncher(
            state,
            events=events,
            activities=activities,
            children=children,
            reservations=reservations,
            reruns=reruns,
            outcomes=outcomes,
            pace=pace,
            headers=run.part(RoleHeaders),
            bounds=bounds,
        )
        self.dispatcher = BatchDispatcher(
            run,
            state,
            bounds=bounds,
            events=events,
            launcher=launcher,
            pace=pace,
            reruns=reruns,
            backlog=backlog,
            outbox=outbox,
            unhandled_bytes=lambda: subtotals.size + dead_letters.size,
        )
        self.caller = CallerLink(
            run,
            state,
            events=events,
            reservations=reservations,
            outbox=outbox,
            source=source,
            courier=courier,
        )
        self.hand_over = HandOver(
            run, state, fan_out, bounds=bounds, events=events, children=children, courier=courier
        )
        self.remainders = Remainders(
            state,
            events=events,
            courier=courier,
            backlog=backlog,
            outbox=outbox,
            subtotals=subtotals,
            tally=tally,
            reservations=reservations,
            sizes=sizes,
        )

    @property
    def is_busy(self) -> bool:
        """Whether this run has items running, merges, a take, or failed items for ``on_failed``."""
        running = self.dispatcher.running or self.subtotals.merges
        return bool(running or self.pace.busy or self.dead_letters.pending)

    def share_room_for_results(self) -> None:
        """Divide the room for results by the present concurrency, and tell later activities."""
        state, concurrency = self._state, self.bounds.concurrency
        # A job with fewer items than slots can give each activity a larger allowance.
        at_once = min(concurrency, state.loaded) if state.exhausted else concurrency
        self._reservations.share_among(max(at_once, 1))
        headers = self._run.part(RoleHeaders)
        headers.configure(state.job, self.bounds.sizes, self._reservations.allowance)


def _note_origin(run: Run, state: FanOutState) -> None:
    """In the workflow that the caller started, note who that and the caller are."""
    info, lineage = run.info, state.lineage
    if not lineage.number:
        assert info.parent is not None
        lineage.first_id, lineage.first_run_id = info.workflow_id, info.first_execution_run_id
        lineage.caller_id = info.parent.workflow_id


def _pace_of(run: Run, state: FanOutState, events: EventQueue) -> Pace:
    if not state.job.HasField("rate"):
        return Pace()
    if state.job.HasField("threads"):
        return ThreadPace(state.job, events, run.settings.tuning.fan_out_starts_per_task)
    return ActivityPace(state, events)


def _take_backlog(state: FanOutState) -> Backlog:
    for each in () if state.job.version else state.pieces:
        # A worker of the first release may have begun this run, and it ignores these fields.
        if (each.earlier.crowd or each.earlier.checkpoint) and not ReplayGate.FAN_OUT.is_open():
            each.ClearField("earlier")
    backlog = Backlog(state.pieces)
    del state.pieces[:]
    return backlog

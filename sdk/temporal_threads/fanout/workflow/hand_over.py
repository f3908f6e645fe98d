"""Passing the lead of a fan-out to a new workflow, while this one finishes its running items.

A run cannot continue as new without ending its activities and children. Waiting for them would let
one slow item stop all the others. So the run stays, as a *former leader*, and a new workflow goes
on with the rest of the input.

Each new leader is a child thread of the fan-out's first workflow. So a cancel, a pause, a lease and
a terminate reach it as they reach any thread, and no item is ever abandoned. When that parent's
history fills, its latest child becomes the parent of the later leaders.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from temporalio.common import RawValue
from temporalio.exceptions import ActivityError

from temporal_threads.errors import FanOutError, ThreadsError
from temporal_threads.fanout.names import HAND_OVER_SIGNAL, NEW_LEADER_SIGNAL
from temporal_threads.fanout.state import encode_state
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.children import RunningChildren
from temporal_threads.fanout.workflow.courier import Courier
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import FanOutState, NewLeader, ResultDelivery
from temporal_threads.runtime import shares, signals, wire
from temporal_threads.runtime.budget import CHILD_EVENTS, SIGNAL_EVENTS, Budget
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.placement import ChildWorkflow

# A parent may have to pass on a remainder for each running item. It receives one, and sends it.
_EVENTS_PER_RUNNING_ITEM = 2 * SIGNAL_EVENTS


class HandOver:
    """One run's part in the succession of leaders: as a new one, a former one, or their parent."""

    def __init__(
        self,
        run: Run,
        state: FanOutState,
        fan_out: Callable[[RawValue], Awaitable[RawValue]],
        *,
        bounds: RunBounds,
        events: EventQueue,
        children: RunningChildren,
        courier: Courier,
    ) -> None:
        self._run = run
        self._state = state
        self._fan_out = fan_out
        self._bounds = bounds
        self._events = events
        self._children = children
        self._courier = courier
        self._next_state: FanOutState | None = None
        self._running_leaders = 0
        self.last_delivery = ResultDelivery()
        """The fan-out's result, once a child has returned it."""

    @property
    def has_children(self) -> bool:
        """Whether a later leader that this run has started is running, or is about to."""
        return bool(self._running_leaders) or self._next_state is not None

    def begin(self) -> None:
        """Start to listen to children. If this is a new leader, tell those that must know."""
        HAND_OVER_SIGNAL.listen(lambda state: self._events.post(partial(self._expect, state)))
        info, lineage = self._run.info, self._state.lineage
        if lineage.number and info.continued_run_id is None and info.parent is not None:
            news = NEW_LEADER_SIGNAL.of(
                NewLeader(workflow_id=info.workflow_id, number=lineage.number)
            )
            for workflow_id in dict.fromkeys([lineage.predecessor_id, info.parent.workflow_id]):
                self._send(workflow_id, news)

    def hand_over(self) -> None:
        """Have the next leader started from the state as it is now."""
        info, lineage = self._run.info, self._state.lineage
        lineage.number += 1
        lineage.predecessor_id = info.workflow_id
        self._courier.begin_forwarding(supervises=not lineage.parent_has_room)
        if lineage.parent_has_room:
            assert info.parent is not None
            self._send(info.parent.workflow_id, HAND_OVER_SIGNAL.of(self._state))
        else:
            self._expect(self._state)

    def start_next_leader(self) -> None:
        """Start the leader that has been asked for, if there is one."""
        if self._next_state is None:
            return
        state, self._next_state = self._next_state, None
        state.lineage.parent_has_room = self._has_room_after(state)
        name = state.job.threads.name or state.job.work.activity
        placement = ChildWorkflow(static_summary=name, task_timeout=self._run.info.task_timeout)
        # The suffix tells a leader from the @thread items beside it, in trees and in traces.
        arguments = [encode_state(state)]
        self._children.start(self._fan_out, arguments, f"{name}-continued", placement, self._on_end)
        self._running_leaders += 1

    def _expect(self, state: FanOutState) -> None:
        self._next_state = state

    def _has_room_after(self, state: FanOutState) -> bool:
        """Whether this run, once it has started a leader from ``state``, could start another."""
        budget, share = self._run.part(Budget), shares.FAN_OUT_SUPERVISION
        running = max(self._bounds.concurrency, state.lineage.running_elsewhere)
        events = 2 * CHILD_EVENTS + running * _EVENTS_PER_RUNNING_ITEM
        size = 4 * state.ByteSize() + 2 * self._bounds.window_bytes
        # A leader stays until the next has started, so both have to fit among the children.
        return (
            self._children.count + 2 <= budget.limits.pending
            and budget.has_room(share, events=events, size=size)
            and budget.has_room_for_signals(share)
        )

    def _send(self, workflow_id: str, envelope: signals.Envelope) -> None:
        sending = self._run.spawn_system_task(signals.send(workflow_id, envelope))
        # If the signal cannot be sent, its error is raised in the coordinator's loop.
        sending.add_done_callback(lambda _: self._events.post(sending.result))

    def _on_end(self, outcome: RawValue | BaseException) -> None:
        self._running_leaders -= 1
        if isinstance(outcome, ThreadsError | ActivityError):
            raise outcome
        if isinstance(outcome, BaseException):
            raise FanOutError(
                f"a workflow that ran some items of {self._state.job.work.activity}() has ended "
                f"before them: {str(outcome)[:300]}"
            ) from outcome
        # A former leader returns an empty delivery, unless it is the parent of the last leader.
        self.last_delivery.MergeFrom(wire.decode(outcome, ResultDelivery))

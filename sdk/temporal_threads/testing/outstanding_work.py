"""Reading from histories what will still happen if no blocked activity is let through."""

from collections.abc import Container, Mapping
from datetime import timedelta

from temporalio.client import WorkflowHistory

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.locks.server.proxy_workflow import stay_alive
from temporal_threads.testing.gate import ActivityKey

EventKey = tuple[RunKey, int]
"""A run, and the ID of the event that began an activity, a message or a timer in it."""

ENDLESS_ACTIVITY = compat.activity_definition(stay_alive)[0]
"""A lock's proxy keeps this activity open for as long as its process holds or awaits the lock."""

_SHORT_TIMER = timedelta(seconds=1)
_MESSAGE_KINDS = (
    "start_child_workflow_execution_initiated",
    "signal_external_workflow_execution_initiated",
    "request_cancel_external_workflow_execution_initiated",
)
_ACTIVITY_PROGRESS_KINDS = ("activity_task_started", "activity_task_cancel_requested")


class OutstandingWork:
    """What the open runs among ``histories`` have begun and not finished.

    The activities that are in ``at_gate`` are counted apart from those that are running.
    """

    def __init__(
        self, histories: Mapping[RunKey, WorkflowHistory], at_gate: Container[ActivityKey]
    ) -> None:
        self.has_workflow_task = False
        """Whether a workflow task is scheduled or running."""
        self.in_flight: set[EventKey] = set()
        """The activities that are not at the gate, and the messages between workflows."""
        self.short_timers: set[EventKey] = set()
        """The timers of a second or less that have not fired."""
        self.blocked: dict[ActivityKey, EventKey] = {}
        """The activities that are at the gate, each with the event that scheduled it."""
        running = {run: h for run, h in histories.items() if not events.is_closed(h)}
        self._running_ids = {workflow_id for workflow_id, _ in running}
        for run, history in running.items():
            self._read(run, history, at_gate)

    def _read(self, run: RunKey, history: WorkflowHistory, at_gate: Container[ActivityKey]) -> None:
        has_workflow_task = True
        activities: dict[int, str] = {}
        messages: set[int] = set()
        timers: set[int] = set()
        for event in history.events:
            kind = events.kind_of(event)
            if kind in ("workflow_task_scheduled", "workflow_task_completed"):
                has_workflow_task = kind == "workflow_task_scheduled"
            elif kind == "activity_task_scheduled":
                scheduled = event.activity_task_scheduled_event_attributes
                if scheduled.activity_type.name != ENDLESS_ACTIVITY:
                    activities[event.event_id] = scheduled.activity_id
            elif kind.startswith("activity_task_") and kind not in _ACTIVITY_PROGRESS_KINDS:
                activities.pop(events.scheduled_event_id(event), None)
            elif kind in _MESSAGE_KINDS:
                messages.add(event.event_id)
            elif kind == "child_workflow_execution_started":
                # If the child has already closed, its outcome is still on its way to this run.
                started = event.child_workflow_execution_started_event_attributes
                if started.workflow_execution.workflow_id in self._running_ids:
                    messages.discard(started.initiated_event_id)
            elif initiated := events.initiated_event_id(event):
                messages.discard(initiated)
            elif kind == "timer_started":
                length = event.timer_started_event_attributes.start_to_fire_timeout
                if length.ToTimedelta() <= _SHORT_TIMER:
                    timers.add(event.event_id)
            elif kind in ("timer_fired", "timer_canceled"):
                timers.discard(events.started_event_id(event))
        self.has_workflow_task |= has_workflow_task
        self.in_flight.update((run, event_id) for event_id in messages)
        self.short_timers.update((run, event_id) for event_id in timers)
        for event_id, activity_id in activities.items():
            if (run[1], activity_id) in at_gate:
                self.blocked[run[1], activity_id] = run, event_id
            else:
                self.in_flight.add((run, event_id))

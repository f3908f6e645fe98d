"""What will still happen to a set of runs if no held activity is let through."""

from collections.abc import Container, Mapping
from datetime import timedelta

from temporalio.client import WorkflowHistory

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.locks.server.proxy_workflow import stay_alive

SHORT_TIMER = timedelta(seconds=1)

# A lock's proxy keeps it open for as long as it holds or waits.
_ENDLESS_ACTIVITY = compat.activity_definition(stay_alive)[0]
_REQUESTS = (
    "start_child_workflow_execution_initiated",
    "signal_external_workflow_execution_initiated",
    "request_cancel_external_workflow_execution_initiated",
)
_NOT_OUTCOMES = ("activity_task_started", "activity_task_cancel_requested")


class Motion:
    """Its sets hold a run, and the ID of the event that began something in it."""

    def __init__(
        self, histories: Mapping[RunKey, WorkflowHistory], held: Container[tuple[str, str]]
    ) -> None:
        self.deciding = False
        """Whether a workflow task is due or running."""
        self.under_way: set[tuple[RunKey, int]] = set()
        """Activities that are not held, and messages between workflows."""
        self.short_timers: set[tuple[RunKey, int]] = set()
        self.held: dict[tuple[str, str], tuple[RunKey, int]] = {}
        running = {run: h for run, h in histories.items() if not events.is_closed(h)}
        self._running_ids = {workflow_id for workflow_id, _ in running}
        for run, history in running.items():
            self._read(run, history, held)

    def _read(
        self, run: RunKey, history: WorkflowHistory, held: Container[tuple[str, str]]
    ) -> None:
        deciding = True
        activities: dict[int, str] = {}
        messages: set[int] = set()
        timers: set[int] = set()
        for event in history.events:
            kind, found = events.read(event)
            if kind in ("workflow_task_scheduled", "workflow_task_completed"):
                deciding = kind == "workflow_task_scheduled"
            elif kind == "activity_task_scheduled":
                if found.activity_type.name != _ENDLESS_ACTIVITY:
                    activities[event.event_id] = found.activity_id
            elif kind.startswith("activity_task_") and kind not in _NOT_OUTCOMES:
                activities.pop(found.scheduled_event_id, None)
            elif kind in _REQUESTS:
                messages.add(event.event_id)
            elif kind == "child_workflow_execution_started":
                # A child that has ended is a message on its way to the parent.
                if found.workflow_execution.workflow_id in self._running_ids:
                    messages.discard(found.initiated_event_id)
            elif hasattr(found, "initiated_event_id"):
                messages.discard(found.initiated_event_id)
            elif kind == "timer_started":
                if found.start_to_fire_timeout.ToTimedelta() <= SHORT_TIMER:
                    timers.add(event.event_id)
            elif kind in ("timer_fired", "timer_canceled"):
                timers.discard(found.started_event_id)
        self.deciding |= deciding
        self.under_way.update((run, at) for at in messages)
        self.short_timers.update((run, at) for at in timers)
        for at, activity_id in activities.items():
            if (run[1], activity_id) in held:
                self.held[run[1], activity_id] = run, at
            else:
                self.under_way.add((run, at))

"""Reading the events of a workflow's history."""

from collections.abc import Iterator, Sequence

from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent, WorkflowExecutionStartedEventAttributes
from temporalio.client import WorkflowHistory

RunKey = tuple[str, str]
"""A workflow ID and a run ID."""

CLOSING_KINDS = frozenset(
    f"workflow_execution_{how}"
    for how in ("completed", "failed", "timed_out", "canceled", "terminated", "continued_as_new")
)
"""The kinds of event that end a run."""


def kind_of(event: HistoryEvent) -> str:
    """Return which attributes the event has, such as ``"timer_started"``, or ``""`` if none."""
    return (event.WhichOneof("attributes") or "").removesuffix("_event_attributes")


def _attributes(event: HistoryEvent) -> Message | None:
    field = event.WhichOneof("attributes")
    return getattr(event, field) if field else None


def scheduled_event_id(event: HistoryEvent) -> int:
    """Return the ID of the event that scheduled the task that ``event`` is about, or 0."""
    return getattr(_attributes(event), "scheduled_event_id", 0)


def initiated_event_id(event: HistoryEvent) -> int:
    """Return the ID of the event that began the child, signal or cancel in ``event``, or 0."""
    return getattr(_attributes(event), "initiated_event_id", 0)


def started_event_id(event: HistoryEvent) -> int:
    """Return the ID of the event that started the timer, task or child in ``event``, or 0."""
    return getattr(_attributes(event), "started_event_id", 0)


def next_run_id(event: HistoryEvent) -> str:
    """Return the ID of the run that follows this closing event, or ``""`` if none does."""
    return getattr(_attributes(event), "new_execution_run_id", "")


def failure_of(event: HistoryEvent) -> Failure | None:
    """Return the failure that the event records, if it has one."""
    attributes = _attributes(event)
    if attributes is None or not hasattr(attributes, "failure"):
        return None
    failure: Failure = attributes.failure
    return failure if attributes.HasField("failure") else None


def type_name(event: HistoryEvent) -> str:
    """Return the event's type as the Web UI and Temporal's CLI spell it."""
    name = EventType.Name(event.event_type).removeprefix("EVENT_TYPE_")
    return name.title().replace("_", "")


def describe(event: HistoryEvent) -> str:
    """Return the event's type, with the activity, workflow type, signal or marker that it names."""
    for field in ("activity_type", "workflow_type", "signal_name", "marker_name"):
        if subject := getattr(_attributes(event), field, None):
            return f"{type_name(event)} ({getattr(subject, 'name', subject)})"
    return type_name(event)


def start_of(history: WorkflowHistory) -> WorkflowExecutionStartedEventAttributes:
    return history.events[0].workflow_execution_started_event_attributes


def workflow_type(history: WorkflowHistory) -> str:
    return start_of(history).workflow_type.name


def is_closed(history: WorkflowHistory) -> bool:
    return kind_of(history.events[-1]) in CLOSING_KINDS


def has_workflow_task(history: WorkflowHistory) -> bool:
    """Return whether an open run has a workflow task that is scheduled, running or failing."""
    kinds = map(kind_of, reversed(history.events))
    last = next((kind for kind in kinds if kind.startswith("workflow_task_")), None)
    return last not in (None, "workflow_task_completed")


def through_last_completed_task(history: WorkflowHistory) -> Sequence[HistoryEvent]:
    """Return the events up to the first workflow task that has not completed.

    These include the commands of the last completed task. No code has yet responded to the later
    events, so a replay cannot be checked against them. The result is empty if no task completed.
    """
    end = len(history.events)
    for index in reversed(range(end)):
        event_type = history.events[index].event_type
        if event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
            return history.events[:end]
        if event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED:
            end = index
    return ()


def linked_runs(history: WorkflowHistory) -> Iterator[RunKey]:
    """Yield the runs before and after this one, its children, and those it exchanged signals with.

    Where the history names no such run, one part of the key is empty.
    """
    for event in history.events:
        kind = kind_of(event)
        if kind == "workflow_execution_started":
            yield history.workflow_id, start_of(history).continued_execution_run_id
        elif kind in CLOSING_KINDS:
            yield history.workflow_id, next_run_id(event)
        elif kind == "child_workflow_execution_started":
            child = event.child_workflow_execution_started_event_attributes.workflow_execution
            yield child.workflow_id, child.run_id
        elif kind == "external_workflow_execution_signaled":
            target = event.external_workflow_execution_signaled_event_attributes.workflow_execution
            yield target.workflow_id, target.run_id
        elif kind == "workflow_execution_signaled":
            sender = event.workflow_execution_signaled_event_attributes.external_workflow_execution
            yield sender.workflow_id, sender.run_id

"""Reading history events."""

from collections.abc import Iterator
from typing import Any

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent, WorkflowExecutionStartedEventAttributes
from temporalio.client import WorkflowHistory

RunKey = tuple[str, str]
"""A workflow ID and a run ID."""

_ENDINGS = frozenset(
    f"workflow_execution_{how}"
    for how in ("completed", "failed", "timed_out", "canceled", "terminated", "continued_as_new")
)


def read(event: HistoryEvent) -> tuple[str, Any]:
    """Its kind, such as ``"timer_started"``, and its attributes."""
    field = event.WhichOneof("attributes")
    return (field.removesuffix("_event_attributes"), getattr(event, field)) if field else ("", None)


def start_of(history: WorkflowHistory) -> WorkflowExecutionStartedEventAttributes:
    return history.events[0].workflow_execution_started_event_attributes


def workflow_type(history: WorkflowHistory) -> str:
    return start_of(history).workflow_type.name


def is_closed(history: WorkflowHistory) -> bool:
    return read(history.events[-1])[0] in _ENDINGS


def linked_runs(history: WorkflowHistory) -> Iterator[RunKey]:
    """The runs before and after this one, its children, and those it exchanged signals with."""
    for event in history.events:
        kind, attributes = read(event)
        if kind == "workflow_execution_started":
            yield history.workflow_id, attributes.continued_execution_run_id
        elif kind in _ENDINGS:
            yield history.workflow_id, getattr(attributes, "new_execution_run_id", "")
        elif kind in ("child_workflow_execution_started", "external_workflow_execution_signaled"):
            yield attributes.workflow_execution.workflow_id, attributes.workflow_execution.run_id
        elif kind == "workflow_execution_signaled":
            sender = attributes.external_workflow_execution
            yield sender.workflow_id, sender.run_id


def type_name(event: HistoryEvent) -> str:
    """As the Web UI and Temporal's CLI spell it."""
    name = EventType.Name(event.event_type).removeprefix("EVENT_TYPE_")
    return name.title().replace("_", "")


def describe(event: HistoryEvent) -> str:
    """Its type, and the activity, workflow type, signal or marker that it names."""
    _, attributes = read(event)
    for field in ("activity_type", "workflow_type", "signal_name", "marker_name"):
        if subject := getattr(attributes, field, None):
            return f"{type_name(event)} ({getattr(subject, 'name', subject)})"
    return type_name(event)

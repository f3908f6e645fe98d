"""The options that a fan-out takes from its caller."""

from __future__ import annotations

from enum import Enum
from typing import Any, Final, Protocol, TypedDict, TypeVar

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy

from temporal_threads.proto.fanout_pb2 import ActivitySpec
from temporal_threads.runtime.durations import Duration

T_co = TypeVar("T_co", covariant=True)

_MAX_COUNT = 2**63

# This fills the activity slots of one worker that has temporalio's default settings.
DEFAULT_CONCURRENCY: Final = 100
WAIT_FOR_CANCEL: Final = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED


class Omitted(Enum):
    """The default of an option for which None has a meaning of its own."""

    OMITTED = "omitted"

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED: Final = Omitted.OMITTED


class Method(Protocol[T_co]):
    """An activity that is named through its class, as in ``Store.save``.

    A type checker can tell one by its ``self``, but cannot then follow its other parameters.
    """

    def __call__(_, self: Any, *args: Any, **kwargs: Any) -> T_co: ...


class ActivityOptions(TypedDict, total=False):
    """The options of ``workflow.execute_activity`` that a fan-out accepts.

    They apply to each item, whether it runs alone or in a batch.
    """

    start_to_close_timeout: Duration | None
    schedule_to_close_timeout: Duration | None
    schedule_to_start_timeout: Duration | None
    heartbeat_timeout: Duration | None
    retry_policy: RetryPolicy | None
    task_queue: str | None
    cancellation_type: workflow.ActivityCancellationType
    summary: str | None
    priority: Priority


def priority_of(spec: ActivitySpec) -> Priority:
    """Give the priority that ``spec`` describes."""
    return Priority(
        spec.priority_key or None, spec.fairness_key or None, spec.fairness_weight or None
    )


def check_count(name: str, value: object, *, least: int = 1) -> None:
    """Raise unless the argument called ``name`` is an integer of ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value < _MAX_COUNT:
        raise ValueError(f"{name} must be {least} or more, not {value}")

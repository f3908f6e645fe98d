"""An activity and its options: checked in the caller, and used in the fan-out's workflow."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypedDict

from temporalio import workflow
from temporalio.api.common import v1 as common
from temporalio.common import Priority, RetryPolicy

from temporal_threads.fanout import values
from temporal_threads.proto.fanout_pb2 import Call, Retry
from temporal_threads.runtime.durations import Duration, seconds

HEARTBEAT_SECONDS = 10.0
"""How long a batch or a loader outlasts its worker, unless ``heartbeat_timeout`` is given."""

_THREE_ATTEMPTS = RetryPolicy(maximum_attempts=3)
_TIMEOUTS = ("start_to_close", "schedule_to_close", "schedule_to_start", "heartbeat")
_MAX_COUNT = 2**63


class ActivityOptions(TypedDict, total=False):
    """Those of ``workflow.execute_activity``, which here apply to each item."""

    start_to_close_timeout: Duration | None
    schedule_to_close_timeout: Duration | None
    schedule_to_start_timeout: Duration | None
    heartbeat_timeout: Duration | None
    retry_policy: RetryPolicy | None
    task_queue: str | None
    cancellation_type: workflow.ActivityCancellationType
    summary: str | None
    priority: Priority


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value < _MAX_COUNT:
        raise ValueError(f"{name} must be {least} or more, not {value}")


def complete_args(
    fn: Callable[..., Any] | str, leading: Sequence[str], args: Sequence[Any]
) -> Sequence[Any]:
    """``args`` and the defaults: temporalio drops every type hint if a defaulted one is missing."""
    if isinstance(fn, str):
        return args
    signature = inspect.signature(fn)
    supplied = len(leading) + (next(iter(signature.parameters), None) == "self")
    try:
        bound = signature.bind(*[None] * supplied, *args)
    except TypeError as error:
        shape = ", ".join([*leading, *["..."] * len(args)])
        name = getattr(fn, "__name__", fn)
        raise TypeError(f"{name}() cannot be called as {name}({shape}): {error}") from None
    bound.apply_defaults()
    return bound.args[supplied:]


def describe_call(name: str, args: Sequence[Any], options: ActivityOptions, most: int) -> Call:
    if unknown := sorted(options.keys() - ActivityOptions.__annotations__.keys()):
        known = ", ".join(ActivityOptions.__annotations__)
        raise TypeError(f"a fan-out has no option {unknown[0]!r}: its activity options are {known}")
    converted = [values.serialize(workflow.payload_converter(), arg) for arg in args]
    if (size := values.weigh(converted)) > most:
        raise values.too_large(f"what every call of {name}() shares", size, most)
    priority = options.get("priority") or Priority.default
    call = Call(
        activity=name,
        args=values.pack(converted),
        task_queue=options.get("task_queue"),
        retry=_describe_retry(options.get("retry_policy") or _THREE_ATTEMPTS),
        cancellation_type=options.get(
            "cancellation_type", workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        ),
        summary=options.get("summary"),
        priority_key=priority.priority_key,
        fairness_key=priority.fairness_key,
        fairness_weight=priority.fairness_weight,
    )
    for kind in _TIMEOUTS:
        timeout: Any = options.get(f"{kind}_timeout")
        if timeout is not None:
            setattr(call, f"{kind}_seconds", seconds(timeout, f"{kind}_timeout", positive=True))
    if not (call.start_to_close_seconds or call.schedule_to_close_seconds):
        raise ValueError(
            f"a fan-out of {name}() needs a timeout: pass start_to_close_timeout, the longest "
            "that one item may take"
        )
    return call


def _describe_retry(policy: RetryPolicy) -> Retry:
    if not isinstance(policy, RetryPolicy):
        raise TypeError(f"retry_policy must be a RetryPolicy, not {policy!r}")
    # Raises for a bad one here, where the traceback is the user's.
    policy.apply_to_proto(common.RetryPolicy())
    # These are the server's defaults.
    initial = policy.initial_interval.total_seconds() or 1.0
    maximum = policy.maximum_interval.total_seconds() if policy.maximum_interval else 100 * initial
    return Retry(
        initial_seconds=initial,
        coefficient=policy.backoff_coefficient,
        maximum_seconds=maximum,
        attempts=policy.maximum_attempts,
        non_retryable_types=policy.non_retryable_error_types,
    )


def item_seconds(call: Call) -> float:
    """The longest that one attempt may take."""
    return min(filter(None, (call.start_to_close_seconds, call.schedule_to_close_seconds)))


def first_attempt(call: Call) -> dict[str, Any]:
    """The keywords of ``start_activity``."""
    options: dict[str, Any] = {
        f"{kind}_timeout": timedelta(seconds=length)
        for kind in _TIMEOUTS
        if (length := getattr(call, f"{kind}_seconds"))
    }
    return options | {
        "task_queue": call.task_queue or None,
        "retry_policy": _policy(call.retry, used=0),
        "cancellation_type": workflow.ActivityCancellationType(call.cancellation_type),
        "summary": call.summary or None,
        "priority": Priority(
            call.priority_key or None, call.fairness_key or None, call.fairness_weight or None
        ),
    }


def second_attempt(call: Call) -> dict[str, Any]:
    """The same for an item that has had one attempt, in a batch."""
    return first_attempt(call) | {"retry_policy": _policy(call.retry, used=1)}


def whole_batch(call: Call, slice_seconds: float) -> dict[str, Any]:
    """The same for a batch, which leaves a full timeout to the last item that it starts."""
    options = first_attempt(call)
    options["retry_policy"] = RetryPolicy(maximum_attempts=1)
    for name in ("start_to_close_timeout", "schedule_to_close_timeout"):
        if name in options:
            # The extra second is for reporting that this item timed out.
            options[name] += timedelta(seconds=slice_seconds + 1)
    return options


def _policy(retry: Retry, used: int) -> RetryPolicy:
    initial = min(retry.initial_seconds * retry.coefficient**used, retry.maximum_seconds)
    return RetryPolicy(
        initial_interval=timedelta(seconds=initial),
        backoff_coefficient=retry.coefficient,
        maximum_interval=timedelta(seconds=retry.maximum_seconds),
        maximum_attempts=retry.attempts and max(retry.attempts - used, 1),
        non_retryable_error_types=list(retry.non_retryable_types),
    )

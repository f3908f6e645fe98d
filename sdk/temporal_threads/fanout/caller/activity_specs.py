"""Checking and describing a fan-out's activities: the work, the loader and ``on_failed``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.api.common import v1 as common
from temporalio.common import Priority, RetryPolicy

from temporal_threads import compat
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.per_item import definition_of, is_batch_activity
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.options import WAIT_FOR_CANCEL, ActivityOptions, priority_of
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.sizes import PayloadSizes, packed_size, too_large
from temporal_threads.proto.fanout_pb2 import ActivitySpec, FanOutJob, RetrySpec
from temporal_threads.runtime.durations import seconds

# The default heartbeat timeout of batches and loaders, and so how soon a dead worker is noticed.
_HEARTBEAT_SECONDS = 10.0
_THREE_ATTEMPTS = RetryPolicy(maximum_attempts=3)
_ON_FAILED_ATTEMPTS = RetryPolicy(maximum_attempts=5)
_ON_FAILED_SECONDS = 300
_TIMEOUTS = ("start_to_close", "schedule_to_close", "schedule_to_start", "heartbeat")


def describe_work(call: Arguments, sizes: PayloadSizes) -> tuple[ActivitySpec, type | None]:
    """Describe the activity that processes the items, and give the type of one item's result."""
    definition = definition_of(call.fn)
    if definition is None:
        fix = "mark it with @per_item or @activity.defn"
        if hasattr(call.fn, "__thread_definition__"):
            fix = "to run each item as a thread, pass placement=ChildWorkflow()"
        name, returns = _activity_signature(call.fn, fix)
    else:
        name, returns = definition.name, definition.result_type
    if definition is None and (call.batch_size or 1) > 1:
        raise ValueError(
            f"{name}() is an ordinary activity, which takes one item at a time: mark it with "
            "@per_item in place of @activity.defn, or leave batch_size out"
        )
    first = "items" if definition and definition.per_batch else "item"
    args = _with_defaults(call.fn, [first], call.args)
    work = _describe_activity(name, args, call.activity_options, sizes)
    if definition and not work.heartbeat_seconds:
        work.heartbeat_seconds = _HEARTBEAT_SECONDS
    return work, returns


def describe_loader(source: Paged[object], job: FanOutJob, sizes: PayloadSizes) -> ActivitySpec:
    """Describe the activity that reads the pages of ``job``."""
    name, _ = _activity_signature(source.loader, "mark a loader with @activity.defn")
    if name == job.work.activity and not job.HasField("threads"):
        raise ValueError(f"{name}() cannot be both the loader and the work")
    options = _options_shared_with(job.work)
    options["start_to_close_timeout"] = source.start_to_close_timeout
    options["retry_policy"] = source.retry_policy
    options["task_queue"] = source.task_queue or job.work.task_queue
    args = _with_defaults(source.loader, ["cursor", "limit"], source.args)
    return _describe_activity(name, args, options, sizes)


def describe_on_failed(call: Arguments, job: FanOutJob, sizes: PayloadSizes) -> ActivitySpec:
    """Describe the activity that gets the failed items of ``job``, which has its loader by now."""
    handler = call.on_failed
    assert handler is not None
    if definition := definition_of(handler):
        raise TypeError(
            f"on_failed gets its items in lists as it is: mark {definition.name}() with "
            f"@activity.defn in place of {definition.decorator}"
        )
    name, _ = _activity_signature(handler, "mark on_failed with @activity.defn")
    if name == job.loader.activity:
        raise ValueError(f"{name}() cannot be both the loader and on_failed")
    if name == job.work.activity and not job.HasField("threads"):
        raise ValueError(f"{name}() cannot be both the work and on_failed")
    options = _options_shared_with(job.work)
    options["start_to_close_timeout"] = _ON_FAILED_SECONDS
    options["retry_policy"] = _ON_FAILED_ATTEMPTS
    return _describe_activity(name, _arguments_of_on_failed(handler, call), options, sizes)


def _arguments_of_on_failed(
    handler: Callable[..., object] | str, call: Arguments
) -> Sequence[object]:
    """Give a value for each parameter of ``handler`` that follows the list of failures."""
    if isinstance(handler, str):
        return ()
    for args in (call.args, _with_defaults(call.fn, ["item"], call.args), ()):
        with suppress(TypeError):
            return _with_defaults(handler, ["failures"], args)
    name = getattr(handler, "__name__", handler)
    raise TypeError(
        f"{name}() cannot be on_failed: it must take a list of FailedItem, and then either nothing "
        f"or the fan-out's extra arguments, of which there are {len(call.args)}"
    )


def _options_shared_with(work: ActivitySpec) -> ActivityOptions:
    """Give the options that the loader and ``on_failed`` take over from the items."""
    return ActivityOptions(
        heartbeat_timeout=work.heartbeat_seconds or _HEARTBEAT_SECONDS,
        task_queue=work.task_queue,
        priority=priority_of(work),
    )


def _activity_signature(fn: Callable[..., object] | str, fix: str) -> tuple[str, type | None]:
    """Give the activity type of an ordinary activity, and its return type if that is known."""
    if isinstance(fn, str) and fn:
        return fn, None
    if is_batch_activity(fn):
        raise TypeError("a fan-out takes the @per_item function itself: leave out .activity")
    name, returns = compat.activity_definition(fn)
    if name is None:
        raise TypeError(f"{getattr(fn, '__name__', fn)!r} is not an activity: {fix}")
    return name, returns


def _with_defaults(
    fn: Callable[..., object] | str, leading: Sequence[str], args: Sequence[object]
) -> Sequence[object]:
    """Give ``args``, followed by the default values of the parameters of ``fn`` that they omit.

    temporalio ignores all of an activity's type hints if an argument is missing, even one with a
    default. ``leading`` names the arguments that the fan-out passes before ``args``.
    """
    if isinstance(fn, str):
        return args
    signature = inspect.signature(fn)
    skipped = len(leading) + (next(iter(signature.parameters), None) == "self")
    try:
        bound = signature.bind(*[None] * skipped, *args)
    except TypeError as error:
        shape = ", ".join([*leading, *["..."] * len(args)])
        name = getattr(fn, "__name__", fn)
        raise TypeError(f"{name}() cannot be called as {name}({shape}): {error}") from None
    bound.apply_defaults()
    return bound.args[skipped:]


def _describe_activity(
    name: str, args: Sequence[object], options: ActivityOptions, sizes: PayloadSizes
) -> ActivitySpec:
    converted = [values.serialize(workflow.payload_converter(), arg) for arg in args]
    spec = describe_calls(
        name,
        converted,
        retry_policy=options.get("retry_policy") or _THREE_ATTEMPTS,
        task_queue=options.get("task_queue"),
        priority=options.get("priority") or Priority.default,
        sizes=sizes,
    )
    spec.cancellation_type = options.get("cancellation_type", WAIT_FOR_CANCEL) or 0
    spec.summary = options.get("summary") or ""
    for kind in _TIMEOUTS:
        timeout: Any = options.get(f"{kind}_timeout")
        if timeout is not None:
            setattr(spec, f"{kind}_seconds", seconds(timeout, f"{kind}_timeout", positive=True))
    if not (spec.start_to_close_seconds or spec.schedule_to_close_seconds):
        raise ValueError(
            f"a fan-out of {name}() needs a timeout: pass start_to_close_timeout, the longest "
            "that one item may take"
        )
    return spec


def describe_calls(
    name: str,
    args: Sequence[bytes],
    *,
    retry_policy: RetryPolicy,
    task_queue: str | None,
    priority: Priority,
    sizes: PayloadSizes,
) -> ActivitySpec:
    """Make the part of a spec that activities and threads have in common."""
    if (size := packed_size(args)) > sizes.args:
        raise too_large(f"what every call of {name}() shares", size, sizes.args)
    return ActivitySpec(
        activity=name,
        args=values.pack(args),
        task_queue=task_queue,
        retry=describe_retry(retry_policy),
        priority_key=priority.priority_key,
        fairness_key=priority.fairness_key,
        fairness_weight=priority.fairness_weight,
    )


def describe_retry(policy: RetryPolicy) -> RetrySpec:
    """Check ``policy``, and describe it."""
    if not isinstance(policy, RetryPolicy):
        raise TypeError(f"retry_policy must be a RetryPolicy, not {policy!r}")
    # temporalio validates a policy when it converts one. Make it do so now, in the user's call.
    policy.apply_to_proto(common.RetryPolicy())
    # The workflow schedules some retries itself, so it needs the server's defaults filled in.
    initial = policy.initial_interval.total_seconds() or 1.0
    maximum = policy.maximum_interval.total_seconds() if policy.maximum_interval else 100 * initial
    return RetrySpec(
        initial_seconds=initial,
        coefficient=policy.backoff_coefficient,
        maximum_seconds=maximum,
        attempts=policy.maximum_attempts,
        non_retryable_types=policy.non_retryable_error_types,
    )

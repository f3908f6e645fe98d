"""Checking the arguments of ``parallel_map`` and ``for_each``, and making a job of them.

Everything is checked here, before a command is sent, so that an error has the user's traceback.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from temporalio import workflow
from temporalio.api.common import v1 as common
from temporalio.common import Priority, RetryPolicy
from temporalio.converter import ActivitySerializationContext

from temporal_threads import compat
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.per_item import definition_of, is_batch_activity
from temporal_threads.fanout.names import WORKFLOW_TYPE
from temporal_threads.fanout.options import ActivityOptions, check_count
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.sizes import PayloadSizes, packed_size, too_large
from temporal_threads.proto.fanout_pb2 import ActivitySpec, FanOutJob, RetrySpec
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.durations import seconds
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.threads.current import current_thread

# The default heartbeat timeout of batches and loaders, and so how soon a dead worker is noticed.
_HEARTBEAT_SECONDS = 10.0
_THREE_ATTEMPTS = RetryPolicy(maximum_attempts=3)
_TIMEOUTS = ("start_to_close", "schedule_to_close", "schedule_to_start", "heartbeat")
_MAX_UINT32 = 2**32 - 1


@dataclass(frozen=True)
class PreparedJob:
    """A checked job, and the parts of the call that stay in the caller."""

    job: FanOutJob
    items: Sequence[object] | None
    """The items, or None if a loader reads them."""
    result_type: type | None


def prepare_job(
    fn: Callable[..., object] | str,
    items: Sequence[object] | Paged[object],
    args: Sequence[object],
    options: ActivityOptions,
    *,
    concurrency: int,
    batch_size: int | None,
    tolerated_failures: int | None,
    keep_results: bool,
    result_type: type | None = None,
) -> PreparedJob:
    """Describe a call of a fan-out, or raise ``TypeError``, ``ValueError`` or ``LimitError``."""
    run, thread = current_run(), current_thread()
    sizes = PayloadSizes(run.part(Budget).max_payload)
    check_count("concurrency", concurrency)
    _check_converter(run)
    definition = definition_of(fn)
    if definition is None:
        name, returns = _activity_signature(fn, "mark it with @per_item or @activity.defn")
    else:
        name, returns = definition.name, definition.hints.get("return")
    if batch_size is not None:
        check_count("batch_size", batch_size)
        if definition is None and batch_size > 1:
            raise ValueError(
                f"{name}() is an ordinary activity, which takes one item at a time: mark it with "
                "@per_item in place of @activity.defn, or leave batch_size out"
            )
    job = FanOutJob(
        work=_describe_activity(name, _with_defaults(fn, ["item"], args), options, sizes),
        batched=definition is not None,
        concurrency=min(concurrency, _MAX_UINT32),
        batch_size=min(batch_size or 0, _MAX_UINT32),
        keep_results=keep_results,
        tolerated_failures=tolerated_failures,
        caller_path=thread.path,
        caller_name=thread.name,
        started_at=workflow.time(),
    )
    if job.batched and not job.work.heartbeat_seconds:
        job.work.heartbeat_seconds = _HEARTBEAT_SECONDS
    if isinstance(items, Paged):
        job.loader.CopyFrom(_describe_loader(items, job.work, options, sizes))
        job.page_size = min(items.page_size, _MAX_UINT32)
        if items.total is not None:
            job.total = items.total
        return PreparedJob(job, None, result_type or returns)
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        fix = "sorted(items)" if isinstance(items, set | frozenset) else "a list or paged(...)"
        raise TypeError(f"items must be a sequence, not a {type(items).__name__}: pass {fix}")
    job.total = len(items)
    # The user may change their list while the fan-out runs. A range cannot change, and may be huge.
    snapshot = items if isinstance(items, range) else tuple(items)
    return PreparedJob(job, snapshot, result_type or returns)


def _check_converter(run: Run) -> None:
    """Refuse a payload converter that depends on the serialization context.

    A fan-out writes each value in one workflow or activity, and reads it in another.
    """
    info = run.info
    in_activity = ActivitySerializationContext(
        info.namespace, None, None, info.task_queue, WORKFLOW_TYPE, WORKFLOW_TYPE, is_local=False
    )
    own = workflow.payload_converter()
    if run.converter(WORKFLOW_TYPE) is not own or run.converter(in_activity) is not own:
        raise TypeError(
            "a fan-out cannot use a payload converter that depends on the serialization context: "
            "move that part into a payload codec, or have with_context() return self"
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


def _describe_loader(
    source: Paged[object], work: ActivitySpec, work_options: ActivityOptions, sizes: PayloadSizes
) -> ActivitySpec:
    name, _ = _activity_signature(source.loader, "mark a loader with @activity.defn")
    if name == work.activity:
        raise ValueError(f"{name}() cannot be both the loader and the work")
    options = ActivityOptions(
        start_to_close_timeout=source.start_to_close_timeout,
        heartbeat_timeout=work.heartbeat_seconds or _HEARTBEAT_SECONDS,
        retry_policy=source.retry_policy,
        task_queue=source.task_queue or work.task_queue,
    )
    if "priority" in work_options:
        options["priority"] = work_options["priority"]
    args = _with_defaults(source.loader, ["cursor", "limit"], source.args)
    return _describe_activity(name, args, options, sizes)


def _describe_activity(
    name: str, args: Sequence[object], options: ActivityOptions, sizes: PayloadSizes
) -> ActivitySpec:
    if unknown := sorted(options.keys() - ActivityOptions.__annotations__.keys()):
        known = ", ".join(ActivityOptions.__annotations__)
        raise TypeError(f"a fan-out has no option {unknown[0]!r}: its activity options are {known}")
    converted = [values.serialize(workflow.payload_converter(), arg) for arg in args]
    if (size := packed_size(converted)) > sizes.args:
        raise too_large(f"what every call of {name}() shares", size, sizes.args)
    priority = options.get("priority") or Priority.default
    spec = ActivitySpec(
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
            setattr(spec, f"{kind}_seconds", seconds(timeout, f"{kind}_timeout", positive=True))
    if not (spec.start_to_close_seconds or spec.schedule_to_close_seconds):
        raise ValueError(
            f"a fan-out of {name}() needs a timeout: pass start_to_close_timeout, the longest "
            "that one item may take"
        )
    return spec


def _describe_retry(policy: RetryPolicy) -> RetrySpec:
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

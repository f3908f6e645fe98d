"""``parallel_map`` and ``for_each``."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, Unpack, overload

from temporalio import workflow
from temporalio.converter import ActivitySerializationContext

from temporal_threads import compat
from temporal_threads.fanout.activity import per_item
from temporal_threads.fanout.caller import Caller
from temporal_threads.fanout.names import WORKFLOW_TYPE
from temporal_threads.fanout.options import (
    HEARTBEAT_SECONDS,
    ActivityOptions,
    check_count,
    complete_args,
    describe_call,
)
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.report import Report
from temporal_threads.fanout.values import Sizes
from temporal_threads.proto.fanout_pb2 import Call, Job
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.threads.current import current_thread

T = TypeVar("T")

# The activity slots of one worker with temporalio's defaults.
_CONCURRENCY = 100
_MAX_UINT32 = 2**32 - 1


@overload
async def parallel_map(
    fn: Callable[..., Awaitable[T]],
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = ...,
    batch_size: int | None = None,
    **options: Unpack[ActivityOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: Callable[..., T],
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = ...,
    batch_size: int | None = None,
    **options: Unpack[ActivityOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = ...,
    batch_size: int | None = None,
    result_type: type | None = None,
    **options: Unpack[ActivityOptions],
) -> list[Any]: ...


async def parallel_map(
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = _CONCURRENCY,
    batch_size: int | None = None,
    result_type: type | None = None,
    **options: Unpack[ActivityOptions],
) -> list[Any]:
    """``for_each`` that tolerates no failure, and gives the results in input order.

    The results pass through the caller's history. Before they would not fit, the rest is
    cancelled and ``LimitError`` is raised.
    """
    caller = _prepare(fn, items, args, options, concurrency, batch_size, 0, True, result_type)
    report = await caller.run()
    return [caller.results[index] for index in range(report.succeeded)]


async def for_each(
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = _CONCURRENCY,
    batch_size: int | None = None,
    tolerated_failures: int | None = 0,
    **options: Unpack[ActivityOptions],
) -> Report:
    """Run ``fn(item, *args)`` for every item, with ``concurrency`` activities at a time.

    ``fn`` is a ``@per_item`` function, whose batches size themselves unless ``batch_size`` is
    given, or an ordinary activity or its name. Timeouts and the retry policy apply to each item;
    a timeout is required, and the default is three attempts.

    Once more than ``tolerated_failures`` items have failed (``None`` for no limit), the rest is
    cancelled and ``ItemFailedError`` is raised. However it ends, a cancel included, it first
    waits for its running activities. Items are converted as they are needed, so do not change
    them meanwhile.
    """
    if tolerated_failures is not None:
        check_count("tolerated_failures", tolerated_failures, least=0)
    caller = _prepare(fn, items, args, options, concurrency, batch_size, tolerated_failures, False)
    return await caller.run()


def _prepare(
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    args: Sequence[Any],
    options: ActivityOptions,
    concurrency: int,
    batch_size: int | None,
    tolerated_failures: int | None,
    keep_results: bool,
    result_type: Any = None,
) -> Caller:
    run, thread = current_run(), current_thread()
    sizes = Sizes(run.part(Budget).max_payload)
    check_count("concurrency", concurrency)
    _check_converter(run)
    definition = per_item.definition_of(fn)
    if definition is None:
        name, returns = _activity(fn, "mark it with @per_item or @activity.defn")
    else:
        name, returns = definition.name, definition.hints.get("return")
    if batch_size is not None:
        check_count("batch_size", batch_size)
        if definition is None and batch_size > 1:
            raise ValueError(
                f"{name}() is an ordinary activity, which takes one item at a time: mark it with "
                "@per_item in place of @activity.defn, or leave batch_size out"
            )
    job = Job(
        work=describe_call(name, complete_args(fn, ["item"], args), options, sizes.args),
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
        job.work.heartbeat_seconds = HEARTBEAT_SECONDS
    if isinstance(items, Paged):
        job.loader.CopyFrom(_describe_loader(items, job.work, options, sizes))
        job.page_size = min(items.page_size, _MAX_UINT32)
        if items.total is not None:
            job.total = items.total
        return Caller(run, job, None, result_type or returns)
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        fix = "sorted(items)" if isinstance(items, set | frozenset) else "a list or paged(...)"
        raise TypeError(f"items must be a sequence, not a {type(items).__name__}: pass {fix}")
    job.total = len(items)
    held = items if isinstance(items, range) else tuple(items)
    return Caller(run, job, held, result_type or returns)


def _check_converter(run: Run) -> None:
    """A value is written in one workflow or activity, and read in another."""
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


def _describe_loader(
    source: Paged[Any], work: Call, options: ActivityOptions, sizes: Sizes
) -> Call:
    name, _ = _activity(source.loader, "mark a loader with @activity.defn")
    if name == work.activity:
        raise ValueError(f"{name}() cannot be both the loader and the work")
    own = ActivityOptions(
        start_to_close_timeout=source.start_to_close_timeout,
        heartbeat_timeout=work.heartbeat_seconds or HEARTBEAT_SECONDS,
        retry_policy=source.retry_policy,
        task_queue=source.task_queue or work.task_queue,
    )
    if "priority" in options:
        own["priority"] = options["priority"]
    args = complete_args(source.loader, ["cursor", "limit"], source.args)
    return describe_call(name, args, own, sizes.args)


def _activity(fn: Callable[..., Any] | str, fix: str) -> tuple[str, Any]:
    """An activity's type, and that of its result."""
    if isinstance(fn, str) and fn:
        return fn, None
    if getattr(fn, "__per_item_activity__", False):
        raise TypeError("a fan-out takes the @per_item function itself: leave out .activity")
    name, returns = compat.activity_definition(fn)
    if name is None:
        raise TypeError(f"{getattr(fn, '__name__', fn)!r} is not an activity: {fix}")
    return name, returns

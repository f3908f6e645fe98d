"""``parallel_map``, which runs a function over many items and gives all the results."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Unpack, overload

from temporalio.common import Priority, RetryPolicy
from temporalio.workflow import ActivityCancellationType

from temporal_threads.fanout.api.signatures import (
    Args,
    Item,
    Items,
    MapOptions,
    OnFailed,
    PerBatch,
    Rows,
    T,
)
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.caller.call import FanOutCall
from temporal_threads.fanout.caller.job import Results, prepare_job
from temporal_threads.fanout.options import DEFAULT_CONCURRENCY, WAIT_FOR_CANCEL, Method
from temporal_threads.fanout.paging import Paged
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.placement import ChildWorkflow


@overload
async def parallel_map(
    fn: PerBatch[Callable[[list[Item], *Args], Awaitable[None] | None]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[None]: ...


@overload
async def parallel_map(
    fn: PerBatch[Callable[[list[Item], *Args], Awaitable[Rows[T]] | Rows[T]]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: Callable[[Item, *Args], Awaitable[T]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: Callable[[Item, *Args], T],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: Method[Awaitable[T]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: Method[T],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[T]: ...


@overload
async def parallel_map(
    fn: str,
    items: Items[Item],
    *args: *Args,
    result_type: type | None = None,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[MapOptions],
) -> list[Any]: ...


async def parallel_map(  # type: ignore[misc]
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    on_failed: Callable[..., Any] | str | None = None,
    rate: RateLimit | None = None,
    placement: ChildWorkflow | None = None,
    result_type: type | None = None,
    start_to_close_timeout: Duration | None = None,
    schedule_to_close_timeout: Duration | None = None,
    schedule_to_start_timeout: Duration | None = None,
    heartbeat_timeout: Duration | None = None,
    retry_policy: RetryPolicy | None = None,
    task_queue: str | None = None,
    cancellation_type: ActivityCancellationType = WAIT_FOR_CANCEL,
    summary: str | None = None,
    priority: Priority = Priority.default,
    **unknown: object,
) -> list[Any]:
    """Run ``fn(item, *args)`` for every item, and give the results in input order.

    The options are those of ``for_each``, but no failure is tolerated: the first item that fails
    for good goes to ``on_failed``, and ``ItemFailedError`` is raised. ``result_type`` is for an
    activity that is given by name.

    The results pass through the caller's history. If they would not fit there, the remaining items
    are cancelled and ``LimitError`` is raised.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.KEPT)
    call = FanOutCall(current_run(), prepared)
    report = await call.run()
    return [call.results[index] for index in range(report.succeeded)]

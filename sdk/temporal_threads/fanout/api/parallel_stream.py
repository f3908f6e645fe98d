"""``parallel_stream``, which runs a function over many items and gives each result as it comes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack, overload

from temporalio.common import Priority, RetryPolicy
from temporalio.workflow import ActivityCancellationType

from temporal_threads.fanout.api.signatures import (
    Args,
    EachOptions,
    Item,
    Items,
    OnFailed,
    PerBatch,
    Rows,
    T,
)
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.caller.job import Results, prepare_job
from temporal_threads.fanout.caller.stream import ResultStream, StreamBlock
from temporal_threads.fanout.options import (
    DEFAULT_CONCURRENCY,
    OMITTED,
    WAIT_FOR_CANCEL,
    Method,
    Omitted,
)
from temporal_threads.fanout.paging import Paged
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.placement import ChildWorkflow


@overload
def parallel_stream(
    fn: PerBatch[Callable[[list[Item], *Args], Awaitable[None] | None]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[None], None]: ...


@overload
def parallel_stream(
    fn: PerBatch[Callable[[list[Item], *Args], Awaitable[Rows[T]] | Rows[T]]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[T], None]: ...


@overload
def parallel_stream(
    fn: Callable[[Item, *Args], Awaitable[T]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[T], None]: ...


@overload
def parallel_stream(
    fn: Callable[[Item, *Args], T],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[T], None]: ...


@overload
def parallel_stream(
    fn: Method[Awaitable[T]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[T], None]: ...


@overload
def parallel_stream(
    fn: Method[T],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[T], None]: ...


@overload
def parallel_stream(
    fn: str,
    items: Items[Item],
    *args: *Args,
    result_type: type | None = None,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> AbstractAsyncContextManager[ResultStream[Any], None]: ...


def parallel_stream(  # type: ignore[misc]
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    tolerated_failures: int | Omitted | None = OMITTED,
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
) -> AbstractAsyncContextManager[ResultStream[Any], None]:
    """Run ``fn(item, *args)`` for every item during an ``async with`` block.

    The block gets a ``ResultStream``, which gives the results in the order in which the items end::

        async with parallel_stream(fetch, urls, start_to_close_timeout=60) as results:
            async for result in results:
                pages[result.index] = result.value

    If the results are not taken, the fan-out soon starts no more items. Leaving the block early
    cancels the fan-out, and waits for the items that are running.

    The options are those of ``for_each``, and its errors are raised from the iteration. As in
    ``parallel_map``, the results pass through the caller's history, and ``result_type`` is for an
    activity that is given by name.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.STREAMED)
    return StreamBlock(current_run(), prepared)

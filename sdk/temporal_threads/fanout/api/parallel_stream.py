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
    """Run ``fn(item, *args)`` for every item, and give each result as it arrives.

    Use it as ``async with parallel_stream(...) as results``, and read the ``ResultStream`` with
    ``async for``. Results come in the order in which their activities or threads end. Once
    ``concurrency`` results are waiting to be read, the fan-out starts no more items.

    Leaving the block early, even by continue-as-new, cancels the fan-out and waits for its running
    items. The fan-out's errors are raised from the iteration, after the results that have already
    arrived. If the block is left before that, the error is only logged.

    The results pass through the caller's history, with the same limits as in ``parallel_map``. To
    spare that history, a stream that has delivered results 500 times begins to hold them back and
    send them together, for up to a hundredth of its age. ``for_each`` gives the details of
    ``on_failed``, ``rate`` and ``placement``.

    Args:
        fn: A ``@per_item`` or ``@per_batch`` function, an ordinary activity or its name, or with
            ``placement`` a ``@thread`` function.
        items: A sequence, or ``paged(...)``. Do not change an item while the fan-out runs.
        *args: Passed to every call, after the item.
        concurrency: The most activities, or ``@thread`` items, that run at once. Default: 100.
        batch_size: The most items in one activity. Default: about half a second of work, or up to
            1,000 items for a ``@per_batch`` function.
        tolerated_failures: How many items may fail, or None for any number. Default: 0, or any
            number with ``on_failed``.
        on_failed: An activity that gets the failed items, in lists of ``FailedItem``. Default:
            none.
        rate: A rate limit from which each attempt at an item takes a token. Default: none.
        placement: Runs each item as a child workflow with these options. Default: items run in
            activities.
        result_type: The type of one result, for an activity that is given by name. Default: the
            function's return hint.
        start_to_close_timeout: The longest that one attempt at one item may take. Activities need
            this or ``schedule_to_close_timeout``.
        schedule_to_close_timeout: The longest that all attempts at one item may take. Default: no
            limit.
        schedule_to_start_timeout: The longest that an activity may wait for a worker. Default: no
            limit.
        heartbeat_timeout: How soon a dead worker is noticed. Default: 10 seconds, but none for an
            ordinary activity without ``rate``.
        retry_policy: Applies to each item. Default: three attempts, or one for a ``@thread`` item.
        task_queue: Where the activities run. Default: the calling workflow's task queue.
        cancellation_type: As in ``workflow.execute_activity``. Default:
            ``WAIT_CANCELLATION_COMPLETED``.
        summary: The activities' summary in the Web UI. Default: none.
        priority: The activities' priority. Default: the calling workflow's.
        **unknown: Any other option raises ``TypeError``.

    Raises:
        ItemFailedError: More than ``tolerated_failures`` items failed.
        LimitError: A value is too large, or the results do not fit in a history.
        ActivityError: The loader failed.
        FanOutError: Another part of the job failed, such as ``on_failed``.
        ThreadsError: An activity is not registered, the loader repeated a page, or the fan-out's
            workflow was terminated.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.STREAMED)
    return StreamBlock(current_run(), prepared)

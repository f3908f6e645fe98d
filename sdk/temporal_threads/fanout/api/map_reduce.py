"""``map_reduce``, which runs a function over many items and combines the results into one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Unpack, overload

from temporalio.common import Priority, RetryPolicy
from temporalio.workflow import ActivityCancellationType

from temporal_threads.fanout.api.signatures import (
    Args,
    Item,
    Items,
    OnFailed,
    PerBatch,
    ReduceOptions,
    Rows,
    T,
)
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.caller.call import FanOutCall
from temporal_threads.fanout.caller.job import Results, prepare_job
from temporal_threads.fanout.options import DEFAULT_CONCURRENCY, OMITTED, WAIT_FOR_CANCEL, Omitted
from temporal_threads.fanout.paging import Paged
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run


@overload
async def map_reduce(
    fn: PerBatch[Callable[[list[Item], *Args], Awaitable[Rows[T]] | Rows[T]]],
    items: Items[Item],
    *args: *Args,
    initial: T = ...,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[ReduceOptions],
) -> T: ...


@overload
async def map_reduce(
    fn: Callable[[Item, *Args], Awaitable[T]],
    items: Items[Item],
    *args: *Args,
    initial: T = ...,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[ReduceOptions],
) -> T: ...


@overload
async def map_reduce(
    fn: Callable[[Item, *Args], T],
    items: Items[Item],
    *args: *Args,
    initial: T = ...,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[ReduceOptions],
) -> T: ...


async def map_reduce(  # type: ignore[misc]
    fn: Callable[..., Any],
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    initial: Any = OMITTED,
    concurrency: int = DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    tolerated_failures: int | Omitted | None = OMITTED,
    on_failed: Callable[..., Any] | str | None = None,
    rate: RateLimit | None = None,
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
) -> Any:
    """Run ``fn(item, *args)`` for every item, and return the results combined into one.

    The results are combined on the activity workers, in any order, so with ``paged`` there may be
    any number of items. Each item that succeeds counts exactly once, however often it ran, and an
    item that fails does not count. ``for_each`` gives the details of ``on_failed`` and ``rate``.

    The total may take 500 KB. It is converted by the return hint of ``fn``, so it must have the
    type of one item's result.

    Args:
        fn: A function marked with ``@per_item(combine=...)`` or ``@per_batch(combine=...)``.
        items: A sequence, or ``paged(...)``. Do not change an item while the fan-out runs.
        *args: Passed to every call, after the item.
        initial: A value of the result's type. It is combined with the results once, and is the
            total if there are none. Default: no such value.
        concurrency: The most activities that run at once. Default: 100.
        batch_size: The most items in one activity. Default: about half a second of work, or up to
            1,000 items for a ``@per_batch`` function.
        tolerated_failures: How many items may fail, or None for any number. Default: 0, or any
            number with ``on_failed``.
        on_failed: An activity that gets the failed items, in lists of ``FailedItem``. Default:
            none.
        rate: A rate limit from which each attempt at an item takes a token. Default: none.
        start_to_close_timeout: The longest that one attempt at one item may take. This or
            ``schedule_to_close_timeout`` is required.
        schedule_to_close_timeout: The longest that all attempts at one item may take. Default: no
            limit.
        schedule_to_start_timeout: The longest that an activity may wait for a worker. Default: no
            limit.
        heartbeat_timeout: How soon a dead worker is noticed. Default: 10 seconds.
        retry_policy: Applies to each item. Default: three attempts.
        task_queue: Where the activities run. Default: the calling workflow's task queue.
        cancellation_type: As in ``workflow.execute_activity``. Default:
            ``WAIT_CANCELLATION_COMPLETED``.
        summary: The activities' summary in the Web UI. Default: none.
        priority: The activities' priority. Default: the calling workflow's.
        **unknown: Any other option raises ``TypeError``.

    Raises:
        ItemFailedError: More than ``tolerated_failures`` items failed.
        LimitError: A value or the total is too large.
        ActivityError: The loader failed.
        FanOutError: ``combine`` raised, and that error is the ``cause``. Or another part of the job
            failed, such as ``on_failed``.
        ThreadsError: No item succeeded and there is no ``initial``, an activity is not registered,
            or the loader repeated a page.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.COMBINED)
    call = FanOutCall(current_run(), prepared)
    await call.run()
    return call.total()

"""``for_each``, which runs a function over many items and reports how they ended."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
)
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.caller.call import FanOutCall
from temporal_threads.fanout.caller.job import Results, prepare_job
from temporal_threads.fanout.options import (
    DEFAULT_CONCURRENCY,
    OMITTED,
    WAIT_FOR_CANCEL,
    Method,
    Omitted,
)
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.report import Report
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.placement import ChildWorkflow


@overload
async def for_each(
    fn: PerBatch[Callable[[list[Item], *Args], object]],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> Report: ...


@overload
async def for_each(
    fn: Callable[[Item, *Args], object],
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> Report: ...


@overload
async def for_each(
    fn: Method[object] | str,
    items: Items[Item],
    *args: *Args,
    on_failed: OnFailed[Item, *Args] | None = None,
    **options: Unpack[EachOptions],
) -> Report: ...


async def for_each(  # type: ignore[misc]
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    tolerated_failures: int | Omitted | None = OMITTED,
    on_failed: Callable[..., Any] | str | None = None,
    rate: RateLimit | None = None,
    placement: ChildWorkflow | None = None,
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
) -> Report:
    """Run ``fn(item, *args)`` for every item, and report how many succeeded and failed.

    However the call ends, even by a cancel, it first waits for the items that are running.

    Args:
        fn: A ``@per_item`` or ``@per_batch`` function, an ordinary activity or its name, or with
            ``placement`` a ``@thread`` function.
        items: A sequence, or ``paged(...)`` for any number of items. They are converted as they
            are needed, so do not change them while the fan-out runs.
        concurrency: The most activities, or threads, that run at a time.
        batch_size: The most items in one activity. By default a ``@per_item`` function's batches
            are sized by its speed, and a ``@per_batch`` function gets up to 1,000 items.
        tolerated_failures: How many items may fail for good, or None for any number. The default
            is 0, or with ``on_failed`` any number.
        on_failed: An activity that gets every item that has failed for good, at least once, in
            lists of ``FailedItem``. If it has parameters for ``args``, it gets those too. One that
            is given by name gets only the list.
        rate: A rate limit from which each attempt at an item takes one token.
        placement: Run each item as a child-workflow thread with these options. Its ``id`` is a
            template, such as ``"doc-{item}"``, ``"doc-{item.key}"`` or ``"row-{index}"``. Of the
            options below, only ``retry_policy`` then applies.
        start_to_close_timeout: The longest that one attempt at one item may take, or one call of a
            ``@per_batch`` function. This or ``schedule_to_close_timeout`` is required.
        retry_policy: For each item. The default is three attempts, or one for a thread.

    The other options are those of ``workflow.execute_activity``, and apply to each item.

    Raises:
        ItemFailedError: More than ``tolerated_failures`` items failed. The rest were cancelled.
        LimitError: A value is too large. A sequence that the caller's history cannot hold is
            refused before any item runs.
        FanOutError: The fan-out itself could not go on, as when ``on_failed`` failed.
        ActivityError: The loader failed.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.DROPPED)
    return await FanOutCall(current_run(), prepared).run()

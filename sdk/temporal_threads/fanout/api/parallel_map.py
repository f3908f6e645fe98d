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
    """Run ``fn(item, *args)`` for every item, and return the results in the order of the items.

    No failure is tolerated: the first item that fails goes to ``on_failed``, if there is one, and
    ends the fan-out. An item may run more than once, so make ``fn`` safe to repeat. However the
    call ends, it first cancels the running activities and waits for them. ``for_each`` gives the
    details of ``on_failed``, ``rate`` and ``placement``.

    The results pass through the caller's history, which holds about 35 MB of items and results.
    Each running ``parallel_map``, ``map_reduce`` or ``parallel_stream`` keeps 1.5 MB of that
    history free, so a workflow runs at most 25 of them at once, and the others wait their turn.

    At most about 15 MB of results may arrive at once. An activity whose result is larger than 15 MB
    / ``concurrency`` first asks the fan-out's workflow for room. It waits for 30 seconds or half
    the rest of its timeout, whichever is less, and goes ahead if no workflow worker has answered.
    ``@thread`` items do not ask. If dozens of large results arrive unannounced, the server may
    terminate the fan-out's workflow.

    Args:
        fn: A ``@per_item`` or ``@per_batch`` function, an ordinary activity or its name, or with
            ``placement`` a ``@thread`` function.
        items: A sequence, or ``paged(...)``. Do not change an item while the fan-out runs.
        *args: Passed to every call, after the item.
        concurrency: The most activities, or ``@thread`` items, that run at once. Default: 100.
        batch_size: The most items in one activity. Default: about half a second of work, or up to
            1,000 items for a ``@per_batch`` function.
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
        ItemFailedError: An item failed.
        LimitError: A value is too large, or the results do not fit in a history.
        ActivityError: The loader failed.
        FanOutError: Another part of the job failed, such as ``on_failed``.
        ThreadsError: An activity is not registered, the loader repeated a page, or the fan-out's
            workflow was terminated.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.KEPT)
    call = FanOutCall(current_run(), prepared)
    report = await call.run()
    return [call.results[index] for index in range(report.succeeded)]

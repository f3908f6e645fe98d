"""``parallel_map`` and ``for_each``, with which a workflow runs a function over many items."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, Unpack, overload

from temporal_threads.fanout.caller.call import FanOutCall
from temporal_threads.fanout.caller.job import prepare_job
from temporal_threads.fanout.options import ActivityOptions, check_count
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.report import Report
from temporal_threads.runtime.run import current_run

T = TypeVar("T")

# This fills the activity slots of one worker that has temporalio's default settings.
_DEFAULT_CONCURRENCY = 100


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
    concurrency: int = _DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    result_type: type | None = None,
    **options: Unpack[ActivityOptions],
) -> list[Any]:
    """Run ``fn(item, *args)`` for every item, and give the results in input order.

    It works as ``for_each`` does, but raises ``ItemFailedError`` as soon as one item has finally
    failed. The results pass through the caller's history. If they would not fit there, the
    remaining items are cancelled and ``LimitError`` is raised.
    """
    prepared = prepare_job(
        fn,
        items,
        args,
        options,
        concurrency=concurrency,
        batch_size=batch_size,
        tolerated_failures=0,
        keep_results=True,
        result_type=result_type,
    )
    call = FanOutCall(current_run(), prepared)
    report = await call.run()
    return [call.results[index] for index in range(report.succeeded)]


async def for_each(
    fn: Callable[..., Any] | str,
    items: Sequence[Any] | Paged[Any],
    *args: Any,
    concurrency: int = _DEFAULT_CONCURRENCY,
    batch_size: int | None = None,
    tolerated_failures: int | None = 0,
    **options: Unpack[ActivityOptions],
) -> Report:
    """Run ``fn(item, *args)`` for every item, with ``concurrency`` activities at a time.

    ``fn`` is a ``@per_item`` function, an ordinary activity, or the name of an ordinary activity.
    A ``@per_item`` function runs in batches, which size themselves unless ``batch_size`` is given.
    Timeouts and the retry policy apply to each item. A timeout is required, and by default an item
    has three attempts.

    Once more than ``tolerated_failures`` items have failed (``None`` for no limit), the remaining
    items are cancelled and ``ItemFailedError`` is raised. However the call ends, even by a cancel,
    it first waits for its running activities. Items are converted as they are needed, so do not
    change them while it runs. A sequence that the caller's history cannot hold is refused with
    ``LimitError`` before any item runs.
    """
    if tolerated_failures is not None:
        check_count("tolerated_failures", tolerated_failures, least=0)
    prepared = prepare_job(
        fn,
        items,
        args,
        options,
        concurrency=concurrency,
        batch_size=batch_size,
        tolerated_failures=tolerated_failures,
        keep_results=False,
    )
    return await FanOutCall(current_run(), prepared).run()

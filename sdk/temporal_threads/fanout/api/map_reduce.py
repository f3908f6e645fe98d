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
    """Run ``fn(item, *args)`` for every item, and give the results combined into one.

    ``fn`` is marked with ``@per_item(combine=...)`` or ``@per_batch(combine=...)``. Its results are
    combined on the activity workers, in any order, so there may be any number of them. Each item
    that succeeds counts exactly once, however often it ran, and one that fails does not count.

    ``initial`` is combined with the results once, and is the total if there are none. Without it,
    that case raises ``ThreadsError``. The other options and errors are those of ``for_each``. A
    ``combine`` that raises ends the fan-out with ``FanOutError``.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.COMBINED)
    call = FanOutCall(current_run(), prepared)
    await call.run()
    return call.total()

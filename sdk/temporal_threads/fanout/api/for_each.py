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
    """Run ``fn(item, *args)`` for every item, and report how many succeeded and how many failed.

    The results are dropped, so with ``paged`` there may be any number of items. An item may run
    more than once, so make ``fn`` safe to repeat. However the call ends, even by a cancel, it first
    cancels the running activities and waits for them. Durations are seconds or a ``timedelta``.

    **With ``on_failed``**, the fan-out does not end until that activity has had every failed item,
    even if the fan-out fails or is cancelled. If the caller loses a lease, the log names the items
    that ``on_failed`` missed. The activity runs on the items' task queue, heartbeats by itself, and
    has five attempts of five minutes each. Its calls can overlap, a list can come twice after a
    crash, and slow calls hold the fan-out back. It gets ``args`` too if it has parameters for them,
    unless it is given by name.

    **With ``rate``**, an activity takes its tokens on its worker, just before it calls ``fn``:

    - A ``@per_item`` batch holds at most a fifth of a second of the rate, and about a quarter of a
      second of work, even with a larger ``batch_size``.
    - A ``@per_batch`` call takes a token for each item, and the shorter calls that follow an error
      take new ones.
    - An ordinary activity cannot complete asynchronously.
    - Tokens expire after about a second. So the items behind a slow one take new tokens, and so
      does a sync item that has had to wait for a thread or a process.
    - The activities that wait are those for about half a second of the rate, or one or two if the
      rate is slow. Slow items still reach ``concurrency``.
    - A waiting activity heartbeats. A worker that dies during the wait counts as having died while
      it ran the item.
    - A worker that shuts down gives its waiting items back, and they lose no attempt. The exception
      is an ordinary activity that has heartbeat details from an earlier attempt. It spends an
      attempt to keep them, unless that attempt is its last.
    - If the fan-out is paused, an item that has waited for over two seconds does not start when its
      token comes.

    **With ``placement``**, each item is a child-workflow thread:

    - The timeouts, ``task_queue``, ``summary`` and ``priority`` go in the ``ChildWorkflow``, and
      are refused here, as are ``batch_size`` and ``cancellation_type``.
    - The placement's ``id`` is a template. ``{item}`` is the item, and ``{item.key}`` or
      ``{item[0]}`` is a part of it, under its serialized name. The value must serialize as a string
      or an integer. ``{index}`` is the item's position, from 0. Write a brace as ``{{`` or ``}}``.
    - An ``id`` with no field gets ``-1``, ``-2`` and so on. The default is the fan-out's own
      workflow ID, a slash and the index.
    - An item fails if its ID cannot be made, or if a running workflow has that ID. An item that an
      operator cancels or terminates has failed, and is not retried.
    - With ``rate``, the fan-out's workflow takes a token for each item that can start. Give
      ``retry_policy`` to the fan-out then, and not to the placement.
    - In ``for_each``, an item's workflow returns None in place of a result that is larger than 15
      MB / ``concurrency``.

    Args:
        fn: A ``@per_item`` or ``@per_batch`` function, an ordinary activity or its name, or with
            ``placement`` a ``@thread`` function.
        items: A sequence, or ``paged(...)`` for any number of items. They are converted as they are
            needed, so do not change an item while the fan-out runs.
        *args: Passed to every call, after the item.
        concurrency: The most activities, or ``@thread`` items, that run at once. Default: 100. More
            than 2,000 counts as 2,000. Large values lower it, so that about 5 MB of items, and of
            expected results, are in flight.
        batch_size: The most items in one activity. Default: about half a second of work, or up to
            1,000 items for a ``@per_batch`` function.
        tolerated_failures: How many items may fail, or None for any number. Default: 0, or any
            number with ``on_failed``.
        on_failed: An activity that gets the failed items, in lists of ``FailedItem``. Default:
            none.
        rate: A rate limit from which each attempt at an item takes a token. Default: none.
        placement: Runs each item as a child workflow with these options. Default: items run in
            activities.
        start_to_close_timeout: The longest that one attempt at one item may take, or one call of a
            ``@per_batch`` function. Activities need this or ``schedule_to_close_timeout``.
        schedule_to_close_timeout: The longest that all attempts at one item may take. Default: no
            limit.
        schedule_to_start_timeout: The longest that an activity may wait for a worker. Default: no
            limit.
        heartbeat_timeout: How soon a dead worker is noticed. Default: 10 seconds, but none for an
            ordinary activity without ``rate``. A batch learns of a cancel with its next heartbeat,
            which a worker sends after 0.8 of this time, or after its
            ``max_heartbeat_throttle_interval`` if that is less.
        retry_policy: Applies to each item. Default: three attempts, or one for a ``@thread`` item.
        task_queue: Where the activities run. Default: the calling workflow's task queue.
        cancellation_type: As in ``workflow.execute_activity``. Default:
            ``WAIT_CANCELLATION_COMPLETED``.
        summary: The activities' summary in the Web UI. Default: none.
        priority: The activities' priority. Default: the calling workflow's.
        **unknown: Any other option raises ``TypeError``.

    Returns:
        The counts, and the 100 failures with the lowest indexes.

    Raises:
        ItemFailedError: More than ``tolerated_failures`` items failed.
        LimitError: A value is too large. A sequence that the caller's history cannot hold is
            refused before any item runs.
        ActivityError: The loader failed.
        FanOutError: ``on_failed`` failed, a ``@per_batch`` function returned the wrong length, the
            rate limit is in use on other terms, or a worker is too old for the job or lacks the
            plugin.
        ThreadsError: The worker that took an item or a page has no such activity, or the loader
            repeated a page.
        TypeError: An argument has the wrong type, or the payload converter depends on the
            serialization context.
        ValueError: An option is out of range, or the activities have no timeout.
    """
    prepared = prepare_job(Arguments.of(locals()), Results.DROPPED)
    return await FanOutCall(current_run(), prepared).run()

"""Items that fail in a batch have their next attempts in batches too."""

import asyncio
from collections import Counter
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import for_each, paged, parallel_map, per_item, thread
from tests.fanout.support import CALLS, QUICKLY, fan_out_runs, numbers, scheduled
from tests.support import LIGHT_RUNNER, MINUTE, until


@per_item
async def flaky(n: int) -> list[int]:
    """Fail ``n % 3`` times."""
    info = activity.info()
    CALLS.append((n, info.activity_id))
    if info.attempt <= n % 3:
        raise ValueError
    return [n, info.attempt]


@thread
async def map_flaky() -> bool:
    found = await parallel_map(flaky, range(1500), batch_size=500, **QUICKLY)
    return found == [[n, n % 3 + 1] for n in range(1500)]


async def test_a_thousand_retried_items_take_a_few_activities(replaying_runner, calls):
    assert await replaying_runner.run(map_flaky, activities=[flaky.activity])
    assert Counter(n for n, _ in calls) == {n: n % 3 + 1 for n in range(1500)}
    assert len(set(calls)) == len({key for _, key in calls}) == 1500
    assert len(await scheduled(replaying_runner)) <= 12


@thread
async def two_attempts(count: int, batch_size: int, delay: float) -> list:
    report = await for_each(
        flaky,
        paged(numbers, count, page_size=batch_size),
        batch_size=batch_size,
        tolerated_failures=None,
        start_to_close_timeout=MINUTE,
        retry_policy=RetryPolicy(timedelta(seconds=delay), maximum_attempts=2),
    )
    return [report.succeeded, [[each.index, each.error.type] for each in report.failures]]


async def test_retries_keep_their_indexes_and_attempts_through_continue_as_new(
    low_limits_runner, calls
):
    options = {"activities": [numbers, flaky.activity], "workflow_runner": LIGHT_RUNNER}
    report = await low_limits_runner.run(two_attempts, 300, 10, 0.5, **options)
    assert report == [200, [[n, "ValueError"] for n in range(2, 300, 3)]]
    assert Counter(n for n, _ in calls) == {n: 2 if n % 3 else 1 for n in range(300)}
    assert len(set(calls)) == 300
    assert len(await fan_out_runs(low_limits_runner)) > 1


@per_item
async def delayed(seconds: float) -> None:
    CALLS.append(seconds)
    if activity.info().attempt == 1:
        raise ApplicationError("later", next_retry_delay=timedelta(seconds=seconds))


@thread
async def mixed_delays() -> None:
    await for_each(delayed, [3600, 0.01, 3600, 0.01], batch_size=4, **QUICKLY)


async def test_a_short_delay_does_not_wait_for_a_long_one_of_the_same_batch(runner, calls):
    async def retried():
        return len(calls) >= 6

    async with runner.running(mixed_delays, activities=[delayed.activity]) as handle:
        await until(retried)
        await handle.cancel()
        await runner.error(handle)
    assert calls[4:] == [0.01, 0.01]


@per_item
async def hopeless(n: int) -> None:
    CALLS.append(n)
    raise ApplicationError(
        "no", next_retry_delay=timedelta(seconds=[0.3, 49.9][CALLS.count(n) > 1])
    )


@thread
async def within_a_total() -> int:
    options = {"schedule_to_close_timeout": 50, "retry_policy": RetryPolicy()}
    report = await for_each(hopeless, [0, 1], batch_size=2, tolerated_failures=2, **options)
    return report.failed


async def test_the_total_timeout_covers_every_batch_that_an_item_was_in(runner, calls):
    assert await runner.run(within_a_total, activities=[hopeless.activity]) == 2
    assert calls == [0, 1, 0, 1]


@per_item
async def never_ends(n: int) -> None:
    CALLS.append(n)
    await asyncio.Future()


@thread
async def timeouts_without_retries() -> int:
    policy = RetryPolicy(
        maximum_attempts=2, non_retryable_error_types=["TemporalTimeout:StartToClose"]
    )
    report = await for_each(
        never_ends,
        range(2),
        batch_size=2,
        tolerated_failures=None,
        start_to_close_timeout=1,
        retry_policy=policy,
    )
    return report.failed


async def test_a_policy_that_names_the_timeout_holds_in_a_batch_too(runner, calls):
    assert await runner.run(timeouts_without_retries, activities=[never_ends.activity]) == 2
    assert calls.count(0) == 1

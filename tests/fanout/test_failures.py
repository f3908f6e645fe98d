"""How a fan-out retries items, splits failed batches, reports failures and gives up."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import (
    ItemFailedError,
    Page,
    ThreadFailedError,
    for_each,
    paged,
    parallel_map,
    per_item,
    spawn,
    thread,
)
from tests.fanout.support import CALLS, COMMON, QUICKLY, double, numbers, scheduled
from tests.support import MINUTE, ONCE, where


def summary(report):
    failures = [[each.index, type(each.error).__name__] for each in report.failures]
    return [report.succeeded, report.failed, failures]


@per_item
async def moody(n: int) -> None:
    CALLS.append(n)
    if n == 7 or (n == 3 and CALLS.count(3) < 3):
        raise KeyError(f"no {n}")


@activity.defn
async def moody_one(n: int) -> None:
    await moody(n)


@thread
async def one_bad(batched: bool) -> list:
    fn, size = (moody, 10) if batched else (moody_one, None)
    report = await for_each(fn, range(20), batch_size=size, tolerated_failures=1, **QUICKLY)
    error = report.failures[0].error
    assert (error.type, error.message) == ("KeyError", "'no 7'")
    assert "raise KeyError" in error.failure.stack_trace
    return summary(report)


@pytest.mark.parametrize("batched", [True, False])
async def test_a_failing_item_is_retried_alone_and_reported(replaying_runner, calls, batched):
    report = await replaying_runner.run(one_bad, batched, activities=[moody.activity, moody_one])
    assert report == [19, 1, [[7, "ApplicationError"]]]
    assert Counter(calls) == {n: 3 if n in (3, 7) else 1 for n in range(20)}


@per_item
async def picky(kind: str) -> None:
    CALLS.append(kind)
    if kind == "flagged":
        raise ApplicationError("no", {"why": 1}, non_retryable=True)
    if kind == "listed":
        raise ValueError
    if kind == "soon" and CALLS.count(kind) == 1:
        raise ApplicationError("later", next_retry_delay=timedelta(milliseconds=10))


@thread
async def policies() -> None:
    policy = RetryPolicy(timedelta(days=1), non_retryable_error_types=["ValueError"])
    options = {"batch_size": 9, "tolerated_failures": None, "start_to_close_timeout": MINUTE}
    report = await for_each(picky, ["flagged", "listed", "soon"], retry_policy=policy, **options)
    assert [each.index for each in report.failures] == [0, 1]
    assert list(report.failures[0].error.details) == [{"why": 1}]
    report = await for_each(moody, [7, 8], retry_policy=ONCE, **options)
    assert report.failed == 1


async def test_the_retry_policy_holds_inside_a_batch(runner, calls):
    await runner.run(policies, activities=[picky.activity, moody.activity])
    assert calls == ["flagged", "listed", "soon", "soon", 7, 8]


@thread
async def default_policy() -> None:
    await for_each(moody, [3, 4], batch_size=2, start_to_close_timeout=MINUTE)


async def test_by_default_the_batch_is_the_first_of_three_attempts(runner):
    async with runner.running(default_policy, activities=[moody.activity]) as handle:
        await runner.result(handle)
    batch, alone = (each.retry_policy for each in await scheduled(runner))
    assert (batch.maximum_attempts, alone.maximum_attempts) == (1, 2)
    assert alone.initial_interval.ToSeconds() == 2


@per_item
async def odd_ones_fail(n: int) -> int:
    if n % 2:
        raise ApplicationError("x" * 100_000 if n == 1 else "odd", non_retryable=True)
    return n


@thread
async def many_bad() -> list:
    source = paged(numbers, 600, page_size=250)
    report = await for_each(odd_ones_fail, source, tolerated_failures=300, **QUICKLY)
    assert report.failures[0].error.message.startswith("xxx")
    return summary(report)


async def test_the_report_counts_every_failure_and_lists_the_first_hundred(runner):
    report = await runner.run(many_bad, activities=[*COMMON, odd_ones_fail.activity])
    assert report == [300, 300, [[n, "ApplicationError"] for n in range(1, 200, 2)]]


@thread
async def too_many_bad() -> None:
    source = paged(numbers, 10**9, page_size=10)
    await for_each(odd_ones_fail, source, concurrency=1, tolerated_failures=2, **QUICKLY)


@thread
async def catch_too_many(placement: str) -> list:
    with pytest.raises(ThreadFailedError) as caught:
        await spawn(too_many_bad, placement=where(placement))
    error = caught.value.cause
    assert type(error) is ItemFailedError
    return [error.index, error.failed, error.cause.message, error.message]


async def test_past_the_tolerance_the_job_stops_and_names_the_item(runner, placement):
    *fields, message = await runner.run(
        catch_too_many, placement, activities=[*COMMON, odd_ones_fail.activity]
    )
    assert fields == [5, 3, "odd"]
    assert message == "odd_ones_fail() failed for item 5: odd (that makes 3, and 2 may fail)"


@thread
async def map_bad() -> None:
    await parallel_map(moody, [5, 6, 7], **QUICKLY)


async def test_parallel_map_tolerates_nothing_and_uncaught_fails_the_workflow(runner):
    error = await runner.failure(map_bad, activities=[moody.activity])
    assert error.type == "ItemFailedError"
    assert error.message == "moody() failed for item 2: KeyError: 'no 7'"


@per_item
async def hang(n: int) -> None:
    CALLS.append(n)
    if n == 2:
        await asyncio.Future()


@per_item
def hang_sync(n: int) -> None:
    CALLS.append(n)
    while n == 2:
        time.sleep(0.01)


@thread
async def one_hangs(name: str) -> list:
    report = await for_each(
        {"async": hang, "sync": hang_sync}[name],
        range(5),
        batch_size=5,
        tolerated_failures=1,
        start_to_close_timeout=1,
        heartbeat_timeout=2,
        retry_policy=ONCE,
    )
    return summary(report)


async def test_an_async_item_times_out_inside_its_batch(runner, calls):
    report = await runner.run(one_hangs, "async", activities=[hang.activity])
    assert report == [4, 1, [[2, "TimeoutError"]]]
    assert calls == [0, 1, 2, 3, 4]


async def test_a_batch_that_times_out_is_split_until_the_culprit_is_alone(runner, calls):
    with ThreadPoolExecutor(100) as pool:
        report = await runner.run(
            one_hangs, "sync", activities=[hang_sync.activity], activity_executor=pool
        )
    assert report == [4, 1, [[2, "TimeoutError"]]]
    assert Counter(calls) == {0: 2, 1: 2, 2: 2, 3: 1, 4: 1}


@thread
async def wrong_type() -> list:
    items = [1, "two", 3]
    return summary(await for_each(double, items, batch_size=3, tolerated_failures=1, **QUICKLY))


async def test_an_item_that_cannot_be_decoded_fails_alone(runner, calls):
    assert await runner.run(wrong_type, activities=COMMON) == [2, 1, [[1, "ApplicationError"]]]
    assert calls == [1, 3]


@activity.defn
async def broken(cursor: int | None, limit: int, how: str) -> Page[int, int]:
    if cursor is None:
        return Page([1], 1)
    if how == "list":
        return [2]
    raise ApplicationError("the database is gone", non_retryable=True)


@thread
async def load_broken(how: str) -> str:
    with pytest.raises(ActivityError) as caught:
        await for_each(double, paged(broken, how), tolerated_failures=None, **QUICKLY)
    return caught.value.cause.message


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "the database is gone"),
        ("list", "must return Page(items, next_cursor), not a list"),
    ],
)
async def test_a_failed_loader_ends_the_job(runner, how, message):
    assert message in await runner.run(load_broken, how, activities=[*COMMON, broken])


@per_item
async def checkpointed(n: int) -> list[int]:
    if resumed := activity.info().heartbeat_details:
        return list(resumed)
    activity.heartbeat(n)
    # Wait long enough for the library to send heartbeats of its own after the item's.
    await asyncio.sleep(1.2)
    raise ValueError


@thread
async def resume() -> list[list[int]]:
    return await parallel_map(checkpointed, [41], **QUICKLY)


async def test_automatic_heartbeats_keep_the_items_own_checkpoint(runner):
    assert await runner.run(resume, activities=[checkpointed.activity]) == [[41]]

"""Items that are retried together, a ``@per_batch`` function, and ``on_failed``."""

from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    FailedItem,
    ItemFailedError,
    for_each,
    parallel_map,
    per_batch,
    per_item,
    thread,
)
from tests.histories.programs import MINUTE

OPTIONS = {
    "start_to_close_timeout": MINUTE,
    "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
    "batch_size": 6,
    "concurrency": 2,
}
STORED = []


@per_item
async def flaky(number: int) -> int:
    if activity.info().attempt <= number % 3:
        raise ApplicationError("planned")
    return number


@per_batch
async def insert(numbers: list[int]) -> None:
    if {3, 8} & {*numbers}:
        raise ApplicationError("planned", non_retryable=True)


@activity.defn
async def store(failures: list[FailedItem[int]]) -> None:
    STORED.extend(each.item for each in failures)


@thread
async def main() -> list[int]:
    retried = await parallel_map(flaky, range(12), **OPTIONS)
    report = await for_each(insert, range(12), on_failed=store, **OPTIONS)
    try:
        await for_each(insert, range(6), on_failed=store, tolerated_failures=0, **OPTIONS)
    except ItemFailedError as error:
        return [sum(retried), report.succeeded, error.index]
    return []


async def play(stage):
    assert await stage.run(main) == [66, 10, 3]
    assert sorted(STORED) == [3, 3, 8]

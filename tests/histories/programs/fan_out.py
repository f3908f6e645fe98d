"""Fan-outs over a list and over pages: batches, plain activities, retries and failures."""

from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ItemFailedError,
    Page,
    for_each,
    paged,
    parallel_map,
    per_item,
    thread,
)
from tests.histories.programs import MINUTE

OPTIONS = {
    "start_to_close_timeout": MINUTE,
    "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2),
    "concurrency": 2,
}


@per_item
async def double(number: int) -> int:
    if number == 41:
        raise ApplicationError("planned")
    return number * 2


@activity.defn
async def negate(number: int) -> int:
    return -number


@activity.defn
async def load(cursor: int | None, limit: int) -> Page[int, int]:
    first = cursor or 0
    return Page(list(range(first, first + limit)), first + limit if first < 40 else None)


@thread
async def main() -> list[int]:
    doubled = await parallel_map(double, range(30), **OPTIONS)
    negated = await parallel_map(negate, [1, 2, 3], **OPTIONS)
    report = await for_each(double, paged(load, page_size=20), tolerated_failures=1, **OPTIONS)
    try:
        await for_each(double, [40, 41, 42], batch_size=3, **OPTIONS)
    except ItemFailedError:
        return [sum(doubled), sum(negated), report.succeeded, report.failed]
    return []


async def play(stage):
    assert await stage.run(main) == [870, -6, 59, 1]

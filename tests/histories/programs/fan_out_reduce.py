"""A ``map_reduce`` that continues as new with subtotals, and a stream that is read or left."""

import operator

from temporalio import activity

from temporal_threads import Limits, Page, map_reduce, paged, parallel_stream, per_item, thread
from temporal_threads.testing import events
from tests.histories.programs import MINUTE, step

LIMITS = Limits(history_events=400)
OPTIONS = {"start_to_close_timeout": MINUTE, "batch_size": 2, "concurrency": 2}


@per_item(combine=operator.add)
async def double(number: int) -> int:
    return number * 2


@activity.defn
async def load(cursor: int | None, limit: int) -> Page[int, int]:
    first = cursor or 0
    return Page(list(range(first, first + limit)), first + limit if first < 20 else None)


@thread
async def main() -> list[int]:
    total = await map_reduce(double, paged(load, page_size=10), initial=1000, **OPTIONS)
    async with parallel_stream(double, range(6), **OPTIONS) as results:
        streamed = [result.value async for result in results]
    async with parallel_stream(double, range(100), **OPTIONS) as results:
        await anext(results)
    await step("left")
    return [total, sum(streamed)]


async def play(stage):
    assert await stage.run(main) == [1870, 30]
    histories = await stage.harness.histories()
    assert any(events.start_of(history).continued_execution_run_id for history in histories)

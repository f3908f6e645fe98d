"""A ``map_reduce`` that hands over twice, as two of its items are slow. The first one fails."""

import asyncio
import operator
from collections import defaultdict

from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads import FailedItem, Limits, Page, map_reduce, paged, per_item, thread
from temporal_threads.testing import events
from tests.histories.programs import MINUTE

LIMITS = Limits(history_events=400)
COUNT = 26
SLOW = (0, 15)
BEGUN = defaultdict(asyncio.Event)
STORED = []


@per_item(combine=operator.add)
async def double(number: int) -> int:
    BEGUN[number].set()
    if number in SLOW:
        await BEGUN[COUNT - 1].wait()
    if number == 0:
        raise ApplicationError("planned", non_retryable=True)
    return number * 2


@activity.defn
async def load(cursor: int | None, limit: int) -> Page[int, int]:
    return Page(list(range(COUNT)), None)


@activity.defn
async def store(failures: list[FailedItem[int]]) -> None:
    STORED.extend(each.item for each in failures)


@thread
async def main() -> int:
    options = {"start_to_close_timeout": MINUTE, "batch_size": 1, "concurrency": 3}
    return await map_reduce(double, paged(load), on_failed=store, **options)


async def play(stage):
    assert await stage.run(main) == COUNT * (COUNT - 1)
    assert STORED == [0]
    histories = await stage.harness.histories()
    fan_outs = [each for each in histories if "fan-out" in events.workflow_type(each)]
    assert len({each.workflow_id for each in fan_outs}) >= 3

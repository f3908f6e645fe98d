"""Batches, ordinary activities and threads that share a rate limit."""

from temporalio import activity

from temporal_threads import ChildWorkflow, RateLimit, parallel_map, per_item, thread
from tests.histories.programs import MINUTE


@per_item
async def double(number: int) -> int:
    return number * 2


@activity.defn
async def negate(number: int) -> int:
    return -number


@thread
async def square(number: int) -> int:
    return number * number


@thread
async def main() -> list[int]:
    rate = RateLimit("ns", "r", rate=4, burst=2)
    return [
        *await parallel_map(double, range(6), rate=rate, start_to_close_timeout=MINUTE),
        *await parallel_map(negate, [1, 2], rate=rate, start_to_close_timeout=MINUTE),
        *await parallel_map(square, [3, 4], rate=rate, placement=ChildWorkflow()),
    ]


async def play(stage):
    assert await stage.run(main) == [0, 2, 4, 6, 8, 10, -1, -2, 9, 16]

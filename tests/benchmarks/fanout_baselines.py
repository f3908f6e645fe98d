"""What one would write by hand instead of a fan-out. It neither imports nor runs the library.

``python -m tests.benchmarks.fanout_baselines ADDRESS QUEUE`` is a worker for it.
"""

import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

MINUTE = timedelta(minutes=1)


@dataclass
class Row:
    id: int
    name: str
    price: float


@activity.defn
async def double_one(n: int) -> int:
    return n * 2


@activity.defn
async def double_many(numbers: list[int]) -> list[int]:
    return [n * 2 for n in numbers]


@activity.defn
async def raise_prices(rows: list[Row]) -> list[Row]:
    return [Row(row.id, row.name, row.price + 1) for row in rows]


async def under_semaphore(fn, inputs, in_flight):
    slots = asyncio.Semaphore(in_flight)

    async def one(value):
        async with slots:
            return await workflow.execute_activity(fn, value, start_to_close_timeout=MINUTE)

    return await asyncio.gather(*map(one, inputs))


async def in_batches(fn, items, size, in_flight):
    batches = [items[first : first + size] for first in range(0, len(items), size)]
    return [item for batch in await under_semaphore(fn, batches, in_flight) for item in batch]


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, way: str, count: int) -> None:
        numbers = list(range(count))
        match way.split():
            case ["semaphore"]:
                doubled = await under_semaphore(double_one, numbers, 100)
            case ["batches", size]:
                doubled = await in_batches(double_many, numbers, int(size), 100)
            case ["row_batches", size]:
                rows = [Row(n, f"row {n}", n) for n in numbers]
                # Converting many more rows at once would pass the two seconds of one task.
                raised = await in_batches(raise_prices, rows, int(size), 3_000 // int(size))
                doubled = [row.id * 2 for row in raised]
        assert doubled == [n * 2 for n in numbers]


async def serve_until_stdin_closes(client, task_queue, workflows, activities):
    """A worker that ends with its standard input cannot outlive the benchmark."""
    async with Worker(client, task_queue=task_queue, workflows=workflows, activities=activities):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def serve(address, task_queue):
    activities = [double_one, double_many, raise_prices]
    await serve_until_stdin_closes(await Client.connect(address), task_queue, [Bench], activities)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

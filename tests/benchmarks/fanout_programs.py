"""The workflows of bench_fanout.py, and a worker process for them: ``-m ... ADDRESS QUEUE``."""

import asyncio
import hashlib
import sys
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Page, ThreadsPlugin, for_each, paged, parallel_map, per_item

MINUTE = timedelta(minutes=1)


@per_item
async def double(n: int) -> int:
    return n * 2


@activity.defn
async def double_one(n: int) -> int:
    return n * 2


@activity.defn
async def double_many(numbers: list[int]) -> list[int]:
    return [n * 2 for n in numbers]


@dataclass
class Row:
    id: int
    name: str
    price: float


@per_item
async def raise_price(row: Row) -> Row:
    return Row(row.id, row.name, row.price + 1)


@activity.defn
async def raise_prices(rows: list[Row]) -> list[Row]:
    return [Row(row.id, row.name, row.price + 1) for row in rows]


@per_item
async def grind(n: int) -> None:
    digest = str(n).encode()
    for _ in range(2000):
        digest = hashlib.sha256(digest).digest()


@activity.defn
async def load(cursor: int | None, limit: int, count: int) -> Page[int, int]:
    first = cursor or 0
    end = min(first + limit, count)
    return Page(range(first, end), end if end < count else None)


async def under_semaphore(fn, inputs, in_flight=100):
    slots = asyncio.Semaphore(in_flight)

    async def one(value):
        async with slots:
            return await workflow.execute_activity(fn, value, start_to_close_timeout=MINUTE)

    return await asyncio.gather(*map(one, inputs))


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, way: str, count: int) -> None:
        numbers = list(range(count)) if way != "paged" else []
        match way:
            case "semaphore":
                doubled = await under_semaphore(double_one, numbers)
            case "batches":
                batches = [numbers[n : n + 100] for n in range(0, count, 100)]
                doubled = [n for b in await under_semaphore(double_many, batches) for n in b]
            case "per_item":
                doubled = await parallel_map(double, numbers, start_to_close_timeout=MINUTE)
            case "ordinary":
                doubled = await parallel_map(double_one, numbers, start_to_close_timeout=MINUTE)
            case "row_batches":
                rows = [Row(n, f"row {n}", n) for n in numbers]
                # Fewer at a time, or converting them would pass the two seconds of one task.
                batches = [rows[n : n + 100] for n in range(0, count, 100)]
                raised = await under_semaphore(raise_prices, batches, 25)
                doubled = [row.id * 2 for batch in raised for row in batch]
            case "rows":
                rows = [Row(n, f"row {n}", n) for n in numbers]
                raised = await parallel_map(raise_price, rows, start_to_close_timeout=MINUTE)
                doubled = [row.id * 2 for row in raised]
            case "paged":
                report = await for_each(double, paged(load, count), start_to_close_timeout=MINUTE)
                assert report.succeeded == count
                return
            case "grind":
                await for_each(grind, numbers, concurrency=8, start_to_close_timeout=MINUTE)
                return
        assert doubled == [n * 2 for n in numbers]


async def serve(address: str, task_queue: str) -> None:
    """Until standard input closes, so that it cannot outlive the benchmark."""
    client = await Client.connect(address, plugins=[ThreadsPlugin(host_locks=False)])
    activities = [double_one, double_many, raise_prices, load]
    activities += [double.activity, raise_price.activity, grind.activity]
    async with Worker(client, task_queue=task_queue, workflows=[Bench], activities=activities):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

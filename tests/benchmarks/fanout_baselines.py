"""What one would write by hand instead of a fan-out. It neither imports nor runs the library.

``python -m tests.benchmarks.fanout_baselines ADDRESS QUEUE [pydantic]`` is a worker for it.
"""

import asyncio
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks.fanout_rows import Model, Row, make_rows

MINUTE = timedelta(minutes=1)
CONVERTERS = {"default": DataConverter.default, "pydantic": pydantic_data_converter}


@activity.defn
async def double_one(n: int) -> int:
    return n * 2


@activity.defn
async def double_many(numbers: list[int]) -> list[int]:
    return [n * 2 for n in numbers]


@activity.defn
async def raise_prices(rows: list[Row]) -> list[Row]:
    return [Row(id=row.id, name=row.name, price=row.price + 1) for row in rows]


@activity.defn
async def raise_model_prices(rows: list[Model]) -> list[Model]:
    return [Model(id=row.id, name=row.name, price=row.price + 1) for row in rows]


async def under_semaphore(fn, inputs, in_flight):
    slots = asyncio.Semaphore(in_flight)

    async def one(value):
        async with slots:
            return await workflow.execute_activity(fn, value, start_to_close_timeout=MINUTE)

    return await asyncio.gather(*map(one, inputs))


async def in_batches(fn, items, size):
    batches = [items[first : first + size] for first in range(0, len(items), size)]
    return [item for batch in await under_semaphore(fn, batches, 100) for item in batch]


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, way: str, count: int) -> None:
        numbers = list(range(count))
        match way.split():
            case ["semaphore"]:
                doubled = await under_semaphore(double_one, numbers, 100)
            case ["integers", size]:
                doubled = await in_batches(double_many, numbers, int(size))
            case ["dataclasses", size]:
                raised = await in_batches(raise_prices, make_rows(Row, numbers), int(size))
                doubled = [row.id + row.price - 1 for row in raised]
            case ["models", size]:
                raised = await in_batches(raise_model_prices, make_rows(Model, numbers), int(size))
                doubled = [row.id + row.price - 1 for row in raised]
        assert doubled == [n * 2 for n in numbers]


async def serve_until_stdin_closes(client, task_queue, workflows, activities, **options):
    """A worker that ends with its standard input cannot outlive the benchmark."""
    async with Worker(
        client, task_queue=task_queue, workflows=workflows, activities=activities, **options
    ):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def serve(address, task_queue, converter="default"):
    client = await Client.connect(address, data_converter=CONVERTERS[converter])
    activities = [double_one, double_many, raise_prices, raise_model_prices]
    await serve_until_stdin_closes(client, task_queue, [Bench], activities)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

"""The workflows of bench_fanout.py, and a worker process for them: ``-m ... ADDRESS QUEUE``."""

import asyncio
import hashlib
import sys

from temporalio import activity, workflow
from temporalio.client import Client

from temporal_threads import Page, ThreadsPlugin, for_each, paged, parallel_map, per_item

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks.fanout_baselines import (
        CONVERTERS,
        MINUTE,
        double_one,
        serve_until_stdin_closes,
    )
    from tests.benchmarks.fanout_rows import Model, Row, make_rows


@per_item
async def double(n: int) -> int:
    return n * 2


@per_item
async def raise_price(row: Row) -> Row:
    return Row(id=row.id, name=row.name, price=row.price + 1)


@per_item
async def raise_model_price(row: Model) -> Model:
    return Model(id=row.id, name=row.name, price=row.price + 1)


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


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, way: str, count: int) -> None:
        numbers = list(range(count)) if way != "paged" else []
        match way:
            case "integers":
                doubled = await parallel_map(double, numbers, start_to_close_timeout=MINUTE)
            case "ordinary":
                doubled = await parallel_map(double_one, numbers, start_to_close_timeout=MINUTE)
            case "dataclasses" | "models":
                fn, kind = (raise_model_price, Model) if way == "models" else (raise_price, Row)
                rows = make_rows(kind, numbers)
                raised = await parallel_map(fn, rows, start_to_close_timeout=MINUTE)
                doubled = [row.id + row.price - 1 for row in raised]
            case "paged":
                report = await for_each(double, paged(load, count), start_to_close_timeout=MINUTE)
                assert report.succeeded == count
                return
            case "grind":
                await for_each(grind, numbers, concurrency=8, start_to_close_timeout=MINUTE)
                return
        assert doubled == [n * 2 for n in numbers]


async def serve(address: str, task_queue: str, converter: str = "default") -> None:
    client = await Client.connect(
        address, data_converter=CONVERTERS[converter], plugins=[ThreadsPlugin(host_locks=False)]
    )
    work = (double, raise_price, raise_model_price, grind)
    activities = [double_one, load, *(fn.activity for fn in work)]
    await serve_until_stdin_closes(client, task_queue, [Bench], activities)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

"""What the fan-out benchmarks share: worker processes, and one timed run."""

import asyncio
import sys
import time
import uuid
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from statistics import median

from temporalio.client import Client

# Each is a worker's module, the way that warms it up, and any further arguments of the worker.
OURS = "tests.benchmarks.fanout_programs", "dataclasses"
BASELINES = "tests.benchmarks.fanout_baselines", "dataclasses 100"
OURS_PYDANTIC = OURS[0], "models", "pydantic"
BASELINES_PYDANTIC = BASELINES[0], "models 100", "pydantic"
PIPELINES = "tests.benchmarks.fanout_pipelines", "sum"
SLIDING_WINDOW = "tests.benchmarks.fanout_sliding_window", "together 0"


@dataclass
class Fleet:
    client: Client
    task_queue: str
    pids: list[int]

    async def result(self, way, count):
        return await self.client.execute_workflow(
            "Bench", args=[way, count], id=uuid.uuid4().hex, task_queue=self.task_queue
        )

    async def seconds(self, way, count):
        """From the client's start to its result."""
        began = time.perf_counter()
        await self.result(way, count)
        return time.perf_counter() - began

    async def fan_out_runs(self):
        """Give the runs of the fan-outs' own workflows."""
        query = f"TaskQueue = '{self.task_queue}' AND WorkflowType = 'temporal-threads.fan-out'"
        return [run async for run in self.client.list_workflows(query)]


@asynccontextmanager
async def fleet(address, processes=1, program=OURS):
    """Fresh worker processes, on a task queue of their own."""
    module, warm_up, *extra = program
    workers = Fleet(await Client.connect(address), uuid.uuid4().hex, [])
    async with AsyncExitStack() as stack:
        for _ in range(processes):
            arguments = ("-m", module, address, workers.task_queue, *extra)
            process = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, stdin=PIPE, stdout=PIPE
            )
            stack.push_async_callback(process.wait)
            stack.callback(process.stdin.close)
            assert await process.stdout.readline() == b"ready\n"
            workers.pids.append(process.pid)
        await workers.seconds(warm_up, 200)
        yield workers


async def median_seconds(ways, count, rounds):
    """Run each (fleet, way) in turn, for some rounds, and give their median times in order."""
    times = [[await workers.seconds(way, count) for workers, way in ways] for _ in range(rounds)]
    return [*map(median, zip(*times, strict=True))]

"""What the fan-out benchmarks share: worker processes, and one timed run."""

import asyncio
import sys
import time
import uuid
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from temporalio.client import Client

# Each is a worker's module, and the way that warms it up.
OURS = "tests.benchmarks.fanout_programs", "per_item"
BASELINES = "tests.benchmarks.fanout_baselines", "batches 100"


@dataclass
class Fleet:
    client: Client
    task_queue: str
    pids: list[int]

    async def seconds(self, way, count):
        """From the client's start to its result."""
        began = time.perf_counter()
        await self.client.execute_workflow(
            "Bench", args=[way, count], id=uuid.uuid4().hex, task_queue=self.task_queue
        )
        return time.perf_counter() - began


@asynccontextmanager
async def fleet(address, processes=1, program=OURS):
    """Fresh worker processes, on a task queue of their own."""
    module, warm_up = program
    workers = Fleet(await Client.connect(address), uuid.uuid4().hex, [])
    async with AsyncExitStack() as stack:
        for _ in range(processes):
            arguments = ("-m", module, address, workers.task_queue)
            process = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, stdin=PIPE, stdout=PIPE
            )
            stack.push_async_callback(process.wait)
            stack.callback(process.stdin.close)
            assert await process.stdout.readline() == b"ready\n"
            workers.pids.append(process.pid)
        await workers.seconds(warm_up, 1000)
        yield workers

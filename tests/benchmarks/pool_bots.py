"""The bots of bench_pool. As on real machines, they are not in the jobs' process."""

import asyncio
import sys
import time

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin

BOTS = [f"bot-{number}" for number in range(8)]


@activity.defn
async def occupy(seconds: float) -> list[float]:
    began = time.monotonic()
    await asyncio.sleep(seconds)
    return [began, time.monotonic()]


async def serve(address):
    client = await Client.connect(address, plugins=[ThreadsPlugin()])
    workers = [Worker(client, task_queue=bot, activities=[occupy]) for bot in BOTS]
    workers += [
        Worker(client, task_queue=f"single-{bot}", activities=[occupy], max_concurrent_activities=1)
        for bot in BOTS
    ]
    await asyncio.gather(*(worker.run() for worker in workers))


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))

"""A worker process that one item kills."""

import asyncio
import os
import sys

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin, per_item

CULPRIT = 1


@per_item
async def handle(n: int, log: str) -> None:
    with open(log, "a") as file:
        print(n, activity.info().attempt, activity.info().activity_id, file=file)
    if n == CULPRIT:
        await asyncio.sleep(0.2)
        os._exit(9)
    await asyncio.sleep(0.4)


async def serve(address: str, task_queue: str) -> None:
    client = await Client.connect(address, plugins=[ThreadsPlugin(host_locks=False)])
    async with Worker(client, task_queue=task_queue, activities=[handle.activity]):
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

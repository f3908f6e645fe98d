"""A worker and lock host for bench_lab, on the version of the library that is first on its path."""

import asyncio
import sys
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

import temporal_threads
from tests.benchmarks.lock_workflows import Caller


async def serve(address, task_queue, root):
    if not Path(temporal_threads.__file__).is_relative_to(root):
        sys.exit(f"error: {temporal_threads.__file__} was imported, which is not in {root}")
    # With a lock task queue of its own, this version hosts its own callers' locks and no others.
    plugin = temporal_threads.ThreadsPlugin(lock_task_queue=f"{task_queue}-locks")
    client = await Client.connect(address, plugins=[plugin])
    await Worker(client, task_queue=task_queue, workflows=[Caller]).run()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

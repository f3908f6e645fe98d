"""A worker process for a test to kill. It stalls in the middle of a batch, and reports that."""

import asyncio
import sys
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin, paged, parallel_map, per_item, thread
from tests.fanout.support import QUICKLY, numbers
from tests.support import LIGHT_RUNNER

COUNT = 600
STUCK_AT = 425
PATIENCE = timedelta(seconds=3)
DOOMED = []


@per_item
async def append(n: int, log: str) -> int:
    if n == STUCK_AT and DOOMED:
        print("stuck", flush=True)
        await asyncio.Future()
    with open(log, "a") as file:
        print(n, file=file)
    return n


@thread
async def logged(log: str) -> list[int]:
    source = paged(numbers, COUNT, page_size=100)
    options = {"concurrency": 2, "batch_size": 50, "heartbeat_timeout": PATIENCE}
    return await parallel_map(append, source, log, **options, **QUICKLY)


async def serve(address: str, task_queue: str) -> None:
    DOOMED.append(True)
    async with Worker(
        await Client.connect(address, plugins=[ThreadsPlugin(host_locks=False)]),
        task_queue=task_queue,
        workflows=[logged.workflow],
        activities=[numbers, append.activity],
        workflow_runner=LIGHT_RUNNER,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    from tests.fanout import victim

    asyncio.run(victim.serve(*sys.argv[1:]))

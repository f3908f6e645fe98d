"""A worker process whose one workflow asks a pool for labels that protobuf's back ends sort apart.

Its arguments are the server's address, the task queue and the lock task queue. It prints its back
end and where its library is once it is serving, and stops when its standard input is closed.
"""

import asyncio
import json
import sys
from datetime import timedelta

from google.protobuf.internal import api_implementation
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

import temporal_threads
from temporal_threads import ResourcePool, ThreadsPlugin

LABELS = {"os": "mac", "os_version": "15"}


@workflow.defn(sandboxed=False)
class LabelledCaller:
    def __init__(self) -> None:
        self.steps = 0

    @workflow.run
    async def run(self, namespace: str) -> None:
        for _ in range(2):
            async with ResourcePool(namespace, "bots").acquire(None, labels=LABELS):
                await self._told_to_go_on()
            await self._told_to_go_on()

    async def _told_to_go_on(self) -> None:
        await workflow.wait_condition(lambda: self.steps > 0)
        self.steps -= 1

    @workflow.signal
    def go_on(self) -> None:
        self.steps += 1


async def serve(address: str, task_queue: str, lock_task_queue: str) -> None:
    plugin = ThreadsPlugin(lock_task_queue=lock_task_queue, host_locks=False)
    async with Worker(
        await Client.connect(address, plugins=[plugin]),
        task_queue=task_queue,
        workflows=[LabelledCaller],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        print(json.dumps([api_implementation.Type(), temporal_threads.__file__]), flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

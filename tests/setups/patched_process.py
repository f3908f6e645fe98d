"""A program that locks from a workflow and from a script, in a process with another event loop.

Its arguments are the set-up, the server's address and a task queue.
"""

import sys

SET_UP = sys.argv[1]
if SET_UP == "gevent":
    from gevent import monkey, threadpool

    monkey.patch_all()

import asyncio  # noqa: E402
from concurrent.futures import Future, ThreadPoolExecutor  # noqa: E402
from datetime import timedelta  # noqa: E402

from temporalio import activity, workflow  # noqa: E402
from temporalio.client import Client  # noqa: E402
from temporalio.worker import Worker  # noqa: E402

from temporal_threads import Mutex, ThreadsPlugin  # noqa: E402


@activity.defn
async def work() -> str:
    return "worked"


@workflow.defn(sandboxed=False)
class Locks:
    @workflow.run
    async def run(self, namespace: str) -> str:
        async with Mutex(namespace).lock("r", 60):
            return await workflow.execute_activity(work, start_to_close_timeout=timedelta(60))


async def main(address, queue, **options):
    plugin = ThreadsPlugin(lock_task_queue=f"{queue}-locks")
    client = await Client.connect(address, plugins=[plugin])
    async with Worker(client, task_queue=queue, workflows=[Locks], activities=[work], **options):
        print(await client.execute_workflow(Locks.run, queue, id=queue, task_queue=queue))
        async with Mutex(queue, client=client).lock("r", 60) as lease:
            print("held" if lease.held else "lost")


class GeventThreads(ThreadPoolExecutor):
    """Runs calls on real threads, which temporalio itself needs under gevent."""

    def __init__(self):
        super().__init__()
        self._pool = threadpool.ThreadPool(4)

    def submit(self, fn, *args):
        future = Future()
        self._pool.spawn(lambda: future.set_result(fn(*args)))
        return future


if SET_UP == "gevent":
    asyncio.run(main(*sys.argv[2:], workflow_task_executor=GeventThreads()))
elif SET_UP == "trio_asyncio":
    import trio_asyncio  # noqa: F401

    # The import replaces asyncio's loops with ones on which temporalio itself cannot run.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(main(*sys.argv[2:]))
else:
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(main(*sys.argv[2:]))

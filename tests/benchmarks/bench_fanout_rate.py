"""Three fan-outs in two processes, which share 50 calls a second at a mock API."""

import asyncio
import logging
import sys
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin
from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rate_work import HOST, CallApi, blocking, quick, slow

RATE = 50
ITEMS = 600
LATENCIES = {"quick": 0.005, "blocking": 0.03, "slow": 0.5}
QUEUES = {"quick": "first", "blocking": "second", "slow": "second"}
MOST_REFUSED = 0.01
LEAST_USED = 0.9


class Bucket:
    """A token bucket that gains 50 a second, and saves up 50."""

    title = "A token bucket of 50 a second, with a burst of 50"

    def __init__(self):
        self._tokens, self._at = RATE, time.monotonic()

    def admits(self, now):
        self._tokens, self._at = min(self._tokens + (now - self._at) * RATE, RATE), now
        admitted = self._tokens >= 1
        self._tokens -= admitted
        return admitted


class Window:
    """A limit of 50 calls in any one second."""

    title = "A sliding window of 50 calls in any second"

    def __init__(self):
        self._times = deque(maxlen=RATE)

    def admits(self, now):
        if len(self._times) == RATE and now - self._times[0] < 1:
            return False
        self._times.append(now)
        return True


class MockApi:
    """An HTTP server that answers 429 at once to a call which its limit does not admit."""

    def __init__(self, limit):
        self._limit = limit
        self.served = self.refused = 0

    async def answer(self, reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().lstrip("/")
        if self._limit.admits(time.monotonic()):
            self.served += 1
            await asyncio.sleep(LATENCIES[path])
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        else:
            self.refused += 1
            writer.write(b"HTTP/1.0 429 Too Many Requests\r\n\r\n")
        writer.close()


async def serve(address, queue):
    """Be one of the two worker processes, until standard input is closed."""
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    client = await Client.connect(address, plugins=[ThreadsPlugin()])
    activities = [quick.activity, blocking.activity, slow]
    with ThreadPoolExecutor(100) as pool:
        options = {"workflows": [CallApi], "activities": activities, "activity_executor": pool}
        async with Worker(client, task_queue=queue, **options):
            print("serving", flush=True)
            await asyncio.to_thread(sys.stdin.read)


@asynccontextmanager
async def worker_process(address, queue):
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", __name__, address, queue]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        assert await process.stdout.readline(), "a worker did not start"
        yield
    finally:
        process.stdin.close()
        await process.wait()


async def measure(client, limit, terms):
    """Print how the three fan-outs fare, and say whether they meet the target.

    The share that is used is of all that the API would have served, from before the workflows
    start until the last has ended.
    """
    api, name = MockApi(limit), str(uuid.uuid4())
    async with await asyncio.start_server(api.answer, HOST, 0, backlog=1000) as server:
        port, began = server.sockets[0].getsockname()[1], time.monotonic()
        runs = (
            client.execute_workflow(
                CallApi.run, args=[work, ITEMS, port, name, terms], id=name + work, task_queue=queue
            )
            for work, queue in QUEUES.items()
        )
        failed = sum(await asyncio.gather(*runs))
        seconds = time.monotonic() - began
    refused, used = api.refused / (api.served + api.refused), api.served / (RATE + RATE * seconds)
    title = "rate={rate}, burst={burst}".format(**terms) if terms else "Without rate="
    print(f"    {title:20}{refused:6.1%} refused, {used:6.1%} used,", end=" ")
    print(f"{failed:,} of {len(QUEUES) * ITEMS:,} items failed, in {seconds:.1f} s", flush=True)
    return refused < MOST_REFUSED and used >= LEAST_USED


async def on_server(tuned):
    print("Tuned server" if tuned else "Stock server", flush=True)
    same_terms = {"rate": RATE, "burst": RATE}
    async with DevServer(tuned=tuned) as server, AsyncExitStack() as workers:
        for queue in dict.fromkeys(QUEUES.values()):
            await workers.enter_async_context(worker_process(server.address, queue))
        client = await Client.connect(server.address)
        print(f"  {Bucket.title}")
        is_met = await measure(client, Bucket(), same_terms)
        await measure(client, Bucket(), None)
        if tuned:
            print(f"  {Window.title}")
            await measure(client, Window(), same_terms)
            await measure(client, Window(), {"rate": 45, "burst": 3})
    return is_met


async def main():
    if not all([await on_server(tuned) for tuned in (False, True)]):
        sys.exit(f"{MOST_REFUSED:.0%} or more was refused, or less than {LEAST_USED:.0%} used")


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

"""Lock hand-offs, beside the Go protocol written plainly, on the same server in the same run."""

import asyncio
import statistics
import time
import uuid
from contextlib import AsyncExitStack
from itertools import cycle, islice

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Mutex, ThreadsPlugin
from temporal_threads.locks.status.query import query_state
from temporal_threads_dev_server import DevServer
from tests.benchmarks import lock_baseline
from tests.benchmarks import lock_workflows as workflows
from tests.benchmarks.grant_times import GRANT_TIMES
from tests.interop.program import has_go, start_go_baseline

CALLERS = 20
RUNS = 5
QUEUE_LENGTHS = (20, 1000)


class Side:
    """One way to lock: the workflow type that contends, and the task queue that serves it."""

    def __init__(self, client, workflow, task_queue):
        self.client, self.workflow, self.task_queue = client, workflow, task_queue

    async def start(self, resource, *args):
        return await self.client.start_workflow(
            self.workflow, args=[resource, *args], id=str(uuid.uuid4()), task_queue=self.task_queue
        )

    async def hand_offs_per_second(self, rounds):
        resource, began = str(uuid.uuid4()), time.perf_counter()
        handles = [await self.start(resource, rounds) for _ in range(CALLERS)]
        await asyncio.gather(*(handle.result() for handle in handles))
        return CALLERS * rounds / (time.perf_counter() - began)

    async def distinct_locks_per_second(self, rounds):
        """Each workflow takes a lock that nobody has used before, as with a lock for each order."""

        async def one_after_another():
            for _ in range(rounds):
                await (await self.start(str(uuid.uuid4()), 1)).result()

        began = time.perf_counter()
        await asyncio.gather(*(one_after_another() for _ in range(CALLERS)))
        return CALLERS * rounds / (time.perf_counter() - began)

    async def uncontended_ms(self, rounds):
        began = time.perf_counter()
        await (await self.start(str(uuid.uuid4()), rounds)).result()
        return (time.perf_counter() - began) / rounds * 1000


async def sides(stack, address):
    plain = await Client.connect(address)
    ours = await Client.connect(address, plugins=[ThreadsPlugin()])
    baseline = Worker(
        plain,
        task_queue="plain",
        workflows=[lock_baseline.PlainCaller, lock_baseline.PlainLock],
        activities=[lock_baseline.signal_with_start],
        max_cached_workflows=2000,
    )
    await stack.enter_async_context(baseline)
    await stack.enter_async_context(
        Worker(ours, task_queue="ours", workflows=[workflows.Caller], max_cached_workflows=2000)
    )
    found = {
        "temporal-threads": Side(ours, "Caller", "ours"),
        "Go protocol in Python": Side(plain, "PlainCaller", "plain"),
    }
    if has_go():
        await start_go_baseline(stack, address)
        found["Go protocol in Go"] = Side(plain, "GoCaller", "go")
    return found


async def compare(title, unit, all_sides, measure):
    """Sides take turns, so that a noisy minute hurts them alike."""
    samples = {name: [] for name in all_sides}
    for _ in range(RUNS):
        for name, side in all_sides.items():
            samples[name].append(await measure(side))
    ours = statistics.median(samples["temporal-threads"])
    print(title)
    for name, values in samples.items():
        median = statistics.median(values)
        spread = f"({min(values):.1f} to {max(values):.1f})"
        print(
            f"  {name:24}{median:7.1f} {unit} {spread:18} ours is {ours / median:.2f}x", flush=True
        )


async def until_waiting(client, resource, waiters, pause=1):
    while len((await query_state(client, f"mutex:bench:{resource}")).waiters) < waiters:
        await asyncio.sleep(pause)


async def cost_with_queue(side, waiters, timed=400, options=({},)):
    """Milliseconds a hand-off while that many callers keep asking, over at least one rollover.

    The callers take turns at the entries of ``options``, which are arguments of ``Mutex.lock``.
    """
    resource = str(uuid.uuid4())
    async with Mutex("bench", client=side.client).lock(resource, None):
        each_ones = islice(cycle(options), waiters)
        handles = [await side.start(resource, 10**6, each) for each in each_ones]
        await until_waiting(side.client, resource, waiters)
    times = GRANT_TIMES[resource]
    while len(times) <= timed:
        await asyncio.sleep(0.2)
    await asyncio.gather(*(handle.terminate() for handle in handles), return_exceptions=True)
    return (times[timed] - times[0]) / timed * 1000


async def on_server(tuned):
    name, rounds = ("Tuned", 10) if tuned else ("Stock", 5)
    async with DevServer(tuned=tuned) as server, AsyncExitStack() as stack:
        all_sides = await sides(stack, server.address)
        for side in all_sides.values():
            await side.hand_offs_per_second(1)
        title = f"{name} server, {CALLERS} workflows locking {rounds} times each"
        await compare(title, "/s", all_sides, lambda side: side.hand_offs_per_second(rounds))
        title = f"{name} server, one workflow locking and unlocking"
        await compare(title, "ms", all_sides, lambda side: side.uncontended_ms(rounds * 3))
        title = f"{name} server, {CALLERS} workflows at a time, each with a new lock"
        await compare(title, "/s", all_sides, lambda side: side.distinct_locks_per_second(5))


async def with_long_queues():
    costs = []
    for waiters in QUEUE_LENGTHS:
        async with DevServer() as server, AsyncExitStack() as stack:
            side = (await sides(stack, server.address))["temporal-threads"]
            costs.append(await cost_with_queue(side, waiters))
    print("Tuned server, time for a hand-off by the length of the queue")
    for waiters, cost in zip(QUEUE_LENGTHS, costs, strict=True):
        print(f"  {waiters:5} waiters {cost:7.1f} ms  {cost / costs[0]:.2f}x")


async def main():
    await on_server(tuned=False)
    await on_server(tuned=True)
    await with_long_queues()

"""A rate limit that two processes share, and single takes beside a plain token bucket."""

import asyncio
import json
import statistics
import sys
import time
import uuid

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import RateLimit, ThreadsPlugin
from temporal_threads_dev_server import DevServer
from tests.benchmarks.rate_workflows import (
    AMPLE,
    SPACED,
    PlainBucket,
    PlainTaker,
    SpacedTaker,
    Taker,
)
from tests.locks.rate_windows import worst_excess

TERMS = {"rate": 1000, "burst": 200}
BULK = 100
BULK_SECONDS = 12
LEAST_USED = 0.9
RUNS = 3


async def take_in_bulk(address):
    """Be one of the two processes. Only they serve the lock task queue."""
    limit = RateLimit("bench", "shared", **TERMS, client=await Client.connect(address))
    grants = []
    while not grants or grants[-1][0] < grants[0][0] + BULK_SECONDS * 1000:
        taken = await limit.take(BULK)
        grants.append([round(taken.granted_at.timestamp() * 1000), time.time_ns() // 10**6])
    print(json.dumps(grants))


async def shared_by_two(address):
    command = [sys.executable, "-m", __name__, address]
    pipe = asyncio.subprocess.PIPE
    processes = [await asyncio.create_subprocess_exec(*command, stdout=pipe) for _ in range(2)]
    outputs = await asyncio.gather(*(process.communicate() for process in processes))
    each = [json.loads(output) for output, _ in outputs]
    granted, received = (sorted(row[n] for rows in each for row in rows) for n in (0, 1))
    excess = worst_excess([(at_ms, BULK) for at_ms in granted], **TERMS)
    # The share is reckoned by when the takes returned, while both processes were at work.
    began, ended = max(rows[0][1] for rows in each), min(rows[-1][1] for rows in each)
    tokens = BULK * sum(began < at_ms <= ended for at_ms in received)
    used = tokens / (TERMS["rate"] * (ended - began) / 1000)
    seen = worst_excess([(at_ms, BULK) for at_ms in received], **TERMS)
    print(f"  Two processes, {BULK} at a time, of 1,000 a second: {used:.1%} used")
    print(f"    shared {len(each[0])} to {len(each[1])}")
    print(f"    fullest window: {float(excess):+g} tokens by the limit's clock,", end=" ")
    print(f"{float(seen):+g} by when the takes returned")
    return excess <= 0 and used >= LEAST_USED


async def per_second(callers, rounds, call):
    began = time.perf_counter()
    await asyncio.gather(*(call(rounds) for _ in range(callers)))
    return callers * rounds / (time.perf_counter() - began)


class Sides:
    """Ours and the plain bucket, each started beforehand and called in the same two ways."""

    def __init__(self, ours, plain):
        self.ours, self.plain = ours, plain
        # The plain bucket has no way round the server's limit of ten open updates.
        self._open_updates = asyncio.Semaphore(10)

    async def renew(self):
        self.name = str(uuid.uuid4())
        self.limit = RateLimit("bench", self.name, rate=AMPLE, client=self.ours)
        self.bucket = await self.plain.start_workflow(
            PlainBucket.run, id=self.name, task_queue="plain"
        )
        await self.our_script(1)
        await self.plain_script(1)

    async def our_script(self, rounds):
        for _ in range(rounds):
            await self.limit.take()

    async def plain_script(self, rounds):
        for _ in range(rounds):
            async with self._open_updates:
                await self.bucket.execute_update(PlainBucket.take)

    async def our_workflow(self, rounds):
        await self._run(self.ours, Taker, "ours", rounds)

    async def plain_workflow(self, rounds):
        await self._run(self.plain, PlainTaker, "plain", rounds)

    async def _run(self, client, caller, queue, rounds):
        args, id = [self.name, rounds], str(uuid.uuid4())
        await client.execute_workflow(caller.run, args=args, id=id, task_queue=queue)


async def compare(sides, title, callers, rounds, ours, plain):
    """The sides take turns, so that a noisy minute hurts them alike."""
    samples = []
    for _ in range(RUNS):
        await sides.renew()
        samples.append([await per_second(callers, rounds, side) for side in (ours, plain)])
    our_rate, plain_rate = map(statistics.median, zip(*samples, strict=True))
    print(f"  {title:32}{our_rate:8.1f} /s, plain {plain_rate:7.1f} /s", end="")
    print(f"  ours is {our_rate / plain_rate:.2f}x", flush=True)


async def spaced_out(client, callers=15):
    """With no burst to spare, a late timer would cost workflows most of the rate."""
    name = str(uuid.uuid4())
    takers = (
        client.execute_workflow(SpacedTaker.run, name, id=f"{name}-{n}", task_queue="ours")
        for n in range(callers)
    )
    times = await asyncio.gather(*takers)
    used = (callers - 1) / (max(times) - min(times)) / SPACED["rate"]
    print(f"  Workflows that queue for 5 a second with a burst of 1: {used:.0%} used", flush=True)


async def on_server(tuned):
    print("Tuned server" if tuned else "Stock server", flush=True)
    async with DevServer(tuned=tuned) as server:
        is_kept = await shared_by_two(server.address)
        plain = await Client.connect(server.address)
        ours = await Client.connect(server.address, plugins=[ThreadsPlugin()])
        sides = Sides(ours, plain)
        async with (
            Worker(plain, task_queue="plain", workflows=[PlainBucket, PlainTaker]),
            Worker(ours, task_queue="ours", workflows=[Taker, SpacedTaker]),
        ):
            scripts = sides.our_script, sides.plain_script
            workflows = sides.our_workflow, sides.plain_workflow
            await compare(sides, "Single takes, one script", 1, 40, *scripts)
            await compare(sides, "The same, 50 tasks in it", 50, 4, *scripts)
            await compare(sides, "Single takes, one workflow", 1, 8, *workflows)
            await compare(sides, "The same, 10 workflows", 10, 4, *workflows)
            await spaced_out(ours)
    return is_kept


async def main():
    if not all([await on_server(tuned) for tuned in (False, True)]):
        sys.exit(f"The shared limit was exceeded, or less than {LEAST_USED:.0%} used")


if __name__ == "__main__":
    asyncio.run(take_in_bulk(sys.argv[1]))

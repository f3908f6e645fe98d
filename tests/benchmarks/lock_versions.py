"""A plain mutex on today's library and on an earlier commit's, taking turns on one server."""

import asyncio
import os
import statistics
import sys
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack

from temporalio.client import Client

from samples.benchmark_jobs.model import MIN_PAIRS
from samples.benchmark_jobs.report import median_interval
from temporal_threads_dev_server.process import child_process
from tests.benchmarks.bench_locks import CALLERS, Side
from tests.upgrade.versions import ROOT

TARGET = 1.05
ROUNDS = 5


class VersionSide(Side):
    """The callers and locks of one version of the library. Each measure is in milliseconds."""

    def __init__(self, client, task_queue):
        super().__init__(client, "Caller", task_queue)
        self.used_once = []

    @classmethod
    async def started(cls, stack, address, name, root):
        """Start a process that runs the library in ``root``, and wait until it has locked."""
        command = [sys.executable, "-m", "tests.benchmarks.lock_worker", address, name, str(root)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "sdk"), str(ROOT)])}
        worker = await stack.enter_async_context(
            child_process(command, env=environment, output=sys.stderr.buffer)
        )
        side = cls(await Client.connect(address), name)
        warm_up, exited = map(asyncio.ensure_future, [side.hand_off_ms(), worker.wait()])
        await asyncio.wait([warm_up, exited], return_when=asyncio.FIRST_COMPLETED)
        exited.cancel()
        if not warm_up.done():
            warm_up.cancel()
            raise RuntimeError(f"the worker for {name!r} exited with status {worker.returncode}")
        warm_up.result()
        return side

    async def hand_off_ms(self, rounds=1):
        return 1000 / await self.hand_offs_per_second(rounds)

    async def open_lock_ms(self):
        return await self.uncontended_ms(ROUNDS)

    async def use_locks_once(self, count):
        """Use that many new locks, which close when they have been idle for 30 s."""
        self.used_once = [str(uuid.uuid4()) for _ in range(count)]
        handles = [await self.start(resource, 1) for resource in self.used_once]
        await asyncio.gather(*(handle.result() for handle in handles))

    async def until_locks_have_closed(self):
        for resource in self.used_once:
            await self.client.get_workflow_handle(f"mutex:bench:{resource}").result()

    async def closed_lock_ms(self):
        began = time.perf_counter()
        await (await self.start(self.used_once.pop(), 1)).result()
        return (time.perf_counter() - began) * 1000


async def compare(title, now, before, measure, pairs):
    """Each pair gives a ratio, and the sides take turns to go first, so drift cancels out."""
    times = defaultdict(list)
    for pair in range(max(pairs, MIN_PAIRS)):
        for side in (now, before) if pair % 2 else (before, now):
            times[side].append(await measure(side))
    ratios = [ours / theirs for ours, theirs in zip(times[now], times[before], strict=True)]
    low, high, _ = median_interval(ratios)
    verdict = "met" if high <= TARGET else "missed" if low > TARGET else "too noisy to tell"
    print(
        f"  {title:34}{statistics.median(times[now]):7.1f} ms, "
        f"before {statistics.median(times[before]):6.1f}  {statistics.median(ratios):.3f}x "
        f"({low:.3f} to {high:.3f}, {len(ratios)} pairs)  {verdict}",
        flush=True,
    )


async def compare_versions(address, earlier_root, *, rounds, contended, uncontended, closed):
    """Contenders lock ``rounds`` times each. The other three are numbers of pairs."""
    async with AsyncExitStack() as stack:
        sides = [
            await VersionSide.started(stack, address, name, root)
            for name, root in (("now", ROOT), ("before", earlier_root))
        ]
        # Both sides' locks have to close at the same time, or the closing would slow only one.
        await asyncio.gather(*(side.use_locks_once(max(closed, MIN_PAIRS)) for side in sides))
        title = f"a hand-off among {CALLERS} workflows"
        await compare(title, *sides, lambda side: side.hand_off_ms(rounds), contended)
        await compare("lock and unlock, uncontended", *sides, VersionSide.open_lock_ms, uncontended)
        for side in sides:
            await side.until_locks_have_closed()
        await compare(
            "the same, on a lock that has closed", *sides, VersionSide.closed_lock_ms, closed
        )

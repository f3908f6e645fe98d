"""How long three holders of ten days each take on the time-skipping server."""

import asyncio
import statistics
import time

from temporal_threads.testing import Harness
from temporal_threads_dev_server import TimeSkippingServer
from tests.time_skipping.programs import KINDS, fill_pool, hold_for, in_days, work

RUNS = 3


async def seconds_for_three_holders(kind):
    """Time them on a new server, whose start is not counted."""
    async with (
        TimeSkippingServer() as server,
        Harness.connect(server.address, time_skipping=True) as temporal,
        temporal.worker([hold_for.workflow], [work]),
    ):
        await fill_pool(temporal.client)
        began = time.perf_counter()
        handles = [await temporal.start(hold_for.workflow.run, kind, 10) for _ in range(3)]
        spans = await asyncio.gather(*map(temporal.result, handles))
        assert in_days(spans) == [[0, 10], [10, 20], [20, 30]]
        return time.perf_counter() - began


async def main():
    print(f"| Lock | Seconds, median of {RUNS} | Slowest |\n|---|---|---|")
    for kind in KINDS:
        times = [await seconds_for_three_holders(kind) for _ in range(RUNS)]
        print(f"| {kind} | {statistics.median(times):.1f} | {max(times):.1f} |", flush=True)

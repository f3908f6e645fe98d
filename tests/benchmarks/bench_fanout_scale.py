"""Time, memory and histories of a paged job as it grows; and what a second process gives."""

import asyncio
from contextlib import suppress

import psutil

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import OURS, fleet

GRIND_COUNT = 5000


async def paged_job(address, count, way="paged", program=OURS):
    async with fleet(address, program=program) as workers:
        process, peak = psutil.Process(workers.pids[0]), 0
        job = asyncio.create_task(workers.seconds(way, count))
        while not job.done():
            peak = max(peak, process.memory_info().rss)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(job), 0.05)
    runs = [
        await workers.client.get_workflow_handle(run.id, run_id=run.run_id).describe()
        for run in await workers.fan_out_runs()
    ]
    print(
        f"{count:10,} paged items  {job.result():5.1f} s  {count / job.result():7,.0f} items/s  "
        f"worker's peak {peak / 1e6:3.0f} MB  longest history "
        f"{max(run.history_length for run in runs):,} events, "
        f"{max(run.raw_info.history_size_bytes for run in runs) / 1e6:.1f} MB"
    )


async def main():
    async with DevServer() as server:
        for count in (100_000, 1_000_000):
            await paged_job(server.address, count)
        for processes in (1, 2):
            async with fleet(server.address, processes) as workers:
                rate = GRIND_COUNT / await workers.seconds("grind", GRIND_COUNT)
            print(f"CPU-bound items, {processes} worker process(es)  {rate:6,.0f} items/s")

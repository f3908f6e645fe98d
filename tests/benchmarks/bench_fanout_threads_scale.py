"""Time, memory and histories of 20,000 ``@thread`` items, each of which runs an activity."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.bench_fanout_scale import paged_job
from tests.benchmarks.fanout_rig import PIPELINES


async def main(count=20_000):
    async with DevServer() as server:
        await paged_job(server.address, count, "threads 1", PIPELINES)

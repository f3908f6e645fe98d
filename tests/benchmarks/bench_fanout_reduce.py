"""Time, memory and histories of ``map_reduce`` as it grows. The workflow checks its total."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.bench_fanout_scale import paged_job
from tests.benchmarks.fanout_rig import PIPELINES


async def main(counts=(1_000_000, 10_000_000)):
    for count in counts:
        # The dev server keeps every history in memory, so each job has a fresh one.
        async with DevServer() as server:
            await paged_job(server.address, count, "sum", PIPELINES)

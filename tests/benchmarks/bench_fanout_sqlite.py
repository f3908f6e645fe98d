"""Paged rows into a SQLite file: a transaction for each batch, against one for each row."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import PIPELINES, fleet, median_seconds

# Both ways keep one connection open, and use the write-ahead log.
DURABILITY = {"FULL": "commits reach the disk (SQLite's default)", "NORMAL": "commits do not wait"}


async def main(count=30_000, rounds=3):
    async with DevServer() as server, fleet(server.address, program=PIPELINES) as workers:
        for synchronous, meaning in DURABILITY.items():
            ways = [(workers, f"sqlite insert_{n} {synchronous}") for n in ("one", "many")]
            singly, in_bulk = await median_seconds(ways, count, rounds)
            print(
                f"{meaning:42} @per_item {count / singly:6,.0f} rows/s  "
                f"@per_batch {count / in_bulk:6,.0f} rows/s  {singly / in_bulk:.1f}x"
            )

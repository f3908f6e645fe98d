"""bench_fanout.py on a server with Temporal's own pacing."""

from tests.benchmarks.bench_fanout import compare


async def main():
    await compare(tuned=False)

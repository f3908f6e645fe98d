"""``@thread`` items against the sliding window of Temporal's samples, with 100 at a time."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import PIPELINES, SLIDING_WINDOW, fleet, median_seconds


async def main(count=1_000, rounds=1):
    async with (
        DevServer() as server,
        fleet(server.address, program=PIPELINES) as ours,
        fleet(server.address, program=SLIDING_WINDOW) as theirs,
    ):
        for steps in (0, 2):
            ways = [(theirs, "in_turn"), (theirs, "together"), (ours, "threads")]
            ways = [(workers, f"{way} {steps}") for workers, way in ways]
            in_turn, together, seconds = await median_seconds(ways, count, rounds)
            print(f"{count:,} items with {steps} activities each")
            for label, other in (("each start awaited", in_turn), ("starts overlap", together)):
                print(f"  sliding window, {label:20}{count / other:6.1f} items/s")
            print(
                f"  {'for_each, @thread':36}{count / seconds:6.1f} items/s  "
                f"{in_turn / seconds:.2f}x and {together / seconds:.2f}x",
                flush=True,
            )

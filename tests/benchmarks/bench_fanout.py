"""10,000 trivial items: ``parallel_map`` against what one would write by hand."""

from statistics import median

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import BASELINES, OURS, fleet

COUNT = 10_000
# An activity per item runs at a steady rate, so fewer items give the same figure sooner.
SINGLY = 2_500
WAYS = {
    # way: worker, label, items, rounds, what it is compared with
    "semaphore": (BASELINES, "an activity per item, under a semaphore", SINGLY, 2, ()),
    "ordinary": (OURS, "parallel_map, ordinary activity", SINGLY, 2, ("semaphore",)),
    "batches 100": (BASELINES, "hand-written batches of 100", COUNT, 7, ()),
    "batches 1000": (BASELINES, "hand-written batches of 1,000", COUNT, 7, ()),
    "per_item": (
        OURS,
        "parallel_map, @per_item",
        COUNT,
        7,
        ("semaphore", "batches 100", "batches 1000"),
    ),
    "row_batches 100": (BASELINES, "dataclasses: hand-written batches of 100", COUNT, 3, ()),
    "row_batches 1000": (BASELINES, "dataclasses: hand-written batches of 1,000", COUNT, 3, ()),
    "rows": (
        OURS,
        "dataclasses: parallel_map, @per_item",
        COUNT,
        3,
        ("row_batches 100", "row_batches 1000"),
    ),
}


async def compare(*, tuned):
    rates = {way: [] for way in WAYS}
    async with (
        DevServer(tuned=tuned) as server,
        fleet(server.address, program=OURS) as ours,
        fleet(server.address, program=BASELINES) as baselines,
    ):
        for turn in range(7):
            for way, (program, _, count, rounds, _) in WAYS.items():
                workers = ours if program is OURS else baselines
                if turn < rounds:
                    rates[way].append(count / await workers.seconds(way, count))
    print(f"{'Tuned' if tuned else 'Stock'} server, one worker process, medians")
    for way, (_, label, _, _, others) in WAYS.items():
        rate = median(rates[way])
        ratios = ", ".join(f"{rate / median(rates[other]):.2f}x {other}" for other in others)
        print(f"  {label:44}{rate:8,.0f} items/s  {ratios}")


async def main():
    await compare(tuned=True)

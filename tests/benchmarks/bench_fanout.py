"""10,000 trivial items: ``parallel_map`` against what one would write by hand."""

from statistics import median

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import fleet

COUNT = 10_000
# An activity per item runs at a steady rate, so fewer items give the same figure sooner.
SINGLY = 2_500
WAYS = {
    # way: label, items, rounds, what it is compared with
    "semaphore": ("an activity per item, under a semaphore", SINGLY, 2, ()),
    "ordinary": ("parallel_map, ordinary activity", SINGLY, 2, ("semaphore",)),
    "batches": ("hand-written batches of 100", COUNT, 7, ()),
    "per_item": ("parallel_map, @per_item", COUNT, 7, ("semaphore", "batches")),
    "row_batches": ("dataclasses: hand-written batches", COUNT, 2, ()),
    "rows": ("dataclasses: parallel_map, @per_item", COUNT, 2, ("row_batches",)),
}


async def compare(*, tuned):
    rates = {way: [] for way in WAYS}
    async with DevServer(tuned=tuned) as server, fleet(server.address) as workers:
        for turn in range(7):
            for way, (_, count, rounds, _) in WAYS.items():
                if turn < rounds:
                    rates[way].append(count / await workers.seconds(way, count))
    print(f"{'Tuned' if tuned else 'Stock'} server, one worker process, medians")
    for way, (label, *_, baselines) in WAYS.items():
        rate = median(rates[way])
        ratios = ", ".join(f"{rate / median(rates[base]):.2f}x {base}" for base in baselines)
        print(f"  {label:42}{rate:8,.0f} items/s  {ratios}")


async def main():
    await compare(tuned=True)

"""10,000 trivial items: ``parallel_map`` against what one would write by hand."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import (
    BASELINES,
    BASELINES_PYDANTIC,
    OURS,
    OURS_PYDANTIC,
    fleet,
    median_seconds,
)

COUNT = 10_000
# An activity per item runs at a steady rate, so fewer items give the same figure sooner.
SINGLY = 1_500
BATCH_SIZES = (100, 1000)
KINDS = {
    "dataclasses": (OURS, BASELINES),
    "models": (OURS_PYDANTIC, BASELINES_PYDANTIC),
    "integers": (OURS, BASELINES),
}


def show(label, count, seconds, ratios=""):
    print(f"  {label:44}{count / seconds:8,.0f} items/s  {ratios}", flush=True)


async def against_batches(address, kind, rounds=7):
    program, baseline = KINDS[kind]
    async with fleet(address, program=program) as ours, fleet(address, program=baseline) as theirs:
        ways = [(ours, kind), *((theirs, f"{kind} {size}") for size in BATCH_SIZES)]
        seconds, *others = await median_seconds(ways, COUNT, rounds)
    ratios = []
    for size, other in zip(BATCH_SIZES, others, strict=True):
        show(f"{kind}: hand-written batches of {size:,}", COUNT, other)
        ratios.append(f"{other / seconds:.2f}x batches of {size:,}")
    show(f"{kind}: parallel_map, @per_item", COUNT, seconds, ", ".join(ratios))


async def against_semaphore(address):
    async with fleet(address) as ours, fleet(address, program=BASELINES) as theirs:
        ways = [(ours, "ordinary"), (theirs, "semaphore")]
        seconds, other = await median_seconds(ways, SINGLY, rounds=2)
    show("an activity per item, under a semaphore", SINGLY, other)
    show("parallel_map, ordinary activity", SINGLY, seconds, f"{other / seconds:.2f}x")


async def compare(*, tuned):
    print(f"{'Tuned' if tuned else 'Stock'} server, one worker process, medians")
    async with DevServer(tuned=tuned) as server:
        for kind in KINDS:
            await against_batches(server.address, kind)
        await against_semaphore(server.address)


async def main():
    await compare(tuned=True)

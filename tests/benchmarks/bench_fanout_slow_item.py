"""One 60 s item among 300,000 quick ones: the longest time in which none of the others ends."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import PIPELINES, fleet


async def main(count=300_000, slow_seconds=60):
    async with DevServer() as server, fleet(server.address, program=PIPELINES) as workers:
        usual = await workers.result("slow 0", count)
        found = await workers.result(f"slow {slow_seconds}", count)
        ages = [found["slow_end"] - r.start_time.timestamp() for r in await workers.fan_out_runs()]
    # The fan-out's first run began just before the slow item, so it is not among these.
    new_runs = sum(0 < age < slow_seconds for age in ages)
    for label, each in (("no slow item", usual), (f"a {slow_seconds} s item", found)):
        print(
            f"{count:,} dataclasses, {label:13} longest stop {each['longest_stop']:5.2f} s  "
            f"the others took {each['seconds']:5.1f} s"
        )
    print(f"{new_runs} new runs began while the slow item ran")
    assert new_runs, "the history never grew long, so this measured nothing"

"""10,000 dataclasses of which 30% fail once, against the same with no failures."""

from temporal_threads_dev_server import DevServer
from tests.benchmarks.fanout_rig import PIPELINES, fleet, median_seconds

DEFAULT_BACK_OFF_SECONDS = 1


async def main(count=10_000, rounds=5):
    async with DevServer() as server, fleet(server.address, program=PIPELINES) as workers:
        ways = [(workers, f"failing {way}") for way in ("0 default", "3 1ms", "3 default")]
        none, quick, default = await median_seconds(ways, count, rounds)
    print(f"no failures                      {none:5.2f} s")
    print(f"30% fail once, back-off of 1 ms  {quick:5.2f} s  {quick / none:.1f}x")
    print(
        f"30% fail once, default back-off  {default:5.2f} s  {default / none:.1f}x, "
        f"and {(default - DEFAULT_BACK_OFF_SECONDS) / none:.1f}x less one back-off"
    )

"""``make faults``. docs/guides/contributing/lock-testing.md tells what it does and checks."""

import argparse
import asyncio
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter

from tests.cluster.service import ClusterError
from tests.faults.nemesis import CLUSTER_FAULTS, FAULTS
from tests.faults.plants import PLANTS
from tests.faults.run import Plan, run
from tests.faults.ways import WAYS


def parse():
    parser = argparse.ArgumentParser(prog="make faults ARGS=", allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    for name in (
        "hand_offs",
        "faults",
        "seconds",
        "workers",
        "scripts",
        "jobs",
        "entities",
        "senders",
    ):
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=positive, default=getattr(Plan, name), metavar="N")
    faults = FAULTS + CLUSTER_FAULTS
    parser.add_argument(
        "--only", nargs="+", choices=faults, metavar="FAULT", help=", ".join(faults)
    )
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=WAYS, metavar="WAY", help=", ".join(WAYS)
    )
    parser.add_argument("--plant", choices=PLANTS, help="a bug for the run to find")
    parser.add_argument(
        "--cluster", action="store_true", help="run on the real cluster of `make cluster`"
    )
    options = parser.parse_args()
    possible = faults if options.cluster else FAULTS
    options.only = options.only or possible
    if impossible := set(options.only) - set(possible):
        parser.error(f"--cluster is needed for {', '.join(sorted(impossible))}")
    return Plan(**vars(options))


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


def show(report):
    print(f"{report.hand_offs.total():,} hand-offs: {listed(report.hand_offs)}")
    print(f"{'Way':18}{'Leases':>8}{'Hit by a fault':>16}")
    for way in dict.fromkeys([*WAYS, *sorted(report.ways)]):
        print(f"{way:18}{report.ways[way]:8,}{report.ways_hit[way]:16,}")
    print(f"{report.faults.total():,} faults: {listed(report.faults)}")
    print(f"Workflows: {listed(report.jobs)}")
    print(f"{report.hand_overs.total():,} carried leases: {listed(report.hand_overs)}")
    print(f"Messages to entities: {listed(report.messages)}")
    print(f"{report.endings.total():,} continued as new: {listed(report.endings)}")
    print(f"The rate limit: {listed(report.rate_limit)}")
    print(f"Writes: {report.acknowledged:,} acknowledged, {report.refused:,} refused as stale")
    print(f"Sections that outlasted their lease in a stalled process: {report.excused:,}")
    for violation in report.violations[:20]:
        print(f"VIOLATION {violation}")


async def run_until_interrupted(plan, directory, log):
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def wind_down():
        log("Winding down; interrupt again to quit at once")
        loop.remove_signal_handler(signal.SIGINT)
        stop.set()

    loop.add_signal_handler(signal.SIGINT, wind_down)
    return await run(plan, directory, log, stop)


def main():
    plan, began = parse(), time.monotonic()
    directory = Path(tempfile.mkdtemp(prefix="faults-"))

    def log(text):
        print(f"{time.monotonic() - began:7.1f} s {text}", flush=True)

    # Otherwise this process's client warns of every call that a restart of the server interrupts.
    quiet = LoggingConfig(TelemetryFilter(core_level="ERROR", other_level="ERROR"))
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=quiet)))
    print(f"Seed {plan.seed}; the logs and the server's database are in {directory}", flush=True)
    try:
        report = asyncio.run(run_until_interrupted(plan, directory, log))
    except ClusterError as error:
        sys.exit(f"error: {error}")
    show(report)
    log(f"Seed {plan.seed}: {len(report.violations)} violations")
    if report.violations:
        sys.exit(1)
    shutil.rmtree(directory)
    reached = report.hand_offs.total() >= plan.hand_offs and report.faults.total() >= plan.faults
    if not (time.monotonic() - began >= plan.seconds if plan.seconds else reached):
        sys.exit("The run was cut short")


if __name__ == "__main__":
    main()

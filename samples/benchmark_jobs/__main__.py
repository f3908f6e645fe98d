"""A/B benchmarks over a pool of machines. TEMPORAL_ADDRESS and its kin choose the server."""

import argparse
import asyncio
import json
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path

from temporalio.client import Client
from temporalio.envconfig import ClientConfig

from temporal_threads_dev_server import DevServer

from .bot import Bot
from .model import LOCK_NAMESPACE, Job
from .report import table
from .submit import run_jobs

DEMO = [
    Job("regression", ["sleep", "0.02"], ["sleep", "0.06"], pairs=6),
    Job("speed-up", ["sleep", "0.06"], ["sleep", "0.03"], pairs=6),
    Job("no-change", ["sleep", "0.03"], ["sleep", "0.03"], pairs=6),
]


def jobs_file(path: str) -> list[Job]:
    try:
        jobs = [Job(**fields) for fields in json.loads(Path(path).read_text())]
    except (OSError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len({job.name for job in jobs}) < len(jobs):
        raise argparse.ArgumentTypeError("two jobs have the same name")
    return jobs


def label(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    bot = commands.add_parser("bot", help="offer this machine to the pool, until stopped")
    bot.add_argument("name")
    bot.add_argument("--pool", default="bots")
    bot.add_argument("--label", type=label, action="append", default=[], metavar="NAME=VALUE")
    bot.add_argument("--journal", type=Path, metavar="FILE", help="append what ran when")
    run = commands.add_parser("run", help="run jobs, and report")
    run.add_argument("jobs", type=jobs_file, metavar="JOBS.json")
    demo = commands.add_parser("demo", help="three jobs and two bots, on a throwaway server")
    for reporting in (run, demo):
        reporting.add_argument("--json", type=Path, metavar="FILE", help="also write it as JSON")
    return parser.parse_args()


async def connect() -> Client:
    options = ClientConfig.load_client_connect_config()
    address = options.setdefault("target_host", "127.0.0.1:7233")
    try:
        return await Client.connect(**options)
    except RuntimeError as error:
        raise ConnectionError(f"cannot connect to {address}: {error}") from None


async def report(client: Client, jobs: Sequence[Job], json_file: Path | None) -> int:
    summaries, failures = await run_jobs(client, jobs)
    print(table(summaries))
    for name, why in failures.items():
        print(f"{name} failed: {why}", file=sys.stderr)
    if json_file is not None:
        content = {"jobs": [asdict(summary) for summary in summaries], "failures": failures}
        json_file.write_text(json.dumps(content, indent=2) + "\n")
    return 1 if failures else 0


async def main(arguments: argparse.Namespace) -> int:
    task = asyncio.current_task()
    assert task is not None
    task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    if arguments.command == "demo":
        async with DevServer() as server, AsyncExitStack() as bots:
            client = await Client.connect(server.address)
            for name in ("bot-1", "bot-2"):
                await bots.enter_async_context(Bot(client, name).serving())
            return await report(client, DEMO, arguments.json)
    client = await connect()
    if arguments.command == "run":
        for pool in sorted({job.pool for job in arguments.jobs}):
            print(
                f"Progress: temporal-threads pool status {LOCK_NAMESPACE} {pool}", file=sys.stderr
            )
        return await report(client, arguments.jobs, arguments.json)
    labels, journal = dict(arguments.label), arguments.journal
    bot = Bot(client, arguments.name, pool=arguments.pool, labels=labels, journal=journal)
    async with bot.serving():
        print(f"{arguments.name} is in the pool {arguments.pool}", flush=True)
        return await asyncio.Future[int]()


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    try:
        sys.exit(asyncio.run(main(parse_arguments())))
    except ConnectionError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)

"""A/B benchmarks over a pool of machines. TEMPORAL_ADDRESS and its kin choose the server."""

import argparse
import asyncio
import json
import logging
import shlex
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
from .model import LOCK_NAMESPACE, Bisection, Job
from .report import table
from .submit import run_jobs

PLANTED = 'if [ "$0" -lt 41 ]; then sleep 0.02; else sleep 0.06; fi'
DEMO: list[Job | Bisection] = [
    Job("regression", ["sleep", "0.02"], ["sleep", "0.06"], pairs=6),
    Job("speed-up", ["sleep", "0.06"], ["sleep", "0.03"], pairs=6),
    Job("no-change", ["sleep", "0.03"], ["sleep", "0.03"], pairs=6, priority=1),
    Bisection("bisect", ["sh", "-c", PLANTED, "{build}"], [str(n) for n in range(1, 65)]),
]


def jobs_file(path: str) -> list[Job | Bisection]:
    try:
        jobs = [
            Bisection(**fields) if "builds" in fields or "command" in fields else Job(**fields)
            for fields in json.loads(Path(path).read_text())
        ]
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
    bot.add_argument(
        "--clean-up",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="run this before the first pair, and after anything that was cut short",
    )
    run = commands.add_parser("run", help="run jobs, and report")
    run.add_argument("jobs", type=jobs_file, metavar="JOBS.json")
    demo = commands.add_parser("demo", help="four jobs and two bots, on a throwaway server")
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


async def report(client: Client, jobs: Sequence[Job | Bisection], json_file: Path | None) -> int:
    results = await run_jobs(client, jobs)
    if any(isinstance(job, Job) for job in jobs):
        print(table(results.jobs))
    for finding in results.bisections:
        print(f"{finding.job}: {finding.explanation}")
    for name, why in results.failures.items():
        print(f"{name} failed: {why}", file=sys.stderr)
    if json_file is not None:
        json_file.write_text(json.dumps(asdict(results), indent=2) + "\n")
    return 1 if results.failures else 0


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
    bot = Bot(
        client,
        arguments.name,
        pool=arguments.pool,
        labels=dict(arguments.label),
        journal=arguments.journal,
        clean_up=arguments.clean_up,
    )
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

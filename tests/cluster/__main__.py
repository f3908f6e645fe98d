"""``make cluster``. docs/guides/contributing/development.md tells what it starts."""

import argparse
import asyncio
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from temporal_threads_dev_server import DevServerError
from tests.cluster.service import ClusterError
from tests.cluster.temporal import SHARDS, TemporalCluster


def parse():
    parser = argparse.ArgumentParser(prog="make cluster ARGS=")
    parser.add_argument("--port", type=port, help="the frontend's port; by default a free one")
    parser.add_argument(
        "--histories",
        type=int,
        choices=range(2, SHARDS + 1),
        default=2,
        help="how many history processes to run",
    )
    return parser.parse_args()


def port(text):
    if not 0 <= int(text) < 2**16:
        raise ValueError(text)
    return int(text)


async def serve(options):
    task = asyncio.current_task()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        # A second signal must not cut the clean-up short.
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    with suppress(asyncio.CancelledError), tempfile.TemporaryDirectory(prefix="cluster-") as name:
        async with TemporalCluster(Path(name), **vars(options)) as cluster:
            print(f"Server  {cluster.address}\nLogs    {name}")
            print("Ctrl-C stops the cluster and deletes its data.", flush=True)
            await cluster.watch()


def main():
    try:
        asyncio.run(serve(parse()))
    except (ClusterError, DevServerError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

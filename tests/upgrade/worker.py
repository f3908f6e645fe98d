"""A worker process, which runs whichever version of the library is first on its path.

It prints one line of JSON once it is serving, and stops when its standard input is closed.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Limits, ThreadsPlugin
from temporal_threads_dev_server import DevServer
from tests.upgrade import fan_outs, programs

# With this limit, a hundred signals make a lock continue as new.
_LIMITS = Limits(signals=200)


async def serve(options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        address = options.address
        if options.db_file:
            server = await stack.enter_async_context(DevServer(db_file=options.db_file))
            address = server.address
        served, limits = (fan_outs, fan_outs.LIMITS) if options.fan_outs else (programs, _LIMITS)
        plugin = ThreadsPlugin(host_locks=options.host_locks, limits=limits)
        identity = os.environ[programs.VERSION_VARIABLE]
        client = await Client.connect(address, plugins=[plugin], identity=identity)
        worker = Worker(
            client,
            task_queue=options.task_queue,
            workflows=served.WORKFLOWS,
            activities=served.ACTIVITIES,
            # This is how long the next worker may have to wait for a run that this one had cached.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        await stack.enter_async_context(worker)
        print(json.dumps({"address": address, "files": _library_files()}), flush=True)
        await asyncio.to_thread(sys.stdin.read)


def _library_files() -> list[str]:
    modules = [
        module for name, module in sys.modules.items() if name.startswith("temporal_threads")
    ]
    return [module.__file__ for module in modules]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--address", help="use the server at this address")
    server.add_argument("--db-file", help="start this version's dev server on this file")
    parser.add_argument("--task-queue", required=True)
    parser.add_argument("--host-locks", action="store_true")
    parser.add_argument("--fan-outs", action="store_true", help="serve the module of that name")
    asyncio.run(serve(parser.parse_args()))

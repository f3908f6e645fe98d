"""A dev server that does not depend on any test's event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from temporal_threads_dev_server import DevServer


@contextmanager
def running_server() -> Iterator[DevServer]:
    """Start a ``DevServer`` on a thread of its own, so that tests on any loop can share it."""
    server = DevServer()
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        try:
            thread.submit(runner.run, server.start()).result()
            yield server
        finally:
            thread.submit(runner.run, server.stop()).result()
            thread.submit(runner.close).result()

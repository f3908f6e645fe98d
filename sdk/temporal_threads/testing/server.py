"""A dev server that belongs to no test's event loop."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from temporal_threads_dev_server import DevServer


@contextmanager
def running_server(**options: Any) -> Iterator[DevServer]:
    """Start a ``DevServer`` on a thread of its own, so that tests on any loop can share it."""
    server = DevServer(**options)
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        try:
            thread.submit(runner.run, server.start()).result()
            yield server
        finally:
            thread.submit(runner.run, server.stop()).result()
            thread.submit(runner.close).result()

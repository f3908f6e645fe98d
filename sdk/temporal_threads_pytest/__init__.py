"""The pytest plugin. Its async fixtures run under pytest-asyncio, or else under anyio's plugin.

pytest loads this module in every project that has the library installed. So it is outside
``temporal_threads``, which takes most of a second to import, and imports that only in a fixture.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.worker import Worker

    from temporal_threads.testing.harness import Harness
    from temporal_threads_dev_server import DevServer

# A project may have pytest-asyncio, anyio or neither.
async_fixture: Any = pytest.fixture
if find_spec("pytest_asyncio"):
    import pytest_asyncio

    async_fixture = pytest_asyncio.fixture


@pytest.fixture(scope="session")
def temporal_server() -> Iterator[DevServer]:
    """A real Temporal server on loopback, with its data in memory."""
    from temporal_threads.testing.server import running_server

    with running_server() as server:
        yield server


@pytest.fixture
def temporal_options() -> dict[str, Any]:
    """Options for ``Harness.connect``. Override this to pass a ``data_converter``, for example."""
    return {}


@async_fixture  # type: ignore[untyped-decorator]
async def temporal(
    temporal_server: DevServer, temporal_options: dict[str, Any]
) -> AsyncIterator[Harness]:
    """A ``Harness``, which makes workers and runs workflows. It replays them after the test."""
    from temporal_threads.testing.harness import Harness

    async with Harness.connect(temporal_server.address, **temporal_options) as harness:
        yield harness


@pytest.fixture
def temporal_client(temporal: Harness) -> Client:
    """The harness's client, which has ``ThreadsPlugin``."""
    return temporal.client


@async_fixture  # type: ignore[untyped-decorator]
async def temporal_worker(temporal: Harness) -> AsyncIterator[Callable[..., Awaitable[Worker]]]:
    """A function that starts a worker, which then runs until the test ends.

    Call it as ``await temporal_worker(workflows, activities, **options)``.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as workers:

        async def start(*args: Any, **options: Any) -> Worker:
            if asyncio.get_running_loop() is not loop:
                raise RuntimeError(
                    "temporal_worker could not stop a worker on this test's event loop: give tests "
                    "and fixtures the same loop scope, or use `async with temporal.worker(...)`"
                )
            return await workers.enter_async_context(temporal.worker(*args, **options))

        yield start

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
    from temporal_threads.testing.server import ExistingServer
    from temporal_threads_dev_server import DevServer, TimeSkippingServer

# A project may have pytest-asyncio, anyio or neither.
async_fixture: Any = pytest.fixture
if find_spec("pytest_asyncio"):
    import pytest_asyncio

    async_fixture = pytest_asyncio.fixture


_SETTINGS = {
    "address": "run the temporal fixtures on the server at this host:port",
    "profile": "run them on the server of this profile in Temporal's temporal.toml",
    "namespace": "the namespace to use on that server",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    # The names are long because a clash with a project's own option would stop all its tests.
    group = parser.getgroup("temporal-threads")
    for name, meaning in _SETTINGS.items():
        group.addoption(f"--temporal-threads-{name}", metavar=name.upper(), help=meaning)
        parser.addini(f"temporal_threads_{name}", meaning, default=None)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "temporal(time_skipping=False): with True, run on a server that skips time"
    )


def _setting(config: pytest.Config, name: str) -> str | None:
    key = f"temporal_threads_{name}"
    value: str | None = config.getoption(key, None)
    if value == "":
        pytest.fail(f"--temporal-threads-{name} is empty", pytrace=False)
    # A project that loads only the fixtures has neither the options nor the settings.
    return value or (config.getini(key) if hasattr(config.option, key) else None)


def _skips_time(request: pytest.FixtureRequest) -> bool:
    mark = request.node.get_closest_marker("temporal")
    if mark and (mark.args or mark.kwargs.keys() - {"time_skipping"}):
        pytest.fail("@pytest.mark.temporal takes only time_skipping=True or False", pytrace=False)
    return bool(mark and mark.kwargs.get("time_skipping"))


@pytest.fixture(scope="session")
def temporal_server(pytestconfig: pytest.Config) -> Iterator[DevServer | ExistingServer]:
    """The server that the session's tests share. Its ``address`` is its ``host:port``.

    By default this is a new ``DevServer``, in memory and on loopback. These options of pytest
    choose a running server instead:

    - ``--temporal-threads-address``: the server's ``host:port``.
    - ``--temporal-threads-profile``: a profile in Temporal's configuration file, which may give
      the address.
    - ``--temporal-threads-namespace``: an existing namespace on that server. By default it is the
      profile's, or ``default``.

    In pytest's configuration they are ``temporal_threads_address``, ``temporal_threads_profile``
    and ``temporal_threads_namespace``. To set them from the environment, use ``PYTEST_ADDOPTS``.
    Tests that skip time still start a server of their own.
    """
    from temporal_threads.testing.server import ExistingServer, running
    from temporal_threads_dev_server import DevServer

    address, profile, namespace = (_setting(pytestconfig, name) for name in _SETTINGS)
    if address or profile:
        yield ExistingServer.configured(address, namespace, profile)
    elif namespace:
        pytest.fail("a namespace needs --temporal-threads-address or -profile", pytrace=False)
    else:
        with running(DevServer()) as server:
            yield server


@pytest.fixture
def temporal_own_server(
    request: pytest.FixtureRequest,
) -> Iterator[DevServer | ExistingServer | TimeSkippingServer]:
    """The server of this test's harness: ``temporal_server``, unless the test skips time.

    A time-skipping server has one clock, so each such test gets a new one, whose clock starts at
    the real time.
    """
    from temporal_threads.testing.server import running
    from temporal_threads_dev_server import TimeSkippingServer

    if _skips_time(request):
        with running(TimeSkippingServer()) as server:
            yield server
    else:
        yield request.getfixturevalue("temporal_server")


@pytest.fixture
def temporal_options() -> dict[str, Any]:
    """The keyword arguments for ``Harness.connect``, which are none by default.

    Override or parametrize this fixture to pass ``limits``, or options of ``Client.connect`` such
    as ``data_converter``.
    """
    return {}


@async_fixture  # type: ignore[untyped-decorator]
async def temporal(
    request: pytest.FixtureRequest,
    temporal_own_server: DevServer | ExistingServer | TimeSkippingServer,
    temporal_options: dict[str, Any],
) -> AsyncIterator[Harness]:
    """A ``Harness``, which makes workers and runs workflows. It replays them after the test.

    It skips time in a test that is marked ``@pytest.mark.temporal(time_skipping=True)``.
    """
    from temporal_threads.testing.harness import Harness
    from temporal_threads.testing.server import ExistingServer

    server = temporal_own_server
    options = {**(server.options if isinstance(server, ExistingServer) else {}), **temporal_options}
    options.setdefault("time_skipping", _skips_time(request))
    async with Harness.connect(server.address, **options) as harness:
        yield harness


@pytest.fixture
def temporal_client(temporal: Harness) -> Client:
    """The harness's client, which has ``ThreadsPlugin``."""
    return temporal.client


@async_fixture  # type: ignore[untyped-decorator]
async def temporal_worker(temporal: Harness) -> AsyncIterator[Callable[..., Awaitable[Worker]]]:
    """A function that starts a worker, which then runs until the test ends.

    Call it as ``await temporal_worker(workflows, activities, **options)``. It takes the arguments
    of ``Harness.worker``, and returns the ``Worker``.

    It raises ``RuntimeError`` unless the test and its fixtures share an event loop. They do not
    if their loop scopes differ, or if anyio runs the test while pytest-asyncio is installed.
    ``async with temporal.worker(...)`` works on any loop.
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

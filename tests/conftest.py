import asyncio
import functools
import gc
import inspect
import os
import sys
from pathlib import Path

import pytest

from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import find_time_skipping_program
from tests.planted import planted  # noqa: F401
from tests.support import ProgramRunner

SLOW_FOLDERS = [
    Path(__file__).with_name(name) for name in ("faults", "interop", "time_skipping", "upgrade")
]

# The sandbox imports a test module for every run. Compiling it each time triples the suite's cost.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The suite is bound by the CPU, and by default the garbage collector runs more often than short
# tests need.
gc.set_threshold(20_000, 20, 20)


def pytest_configure(config):
    # Without the program, a test has to fail with this name. It must not try temporalio's download.
    # Processes that pytest starts inherit the variable, and come here again.
    if "TEMPORAL_TEST_SERVER" not in os.environ and find_time_skipping_program() is None:
        os.environ["TEMPORAL_TEST_SERVER"] = "not fetched yet (run `make test-slow`)"
    config.addinivalue_line(
        "markers",
        "starts_server(starts=True): tells `make test-quick` whether a test starts a server, "
        "where its fixtures and its body do not show that",
    )


def pytest_collection_finish():
    gc.freeze()


def pytest_itemcollected(item):
    """Leave the slow folders, and tests that skip time, to ``make test-slow``."""
    in_slow_folder = any(item.path.is_relative_to(folder) for folder in SLOW_FOLDERS)
    if in_slow_folder or item.get_closest_marker("temporal"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    """Cancel a hung test just before pytest-timeout would interrupt the event loop.

    The traceback then shows what the test waited for, and it does not keep running in later tests.
    """
    for item in items:
        if inspect.iscoroutinefunction(getattr(item, "obj", None)):
            marker = item.get_closest_marker("timeout")
            limit = marker.args[0] if marker else config.getoption("timeout")
            item.obj = _within(float(limit or config.getini("timeout")) - 10, item.obj)


def _within(seconds, test):
    @functools.wraps(test)
    async def limited(*args, **kwargs):
        async with asyncio.timeout(seconds):
            return await test(*args, **kwargs)

    return limited


@pytest.fixture(autouse=True)
def patches_outlast_the_replay(monkeypatch):
    """Set ``monkeypatch`` up first, so that its patches still apply during the automatic replay."""


@pytest.fixture
def temporal_options(request):
    """Give the plugin the values of a ``tuning`` mark, such as ``tuning(max_waiters=1)``."""
    marks = reversed(list(request.node.iter_markers("tuning")))
    return {"tuning": Tuning(**{name: value for m in marks for name, value in m.kwargs.items()})}


@pytest.fixture
async def runner(temporal):
    """A ``ProgramRunner`` whose workers cache workflows, as usual."""
    return ProgramRunner(temporal)


@pytest.fixture(params=["cached", "uncached"])
async def replaying_runner(temporal, request):
    """A runner that runs the test twice, the second time replaying before every workflow task."""
    return ProgramRunner(temporal, cache=request.param == "cached")


@pytest.fixture(params=["task", "child"])
def placement(request):
    """Runs the test twice: with threads in the workflow, and as child workflows. See ``where``."""
    return request.param

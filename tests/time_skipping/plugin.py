"""The pytest plugin behind ``make test-time-skipping``, which runs the core suites on that server.

These tests were written for real time, so they share one server whose clock is never moved. They
show that nothing depends on what that server lacks. The tests in this folder move its clock.
"""

import asyncio
import functools
import inspect
from datetime import UTC, datetime

import pytest
from _pytest.runner import runtestprotocol

from temporal_threads.testing.open_work import read_open_work
from tests.time_skipping.left_out import lack_of

_ATTEMPTS = 3
_LOOK_SECONDS = 5
_WEDGED = "the time-skipping server has wedged"


def pytest_configure(config):
    # Of two plugins with the same fixture the later wins, and this one precedes the library's.
    config.pluginmanager.import_plugin("tests.time_skipping.fixtures")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)
    for item in items:
        if lack := lack_of(item):
            item.add_marker(pytest.mark.skip(reason=f"the time-skipping server lacks {lack}"))
        if inspect.iscoroutinefunction(item.obj):
            item.obj = _failing_if_wedged(item, item.obj)


def pytest_runtest_protocol(item, nextitem):
    """Repeat a test only if the server has wedged one of its workflows.

    The server does that by chance, to any workflow that cancels an activity just as it ends. Code
    that makes it likely still fails, as it meets it in each attempt.
    """
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for _ in range(_ATTEMPTS):
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        if not any(report.failed and _WEDGED in report.longreprtext for report in reports):
            break
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _failing_if_wedged(item, test):
    async def watch():
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await read_open_work(item.funcargs["temporal"].client, (), datetime.now(UTC))

    @functools.wraps(test)
    async def watched(*args, **kwargs):
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(watch())
            await test(*args, **kwargs)
            watching.cancel()

    return watched


def _is_wanted(item):
    """Tests that use no server, or one of their own, would only repeat the other suites."""
    uses = item.fixturenames
    has_own = "low_limits_server" in uses or item.get_closest_marker("temporal") is not None
    # A worker without a cache asks the same of the server, only more often.
    uncached = "replaying_runner" in uses and item.callspec.params["replaying_runner"] == "uncached"
    return "temporal" in uses and not has_own and not uncached

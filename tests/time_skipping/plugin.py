"""The pytest plugin behind ``make test-time-skipping``, which runs the core suites on that server.

These tests were written for real time, so they share one server whose clock is never moved. They
show that nothing depends on what that server lacks. The tests in this folder move its clock.
"""

import pytest

from tests.time_skipping.left_out import lack_of


def pytest_configure(config):
    # Of two plugins with the same fixture the later wins, and this one precedes the library's.
    config.pluginmanager.import_plugin("tests.time_skipping.fixtures")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)
    for item in items:
        if lack := lack_of(item):
            item.add_marker(pytest.mark.skip(reason=f"the time-skipping server lacks {lack}"))


def _is_wanted(item):
    """Tests that use no server, or one of their own, would only repeat ``make test``."""
    uses = item.fixturenames
    has_own = "low_limits_server" in uses or item.get_closest_marker("temporal") is not None
    # A worker without a cache asks the same of the server, only more often.
    uncached = "replaying_runner" in uses and item.callspec.params["replaying_runner"] == "uncached"
    return "temporal" in uses and not has_own and not uncached

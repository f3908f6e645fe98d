"""The pytest plugin behind ``make test-production``, which runs tests on the production profile.

It replaces the ``temporal_server`` fixture. Tests that do not use that fixture are left out, as
they would only repeat what the other suites have done.
"""

from tests import support


def pytest_configure(config):
    support.SLOWNESS = 3
    # Of two plugins with the same fixture the later wins, and this one precedes the library's.
    config.pluginmanager.import_plugin("tests.production.fixtures")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)


def _is_wanted(item):
    uses = item.fixturenames
    # A worker without a cache asks the same of the server, only more often.
    uncached = "replaying_runner" in uses and item.callspec.params["replaying_runner"] == "uncached"
    on_server = "temporal_server" in uses or "temporal" in uses
    skips_time = item.get_closest_marker("temporal") is not None
    return on_server and "low_limits_server" not in uses and not uncached and not skips_time

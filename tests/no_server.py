"""The pytest plugin behind ``make test-quick``, which runs only the tests that need no server.

A test needs a server if it uses a fixture whose name ends in ``server``, directly or through other
fixtures, or if its own body names ``DevServer``. Where that rule is wrong, say so with
``@pytest.mark.starts_server`` or ``@pytest.mark.starts_server(False)``.

The selection cannot silently go stale: no server can start while this plugin is loaded, and a test
that tries to start one fails.
"""

import inspect
import shlex
import tempfile
from pathlib import Path

import pytest
from temporalio.testing import WorkflowEnvironment

_ATTEMPTED = pytest.StashKey[Path]()


def needs_server(item):
    if mark := item.get_closest_marker("starts_server"):
        return mark.args[0] if mark.args else True
    body = inspect.unwrap(item.function).__code__
    return "DevServer" in body.co_names or any(n.endswith("server") for n in item.fixturenames)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if needs_server(item)])
    items[:] = [item for item in items if not needs_server(item)]


def pytest_configure(config):
    """Replace each way to start a server with a stub that records the attempt in a file."""
    folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    attempted = config.stash[_ATTEMPTED] = Path(folder.name, "attempted")

    # DevServer runs $TEMPORAL_CLI, so this stub also reaches the processes that a test starts.
    stub = Path(folder.name, "temporal")
    stub.write_text(f"#!/bin/sh\n: > {shlex.quote(str(attempted))}\nexit 1\n")
    stub.chmod(0o755)
    patch.setenv("TEMPORAL_CLI", str(stub))
    patch.setenv("TEMPORAL_TEST_SERVER", str(stub))

    async def refuse(**options):
        attempted.touch()
        raise RuntimeError("no server may start in this test run")

    patch.setattr(WorkflowEnvironment, "start_local", refuse)
    patch.setattr(WorkflowEnvironment, "start_time_skipping", refuse)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail a test that tried to start a server, even if it caught the error."""
    report = yield
    attempted = item.config.stash[_ATTEMPTED]
    if attempted.exists():
        attempted.unlink()
        report.outcome = "failed"
        report.longrepr = (
            "This test tried to start a Temporal server, which `make test-quick` does not allow: "
            "mark it with @pytest.mark.starts_server."
        )
    return report

"""A lock host that fails is restarted, after a pause and with a line in the log."""

import pytest
from temporalio.bridge.worker import Worker as Bridge

from temporal_threads.locks.server.services import HostServices
from tests.locks.support import Lock
from tests.support import until


def fail(monkeypatch, owner, name, times):
    """Make the first calls of an async method raise."""
    errors, inner = [OSError("on purpose")] * times, getattr(owner, name)

    async def failing(*args):
        if errors:
            raise errors.pop()
        return await inner(*args)

    monkeypatch.setattr(owner, name, failing)


def complaints(caplog):
    return [r.getMessage() for r in caplog.records if "lock task queue" in r.getMessage()]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(HostServices, "run_worker"), (Bridge, "validate"), (Bridge, "poll_activity_task")],
    ids=["in a plugin", "at its start", "while it polls"],
)
@pytest.mark.tuning(host_restart_seconds=0.01)
async def test_a_host_that_fails_is_restarted(runner, monkeypatch, caplog, owner, name):
    fail(monkeypatch, owner, name, 1 if name == "poll_activity_task" else 2)

    async def has_failed():
        return complaints(caplog)

    async with runner.temporal.plugin.serve_locks(runner.client):
        await until(has_failed)
        async with Lock(runner).take() as lease:
            assert lease.held
    pauses = [line.rpartition("restarted in ")[2] for line in complaints(caplog)]
    assert pauses == (["0.01 s"] if name == "poll_activity_task" else ["0.01 s", "0.02 s"])
    assert "on purpose" in caplog.text


@pytest.mark.tuning(host_restart_seconds=600)
async def test_a_host_that_waits_to_restart_can_be_left(runner, monkeypatch, caplog):
    fail(monkeypatch, HostServices, "run_worker", 1)

    async def has_failed():
        return complaints(caplog)

    async with runner.temporal.plugin.serve_locks(runner.client):
        await until(has_failed)
    async with Lock(runner).take() as lease:
        assert lease.held

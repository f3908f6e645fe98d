"""Fixtures for the ``lock`` and ``pool`` commands."""

import asyncio
import json
import sys
from dataclasses import dataclass

import pytest

from temporal_threads.cli import lock_session, main
from temporal_threads.cli.commands import lock_run
from tests.cli.conftest import PROGRAMS


@dataclass
class Done:
    """The exit status and the output of a command that has finished."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def place(runner, temporal_server):
    """The options that lead a command to this test's server and lock task queue."""
    queue = runner.temporal.plugin.lock_task_queue
    return ["--address", temporal_server.address, "--lock-task-queue", queue]


@pytest.fixture
def tuned(runner, temporal_server, monkeypatch):
    """Return options like those of ``place``, which also give the command the given timings."""

    def tuned(**timings):
        monkeypatch.setenv("TEST_LOCK_TASK_QUEUE", runner.temporal.plugin.lock_task_queue)
        monkeypatch.setenv("TEST_TUNING", json.dumps(timings))
        return ["--address", temporal_server.address, "--client", f"{PROGRAMS}/tuned.py:connect"]

    return tuned


@pytest.fixture
def call(monkeypatch, capfd):
    """Run a command in this process, which saves a second of imports."""
    for module in (lock_session, lock_run):
        monkeypatch.setattr(module, "show_logs", lambda brief: None)

    def run():
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0

    async def call(*words):
        monkeypatch.setattr(sys, "argv", ["temporal-threads", *words])
        capfd.readouterr()
        return Done(await asyncio.to_thread(run), *capfd.readouterr())

    return call

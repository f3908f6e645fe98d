"""Fixtures for the ``lock`` and ``pool`` commands."""

import asyncio
import json
import re
import sys
from dataclasses import dataclass

import pytest

from temporal_threads.cli import lock_session, main
from temporal_threads.cli.commands import lock_run
from tests.cli.conftest import PROGRAMS

# A real command sends these to stderr. Here it shares temporalio's default runtime with the test's
# workers, which warn on stdout, as when a lock is terminated during its workflow task.
CORE_LOG_LINE = re.compile(r"\x1b\[2m\d{4}-\S+ .*temporalio_\w+::.*\n")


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
        status = await asyncio.to_thread(run)
        out, err = capfd.readouterr()
        return Done(status, CORE_LOG_LINE.sub("", out), err)

    return call

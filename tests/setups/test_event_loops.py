"""Locks work in a process whose threads or event loops are not the standard library's."""

import asyncio
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from temporal_threads.locks import background
from tests.locks.support import Lock, holder

PROGRAM = Path(__file__).with_name("patched_process.py")


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["gevent", "trio_asyncio", "uvloop"])
async def test_a_workflow_and_a_script_can_lock(temporal_server, temporal, set_up):
    temporal.replay_at_exit = False
    command = [sys.executable, PROGRAM, set_up, temporal_server.address, temporal.task_queue]
    ran = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=60
    )
    assert (ran.stdout, ran.returncode) == ("worked\nheld\n", 0), ran.stderr
    assert "Traceback" not in ran.stderr


async def test_a_loop_that_cannot_run_is_named_and_does_not_stop_the_worker(
    runner, monkeypatch, caplog
):
    def refuse():
        raise OSError("no loop here")

    monkeypatch.setattr(background, "_loop", cache(background._loop.__wrapped__))
    monkeypatch.setattr(asyncio, "SelectorEventLoop", refuse)
    with pytest.raises(RuntimeError, match=r"serves locks.*no loop here"):
        async with Lock(runner).take():
            pass
    async with runner.worker(holder):
        pass
    assert "cannot serve the lock task queue" in caplog.text


async def test_the_loop_outlives_work_that_tries_to_end_the_process(caplog):
    async def exits():
        raise SystemExit

    ended = background.start_in_background(exits())
    assert await background.in_background(asyncio.sleep(0, "alive")) == "alive"
    assert isinstance(await asyncio.to_thread(ended.exception), SystemExit)
    assert "tried to end the process" in caplog.text

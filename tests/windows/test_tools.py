"""The commands and the pytest fixtures, without POSIX."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testing.project import examples, outcomes, run_pytest

COMMAND = Path(sys.executable).with_name("temporal-threads")
GREETING = Path(__file__).parents[1] / "cli" / "programs" / "greeting-flow.py"

IMPORT_ALL = """
import importlib, pkgutil
import temporal_threads, temporal_threads_dev_server

for package in (temporal_threads, temporal_threads_dev_server):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            module.name.endswith("__main__") or importlib.import_module(module.name)
        except (ImportError, AttributeError):
            print(module.name.removeprefix("temporal_threads."))
"""

USES_FIXTURES = """
import pytest
from bank import Deposits, book, screen

@pytest.mark.asyncio
async def test_it(temporal):
    async with temporal.worker([Deposits], [book, screen]):
        assert await (await temporal.start(Deposits.run, "a", [5])).result() == 5
"""


async def start(*words):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return await asyncio.create_subprocess_exec(COMMAND, *words, **streams)


async def run(*words, status=0):
    process = await start(*words)
    printed = b"".join(await process.communicate()).decode()
    assert process.returncode == status, printed
    return printed


def test_only_the_modules_of_lock_run_cannot_be_imported():
    failed = subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True).split()
    assert failed == [f"cli.process.{name}" for name in ("job", "locked_command", "watchdog")]


@pytest.mark.slow
@pytest.mark.starts_server
def test_the_fixtures_work(tmp_path):
    files = {"bank.py": examples("guides/testing.md")["bank.py"], "test_it.py": USES_FIXTURES}
    report = run_pytest(tmp_path, files, "-p", "asyncio")
    assert outcomes(report) == [("PASSED", "test_it")], report


async def test_lock_run_says_that_it_cannot_work(tmp_path):
    printed = await run("lock", "run", "a", "b", "--", "touch", tmp_path / "ran", status=69)
    assert printed.startswith("error: lock run needs a POSIX system")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.starts_server
async def test_the_other_commands_work(tmp_path, monkeypatch):
    dev = "dev", "--port=0", "--no-ui", "--json", f"--db-file={tmp_path / 'data.db'}"
    started = [server := await start(*dev)]
    try:
        address = json.loads(await server.stdout.readline())["address"]
        monkeypatch.setenv("TEMPORAL_ADDRESS", address)
        started.append(worker := await start("worker"))
        assert b"Serving locks" in await worker.stderr.readline()
        second, greeting, _ = await asyncio.gather(
            run(*dev, status=1),
            run("run", GREETING, '{"name": "Ada"}', "--id=greeting"),
            run("pool", "add", "lab", "bots", "bot-1"),
        )
        assert "another dev server is using" in second
        assert "Hello, Ada" in greeting
        await asyncio.gather(
            run("lock", "status", "cli", "greeting"),
            run("tree", "greeting", "--replay", GREETING),
            run("timeline", "greeting", "--replay", GREETING, "-o", tmp_path / "page.html"),
            run("replay", GREETING, "--query", "WorkflowId = 'greeting'"),
        )
        for process in reversed(started):
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 0
    finally:
        for process in started:
            if process.returncode is None:
                process.kill()
                await process.wait()

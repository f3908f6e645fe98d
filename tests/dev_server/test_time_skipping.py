"""Finding, starting and fetching the time-skipping server. No test here downloads anything."""

import runpy
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import psutil
import pytest
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment

from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads_dev_server import DevServerError, ProgramNotFoundError, TimeSkippingServer

SCRIPT = Path(__file__).parents[2] / "dev-server" / "fetch_time_skipping_server.py"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A stand-in for temporalio's start, on a machine that has no program."""
    monkeypatch.delenv("TEMPORAL_TEST_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv" / "python"))
    monkeypatch.setattr(WorkflowEnvironment, "start_time_skipping", start := AsyncMock())
    return start


async def test_lookup_order(start, script, monkeypatch):
    async def program():
        async with TimeSkippingServer():
            return start.await_args.kwargs["test_server_existing_path"]

    assert await program() is None
    assert str(script("path/temporal-test-server", "")) == await program()
    assert str(script("venv/temporal-test-server", "")) == await program()
    monkeypatch.setenv("TEMPORAL_TEST_SERVER", chosen := str(script("elsewhere/server", "")))
    assert await program() == chosen
    monkeypatch.setenv("TEMPORAL_TEST_SERVER", "/no/such/server")
    with pytest.raises(ProgramNotFoundError, match="TEMPORAL_TEST_SERVER is /no/such/server"):
        await program()


async def test_a_failed_download_names_the_cause_and_the_way_out(start):
    start.side_effect = RuntimeError("no\nnetwork")
    with pytest.raises(DevServerError, match=r"download.*\(no network\).*TEMPORAL_TEST_SERVER"):
        await TimeSkippingServer().start()


@pytest.mark.slow
@pytest.mark.starts_server
async def test_it_answers_until_it_is_stopped():
    before = set(psutil.Process().children())
    async with TimeSkippingServer() as server:
        assert await is_time_skipping_server(await Client.connect(server.address))
        [process] = set(psutil.Process().children()) - before
    assert not process.is_running()


def test_fetching_names_what_is_missing(start, script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    with pytest.raises(SystemExit, match="needs mvn: install Maven and a JDK"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    for program in ("mvn", "javac", "java"):
        script(f"path/{program}", "exit 3")
    with pytest.raises(SystemExit, match="mvn exited with status 3"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert not (tmp_path / "venv" / "bin" / "temporal-test-server").exists()

import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from temporalio.testing import WorkflowEnvironment

from temporal_threads_dev_server import DevServer, ProgramNotFoundError, find_program
from temporal_threads_dev_server.program import download_program


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("TEMPORAL_CLI", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv" / "python"))
    monkeypatch.setattr(
        WorkflowEnvironment, "start_local", AsyncMock(side_effect=RuntimeError("no\nnetwork"))
    )


def test_lookup_order(script, monkeypatch):
    assert find_program() is None
    assert script("path/temporal", "") == find_program()
    assert script("venv/temporal", "") == find_program()
    chosen = script("elsewhere/temporal-nightly", "")
    monkeypatch.setenv("TEMPORAL_CLI", str(chosen))
    assert find_program() == chosen


def test_a_wrong_temporal_cli_is_not_passed_over(script, monkeypatch):
    script("path/temporal", "")
    monkeypatch.setenv("TEMPORAL_CLI", "/no/such/temporal")
    with pytest.raises(ProgramNotFoundError, match="TEMPORAL_CLI is /no/such/temporal"):
        find_program()


@pytest.mark.starts_server(False)
async def test_a_failed_download_names_the_cause_and_the_way_out():
    with pytest.raises(ProgramNotFoundError, match=r"\(no network\).*TEMPORAL_CLI"):
        await DevServer().start()


async def test_the_program_is_downloaded_once():
    async def download(download_dest_dir):
        Path(download_dest_dir, "temporal-cli-sdk-python").touch()
        return AsyncMock()

    WorkflowEnvironment.start_local.side_effect = download
    assert (await download_program()).name == "temporal-cli-sdk-python"
    assert (await download_program()).name == "temporal-cli-sdk-python"
    assert WorkflowEnvironment.start_local.await_count == 1

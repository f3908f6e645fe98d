import json
import signal

import pytest
from temporalio.client import Client

from tests.dev_server.processes import children, is_running


@pytest.mark.slow
@pytest.mark.starts_server
async def test_it_stops_on_ctrl_c_and_keeps_its_data(cli, tmp_path):
    first = await cli("dev", "--port", "0", "--json", "--namespace", "mine")
    report = json.loads(await first.process.stdout.readline())
    assert report["ui_url"].startswith("http://127.0.0.1:")
    assert report["db_file"] == str(tmp_path / "data" / "temporal-threads" / "dev-server.db")
    client = await Client.connect(report["address"], namespace="mine")
    handle = await client.start_workflow("Any", id="kept", task_queue="unserved")
    started = children(first.process.pid)
    first.process.send_signal(signal.SIGINT)
    assert await first.finish() == 0
    assert first.err == ""
    assert not any(map(is_running, started))

    second = await cli("dev", "--port", report["address"].rpartition(":")[2], "--no-ui")
    await second.wait_for("Ctrl-C stops it")
    assert (await handle.describe()).workflow_type == "Any"

import asyncio
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from temporal_threads_dev_server import (
    DatabaseInUseError,
    DevServer,
    DevServerError,
    PortInUseError,
)
from temporal_threads_dev_server.ports import reserve_port
from tests.dev_server.processes import children, is_running, wait_until_gone


async def test_data_and_address_survive_a_kill(tmp_path):
    async with DevServer(db_file=tmp_path / "new folder" / "data.db") as server:
        client = await Client.connect(server.address)
        handle = await client.start_workflow("Any", id="kept", task_queue="unserved")
        with pytest.raises(DatabaseInUseError, match=r"data\.db"):
            await DevServer(db_file=server.db_file).start()

        first = server.pid
        await server.kill()
        assert not is_running(first)
        await server.start()
        assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING
        second = server.pid
    assert not is_running(second)


async def test_servers_started_together_each_get_their_own_settings():
    limited = DevServer(dynamic_config={"limit.maxIDLength": 40}, namespaces=["extra"])
    plain = DevServer(tuned=False)
    try:
        await asyncio.gather(limited.start(), plain.start())
        client = await Client.connect(plain.address)
        await client.start_workflow("Any", id="x" * 41, task_queue="q")
        client = await Client.connect(limited.address, namespace="extra")
        with pytest.raises(RPCError, match=r"WorkflowId.* exceeds"):
            await client.start_workflow("Any", id="x" * 41, task_queue="q")
    finally:
        await asyncio.gather(limited.stop(), plain.stop())


@pytest.mark.parametrize(
    ("tuned", "own", "used"), [(True, None, "400"), (True, "50", "50"), (False, None, None)]
)
async def test_only_a_tuned_server_collects_less_garbage(monkeypatch, tuned, own, used):
    monkeypatch.delenv("GOGC", raising=False)
    if own:
        monkeypatch.setenv("GOGC", own)
    async with DevServer(tuned=tuned) as server:
        assert psutil.Process(server.pid).environ().get("GOGC") == used


@pytest.mark.skipif(sys.platform != "linux", reason="other kernels assign ports in sequence")
def test_a_reserved_port_is_not_handed_out_again():
    assert len({reserve_port() for _ in range(500)}) == 500


async def test_the_web_ui_and_every_other_listener_are_on_loopback():
    async with DevServer(ui=True) as server:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(server.ui_url) as page:
            assert b"<html" in page.read()
        sockets = psutil.Process(server.pid).net_connections()
    listeners = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert {each.ip for each in listeners} == {"127.0.0.1"}
    assert {server.port, server.ui_port} <= {each.port for each in listeners}


@pytest.mark.parametrize("option", ["port", "ui_port"])
@pytest.mark.starts_server(False)
async def test_a_taken_port_is_named(option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(PortInUseError, match=f"port {port} is in use"):
            await DevServer(ui=True, **{option: port}).start()


async def test_a_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "data.db").write_text("not a database " * 100)
    with pytest.raises(DevServerError, match=r"exited with status 1: .*not a database"):
        await DevServer(db_file=tmp_path / "data.db").start()


@pytest.mark.starts_server(False)
async def test_a_cancelled_start_leaves_no_process(script, tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"
    program = script(
        "temporal", f"echo $$ > {pid_file}.new; mv {pid_file}.new {pid_file}; sleep 99"
    )
    monkeypatch.setenv("TEMPORAL_CLI", str(program))
    start = asyncio.create_task(DevServer().start())
    while not pid_file.exists():
        await asyncio.sleep(0.01)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert not is_running(int(pid_file.read_text()))


async def test_waiting_for_a_full_start_ends_with_the_start_or_with_the_server():
    async with DevServer() as server:
        await server.wait_until_fully_started()
    async with DevServer() as server:
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(DevServerError, match="ended by signal 9"):
            await server.wait_until_fully_started()
            await server.watch()


async def test_watch_reports_a_crash():
    async with DevServer() as server:
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(DevServerError, match="ended by signal 9"):
            await server.watch()


LAUNCHER = """
import asyncio, sys
from temporal_threads_dev_server import DevServer

async def main():
    async with DevServer() as server:
        assert "temporal_threads" not in sys.modules
        print(server.pid, flush=True)
        await server.watch()

asyncio.run(main())
"""


@pytest.mark.starts_server
async def test_the_server_dies_with_a_killed_launcher():
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], stdout=subprocess.PIPE) as launcher:
        try:
            server = int(launcher.stdout.readline())
            started = children(launcher.pid)
        finally:
            launcher.kill()
    assert server in started
    await wait_until_gone(*started)

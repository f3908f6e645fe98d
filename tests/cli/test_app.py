"""Errors that come before the user's code runs. For speed, commands run in this process."""

import asyncio
import os
import signal
import socket
import sys

import pytest

from temporal_threads.cli import main
from tests.cli import locking

call, place = locking.call, locking.place


@pytest.fixture
def invoke(monkeypatch, capfd):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["temporal-threads", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capfd.readouterr().err

    # asyncio.run clears the thread's event loop, which the async tests share.
    monkeypatch.setattr(asyncio, "set_event_loop", lambda loop: None)
    return call


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nonsense"], "No such command"),
        (["run"], "Missing argument"),
        (["run", "flow.py", "--adress", "x"], "No such option: --adress"),
        (["dev", "--port", "70000"], "--port"),
        (["dev", "--in-memory", "--db-file", "x"], "not both"),
        (["--address", "127.0.0.1:0", "dev"], "pass --port"),
    ],
)
def test_a_usage_error_is_one_line(invoke, words, said):
    status, err = invoke(*words)
    assert status == 2
    [line] = err.splitlines()
    assert line.startswith("error: ")
    assert said in line


LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    "line",
    [
        "tree ?",
        "tree id --run-id ?",
        "timeline id ?",
        "run flow.py --id ?",
        "run flow.py --task-queue ?",
        "run flow.py ?",
        "worker --task-queue ?",
        "worker --lock-task-queue ?",
        "replay flow.py h.json --workflow-id ?",
        "replay flow.py --query ?",
        "dev --namespace ?",
        "--namespace ? lock list",
        "lock status n r --address ?",
        "lock status n r --profile ?",
        "lock run n r --pool --label a=? -- true",
        "pool add n p ?",
        "pool remove n p ?",
    ],
)
def test_text_for_the_server_must_be_utf8(invoke, line):
    status, err = invoke(*line.replace("?", LATIN_1).split())
    assert status == 2
    assert "caf\\xe9' is not valid UTF-8" in err


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("lock status ? ?", 0),
        ("lock list ?", 0),
        ("lock release ? ?", 1),
        ("pool status ? ?", 0),
        ("pool remove ? ? member", 0),
    ],
)
async def test_a_locks_name_may_be_any_bytes(call, place, line, status):
    assert (await call(*place, *line.replace("?", LATIN_1).split())).status == status


async def test_ctrl_c_during_the_imports_prints_no_traceback(cli, tmp_path, monkeypatch):
    # This stands in for temporalio, so that the imports last until the signal comes.
    (tmp_path / "temporalio.py").write_text(
        "import sys, time; print('importing', file=sys.stderr, flush=True); time.sleep(600)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = await cli("lock", "run", "n", "r", "--", "true")
    await command.wait_for("importing")
    command.process.send_signal(signal.SIGINT)
    assert (await command.finish(), command.err) == (-signal.SIGINT, "importing\n")


def test_dev_names_a_taken_port(invoke, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("TEMPORAL_THREADS_LOCAL_ADDRESS", f"127.0.0.1:{port}")
        status, err = invoke("dev")
    assert status == 1
    assert err == f"error: port {port} is in use: stop what listens there, or choose another port\n"


def test_dev_names_a_missing_program(invoke, monkeypatch):
    monkeypatch.setenv("TEMPORAL_CLI", "/no/[bold]\x1b[2J")
    status, err = invoke("dev", "--port", "0")
    assert status == 1
    assert err.startswith(r"error: TEMPORAL_CLI is /no/[bold]\u001b[2J, which is not an executable")

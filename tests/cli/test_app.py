"""Errors that come before the user's code runs. For speed, commands run in this process."""

import asyncio
import socket
import sys

import pytest

from temporal_threads.cli import main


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

import asyncio
import os
import signal
import socket
import sys
from asyncio.subprocess import PIPE, Process
from dataclasses import dataclass
from pathlib import Path

import pytest
from temporalio.client import Client

from temporal_threads_dev_server import DevServer

PROGRAMS = Path(__file__).parent / "programs"


@dataclass
class Command:
    """A running ``temporal-threads``, and what it has printed."""

    process: Process
    out: str = ""
    err: str = ""

    async def wait_for(self, text: str) -> None:
        while text not in self.err:
            line = await self.process.stderr.readline()
            assert line, f"the command ended without saying {text!r}:\n{self.err}"
            self.err += line.decode()

    async def finish(self) -> int:
        out, err = await self.process.communicate()
        self.out += out.decode()
        self.err += err.decode()
        return self.process.returncode


@pytest.fixture
def dead_address():
    """A loopback address that refuses connections, and that nothing else can bind meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, dead_address):
    """Keep commands away from the developer's servers and files, and undo the test's imports."""
    for name in list(os.environ):
        if name.startswith("TEMPORAL_") and name != "TEMPORAL_CLI":
            monkeypatch.delenv(name)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("TEMPORAL_THREADS_LOCAL_ADDRESS", dead_address)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = vars(sys.modules[name]).get("__file__") or ""
        if file.startswith((str(tmp_path), str(PROGRAMS))):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def signals_are_not_ignored():
    """Let commands start with the default action for each signal that the tests send.

    A shell starts a background job with SIGINT and SIGQUIT ignored, and nohup ignores SIGHUP. A
    child inherits an ignored signal, but not a handler.
    """
    numbers = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP)
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.fixture(scope="session")
async def cli_server():
    async with DevServer(namespaces=["other"]) as server:
        yield server


@pytest.fixture(scope="session")
async def cli_client(cli_server):
    return await Client.connect(cli_server.address)


@pytest.fixture
def local_server(isolated, cli_server, monkeypatch):
    """Make ``cli_server`` the one that commands find with no configuration."""
    monkeypatch.setenv("TEMPORAL_THREADS_LOCAL_ADDRESS", cli_server.address)
    return cli_server


@pytest.fixture
async def cli():
    """A function that starts the installed command, in the folder of the test programs."""
    started = []

    async def start(*words: str) -> Command:
        program = Path(sys.executable).with_name("temporal-threads")
        process = await asyncio.create_subprocess_exec(
            program, *words, cwd=PROGRAMS, stdout=PIPE, stderr=PIPE
        )
        started.append(process)
        return Command(process)

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
            await process.communicate()

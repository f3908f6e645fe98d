"""Starting, watching and stopping Temporal's development server."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import IO, NoReturn, Self

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import ConnectConfig, RPCError, ServiceClient

from temporal_threads_dev_server.errors import DatabaseInUseError, DevServerError
from temporal_threads_dev_server.ports import HOST, require_free, reserve_port
from temporal_threads_dev_server.process import child_process, file_lock
from temporal_threads_dev_server.program import download_program, find_program
from temporal_threads_dev_server.settings import TUNED, TUNED_ENVIRONMENT

_START_SECONDS = 60
_STOP_SECONDS = 10
_POLL_SECONDS = 0.02


class DevServer:
    """Temporal's development server, as a child process that listens only on loopback.

    Use it as an async context manager, or call ``start`` and ``stop``. Once stopped or
    killed it can start again, on the same ports and database file. It never outlives this process.

    Args:
        port: The gRPC port. By default a free one.
        ui_port: The Web UI's port. By default a free one.
        ui: Whether to serve the Web UI.
        db_file: A SQLite file, made if missing. By default data is in memory, and lost on stopping.
        tuned: Whether to apply the settings in ``TUNED``.
        dynamic_config: Dynamic configuration keys and their JSON values, such as
            ``{"limit.historyCount.error": 500}``. They override ``tuned``.
        namespaces: Namespaces to create beside ``default``.
    """

    def __init__(
        self,
        *,
        port: int | None = None,
        ui_port: int | None = None,
        ui: bool = False,
        db_file: str | os.PathLike[str] | None = None,
        tuned: bool = True,
        dynamic_config: Mapping[str, object] = MappingProxyType({}),
        namespaces: Sequence[str] = (),
    ) -> None:
        self.port = port or reserve_port()
        """The gRPC port."""
        self.ui_port = (ui_port or reserve_port()) if ui else None
        """The Web UI's port, or None if it is not served."""
        if self.port == self.ui_port:
            raise DevServerError(f"the server and its Web UI cannot share port {self.port}")
        self._metrics_port = reserve_port()
        self.db_file = None if db_file is None else Path(db_file).absolute()
        """The absolute path of the SQLite file, or None if data is in memory."""
        self._dynamic_config = {**(TUNED if tuned else {}), **dynamic_config}
        self._environment = TUNED_ENVIRONMENT if tuned else {}
        self._namespaces = list(dict.fromkeys(["default", *namespaces]))
        self._resources = contextlib.AsyncExitStack()
        self._process: asyncio.subprocess.Process | None = None
        self._log: IO[bytes]

    @property
    def address(self) -> str:
        """The address to pass to ``Client.connect``."""
        return f"{HOST}:{self.port}"

    @property
    def ui_url(self) -> str | None:
        """The URL of the Web UI, or None if it is not served."""
        return None if self.ui_port is None else f"http://{HOST}:{self.ui_port}"

    @property
    def metrics_url(self) -> str:
        """The URL of the server's metrics, in Prometheus's text format."""
        return f"http://{HOST}:{self._metrics_port}/metrics"

    @property
    def pid(self) -> int | None:
        """The server's process ID, from its start until it is stopped or killed."""
        return None if self._process is None else self._process.pid

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Start the server, and return once it answers.

        If ``find_program`` finds no program, one is downloaded. A failure or a cancel leaves no
        process behind.

        Raises:
            DevServerError: It did not start. The message names the cause.
            RuntimeError: It is already started.
        """
        if self._process is not None:
            raise RuntimeError(f"the dev server at {self.address} is already started")
        for port in (self.port, self.ui_port):
            if port is not None:
                require_free(port)
        program = find_program() or await download_program()
        try:
            process = self._process = await self._launch(program)
            async with asyncio.timeout(_START_SECONDS):
                while not await self._is_ready():
                    if process.returncode is not None:
                        raise self._exit_error(process.returncode)
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            message = (
                f"the dev server did not answer in {_START_SECONDS} s: {self._cause_from_log()}"
            )
            await self.kill()
            raise DevServerError(message) from None
        except BaseException:
            await self.kill()
            raise

    async def wait_until_fully_started(self) -> None:
        """Return once the server has also started the workers of its own system workflows.

        It answers before then. That last step takes a second of CPU, and the server exits unless
        it is done in 15 s, so a program that starts many servers should wait for each.

        Raises:
            DevServerError: The server has exited.
        """
        if (process := self._process) is None:
            raise RuntimeError(f"the dev server at {self.address} is not started")
        # The program prints its address when every service has started.
        while not re.search(rf"Server: +\S+:{self.port}$", self._read_log(), re.MULTILINE):
            if process.returncode is not None:
                raise self._exit_error(process.returncode)
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        """Stop the server, cleanly if it has data to keep. Does nothing if it is not running."""
        try:
            if self._process is not None and self.db_file is not None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    self._process.terminate()
                    await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
        finally:
            await self.kill()

    async def kill(self) -> None:
        """End the server with SIGKILL, as a crash would. Does nothing if it is not running."""
        self._process = None
        await self._resources.aclose()

    async def watch(self) -> NoReturn:
        """Block while the server runs. Cancel this before stopping the server.

        Raises:
            DevServerError: The server has exited.
        """
        if self._process is None:
            raise RuntimeError(f"the dev server at {self.address} is not started")
        raise self._exit_error(await self._process.wait())

    async def _launch(self, program: Path) -> asyncio.subprocess.Process:
        # The user's TEMPORAL_* variables are meant for clients. The server has a client of its own,
        # which they must not point elsewhere.
        env = {key: value for key, value in os.environ.items() if not key.startswith("TEMPORAL_")}
        env = {**self._environment, **env, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        try:
            if self.db_file is not None:
                self._resources.enter_context(_exclusive_use(self.db_file))
            self._log = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
            return await self._resources.enter_async_context(
                child_process([str(program), *self._arguments()], env=env, output=self._log)
            )
        except OSError as error:
            raise DevServerError(f"cannot start the dev server: {error}") from error

    def _arguments(self) -> list[str]:
        arguments = ["server", "start-dev", f"--ip={HOST}", f"--port={self.port}"]
        arguments.append(f"--metrics-port={self._metrics_port}")
        arguments.append("--headless" if self.ui_port is None else f"--ui-port={self.ui_port}")
        if self.db_file is not None:
            arguments.append(f"--db-filename={self.db_file}")
            # By default each of the server's many small transactions waits for the disk twice.
            # With these pragmas only a power cut can lose the last few transactions, and even that
            # cannot corrupt the file.
            arguments += ["--sqlite-pragma=journal_mode=wal", "--sqlite-pragma=synchronous=normal"]
        arguments += [f"--namespace={name}" for name in self._namespaces]
        arguments += [
            f"--dynamic-config-value={key}={json.dumps(value)}"
            for key, value in self._dynamic_config.items()
        ]
        return arguments

    async def _is_ready(self) -> bool:
        try:
            for port in (self.port, self.ui_port):
                if port is not None:
                    _, writer = await asyncio.open_connection(HOST, port)
                    writer.close()
            client = await ServiceClient.connect(ConnectConfig(target_host=self.address))
            for name in self._namespaces:
                await client.workflow_service.describe_namespace(
                    DescribeNamespaceRequest(namespace=name), timeout=timedelta(seconds=5)
                )
        except (OSError, RuntimeError, RPCError):
            return False
        return True

    def _exit_error(self, status: int) -> DevServerError:
        if status < 0:
            return DevServerError(f"the dev server was ended by signal {-status}")
        return DevServerError(
            f"the dev server exited with status {status}: {self._cause_from_log()}"
        )

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _cause_from_log(self) -> str:
        lines = self._read_log().strip().splitlines()
        # The cause may not be the last line, because a usage text or a stack trace can follow it.
        causes = [line for line in lines if line.startswith(("Error:", "panic:"))]
        return (causes or lines or ["it printed nothing"])[-1].removeprefix("Error: ")


@contextlib.contextmanager
def _exclusive_use(db_file: Path) -> Iterator[None]:
    """Lock ``db_file`` during the block, because two servers would take each other's shards."""
    db_file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(file_lock(Path(f"{db_file}.lock")))
        except BlockingIOError:
            raise DatabaseInUseError(
                f"another dev server is using {db_file}: stop it, or choose another file"
            ) from None
        yield

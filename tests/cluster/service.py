"""One long-running process of the cluster, and the ports that such processes listen on."""

import asyncio
import os
import random
from contextlib import AsyncExitStack, suppress

from temporal_threads_dev_server import PortInUseError
from temporal_threads_dev_server.ports import require_free
from temporal_threads_dev_server.process import child_process

_START_SECONDS = 120
# The server stores membership ports as signed 16-bit numbers. These are also below the ports of
# outgoing connections, so none is taken while its process is down.
_PORTS = range(20_000, 32_768)


class ClusterError(Exception):
    """A part of the cluster is missing, did not start, or has exited."""


def free_ports():
    """Yield distinct ports on which nothing listens."""
    for port in random.sample(_PORTS, len(_PORTS)):
        with suppress(PortInUseError):
            require_free(port)
            yield port


class Service:
    """A process that can be killed and started again. It never outlives this process.

    ``is_ready`` is an async function that tells whether it serves. Its output is added to ``log``.
    """

    def __init__(self, name, command, is_ready, log):
        self.name, self.log = name, log
        self.process = None
        self._command, self._is_ready = command, is_ready
        self._life = AsyncExitStack()

    async def start(self):
        """Return once it serves."""
        with self.log.open("ab") as output:
            self.process = await self._life.enter_async_context(
                child_process(self._command, env=_environment(), output=output)
            )
        try:
            async with asyncio.timeout(_START_SECONDS):
                while not await self._is_ready():
                    if self.process.returncode is not None:
                        raise self._error(f"exited with status {self.process.returncode}")
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise self._error(f"did not answer in {_START_SECONDS} s") from None

    async def kill(self):
        """End it with SIGKILL. Does nothing if it is not running."""
        self.process = None
        await self._life.aclose()

    @property
    def has_crashed(self):
        """Whether it has exited without being killed."""
        return self.process is not None and self.process.returncode is not None

    async def watch(self):
        """Raise when it exits."""
        raise self._error(f"exited with status {await self.process.wait()}")

    def _error(self, what):
        last_lines = self.log.read_text(errors="replace").splitlines()[-5:]
        return ClusterError("\n".join([f"{self.name} {what}:", *(x[:500] for x in last_lines)]))


async def run_step(what, command, log, **variables):
    """Run a program that sets something up, and raise with its output if it fails."""
    with log.open("a+b") as output:
        begins_at = output.tell()
        async with child_process(command, env=_environment() | variables, output=output) as step:
            if await step.wait():
                output.seek(begins_at)
                raise ClusterError(f"cannot {what}:\n{output.read().decode(errors='replace')}")


def _environment():
    """The user's settings for other servers must not lead these processes to them."""
    foreign = ("TEMPORAL_", "PG", "SQL_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}

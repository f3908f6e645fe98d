"""Running a child process that cannot outlive this one."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import IO


@contextlib.asynccontextmanager
async def child_process(
    command: Sequence[str], *, env: Mapping[str, str], output: IO[bytes]
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run ``command``, and kill it when the block or this process ends, SIGKILL included.

    A shell waits for the end of a pipe that only this process holds, then kills the process group
    that it shares with the command. Unlike Linux's parent-death signal, that needs no code between
    fork and exec, and does not depend on the starting thread staying alive. The separate group also
    keeps a terminal's Ctrl-C away, so that workers can stop before their server does.
    """
    guard = await asyncio.create_subprocess_exec(
        "/bin/sh",
        "-c",
        "read -r _; kill -s KILL 0",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    process = None
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=guard.pid,
        )
        yield process
    finally:
        # Closing the pipe would not be enough, because a forked child may hold a copy of it.
        await guard.communicate(b"\n")
        if process is not None:
            await process.wait()

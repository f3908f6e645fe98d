"""Running a child process that cannot outlive this one, and keeping two of them off one file."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

# This reads a process ID, and kills that process unless a second line comes before the pipe ends.
_KILL_AT_END_OF_PIPE = """
import os, signal, sys
lines = sys.stdin.readline(), sys.stdin.readline()
if lines[0] and not lines[1]:
    os.kill(int(lines[0]), signal.SIGTERM)
"""
_GUARD_STREAMS: dict[str, Any] = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.DEVNULL,
    "stderr": subprocess.DEVNULL,
}


def child_process(
    command: Sequence[str], *, env: Mapping[str, str], output: IO[bytes]
) -> contextlib.AbstractAsyncContextManager[asyncio.subprocess.Process]:
    """Run ``command``, and kill it when the block or this process ends, SIGKILL included.

    A guard process waits for the end of a pipe that only this process holds, then kills the
    command. Unlike Linux's parent-death signal, that needs no code between fork and exec, and does
    not depend on the starting thread staying alive. Both are kept from a terminal's Ctrl-C, so that
    workers can stop before their server does.
    """
    run = _in_guarded_group if hasattr(os, "killpg") else _guarded_alone
    return run(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


@contextlib.asynccontextmanager
async def _in_guarded_group(
    command: Sequence[str], **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """The guard is a shell, which kills the process group that it shares with the command."""
    guard = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", "read -r _; kill -s KILL 0", process_group=0, **_GUARD_STREAMS
    )
    process = None
    try:
        process = await asyncio.create_subprocess_exec(*command, process_group=guard.pid, **options)
        yield process
    finally:
        # Closing the pipe would not be enough, because a forked child may hold a copy of it.
        await guard.communicate(b"\n")
        if process is not None:
            await process.wait()


@contextlib.asynccontextmanager
async def _guarded_alone(
    command: Sequence[str], **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Windows cannot kill a group, so the guard is a Python process that kills just the command."""
    no_ctrl_c = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    script = "-I", "-S", "-c", _KILL_AT_END_OF_PIPE
    guard = await asyncio.create_subprocess_exec(
        sys.executable, *script, creationflags=no_ctrl_c, **_GUARD_STREAMS
    )
    assert guard.stdin is not None
    try:
        process = await asyncio.create_subprocess_exec(*command, creationflags=no_ctrl_c, **options)
        guard.stdin.write(b"%d\n" % process.pid)
        try:
            yield process
        finally:
            # On Windows this is the same as a kill, and so is the guard's SIGTERM.
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            guard.stdin.write(b"ended\n")
            await process.wait()
    finally:
        guard.stdin.close()
        await guard.wait()


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold a lock on ``path`` until the block or this process ends.

    Raises:
        BlockingIOError: It is held already, by this process or another.
    """
    with contextlib.ExitStack() as held:
        try:
            import fcntl
        except ImportError:
            # Windows has no flock. SQLite comes with its Python, and takes the system's own lock.
            import sqlite3

            database = sqlite3.connect(path, timeout=0, check_same_thread=False)
            held.callback(database.close)
            try:
                database.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
                raise (BlockingIOError if busy else OSError)(f"{path}: {error}") from None
        else:
            fcntl.flock(held.enter_context(open(path, "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield

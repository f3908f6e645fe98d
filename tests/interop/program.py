"""Building and running the Go program in this folder."""

import fcntl
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from temporal_threads_dev_server.process import child_process

SOURCE = Path(__file__).parent
PROGRAM = SOURCE.parents[1] / ".tools" / "interop"


def has_go():
    return shutil.which("go") is not None


@cache
def build():
    """Test processes take turns. Go leaves a program that is current alone, so only one builds."""
    PROGRAM.parent.mkdir(exist_ok=True)
    with open(PROGRAM.with_suffix(".lock"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        subprocess.run(["go", "build", "-buildvcs=false", "-o", PROGRAM], cwd=SOURCE, check=True)
    return PROGRAM


@asynccontextmanager
async def go_worker(address, *flags):
    """Run the program during the block; main.go has its flags."""
    command = [str(build()), f"-address={address}", *flags]
    async with child_process(command, env={}, output=sys.__stderr__) as process:
        try:
            yield
        finally:
            # A killed worker leaves polls behind, which would swallow its successor's tasks.
            if process.returncode is None:
                process.terminate()
                await process.wait()


async def start_go_baseline(stack, address):
    """Serve the benchmark's "GoCaller" on task queue "go". Its lock lingers, as the others do."""
    flags = ["-callers=go", "-host", "-lock-task-queue=go-locks", "-linger=30s"]
    await stack.enter_async_context(go_worker(address, *flags))

"""Activities whose work no cancel can stop. Each runs until its test lets it end.

They use files in a directory, so that they work in other processes too: the work creates
``started``, waits for ``may-end``, and creates ``ended``.
"""

import asyncio
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

from temporalio import activity
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import per_item

# The loop is bounded, so that a test which fails leaves nothing running for long.
_SCRIPT = """
import pathlib, sys, time
directory, give_up_at = pathlib.Path(sys.argv[1]), time.monotonic() + 60
(directory / "started").touch()
while not (directory / "may-end").exists() and time.monotonic() < give_up_at:
    time.sleep(0.02)
(directory / "ended").touch()
"""


def command(directory):
    return [sys.executable, "-IS", "-c", _SCRIPT, directory]


def block(directory):
    subprocess.run(command(directory), check=True)


@activity.defn
def sync(directory: str) -> None:
    block(directory)


@activity.defn
def sync_at_first(directory: str) -> None:
    if activity.info().attempt == 1:
        block(directory)


@activity.defn
def polls_a_process(directory: str) -> None:
    process = subprocess.Popen(command(directory))
    while process.poll() is None:
        activity.wait_for_cancelled_sync(0.02)


def wrapped(directory):
    """Give a shell that runs the work as its child, and so can die without it."""
    return ["sh", "-c", f"{shlex.join(command(directory))}; true"]


@activity.defn
def kills_a_wrapper(directory: str) -> None:
    # With a timeout, subprocess.run polls. So a cancel reaches it, and it kills its child.
    subprocess.run(wrapped(directory), check=True, timeout=60)


@activity.defn
async def async_kills_a_wrapper(directory: str) -> None:
    process = await asyncio.create_subprocess_exec(*wrapped(directory))
    try:
        await process.wait()
    finally:
        process.kill()


@activity.defn
async def stops_a_wrapper(directory: str, then: str) -> None:
    with subprocess.Popen(wrapped(directory)) as process:
        await appears(directory, "started")
        process.terminate()
    if then == "fails":
        raise ApplicationError("it took too long", non_retryable=True)


@activity.defn
def returns_once_cancelled(directory: str) -> None:
    with suppress(CancelledError):
        kills_a_wrapper(directory)


@activity.defn
async def kills_after_failing(directory: str) -> None:
    async def job():
        process = await asyncio.create_subprocess_exec(*wrapped(directory))
        try:
            await process.wait()
        finally:
            await asyncio.sleep(0.05)
            process.kill()

    task = asyncio.create_task(job())
    await appears(directory, "started")
    task.cancel()
    raise ApplicationError("it took too long", non_retryable=True)


HELPERS = {}


@activity.defn
async def signals_a_helper(directory: str) -> None:
    HELPERS[directory].send_signal(signal.SIGCONT)
    raise ApplicationError("the helper did not answer", non_retryable=True)


@per_item
def item(directory: str) -> None:
    block(directory)


@per_item
async def stopping_item(order: list[str]) -> None:
    if order:
        await stops_a_wrapper(*order)


@activity.defn
async def to_thread(directory: str) -> None:
    await asyncio.to_thread(block, directory)


@activity.defn
async def own_threads(directory: str) -> None:
    executor = ThreadPoolExecutor(1)
    try:
        await asyncio.get_running_loop().run_in_executor(executor, block, directory)
    finally:
        executor.shutdown(wait=False)


@activity.defn
async def own_processes(directory: str) -> None:
    executor = ProcessPoolExecutor(1, get_context("spawn"))
    try:
        await asyncio.get_running_loop().run_in_executor(
            executor, subprocess.run, command(directory)
        )
    finally:
        executor.shutdown(wait=False)


@activity.defn
async def async_subprocess(directory: str) -> None:
    await (await asyncio.create_subprocess_exec(*command(directory))).wait()


@activity.defn
async def ignores_cancels(directory: str) -> None:
    work = asyncio.ensure_future(asyncio.to_thread(block, directory))
    while not work.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(work)


@activity.defn
async def blocks_the_loop(directory: str) -> None:
    block(directory)


@activity.defn
async def leaves_a_thread(directory: str, how: str) -> None:
    work = asyncio.get_running_loop().run_in_executor(None, block, directory)
    await appears(directory, "started")
    if how == "fails":
        raise ApplicationError("something else went wrong", non_retryable=True)
    if how == "gives up":
        work.cancel()


async def appears(directory, name):
    path = Path(directory, name)
    while not path.exists():
        await asyncio.sleep(0.02)


ACTIVITIES = [
    sync,
    sync_at_first,
    polls_a_process,
    kills_a_wrapper,
    async_kills_a_wrapper,
    stops_a_wrapper,
    returns_once_cancelled,
    kills_after_failing,
    signals_a_helper,
    item.activity,
    stopping_item.activity,
    to_thread,
    own_threads,
    own_processes,
    async_subprocess,
    ignores_cancels,
    blocks_the_loop,
    leaves_a_thread,
]

"""The tutorial works from its second step to its last, and prints what it shows."""

import asyncio
import os
import re
import shlex
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

import pytest

from tests.cli.conftest import dead_address, isolated, signals_are_not_ignored  # noqa: F401
from tests.docs.pages import DOCS, blocks

pytestmark = pytest.mark.slow

PAGE = DOCS / "tutorial.md"


def without_figures(text):
    """Hide the times and tokens, which differ in each run, and the padding that they cause."""
    return re.sub(r" +", " ", re.sub(r"\b(\d[\d.]*(ms|m|s))+\b|\b\d{16}\b", "N", text))


@pytest.fixture
async def start():
    """A function that starts a command line of the tutorial, as in a terminal of its own."""
    started = []

    async def start(line):
        program, *words = shlex.split(line)
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        process = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name(program), *words, stdout=PIPE, stderr=STDOUT, env=env
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def output_of(process):
    return (await process.communicate())[0].decode()


@pytest.mark.starts_server
async def test_the_tutorial(start, monkeypatch):
    assert blocks(PAGE, "sh")[-1] == "temporal-threads dev\n"
    server = await start("temporal-threads dev --port 0")
    while not (said := re.match(rb"Server +(\S+)", line := await server.stdout.readline())):
        assert line, "the server did not start"
    address = said[1].decode()
    monkeypatch.setenv("TEMPORAL_THREADS_LOCAL_ADDRESS", address)
    for code in blocks(PAGE, "python"):
        Path(code.split()[1]).write_text(code.replace("127.0.0.1:7233", address))

    steps = [block.removeprefix("$ ").split("\n", 1) for block in blocks(PAGE, "console")]
    build, failed_build, slow, quick, tree, status, test, main = steps

    async def prints_what_is_shown(step, exit_status=0):
        process = await start(step[0])
        printed = await output_of(process)
        assert without_figures(step[1]) in without_figures(printed), printed
        assert process.returncode == exit_status

    async def until_the_lock_has(text):
        while text not in await output_of(await start(status[0])):
            pass

    await prints_what_is_shown(build)
    await prints_what_is_shown(failed_build, exit_status=1)

    slow_release = await start(slow[0])
    await until_the_lock_has("1 holding")
    quick_release = await start(quick[0])
    await until_the_lock_has("1 waiting")
    await prints_what_is_shown(tree)
    await prints_what_is_shown(status)
    slow_release.send_signal(signal.SIGINT)
    assert (await output_of(quick_release)).endswith("released 1.1\n")
    assert await slow_release.wait() == 130

    await prints_what_is_shown(test)
    await prints_what_is_shown(main)
    server.send_signal(signal.SIGINT)
    assert await server.wait() == 0

"""``lock run`` under an interactive shell, on a pseudo-terminal."""

import asyncio
import os
import re
import shlex
import shutil
import sys
import termios
from pathlib import Path

import psutil
import pytest

from tests.cli import locking
from tests.support import until

place = locking.place

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"
LOGIN = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '--noediting', '-i'])"
# The terminal echoes what is typed, so this command's output differs from its command line.
ECHOES = """sh -c 'echo "pid=$$"; while read line; do echo "<$line>"; done'"""


class Terminal:
    """The master side of a pseudo-terminal, on which a test types and reads as a user would."""

    def __init__(self, master):
        self.master = master
        self._screen = ""
        self._changed = asyncio.Event()

    def on_output(self):
        self._screen += os.read(self.master, 4096).decode()
        self._changed.set()

    def type(self, keys):
        os.write(self.master, keys.encode())

    async def shows(self, pattern):
        while not (found := re.search(pattern, self._screen)):
            self._changed.clear()
            await self._changed.wait()
        self._screen = self._screen[found.end() :]
        return found

    async def status(self):
        await self.shows("prompt> ")
        self.type("echo status=$?\n")
        return int((await self.shows(r"status=(\d+)\s+prompt> "))[1])

    async def belongs_to(self, group):
        async def reached():
            return os.tcgetpgrp(self.master) == group

        await until(reached)


@pytest.fixture
async def terminal(runner, place):
    """A terminal with a shell in which ``$LOCKED`` stands for ``lock run ... --``."""
    program = str(Path(sys.executable).with_name("temporal-threads"))
    locked = shlex.join(
        [program, *place, "lock", "run", "-q", runner.temporal.task_queue, "r", "--"]
    )
    master, slave = os.openpty()
    shell = await asyncio.create_subprocess_exec(
        *[sys.executable, "-c", LOGIN],
        stdin=slave,
        env={**os.environ, "PS1": "prompt> ", "HISTFILE": "", "LC_ALL": "C", "LOCKED": locked},
    )
    terminal, loop = Terminal(master), asyncio.get_running_loop()
    loop.add_reader(master, terminal.on_output)
    await terminal.shows("prompt> ")
    yield terminal
    print(terminal._screen)
    loop.remove_reader(master)
    for job in psutil.Process(shell.pid).children():
        job.kill()
    shell.kill()
    await shell.wait()
    os.close(master)
    os.close(slave)


async def test_a_command_reads_the_terminal_is_suspended_and_is_interrupted(terminal):
    terminal.type(f"$LOCKED {ECHOES}\n")
    group = int((await terminal.shows(r"pid=(\d+)\s"))[1])
    assert os.tcgetpgrp(terminal.master) == group
    terminal.type("one\n")
    await terminal.shows("<one>")

    terminal.type(CTRL_Z)
    await terminal.shows(r"(?s)Unless it resumes within \d+ s.*Stopped.*prompt> ")
    assert psutil.Process(group).status() == psutil.STATUS_STOPPED
    terminal.type("fg\n")
    await terminal.belongs_to(group)
    terminal.type("two\n")
    await terminal.shows("<two>")

    terminal.type(CTRL_C)
    assert await terminal.status() == 130


async def test_ctrl_c_also_ends_the_script_round_it_and_the_modes_come_back(terminal):
    Path("script").write_text("$LOCKED sh -c 'stty -echo; echo ready; exec cat'; exit 7")
    terminal.type("bash script\n")
    await terminal.shows("ready")
    terminal.type(CTRL_C)
    assert await terminal.status() == 130
    assert termios.tcgetattr(terminal.master)[3] & termios.ECHO


async def test_a_pipeline_keeps_the_terminal_until_the_command_reads_it(terminal):
    os.mkfifo("turn")
    command = """sh -c 'echo go; read _ <turn; read line; echo "<$line>" >&2'"""
    pager = """sh -c 'read _; echo "pager=$$"; read key </dev/tty; echo "[$key]"; echo >turn'"""
    terminal.type(f"$LOCKED {command} | {pager}\n")
    await terminal.shows(r"pager=\d+")
    terminal.type("q\n")
    await terminal.shows(r"\[q\]")
    terminal.type("mine\n")
    await terminal.shows("<mine>")
    assert await terminal.status() == 0


async def test_a_background_job_that_reads_the_terminal_waits_for_fg(terminal):
    terminal.type(f"set -b; $LOCKED {ECHOES} &\n")
    group = int((await terminal.shows(r"pid=(\d+)\s"))[1])
    await terminal.shows("Stopped")
    terminal.type("fg\n")
    await terminal.belongs_to(group)
    terminal.type(f"one\n{CTRL_D}")
    await terminal.shows("<one>")
    assert await terminal.status() == 0

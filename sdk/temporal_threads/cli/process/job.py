"""A command in a process group of its own, which still acts as part of this process's job."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from temporal_threads.cli import output
from temporal_threads.cli.errors import CommandError
from temporal_threads.cli.process import watchdog
from temporal_threads.cli.process.watchdog import pass_terminal, signal_group

FATAL_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


@dataclass(frozen=True)
class Outcome:
    returncode: int
    """Negative for a signal."""
    overran: bool
    """Its time ended before it did."""
    from_keyboard: bool
    """It died of a key that the rest of this job would have got too, had it had the terminal."""


class Job:
    """Entering starts the watchdog, which is then ready by the time that ``run`` is called."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._sending = threading.Lock()
        self._group = 0
        self._until = 0.0
        self._passed_on: set[int] = set()
        # In a pipeline the terminal stays with the other commands, until this one asks for it.
        self._interactive = os.isatty(0) and os.isatty(1)
        self._modes: list[Any] | None = None
        self._hang_up: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._link, theirs = multiprocessing.Pipe()
        with theirs:
            os.set_inheritable(theirs.fileno(), True)
            script = [watchdog.__file__, str(theirs.fileno()), str(self._grace)]
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", *script], close_fds=False, process_group=0
            )
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._sending:
            self._link.close()
        self._watchdog.wait()

    def allow_until(self, until: float) -> None:
        """When the group gets SIGTERM, with SIGKILL after the grace period. Any thread may call."""
        self._until = until
        self._send("until", until)

    def signal(self, number: int) -> None:
        self._passed_on.add(number)
        self._send("signal", number)

    async def run(self, words: Sequence[str], environment: Mapping[str, str]) -> Outcome:
        """Return once the whole group has ended. Raises ``OSError`` if it cannot be started."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTSTP, signal.SIGWINCH):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self.signal, number)
        loop.add_signal_handler(signal.SIGCONT, self._resume)
        with suppress(termios.error):
            self._modes = termios.tcgetattr(0) if self._interactive else None
        variables = {os.fsencode(name): os.fsencode(text) for name, text in environment.items()}
        self._send("start", [*map(os.fsencode, words)], variables, self._interactive)
        for early in self._passed_on:
            self._send("signal", early)
        returncode = None
        try:
            returncode, overran = await self._follow()
        finally:
            for number in (signal.SIGTSTP, signal.SIGWINCH, signal.SIGCONT):
                loop.remove_signal_handler(number)
            had_terminal = self._take_terminal()
            # A shell does this for a job that dies of a signal, and it will see an exit instead.
            if had_terminal and self._modes and (returncode is None or returncode < 0):
                with suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSADRAIN, self._modes)
        keys = {signal.SIGINT, signal.SIGQUIT} - self._passed_on
        return Outcome(returncode, overran, had_terminal and -returncode in keys)

    async def _follow(self) -> tuple[int, bool]:
        while True:
            match await self._receive():
                case "started", group:
                    self._group = group
                case "stopped", number:
                    self._on_stop(number)
                case "unrunnable", errno:
                    raise OSError(errno, os.strerror(errno))
                case ("unkillable",):
                    output.note(f"Waiting for process group {self._group}, which outlived SIGKILL")
                case "ended", returncode, overran:
                    return returncode or 0, overran

    async def _receive(self) -> Any:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._link, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._link)
        with suppress(EOFError, ConnectionError):
            return self._link.recv()
        # The orphans may never be reaped, so an empty group cannot be waited for without end.
        give_up = time.monotonic() + 5
        while self._group and signal_group(self._group, signal.SIGKILL):
            if time.monotonic() > give_up:
                break
            await asyncio.sleep(0.01)
        raise CommandError("the command's watchdog has died, so the command was killed")

    def _send(self, *message: object) -> None:
        # ``_receive`` is where a dead watchdog is noticed.
        with self._sending, suppress(OSError):
            self._link.send(message)

    def _take_terminal(self) -> bool:
        return bool(self._group) and pass_terminal(self._group, os.getpgrp())

    def _on_stop(self, number: int) -> None:
        if number in _WANTS_TERMINAL:
            self._interactive = True
            if pass_terminal(os.getpgrp(), self._group):
                self._send("signal", signal.SIGCONT)
                return
        had_terminal = self._take_terminal()
        if had_terminal or number in _WANTS_TERMINAL or signal.SIGTSTP in self._passed_on:
            self._suspend(number if number in _WANTS_TERMINAL else signal.SIGTSTP, had_terminal)
        # Otherwise somebody has paused the command alone, and it keeps the lock.

    def _suspend(self, number: int, had_terminal: bool) -> None:
        """Stop as the command has, so that the shell sees a stopped job."""
        left = max(self._until - time.monotonic(), 0)
        output.note(f"\nSuspended. Unless it resumes within {left:.0f} s, it loses the lock.")
        whole_job = had_terminal or number in _WANTS_TERMINAL
        self._passed_on.discard(signal.SIGTSTP)
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(0 if whole_job else os.getpid(), number)
        signal.signal(number, handler)
        # With no shell to resume it, a process is not stopped, and no SIGCONT comes.
        if number == signal.SIGTSTP:
            self._resume()
        else:
            self._hang_up = asyncio.get_running_loop().call_later(1, self._lose_terminal)

    def _resume(self) -> None:
        if self._hang_up is not None:
            self._hang_up.cancel()
        if self._interactive and self._group:
            pass_terminal(os.getpgrp(), self._group)
        self._send("signal", signal.SIGCONT)

    def _lose_terminal(self) -> None:
        """As the kernel does for a stopped job that nobody can bring to the foreground."""
        self._send("signal", signal.SIGHUP)
        self._send("signal", signal.SIGCONT)

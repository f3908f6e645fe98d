"""Running a command under the watchdog, with the job control that a shell's user expects."""

import asyncio
import math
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
from temporal_threads.cli.process.watchdog import (
    WatchdogEvent,
    WatchdogOrder,
    adopt_orphans,
    descendants,
    pass_terminal,
    signal_group,
)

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
class JobExit:
    """How a command ended."""

    returncode: int
    """Its exit status, or the negated number of the signal that killed it."""
    overran: bool
    """Whether the time that it was allowed ran out before it ended."""
    from_keyboard: bool
    """Whether a key such as Ctrl-C killed it while it had the terminal to itself.

    The rest of the shell's job has then missed that signal, and needs to be sent it.
    """


class SupervisedJob:
    """A command that runs in a process group of its own, and only for as long as it is allowed.

    The watchdog stops the command with all its descendants. To the shell, the command still acts as
    part of this process's job: it gets the terminal, and suspending or resuming one does the same
    to the other.

    Entering the ``with`` block starts the watchdog, so that it is ready when ``run`` is called.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._sending = threading.Lock()
        self._group = 0
        """The ID of the command's process group, or 0 until it has started."""
        self._bystanders: set[int] = set()
        """This process's descendants from before the command, such as a shell's ``>(tee)``."""
        self._allowed_until = 0.0
        self._forwarded: set[int] = set()
        """The signals that this process has received and sent on to the command."""
        # In a pipeline the terminal stays with the other commands, until this one asks for it.
        self._interactive = os.isatty(0) and os.isatty(1)
        self._terminal_modes: list[Any] | None = None
        self._hang_up_timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._pipe, watchdog_end = multiprocessing.Pipe()
        with watchdog_end:
            os.set_inheritable(watchdog_end.fileno(), True)
            script = [watchdog.__file__, str(watchdog_end.fileno()), str(self._grace)]
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", *script], close_fds=False, process_group=0
            )
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._sending:
            self._pipe.close()
        self._watchdog.wait()

    def allow_until(self, until: float) -> None:
        """Set the monotonic time at which the command gets SIGTERM. Any thread may call this.

        SIGKILL follows after the grace period.
        """
        self._allowed_until = until
        self._send(("until", until))

    def signal(self, number: int) -> None:
        """Forward a signal to the command's process group."""
        self._forwarded.add(number)
        self._send(("signal", number))

    async def run(self, words: Sequence[str], environment: Mapping[str, str]) -> JobExit:
        """Run the command until all its processes have ended.

        Raises ``OSError`` if the command cannot be started.
        """
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTSTP, signal.SIGWINCH):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self.signal, number)
        loop.add_signal_handler(signal.SIGCONT, self._resume)
        with suppress(termios.error):
            self._terminal_modes = termios.tcgetattr(0) if self._interactive else None
        # If the watchdog dies, the command's processes pass to this one, which can then end them.
        adopt_orphans()
        self._bystanders = {process.pid for process in descendants(lambda _: True)}
        variables = {os.fsencode(name): os.fsencode(text) for name, text in environment.items()}
        self._send(("start", [*map(os.fsencode, words)], variables, self._interactive))
        # The watchdog had no group to pass these to if they came before the start.
        for early in self._forwarded:
            self._send(("signal", early))
        returncode = None
        try:
            returncode, overran = await self._wait_for_exit()
        finally:
            for number in (signal.SIGTSTP, signal.SIGWINCH, signal.SIGCONT):
                loop.remove_signal_handler(number)
            had_terminal = self._take_terminal()
            # A shell restores the terminal's modes after a job that dies of a signal. It will see
            # this process exit normally instead, so the modes have to be restored here.
            if had_terminal and self._terminal_modes and (returncode is None or returncode < 0):
                with suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSADRAIN, self._terminal_modes)
        keys = {signal.SIGINT, signal.SIGQUIT} - self._forwarded
        return JobExit(returncode, overran, had_terminal and -returncode in keys)

    async def _wait_for_exit(self) -> tuple[int, bool]:
        """Act on the watchdog's events until the last one. Return its status and ``overran``."""
        while True:
            match await self._receive():
                case "started", group:
                    self._group = group
                case "stopped", number:
                    self._on_stop(number)
                case "unrunnable", errno:
                    raise OSError(errno, os.strerror(errno))
                case ("unkillable",):
                    output.note("Waiting for a process of the command, which has outlived SIGKILL")
                case "ended", returncode, overran:
                    return returncode or 0, overran

    async def _receive(self) -> WatchdogEvent:
        """Return the watchdog's next event. If the watchdog died, kill the command and raise."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._pipe)
        with suppress(EOFError, ConnectionError):
            event: WatchdogEvent = self._pipe.recv()
            return event
        # The watchdog's children have a new parent by the time that it can be reaped.
        self._watchdog.wait()
        # Except on Linux, nobody may reap the group's processes now, so that wait has a limit.
        give_up = time.monotonic() + 5
        while self._kill_orphans() or (self._kill_group() and time.monotonic() < give_up):
            await asyncio.sleep(0.01)
        raise CommandError("the command's watchdog has died, so the command was killed")

    def _kill_group(self) -> bool:
        return bool(self._group) and signal_group(self._group, signal.SIGKILL)

    def _kill_orphans(self) -> bool:
        """Kill and reap what a dead watchdog has left, and return whether there was anything."""
        orphans = descendants(lambda child: child.pid not in self._bystanders)
        for process in orphans:
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
        return bool(orphans)

    def _send(self, message: WatchdogOrder) -> None:
        # An error here means that the watchdog has died, which ``_receive`` reports.
        with self._sending, suppress(OSError):
            self._pipe.send(message)

    def _take_terminal(self) -> bool:
        """Take the terminal back from the command, and return whether the command had it."""
        return bool(self._group) and pass_terminal(self._group, os.getpgrp())

    def _on_stop(self, number: int) -> None:
        """Handle a stop of the command: give it the terminal if it wants that, or else stop too."""
        if number in _WANTS_TERMINAL:
            self._interactive = True
            if pass_terminal(os.getpgrp(), self._group):
                self._send(("signal", signal.SIGCONT))
                return
        had_terminal = self._take_terminal()
        if had_terminal or number in _WANTS_TERMINAL or signal.SIGTSTP in self._forwarded:
            self._suspend(number if number in _WANTS_TERMINAL else signal.SIGTSTP, had_terminal)
        # Otherwise somebody has paused only the command. This process runs on and keeps the lock.

    def _suspend(self, number: int, had_terminal: bool) -> None:
        """Stop this process with the given signal, so that the shell sees a stopped job."""
        left = max(self._allowed_until - time.monotonic(), 0)
        if left < math.inf:
            output.note(f"\nSuspended. Unless it resumes within {left:.0f} s, it loses the lock.")
        whole_job = had_terminal or number in _WANTS_TERMINAL
        self._forwarded.discard(signal.SIGTSTP)
        handler = signal.signal(number, signal.SIG_DFL)
        os.kill(0 if whole_job else os.getpid(), number)
        signal.signal(number, handler)
        # The kernel does not stop a process that no shell could resume, and then no SIGCONT comes.
        if number == signal.SIGTSTP:
            self._resume()
        else:
            self._hang_up_timer = asyncio.get_running_loop().call_later(1, self._hang_up)

    def _resume(self) -> None:
        if self._hang_up_timer is not None:
            self._hang_up_timer.cancel()
        if self._interactive and self._group:
            pass_terminal(os.getpgrp(), self._group)
        self._send(("signal", signal.SIGCONT))

    def _hang_up(self) -> None:
        """Send SIGHUP, as the kernel does to a stopped job that nobody can bring forward."""
        self._send(("signal", signal.SIGHUP))
        self._send(("signal", signal.SIGCONT))

"""The parent of ``lock run``'s command, which ends the command's process group with the lease.

It is a process in a group of its own, so it acts even if ``lock run`` is killed or stopped. It is
run as a script and imports only the standard library, which keeps it small and quick to start.
Its arguments are the file descriptor of its pipe to ``lock run``, and the grace period in seconds.
"""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Literal

WatchdogOrder = (
    # The time at which the lease ends, on the monotonic clock.
    tuple[Literal["until"], float]
    # The command's words, its environment, and whether to give it the terminal.
    | tuple[Literal["start"], list[bytes], dict[bytes, bytes], bool]
    # A signal to pass on to the command's group.
    | tuple[Literal["signal"], int]
)
"""What ``lock run`` sends to the watchdog."""

WatchdogEvent = (
    # The command's process ID, which is also the ID of its group.
    tuple[Literal["started"], int]
    # The signal that has stopped the command.
    | tuple[Literal["stopped"], int]
    # The errno with which the command failed to start.
    | tuple[Literal["unrunnable"], int]
    # The group has survived SIGKILL, and the watchdog is still waiting for it.
    | tuple[Literal["unkillable"]]
    # The group is empty. These are the command's return code, and whether the lease ended first.
    | tuple[Literal["ended"], int | None, bool]
)
"""What the watchdog sends to ``lock run``."""

_PR_SET_CHILD_SUBREAPER = 36
# No signal says that a process group has become empty, so the watchdog polls for that.
_POLL_SECONDS = 0.01
_UNKILLABLE_AFTER_SECONDS = 5
_SURVIVED_SIGNALS = (
    "SIGHUP",
    "SIGINT",
    "SIGQUIT",
    "SIGTERM",
    "SIGUSR1",
    "SIGUSR2",
    "SIGALRM",
    "SIGTSTP",
)


class Watchdog:
    """Starts one command, and makes sure that its whole process group ends.

    The group gets SIGTERM when the command exits, when the lease ends or when ``lock run`` goes
    away, whichever is first. It gets SIGKILL after the grace period. The event "ended" is sent only
    once the group is empty.
    """

    def __init__(self, pipe: Connection, grace: float) -> None:
        self._pipe = pipe
        self._grace = grace
        self._parents_group = os.getpgid(os.getppid())
        self._abandoned = False
        """Whether to read no more orders, because the pipe has closed or the start has failed."""
        self._allowed_until = -math.inf
        self._command: subprocess.Popen[bytes] | None = None
        self._returncode: int | None = None
        self._overran = False
        self._kill_at = math.inf
        """When the group gets SIGKILL. It is infinite until the group has had SIGTERM."""
        self._reported_unkillable = False

    def run(self, wakeups: int) -> None:
        """Supervise until the group is empty. The descriptor ``wakeups`` reports each signal."""
        while not (self._abandoned and self._command is None):
            ready = wait([wakeups] if self._abandoned else [wakeups, self._pipe], self._timeout())
            if wakeups in ready:
                os.read(wakeups, 4096)
            self._read_orders()
            if self._command is not None:
                # Check the time before reaping. An exit that is first seen after the lease's end
                # may also have happened after it.
                self._overran |= (
                    self._returncode is None and time.monotonic() >= self._allowed_until
                )
                self._reap(self._command.pid)
                if self._returncode is not None and not self._signal(0):
                    break
                self._enforce()
        self._report(("ended", self._returncode, self._overran))
        if self._abandoned and self._command is not None:
            pass_terminal(self._command.pid, self._parents_group)

    def _timeout(self) -> float | None:
        if self._command is None:
            return None
        if self._kill_at < math.inf:
            return _POLL_SECONDS
        return max(self._allowed_until - time.monotonic(), 0)

    def _read_orders(self) -> None:
        try:
            while not self._abandoned and self._pipe.poll():
                match self._pipe.recv():
                    case "until", until:
                        self._allowed_until = until
                    case "start", words, environment, foreground:
                        self._start(words, environment, foreground)
                    case "signal", number:
                        self._signal(number)
        except (EOFError, ConnectionError):
            self._abandoned = True
            self._allowed_until = min(self._allowed_until, time.monotonic())

    def _start(self, words: list[bytes], environment: dict[bytes, bytes], foreground: bool) -> None:
        def before_exec() -> None:
            # The child reports its own ID before it runs the command. If the watchdog is killed at
            # this moment, ``lock run`` still knows which group to end.
            self._report(("started", os.getpid()))
            if foreground:
                pass_terminal(self._parents_group, os.getpid())

        if time.monotonic() >= self._allowed_until:
            self._overran = self._abandoned = True
            return
        try:
            self._command = subprocess.Popen(
                words, env=environment, close_fds=False, process_group=0, preexec_fn=before_exec
            )
        except OSError as error:
            self._report(("unrunnable", error.errno or 0))
            self._abandoned = True

    def _reap(self, leader: int) -> None:
        """Reap every child that has exited, and note a stop or an exit of the command itself."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == leader and os.WIFSTOPPED(child[1]):
                    if self._kill_at == math.inf:
                        self._report(("stopped", os.WSTOPSIG(child[1])))
                elif child[0] == leader:
                    self._returncode = os.waitstatus_to_exitcode(child[1])

    def _enforce(self) -> None:
        """Once the command has exited or overrun, send its group SIGTERM, and later SIGKILL."""
        now = time.monotonic()
        if self._returncode is None and not self._overran:
            return
        if self._kill_at == math.inf:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        self._kill_at = min(self._kill_at, min(now, self._allowed_until) + self._grace)
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        if now >= self._kill_at + _UNKILLABLE_AFTER_SECONDS and not self._reported_unkillable:
            self._reported_unkillable = True
            self._report(("unkillable",))

    def _signal(self, number: int) -> bool:
        return self._command is not None and signal_group(self._command.pid, number)

    def _report(self, event: WatchdogEvent) -> None:
        with suppress(ConnectionError):
            self._pipe.send(event)


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether it has any process, even another user's."""
    try:
        with suppress(PermissionError):
            os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True


def pass_terminal(source: int, target: int) -> bool:
    """Give the terminal to the process group ``target``, and return whether that was done.

    It is done only if the terminal now belongs to ``source``, or to a group that has no process.
    """
    # Without this mask, changing the foreground group from the background would stop this process.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            current = os.tcgetpgrp(terminal.fileno())
            if current == source or not signal_group(current, 0):
                os.tcsetpgrp(terminal.fileno(), target)
                return True
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def main(descriptor: int, grace: float) -> None:
    """Set up this process's signals, and run the watchdog."""
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # Adopt the command's orphans, in order to reap them. A zombie keeps its group alive, and
        # the first process of a container may never reap it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeups, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.Signals[name] for name in _SURVIVED_SIGNALS):
        # The command would inherit an ignored signal, so these get a handler that does nothing.
        # One that is already ignored, as under nohup, is meant to be inherited.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    Watchdog(Connection(descriptor), grace).run(wakeups)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))

"""The parent of ``lock run``'s command, which ends the command's process group with the lease.

It is a process in a group of its own, so it acts even if ``lock run`` is killed or stopped. It is
run as a script and imports only the standard library, which keeps it small and quick to start.

It is told, over the socket that its argument names:
    ("until", time)       when the lease ends, on the monotonic clock
    ("start", words, environment, foreground)
    ("signal", number)    to be passed to the group
and it tells:
    ("started", pid), ("stopped", signal), ("unrunnable", errno)
    ("unkillable",)       the group has outlived SIGKILL, and is still waited for
    ("ended", returncode, overran)    the group is empty; ``overran`` if the lease ended first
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

_PR_SET_CHILD_SUBREAPER = 36
# Nothing signals that a process group has become empty.
_POLL_SECONDS = 0.01
_KILL_SECONDS = 5
_OUTLIVED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTSTP")


class Watchdog:
    def __init__(self, link: Connection, grace: float) -> None:
        self._link = link
        self._grace = grace
        self._owners_group = os.getpgid(os.getppid())
        self._abandoned = False
        self._until = -math.inf
        self._command: subprocess.Popen[bytes] | None = None
        self._returncode: int | None = None
        self._overran = False
        self._kill_at = math.inf
        self._complained = False

    def run(self, wakeups: int) -> None:
        while not (self._abandoned and self._command is None):
            ready = wait([wakeups] if self._abandoned else [wakeups, self._link], self._timeout())
            if wakeups in ready:
                os.read(wakeups, 4096)
            self._listen()
            if self._command is not None:
                # Before reaping: an exit that is seen late may also have come late.
                self._overran |= self._returncode is None and time.monotonic() >= self._until
                self._reap(self._command.pid)
                if self._returncode is not None and not self._signal(0):
                    break
                self._enforce()
        self._tell("ended", self._returncode, self._overran)
        if self._abandoned and self._command is not None:
            pass_terminal(self._command.pid, self._owners_group)

    def _timeout(self) -> float | None:
        if self._command is None:
            return None
        if self._kill_at < math.inf:
            return _POLL_SECONDS
        return max(self._until - time.monotonic(), 0)

    def _listen(self) -> None:
        try:
            while not self._abandoned and self._link.poll():
                match self._link.recv():
                    case "until", until:
                        self._until = until
                    case "start", words, environment, foreground:
                        self._start(words, environment, foreground)
                    case "signal", number:
                        self._signal(number)
        except (EOFError, ConnectionError):
            self._abandoned = True
            self._until = min(self._until, time.monotonic())

    def _start(self, words: list[bytes], environment: dict[bytes, bytes], foreground: bool) -> None:
        def before_exec() -> None:
            # Said from here, so that the group is never unknown to both who could end it.
            self._tell("started", os.getpid())
            if foreground:
                pass_terminal(self._owners_group, os.getpid())

        if time.monotonic() >= self._until:
            self._overran = self._abandoned = True
            return
        try:
            self._command = subprocess.Popen(
                words, env=environment, close_fds=False, process_group=0, preexec_fn=before_exec
            )
        except OSError as error:
            self._tell("unrunnable", error.errno)
            self._abandoned = True

    def _reap(self, leader: int) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == leader and os.WIFSTOPPED(child[1]):
                    if self._kill_at == math.inf:
                        self._tell("stopped", os.WSTOPSIG(child[1]))
                elif child[0] == leader:
                    self._returncode = os.waitstatus_to_exitcode(child[1])

    def _enforce(self) -> None:
        now = time.monotonic()
        if self._returncode is None and not self._overran:
            return
        if self._kill_at == math.inf:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
        self._kill_at = min(self._kill_at, min(now, self._until) + self._grace)
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        if now >= self._kill_at + _KILL_SECONDS and not self._complained:
            self._complained = True
            self._tell("unkillable")

    def _signal(self, number: int) -> bool:
        return self._command is not None and signal_group(self._command.pid, number)

    def _tell(self, *message: object) -> None:
        with suppress(ConnectionError):
            self._link.send(message)


def signal_group(group: int, number: int) -> bool:
    """Says whether the group has any process, be it another user's."""
    try:
        with suppress(PermissionError):
            os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True


def pass_terminal(source: int, target: int) -> bool:
    """Put process group ``target`` in the foreground, if ``source`` or a vanished group is."""
    # Asking from the background would otherwise stop this process.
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
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # A container's first process may reap no orphan, and a zombie keeps its group alive.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeups, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.Signals[name] for name in _OUTLIVED):
        # Handled rather than ignored, which the command would inherit, as it should from nohup.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    Watchdog(Connection(descriptor), grace).run(wakeups)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))

"""The parent of ``lock run``'s command, which ends the command's processes with the lease.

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
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Literal, NamedTuple

WatchdogOrder = (
    # The time at which the lease ends, on the monotonic clock.
    tuple[Literal["until"], float]
    # The command's words, its environment, and whether to give it the terminal.
    | tuple[Literal["start"], list[bytes], dict[bytes, bytes], bool]
    # A signal to pass on to the command's group. SIGTERM goes to its other descendants too.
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
    # A process has survived SIGKILL, and the watchdog is still waiting for it.
    | tuple[Literal["unkillable"]]
    # No process is left. These are the command's return code, and whether the lease ended first.
    | tuple[Literal["ended"], int | None, bool]
)
"""What the watchdog sends to ``lock run``."""

_PR_SET_CHILD_SUBREAPER = 36
# No signal says that a process group has become empty, so the watchdog polls for that.
_POLL_SECONDS = 0.02
# A script that ends with `setsid daemon &` can exit before the daemon has left its session.
_DETACH_SECONDS = 0.25
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# A shell exits with one of these statuses when a signal has killed its command.
_KILLED_STATUSES = range(129, 160)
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


class Process(NamedTuple):
    """A process, with the IDs that relate it to others."""

    pid: int
    parent: int
    group: int
    session: int


class Watchdog:
    """Starts one command, and makes sure that all its processes end.

    Those are its process group and, on Linux, every other descendant. They get SIGTERM when the
    command exits, when the lease ends or when ``lock run`` goes away, whichever is first. They get
    SIGKILL after the grace period. The event "ended" is sent only once none is left.

    If the command exits normally, its daemons are spared. A daemon is an orphan that is in a
    session of its own, with its descendants.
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
        self._asked_to_stop = False
        """Whether the command has been passed a signal that asks a program to end."""
        self._spares_daemons = False
        self._sessions = {os.getsid(0)}
        """The sessions whose orphans are not daemons, as a process in each has been told to end."""
        self._terminate_at = math.inf
        """When the processes get SIGTERM, once the command has exited."""
        self._kill_at = math.inf
        """When the processes get SIGKILL. It is infinite until they have had SIGTERM."""
        self._reported_unkillable = False

    def run(self, wakeups: int) -> None:
        """Supervise until no process is left. The descriptor ``wakeups`` reports each signal."""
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
                if self._returncode is not None and not self._any_left():
                    break
                self._enforce()
        self._report(("ended", self._returncode, self._overran))
        if self._abandoned and self._command is not None:
            pass_terminal(self._command.pid, self._parents_group)

    def _timeout(self) -> float | None:
        if self._command is None:
            return None
        if self._returncode is not None or self._overran:
            return _POLL_SECONDS
        left = self._allowed_until - time.monotonic()
        return None if left == math.inf else max(left, 0)

    def _read_orders(self) -> None:
        try:
            while not self._abandoned and self._pipe.poll():
                match self._pipe.recv():
                    case "until", until:
                        self._allowed_until = until
                    case "start", words, environment, foreground:
                        self._start(words, environment, foreground)
                    case "signal", number:
                        self._forward(number)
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

    def _forward(self, number: int) -> None:
        if self._command is None:
            return
        self._asked_to_stop |= number in _STOP_SIGNALS
        if number == signal.SIGTERM:
            # A shell runs its trap only when the program that it waits for has ended, and a
            # program such as timeout(1) is not in the shell's group.
            self._signal_all(number)
        else:
            signal_group(self._command.pid, number)

    def _reap(self, leader: int) -> None:
        """Reap every child that has exited, and note a stop or an exit of the command itself."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == leader and os.WIFSTOPPED(child[1]):
                    if self._kill_at == math.inf:
                        self._report(("stopped", os.WSTOPSIG(child[1])))
                elif child[0] == leader:
                    self._note_exit(os.waitstatus_to_exitcode(child[1]))

    def _note_exit(self, returncode: int) -> None:
        self._returncode = returncode
        killed = returncode < 0 or returncode in _KILLED_STATUSES
        self._spares_daemons = not (killed or self._overran or self._asked_to_stop)
        self._terminate_at = time.monotonic() + (_DETACH_SECONDS if self._spares_daemons else 0)

    def _enforce(self) -> None:
        """Once the command has exited or overrun, send its processes SIGTERM, and later SIGKILL."""
        now = time.monotonic()
        if self._returncode is None and not self._overran:
            return
        if self._kill_at == math.inf:
            if not self._overran and now < min(self._terminate_at, self._allowed_until):
                return
            self._signal_all(signal.SIGTERM, signal.SIGCONT)
        self._kill_at = min(self._kill_at, min(now, self._allowed_until) + self._grace)
        if now >= self._kill_at:
            self._signal_all(signal.SIGKILL)
        if now >= self._kill_at + _UNKILLABLE_AFTER_SECONDS and not self._reported_unkillable:
            self._reported_unkillable = True
            self._report(("unkillable",))

    def _processes(self) -> list[Process]:
        """Find the command's descendants, less any daemons that are spared."""
        return descendants(
            lambda child: not self._spares_daemons or child.session in self._sessions
        )

    def _any_left(self) -> bool:
        assert self._command is not None
        if signal_group(self._command.pid, 0):
            return True
        if not _has_children():
            return False
        # One search can miss a process whose parent exits meanwhile. The next one finds it.
        return not self._spares_daemons or bool(self._processes() or self._processes())

    def _signal_all(self, *numbers: int) -> None:
        assert self._command is not None
        processes = self._processes()
        if self._spares_daemons:
            # A process whose parent dies of this signal must not then pass for a daemon.
            self._sessions.update(process.session for process in processes)
        # Unlike a list of processes, a group includes a child that is forked at this moment. Only
        # a group that a descendant leads is sure to hold nothing but descendants.
        groups = {self._command.pid, *(each.pid for each in processes if each.pid == each.group)}
        for number in numbers:
            for group in groups:
                signal_group(group, number)
            for process in processes:
                if process.group not in groups:
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(process.pid, number)

    def _report(self, event: WatchdogEvent) -> None:
        with suppress(ConnectionError):
            self._pipe.send(event)


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent ends.

    No descendant can then get out of sight, whatever group or session it moves to.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(chosen: Callable[[Process], bool]) -> list[Process]:
    """Find the ``chosen`` children of this process, and all their descendants. It needs Linux."""
    children: defaultdict[int, list[Process]] = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            # These fields follow the program's name, which may itself hold spaces and brackets.
            parent, group, session = map(int, stat.read().rpartition(b")")[2].split()[1:4])
            children[parent].append(Process(int(name), parent, group, session))
    found = list(filter(chosen, children.pop(os.getpid(), ())))
    for process in found:
        found += children.pop(process.pid, ())
    return found


def _has_children() -> bool:
    """Return whether this process has a child. The command must have been reaped already."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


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
    adopt_orphans()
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

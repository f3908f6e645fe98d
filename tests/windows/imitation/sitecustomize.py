"""Hides what Windows lacks from every Python that has this folder on its path."""

# The standard library's own POSIX code stands in for its Windows code, so it is loaded first.
import asyncio
import concurrent.futures.process  # noqa: F401
import os
import signal
import sys

MODULES = "fcntl grp pty pwd resource syslog termios tty"
OS_NAMES = """
    chown fork forkpty getegid geteuid getgid getloadavg getpgid getpgrp getpriority getsid getuid
    killpg mkfifo nice openpty pipe2 pread pwrite register_at_fork sched_getaffinity setpgid setsid
    tcgetpgrp tcsetpgrp ttyname uname wait wait3 wait4 waitid
    O_NONBLOCK WEXITSTATUS WIFEXITED WIFSIGNALED WIFSTOPPED WNOHANG WSTOPSIG WTERMSIG WUNTRACED
"""
SIGNAL_NAMES = "alarm getitimer pause pthread_kill pthread_sigmask setitimer sigwait"
WINDOWS_SIGNALS = "SIGABRT SIGFPE SIGILL SIGINT SIGSEGV SIGTERM SIG_DFL SIG_IGN"


def no_signal_handlers(*args):
    raise NotImplementedError


sys.modules.update(dict.fromkeys(MODULES.split()))
for name in [*OS_NAMES.split(), *(name for name in vars(os) if name.startswith("EX_"))]:
    vars(os).pop(name, None)
for name in [*SIGNAL_NAMES.split(), *(name for name in vars(signal) if name.startswith("SIG"))]:
    if name not in WINDOWS_SIGNALS.split():
        vars(signal).pop(name, None)
asyncio.SelectorEventLoop.add_signal_handler = no_signal_handlers

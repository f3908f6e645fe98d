"""Knowing whether the work of one attempt of an activity has really stopped."""

from __future__ import annotations

import asyncio
import subprocess
from concurrent.futures import Future
from typing import Any, TypeAlias

from temporal_threads.compat.loop_calls import listen_to_loop_calls
from temporal_threads.compat.popen_calls import listen_to_popen, listen_to_signals
from temporal_threads.locks.in_activity.orphans import Orphans

Process: TypeAlias = "asyncio.SubprocessTransport | subprocess.Popen[Any]"


class AttemptWork:
    """An attempt's own code, the calls that it hands to executors, and its subprocesses.

    Cancelling the code that waits for a thread or a process stops neither, so they can outlive the
    attempt. So can the descendants of a subprocess that the attempt kills, as ``subprocess.run``
    does when a cancel or its timeout reaches it.

    Several threads use this, so its collections are copied before they are looked through.
    """

    def __init__(self) -> None:
        self.has_returned = False
        self._loop = asyncio.get_running_loop()
        self._calls: dict[Future[Any], asyncio.Future[Any]] = {}
        self._processes: set[Process] = set()
        self._orphans = Orphans()

    @property
    def is_running(self) -> bool:
        # The processes come last, so that none is polled while code may still want its status.
        if not self.has_returned or self._calls:
            return True
        return self._orphans.any_alive() or any(map(self._is_alive, self._processes.copy()))

    def follow_current_task(self) -> None:
        """From now on, count what this task starts, and any code that inherits its context."""
        listen_to_loop_calls(self)
        listen_to_popen(self.process_started)
        listen_to_signals(self._before_signal)

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        if not self.has_returned:
            self._calls[call] = awaited
            call.add_done_callback(self._forget)

    def process_started(self, process: Process) -> None:
        if not self.has_returned:
            self._processes -= {p for p in self._processes.copy() if _is_known_to_have_ended(p)}
            self._processes.add(process)

    def cancel_queued_calls(self) -> None:
        """Withdraw the calls that still wait for a thread or a process of their executor."""
        for call in self._calls.copy():
            call.cancel()

    def note_returned(self, *, normally: bool) -> None:
        """Note that the activity's function has ended.

        What it leaves running at a normal return is a daemon, and free of the lease. A call that it
        gave up waiting for is not, because its caller meant it to stop.
        """
        if normally:
            self._processes.clear()
            self._orphans.clear()
            for call, awaited in self._calls.copy().items():
                if not awaited.cancelled():
                    self._forget(call)
        self.has_returned = True

    def _before_signal(self, pid: int) -> None:
        # A thread of the attempt can outlive it, and kill a process only then.
        if not self.has_returned or self._calls:
            self._orphans.add_descendants(pid)

    def _forget(self, call: Future[Any]) -> None:
        self._calls.pop(call, None)

    def _is_alive(self, process: Process) -> bool:
        if isinstance(process, subprocess.Popen):
            return process.poll() is None
        # Only the event loop learns that one of its processes has ended.
        return process.get_returncode() is None and not self._loop.is_closed()


def _is_known_to_have_ended(process: Process) -> bool:
    if isinstance(process, subprocess.Popen):
        return process.returncode is not None
    return process.get_returncode() is not None

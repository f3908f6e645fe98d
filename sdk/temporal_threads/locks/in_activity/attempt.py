"""Knowing whether the work of one attempt of an activity has really stopped."""

from __future__ import annotations

import asyncio
import subprocess
import time
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeAlias

from temporal_threads.compat.loop_calls import listen_to_loop_calls
from temporal_threads.compat.popen_calls import listen_to_popen, listen_to_signals
from temporal_threads.locks.in_activity.orphans import Orphans

Process: TypeAlias = "asyncio.SubprocessTransport | subprocess.Popen[Any]"

_CURRENT: ContextVar[AttemptWork | None] = ContextVar("temporal_threads_attempt", default=None)


def note_part_failed(began_at: float) -> None:
    """Keep what this attempt has started since ``began_at`` under its leases, however it ends.

    A batch calls this for an item that fails, since the batch itself may still return normally.
    The time is that of ``time.monotonic``.
    """
    if attempt := _CURRENT.get():
        attempt.note_part_failed(began_at)


class _Piece:
    """Something that the attempt has started, and that can outlive it."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.starter_failed = False


class _Call(_Piece):
    def __init__(self, awaited: asyncio.Future[Any]) -> None:
        super().__init__()
        self.awaited = awaited


class _Subprocess(_Piece):
    def __init__(self, process: Process) -> None:
        super().__init__()
        self.process = process
        self.pid = process.pid if isinstance(process, subprocess.Popen) else process.get_pid()
        self.orphans = Orphans()

    @property
    def is_collected(self) -> bool:
        if isinstance(self.process, subprocess.Popen):
            return self.process.returncode is not None
        return self.process.get_returncode() is not None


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
        self._calls: dict[Future[Any], _Call] = {}
        self._processes: set[_Subprocess] = set()

    @property
    def is_running(self) -> bool:
        # The processes come last, so that none is polled while code may still want its status.
        return self._code_runs or bool(self.living_pids())

    def living_pids(self) -> list[int]:
        """Give the IDs of the processes that still run, once all the attempt's code has ended."""
        if self._code_runs:
            return []
        pids = []
        for each in self._processes.copy():
            # In this order, a process that is killed meanwhile counts either itself or its orphans.
            if self._is_alive(each.process):
                pids.append(each.pid)
            pids += each.orphans.living_pids()
        return sorted(pids)

    def follow_current_task(self) -> None:
        """From now on, count what this task starts, and any code that inherits its context."""
        _CURRENT.set(self)
        listen_to_loop_calls(self)
        listen_to_popen(self.process_started)
        listen_to_signals(self._before_signal)

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        if not self.has_returned:
            self._calls[call] = _Call(awaited)
            call.add_done_callback(self._forget)

    def process_started(self, process: Process) -> None:
        if self._code_runs:
            collected = [each for each in self._processes.copy() if each.is_collected]
            self._processes -= {each for each in collected if not each.orphans.living_pids()}
            self._processes.add(_Subprocess(process))

    def cancel_queued_calls(self) -> None:
        """Withdraw the calls that still wait for a thread or a process of their executor."""
        for call in self._calls.copy():
            call.cancel()

    def note_part_failed(self, began_at: float) -> None:
        for piece in (*self._calls.copy().values(), *self._processes.copy()):
            piece.starter_failed |= piece.began_at >= began_at

    def note_returned(self, *, normally: bool) -> None:
        """Note that the activity's function has ended.

        What it leaves running at a normal return is a daemon, and free of the lease. A call that it
        gave up waiting for is not, because its caller meant it to stop. Nor is the work of a
        part that failed.
        """
        if normally:
            self._processes -= {each for each in self._processes.copy() if not each.starter_failed}
            for future, call in self._calls.copy().items():
                if not call.awaited.cancelled() and not call.starter_failed:
                    self._forget(future)
        self.has_returned = True

    @property
    def _code_runs(self) -> bool:
        return not self.has_returned or bool(self._calls)

    def _before_signal(self, pid: int) -> None:
        for each in self._processes.copy():
            if each.pid == pid:
                each.orphans.add_descendants(pid)

    def _forget(self, call: Future[Any]) -> None:
        self._calls.pop(call, None)

    def _is_alive(self, process: Process) -> bool:
        if isinstance(process, subprocess.Popen):
            return process.poll() is None
        # Only the event loop learns that one of its processes has ended.
        return process.get_returncode() is None and not self._loop.is_closed()

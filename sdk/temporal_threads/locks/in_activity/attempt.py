"""Knowing whether the work of one attempt of an activity has really stopped."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from typing import Any


class AttemptWork:
    """An attempt's own code, and the threads and processes that it starts through its event loop.

    Cancelling the task that awaits a thread or a process stops neither, so they can outlive the
    attempt. Any thread may read ``is_running``. The rest is for the activity's event loop.
    """

    def __init__(self) -> None:
        self.has_returned = False
        self._loop = asyncio.get_running_loop()
        self._calls: dict[Future[Any], asyncio.Future[Any]] = {}
        self._processes: list[asyncio.SubprocessTransport] = []

    @property
    def is_running(self) -> bool:
        # Only the event loop learns that a process has ended.
        processes = [] if self._loop.is_closed() else self._processes
        return not self.has_returned or bool(self._calls) or any(map(_is_alive, processes))

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        if not self.has_returned:
            self._calls[call] = awaited
            call.add_done_callback(self._forget)

    def process_started(self, process: asyncio.SubprocessTransport) -> None:
        if not self.has_returned:
            self._processes = [*filter(_is_alive, self._processes), process]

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
            self._processes = []
            for call, awaited in self._calls.copy().items():
                if not awaited.cancelled():
                    self._forget(call)
        self.has_returned = True

    def _forget(self, call: Future[Any]) -> None:
        self._calls.pop(call, None)


def _is_alive(process: asyncio.SubprocessTransport) -> bool:
    return process.get_returncode() is None

"""The pauses in one workflow run, and waiting for one to end."""

from __future__ import annotations

import asyncio

from temporal_threads.runtime.place import Place


class Pauses:
    """Counts the pauses in force, and wakes paused code whenever one of them may have ended.

    Each place works out for itself whether it is paused, by walking up the tree. The count lets
    the usual run, which has no pause, skip that walk.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] = []
        self.count = 0
        self.resting = False
        """Whether spawned threads wait for the next workflow task, as ``Workload`` decides."""

    def begin(self) -> None:
        self.count += 1

    def end(self) -> None:
        self.count -= 1

    def begin_rest(self) -> None:
        self.resting = True

    def end_rest(self) -> None:
        self.resting = False
        self.announce_change()

    def holds(self, place: Place | None) -> bool:
        """Whether the code at ``place`` is paused now."""
        return self.count > 0 and place is not None and place.paused

    def next_change(self) -> asyncio.Future[None]:
        """Give a future that the next ``announce_change`` resolves."""
        waiter = self._loop.create_future()
        self._waiters.append(waiter)
        return waiter

    def announce_change(self) -> None:
        """Wake all paused code, so that it checks whether it is still paused."""
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

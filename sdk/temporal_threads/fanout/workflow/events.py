"""The queue through which signals, timers and activities reach the coordinator's loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from temporalio.exceptions import FailureError

from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import Alarm
from temporal_threads.runtime.waiting import resolve


class EventQueue:
    """The events that the coordinator has yet to handle, each as the function that handles it.

    Callbacks post an event instead of acting on it. The handler then runs in the fan-out's thread,
    so it does not run while the thread is paused, and an exception from it fails the fan-out.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._handlers: deque[Callable[[], None]] = deque()
        self._woken: asyncio.Future[None] = run.loop.create_future()
        self._alarm = Alarm(run, lambda: resolve(self._woken))

    @property
    def pending(self) -> bool:
        return bool(self._handlers)

    def post(self, handler: Callable[[], None]) -> None:
        """Queue ``handler``, and wake the coordinator."""
        self._handlers.append(handler)
        resolve(self._woken)

    def wake(self) -> None:
        """Wake the coordinator, to act on something that a signal has changed."""
        self.post(lambda: None)

    def wake_by(self, at: float) -> None:
        """Wake the coordinator at workflow time ``at`` or before, even if nothing is posted."""
        self._alarm.ring_by(at)

    def handle_all(self) -> None:
        """Run the queued handlers, in the order in which they were posted."""
        while self._handlers:
            self._handlers.popleft()()

    def handle_all_despite_failures(self) -> None:
        """Run the queued handlers of a fan-out that is stopping, and so has its error already."""
        while self._handlers:
            with suppress(FailureError, asyncio.CancelledError):
                self.handle_all()

    async def wait(self) -> None:
        """Wait for the next ``post``, or for the time that was given to ``wake_by``."""
        self._woken = self._run.loop.create_future()
        await self._woken

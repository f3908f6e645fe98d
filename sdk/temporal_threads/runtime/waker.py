"""Halving the time that a signal between workflows takes on a server that paces its queues.

Such a signal makes two trips through the server's transfer queue: one to be delivered, one to
dispatch the receiver's workflow task. A stock server works that queue once in 50 ms. An empty
signal, sent directly as the real one's task commits, gets the dispatch into the first trip.

It carries nothing and is no command, so it may be lost, repeated or sent by a task that fails.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.service import RPCError

WAKE_SIGNAL = "temporal-threads.wake"
"""Does nothing but cause a workflow task."""

# Two paced trips take 100 ms. Where they are quicker, waking is only extra load.
_PACED_SECONDS = 0.07
# More than a burst of work slows down, or the wakes would add to its load.
_TRIPS = 48


class Waker:
    """One worker's. It does nothing until ``serving``, and so nothing in a replayer."""

    def __init__(self) -> None:
        self._round_trips: deque[float] = deque(maxlen=_TRIPS)
        self._paced = False
        self._serving: tuple[Client, asyncio.AbstractEventLoop] | None = None
        self._sending: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self, client: Client) -> AsyncIterator[None]:
        self._serving = client, asyncio.get_running_loop()
        try:
            yield
        finally:
            self._serving = None
            for task in self._sending:
                task.cancel()

    @contextmanager
    def signalling(self, workflow_id: str, run_id: str | None, *, hurry: bool) -> Iterator[None]:
        """Goes round the ``await`` of a signal, in workflow code."""
        serving = self._serving
        if serving is None or workflow.unsafe.is_replaying():
            yield
            return
        if hurry and self._paced:
            client, loop = serving
            loop.call_soon_threadsafe(self._wake, client, workflow_id, run_id, context=Context())
        began = time.monotonic()
        yield
        self._round_trips.append(time.monotonic() - began)
        # Pacing slows nearly every trip, where a busy machine still has some quick ones.
        trips = sorted(self._round_trips.copy())
        self._paced = trips[len(trips) // 4] > _PACED_SECONDS

    def _wake(self, client: Client, workflow_id: str, run_id: str | None) -> None:
        async def send() -> None:
            with suppress(RPCError):
                handle = client.get_workflow_handle(workflow_id, run_id=run_id)
                await handle.signal(WAKE_SIGNAL, rpc_timeout=timedelta(seconds=1))

        task = asyncio.create_task(send())
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

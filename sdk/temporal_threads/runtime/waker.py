"""Halving the time that a signal between workflows takes on a server that paces its queues.

Such a signal makes two trips through the server's transfer queue: one to be delivered, and one to
dispatch the receiver's workflow task. A stock server works that queue once in 50 ms. An empty wake
signal, sent by a client call while the real signal's task commits, gets the dispatch into the
first trip.

The wake signal carries nothing and is not a command. It does no harm if it is lost, repeated, or
sent by a workflow task that then fails.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import FailureError
from temporalio.service import RPCError

from temporal_threads.runtime import signals
from temporal_threads.runtime.signals import Envelope

WAKE_SIGNAL = "temporal-threads.wake"
"""This signal does nothing but cause a workflow task."""

# The sample must be larger than a burst of work can slow down, or wakes would add to that load.
_SAMPLED_ROUND_TRIPS = 48


class Waker:
    """Times one worker's signals, and sends wake signals while the server seems to be pacing.

    It sends none outside ``serving``, and so none in a replayer.
    """

    def __init__(self, paced_round_trip_seconds: float) -> None:
        self._paced_round_trip_seconds = paced_round_trip_seconds
        self._round_trips: deque[float] = deque(maxlen=_SAMPLED_ROUND_TRIPS)
        self._paced = False
        self._serving: tuple[Client, asyncio.AbstractEventLoop] | None = None
        self._sending: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self, client: Client) -> AsyncIterator[None]:
        """Send wake signals through ``client``, on the current event loop, during this block."""
        self._serving = client, asyncio.get_running_loop()
        try:
            yield
        finally:
            self._serving = None
            for task in self._sending:
                task.cancel()

    async def send(
        self, workflow_id: str, envelope: Envelope, *, run_id: str | None = None, hurry: bool
    ) -> bool:
        """Signal a workflow from workflow code, and say whether the signal arrived.

        With ``hurry``, the receiver is also woken if that would save time.
        """
        serving = None if workflow.unsafe.is_replaying() else self._serving
        if serving and hurry and self._paced:
            client, loop = serving
            loop.call_soon_threadsafe(self._wake, client, workflow_id, run_id, context=Context())
        began = time.monotonic()
        try:
            await signals.send(workflow_id, envelope, run_id=run_id)
        except FailureError:
            return False
        if serving:
            self._note_round_trip(time.monotonic() - began)
        return True

    def _note_round_trip(self, seconds: float) -> None:
        self._round_trips.append(seconds)
        # Pacing slows nearly every trip, whereas a busy machine still has some quick ones.
        trips = sorted(self._round_trips.copy())
        self._paced = trips[len(trips) // 4] > self._paced_round_trip_seconds

    def _wake(self, client: Client, workflow_id: str, run_id: str | None) -> None:
        async def send() -> None:
            with suppress(RPCError):
                handle = client.get_workflow_handle(workflow_id, run_id=run_id)
                await handle.signal(WAKE_SIGNAL, rpc_timeout=timedelta(seconds=1))

        task = asyncio.create_task(send())
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

"""Halving the time that a signal between workflows takes on a server that paces its queues.

Such a signal makes two trips through the server's transfer queue: one to be delivered, and one to
dispatch the receiver's workflow task. A stock server works that queue once in 50 ms. An empty wake
signal, sent by a client call while the real signal's task commits, gets the dispatch into the
first trip.

The wake signal carries nothing and is not a command. It does no harm if it is lost, repeated, or
sent by a workflow task that then fails. But it is billed, so it is sent only on evidence of pacing.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.client import Client
from temporalio.exceptions import FailureError
from temporalio.service import RPCError

from temporal_threads.runtime import signals
from temporal_threads.runtime.queue_pace import was_paced
from temporal_threads.runtime.signals import Envelope

WAKE_SIGNAL = "temporal-threads.wake"
"""This signal does nothing but cause a workflow task."""

_RECENT_SIGNALS = 5
_EXAMINED_SIGNALS = 16
# On a busy server a slow signal can look paced by chance, and a paced one can fail to.
_LEAST_TO_START = 6
_SHARE_TO_START = 0.6
_SHARE_TO_STOP = 0.25
# These are the pauses between two examinations.
_PAUSE_WHILE_PACED_SECONDS = 1.0
_MIN_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 30.0


class Waker:
    """Times one worker's signals, and sends wake signals while pacing holds them up.

    That takes two things: the server is known to pace, and the latest signals were slow. A server
    paces only after a burst, so the first does not imply the second.

    It sends none outside ``serving``, and so none in a replayer.
    """

    def __init__(self, paced_round_trip_seconds: float) -> None:
        self._paced_round_trip_seconds = paced_round_trip_seconds
        self._were_slow: deque[bool] = deque(maxlen=_RECENT_SIGNALS)
        self._were_paced: deque[bool] = deque(maxlen=_EXAMINED_SIGNALS)
        """For each slow signal that was examined, whether pacing was the cause."""
        self._server_paces = False
        self._examine_at = self._pause = 0.0
        self._serving: tuple[Client, asyncio.AbstractEventLoop] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self, client: Client) -> AsyncIterator[None]:
        """Send wake signals through ``client``, on the current event loop, during this block."""
        self._serving = client, asyncio.get_running_loop()
        try:
            yield
        finally:
            self._serving = None
            for task in self._tasks:
                task.cancel()
            self._examine_at = 0.0

    async def send(
        self, workflow_id: str, envelope: Envelope, *, run_id: str | None = None, hurry: bool
    ) -> bool:
        """Signal a workflow from workflow code, and say whether the signal arrived.

        With ``hurry``, the receiver is also woken if that would save time.
        """
        serving = None if workflow.unsafe.is_replaying() else self._serving
        receiver = WorkflowExecution(workflow_id=workflow_id, run_id=run_id or "")
        if serving and hurry and self._would_help():
            client, loop = serving
            loop.call_soon_threadsafe(self._wake, client, receiver, context=Context())
        began = time.monotonic()
        try:
            await signals.send(workflow_id, envelope, run_id=run_id)
        except FailureError:
            return False
        if serving:
            info = workflow.info()
            sender = WorkflowExecution(workflow_id=info.workflow_id, run_id=info.run_id)
            seconds = time.monotonic() - began
            serving[1].call_soon_threadsafe(
                self._note_round_trip, seconds, sender, receiver, context=Context()
            )
        return True

    def wake_own_run_after(self, seconds: float) -> Callable[[], None]:
        """Have the calling workflow woken after that much real time. The result calls this off."""
        called_off = threading.Event()
        if self._serving and not workflow.unsafe.is_replaying():
            (client, loop), info = self._serving, workflow.info()
            own_run = WorkflowExecution(workflow_id=info.workflow_id, run_id=info.run_id)

            def wake() -> None:
                if self._serving and not called_off.is_set():
                    self._wake(client, own_run)

            loop.call_soon_threadsafe(loop.call_later, seconds, wake, context=Context())
        return called_off.set

    def _would_help(self) -> bool:
        is_slow_now = sum(self._were_slow.copy()) > _RECENT_SIGNALS / 2
        return (self._server_paces and is_slow_now) or not self._paced_round_trip_seconds

    # On the worker's event loop.

    def _note_round_trip(
        self, seconds: float, sender: WorkflowExecution, receiver: WorkflowExecution
    ) -> None:
        is_slow = seconds > self._paced_round_trip_seconds
        self._were_slow.append(is_slow)
        if self._serving and is_slow and time.monotonic() >= self._examine_at:
            self._examine_at = math.inf
            self._start(self._examine(self._serving[0], sender, receiver))

    async def _examine(
        self, client: Client, sender: WorkflowExecution, receiver: WorkflowExecution
    ) -> None:
        """Find out why one signal was slow, and revise the view of the server."""
        paced = await was_paced(client, sender, receiver)
        self._were_paced.append(paced)
        count, total = sum(self._were_paced), len(self._were_paced)
        if self._server_paces:
            self._server_paces = count >= _SHARE_TO_STOP * total
        else:
            self._server_paces = count >= max(_SHARE_TO_START * total, _LEAST_TO_START)
        if self._server_paces:
            self._pause = _PAUSE_WHILE_PACED_SECONDS
        else:
            longer = min(max(self._pause * 2, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
            self._pause = 0.0 if paced else longer
        self._examine_at = time.monotonic() + self._pause

    def _wake(self, client: Client, receiver: WorkflowExecution) -> None:
        async def send() -> None:
            with suppress(RPCError):
                handle = client.get_workflow_handle(
                    receiver.workflow_id, run_id=receiver.run_id or None
                )
                await handle.signal(WAKE_SIGNAL, rpc_timeout=timedelta(seconds=1))

        self._start(send())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

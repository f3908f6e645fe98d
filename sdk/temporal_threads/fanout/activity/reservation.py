"""Asking a fan-out's workflow for room in its history, before returning a large result.

``workflow/reservations.py`` has the workflow's side of this exchange, and the reason for it.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.fanout.names import RESERVATION_QUERY, RESERVATION_SIGNAL
from temporal_threads.fanout.sizes import results_overflow
from temporal_threads.proto.fanout_pb2 import ResultReservation

_MAX_WAIT_SECONDS = 30.0


async def reserve_room(client: Client, size: int, began: float) -> None:
    """Reserve room for a result of ``size`` bytes, or raise ``LimitError`` if that is refused.

    ``began`` is the ``time.monotonic()`` at which the activity started. If no answer comes within
    half the time that the activity has left, or the worker shuts down, this returns as if the room
    was granted. Waiting until the activity timed out would make its items run again.
    """
    info = activity.info()
    timeouts = (info.start_to_close_timeout, info.schedule_to_close_timeout)
    limit = min(filter(None, timeouts), default=timedelta.max).total_seconds()
    max_wait = min((began + limit - time.monotonic()) / 2, _MAX_WAIT_SECONDS)
    granted = asyncio.ensure_future(_ask(client, info, size))
    shutdown = asyncio.ensure_future(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([granted, shutdown], timeout=max_wait, return_when="FIRST_COMPLETED")
        if granted.done() and not granted.result():
            raise results_overflow(info.activity_type)
    finally:
        granted.cancel()
        shutdown.cancel()


async def _ask(client: Client, info: activity.Info, size: int) -> bool:
    """Send the reservation, and give False only if the workflow refuses it."""
    assert info.workflow_id is not None
    handle = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    with suppress(RPCError, WorkflowQueryFailedError):
        envelope = RESERVATION_SIGNAL.of(ResultReservation(activity_id=info.activity_id, size=size))
        await handle.signal(envelope.name, args=envelope.args)
        # A workflow handles the signals that came before a query first, so this sees the outcome.
        return bool(await handle.query(RESERVATION_QUERY))
    return True

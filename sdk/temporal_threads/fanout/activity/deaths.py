"""Handing an item back to the fan-out's workflow, when its last attempt died with its worker.

The server would retry all the items of a dead worker in step. If one of them was the cause, the
others would die with it again until they had no attempts left. A workflow does not hear of an
attempt that the server retries, so the next attempt tells it, and does not run the item.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta

from temporalio import activity
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.service import RPCError

from temporal_threads.fanout import values
from temporal_threads.fanout.activity.batch import items_of
from temporal_threads.fanout.deaths import shows_death
from temporal_threads.fanout.names import VERSION
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult
from temporal_threads.runtime import wire

_PROCESS_BEGAN = time.monotonic()
_MAX_LOOKUP_SECONDS = 5.0


async def report_of_death(argument: object, client: Callable[[], Client]) -> RawValue | None:
    """Give the ``BatchResult`` that hands this activity's item back, or None if it should run."""
    info = activity.info()
    if info.attempt == 1:
        return None
    # Most retries follow a quick failure on a worker that lives, and need no call to the server.
    uptime = timedelta(seconds=time.monotonic() - _PROCESS_BEGAN)
    if info.started_time - info.scheduled_time < min(info.heartbeat_timeout or uptime, uptime):
        return None
    request = wire.decode(argument, BatchRequest)
    if not request.report_death:
        return None
    pending = await _look_up(client(), info, min(request.item_seconds / 4, _MAX_LOOKUP_SECONDS))
    if pending is None or not _last_attempt_died(pending, info, uptime):
        return None
    result = BatchResult(dead_attempt=info.attempt - 1, version=min(request.version, VERSION))
    if info.heartbeat_details:
        checkpoint = values.pack_all(activity.payload_converter(), info.heartbeat_details)
        if len(checkpoint) > request.outcome_bytes:
            # Only the server can give this item its checkpoint, so it has to run here.
            return None
        result.checkpoints = values.pack([checkpoint], items_of(request)[0])
    return wire.encode(result)


async def _look_up(client: Client, info: activity.Info, limit: float) -> PendingActivityInfo | None:
    """Give the server's record of this activity, or None if it has not answered in time."""
    assert info.workflow_id is not None
    handle = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    try:
        async with asyncio.timeout(limit):
            pending = (await handle.describe()).raw_description.pending_activities
    except (RPCError, TimeoutError):
        return None
    return next((each for each in pending if each.activity_id == info.activity_id), None)


def _last_attempt_died(
    pending: PendingActivityInfo, info: activity.Info, uptime: timedelta
) -> bool:
    if shows_death(pending.last_failure):
        return True
    # A short start-to-close timeout passes before the heartbeats are missed. It is taken for a
    # death if this process has started since that attempt did, as a restarted worker has.
    if not (pending.last_failure.HasField("timeout_failure_info") and info.start_to_close_timeout):
        return False
    ended = pending.last_attempt_complete_time.ToDatetime(info.started_time.tzinfo)
    return uptime < info.started_time - ended + info.start_to_close_timeout

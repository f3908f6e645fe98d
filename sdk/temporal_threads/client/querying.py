"""Querying a workflow that may be about to continue as new."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.common import RawValue

from temporal_threads.client import events
from temporal_threads.client.server_kind import is_time_skipping_server

_LULL_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 2.0


async def query_raw(
    client: Client, handle: WorkflowHandle[Any, Any], name: str, args: Sequence[object] = ()
) -> RawValue:
    """Query a workflow. On the time-skipping server, first wait for a lull in its tasks.

    If a query comes during the task that continues as new, that server loses the query and garbles
    the run.
    """
    if await is_time_skipping_server(client):
        with suppress(TimeoutError):
            await asyncio.wait_for(_wait_for_lull(handle), _LONGEST_WAIT_SECONDS)
    answer: RawValue = await handle.query(name, args=args, result_type=RawValue)
    return answer


async def _wait_for_lull(handle: WorkflowHandle[Any, Any]) -> None:
    earlier_length = 0
    while True:
        history = await handle.fetch_history()
        is_idle = events.is_closed(history) or not events.has_workflow_task(history)
        if is_idle and len(history.events) == earlier_length:
            return
        earlier_length = len(history.events)
        await asyncio.sleep(_LULL_SECONDS)

"""Querying a workflow that may be about to continue as new."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from temporalio.client import Client

from temporal_threads.client.server_kind import is_time_skipping_server

T = TypeVar("T")

_FIRST_WAIT_SECONDS = 0.5


async def until_answered(client: Client, query: Callable[[], Awaitable[T]]) -> T:
    """Await ``query()``, and on the time-skipping server repeat it until it has an answer.

    That server loses a query that comes during the workflow task which continues as new.
    """
    wait = _FIRST_WAIT_SECONDS if await is_time_skipping_server(client) else None
    while wait is not None:
        with suppress(TimeoutError):
            return await asyncio.wait_for(query(), wait)
        wait *= 2
    return await query()

"""Riding out a refusal of a process's credentials, which is how a server answers an expired token.

A workflow waits for as long as it takes to renew them. A script cannot, because somebody may be
waiting for the error that says that they are wrong.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from temporalio.service import RPCError

from temporal_threads.client.lookup import refuses_credentials

T = TypeVar("T")

RENEWAL_SECONDS = 2.0
"""How long a process that has nothing to lose waits for its credentials to be renewed."""
RETRY_SECONDS = 0.25


async def despite_refusals(call: Callable[[], Awaitable[T]], seconds: float = RENEWAL_SECONDS) -> T:
    """Make a call, and repeat it for ``seconds`` if the server refuses its credentials."""
    give_up_at = None
    while True:
        try:
            return await call()
        except RPCError as error:
            give_up_at = give_up_at or time.monotonic() + seconds
            if not refuses_credentials(error) or time.monotonic() >= give_up_at:
                raise
        await asyncio.sleep(RETRY_SECONDS)

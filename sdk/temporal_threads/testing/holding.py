"""A mutex that the test itself holds."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.delivery import status

if TYPE_CHECKING:
    from temporal_threads.locks.lease import Lease
    from temporal_threads.testing.harness import Harness

_POLL_SECONDS = 0.02


class HeldLock:
    """Made by ``Harness.hold``."""

    def __init__(self, harness: Harness, lock_id: str, lease: Lease) -> None:
        self.lease = lease
        self._harness = harness
        self._lock_id = lock_id

    async def waiters(self, at_least: int = 0) -> list[str]:
        """Wait until ``at_least`` requests queue. Gives their workflow IDs, the next first."""

        async def poll() -> list[str]:
            client = plain_client(self._harness.client)
            while not (state := await status(client, self._lock_id)) or (
                len(state.waiters) < at_least
            ):
                await asyncio.sleep(_POLL_SECONDS)
            return [ticket.workflow_id for ticket in state.waiters]

        return await self._harness.unless_task_fails(poll())

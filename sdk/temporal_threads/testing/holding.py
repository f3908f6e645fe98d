"""A mutex that the test itself holds."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from temporalio.client import Client

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.lease import Lease
from temporal_threads.locks.status.query import query_state

T = TypeVar("T")

_POLL_SECONDS = 0.02


class _HoldingHarness(Protocol):
    """The part of ``Harness`` that a held lock uses. That class imports this module."""

    client: Client

    async def unless_task_fails(self, awaitable: Awaitable[T]) -> T: ...


class HeldLock:
    """A mutex that the test holds, so that it can watch workflows queue for it.

    ``Harness.hold`` makes it, and releases ``lease`` at the end of its block.
    """

    def __init__(self, harness: _HoldingHarness, lock_id: str, lease: Lease) -> None:
        self.lease = lease
        """The test's lease on the mutex."""
        self._harness = harness
        self._lock_id = lock_id

    async def waiters(self, at_least: int = 0) -> list[str]:
        """Wait until ``at_least`` requests are queued, and return their workflow IDs in order.

        If the resource is a member of a pool, the pool's callers show as the pool's own ID.

        Raises:
            WorkflowTaskFailed: A workflow task of this test has failed.
        """

        async def poll() -> list[str]:
            client = plain_client(self._harness.client)
            while True:
                state = await query_state(client, self._lock_id)
                if state is not None and len(state.waiters) >= at_least:
                    return [ticket.workflow_id for ticket in state.waiters]
                await asyncio.sleep(_POLL_SECONDS)

        return await self._harness.unless_task_fails(poll())

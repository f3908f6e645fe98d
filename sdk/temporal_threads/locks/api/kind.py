"""What the mutex, the semaphore and the pool have in common."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine
from typing import Any

from temporalio import workflow
from temporalio.client import Client

from temporal_threads.locks.in_process import lease as process_lease
from temporal_threads.locks.in_workflow import lease as workflow_lease
from temporal_threads.locks.lease import Acquisition, Lease, timed_out
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration, seconds

ANSWER_SECONDS = 30.0
"""How long a caller that will not queue waits for a lock that nobody may be serving."""


def terms_of(unlock_timeout: Duration | None, grace: Duration) -> Request:
    terms = Request(grace_ms=math.ceil(seconds(grace, "grace") * 1000))
    if unlock_timeout is not None:
        terms.timeout_ms = math.ceil(
            seconds(unlock_timeout, "unlock_timeout", positive=True) * 1000
        )
    return terms


class LockKind:
    def __init__(self, namespace: str, *, client: Client | None = None) -> None:
        if client is not None and not isinstance(client, Client):
            raise TypeError(f"client must be a connected temporalio Client, not {client!r}")
        self.namespace = Address("mutex", namespace, "").namespace
        self._client = client

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.namespace!r})"

    def _wait(self, address: Address, terms: Request, wait_timeout: Duration | None) -> Acquisition:
        wait = None if wait_timeout is None else seconds(wait_timeout, "wait_timeout")
        terms.only_if_free = wait == 0
        owner = _current_task()

        async def acquire() -> Lease:
            lease = await self._acquire(address, terms, wait, owner)
            if lease is None:
                raise timed_out(address.resource)
            return lease

        return Acquisition(acquire)

    def _try(self, address: Address, terms: Request) -> Coroutine[Any, Any, Lease | None]:
        terms.only_if_free = True
        return self._acquire(address, terms, None, _current_task())

    async def _acquire(
        self, address: Address, terms: Request, wait: float | None, owner: asyncio.Task[Any] | None
    ) -> Lease | None:
        client = self._client_here()
        if terms.only_if_free:
            wait = ANSWER_SECONDS
        if client is None:
            return await workflow_lease.acquire(address, terms, wait)
        return await process_lease.acquire(client, address, terms, wait, owner)

    def _client_here(self) -> Client | None:
        """None in a workflow."""
        name = type(self).__name__
        if workflow.in_workflow() and self._client is not None:
            raise RuntimeError(f"workflow code cannot use a client: make the {name} without one")
        if not workflow.in_workflow() and self._client is None:
            raise RuntimeError(
                f"outside workflow code a {name} needs a client: pass client=, which in an "
                "activity is activity.client()"
            )
        return self._client


def _current_task() -> asyncio.Task[Any] | None:
    """Taken at the call: ``wait_for`` and ``gather`` would await it in a short-lived task."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None

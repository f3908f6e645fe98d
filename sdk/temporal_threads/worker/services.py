"""What runs beside a worker on its connection, and moves when the worker gets another."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads.client.lookup import plain_client
from temporal_threads.runtime.waker import Waker

logger = logging.getLogger(__name__)

# temporalio tells nobody when ``worker.client`` is set. Looking at it makes no call to the server.
_CHECK_SECONDS = 0.5

ServeLocks = Callable[[Client], AbstractAsyncContextManager[None]]


class WorkerServices:
    """Sends a worker's wake signals and hosts its locks, during an ``async with``.

    Both follow ``worker.client = new``, which is how a certificate is rotated. ``serve_locks`` is
    None for a worker that hosts no locks.
    """

    def __init__(self, worker: Worker, waker: Waker, serve_locks: ServeLocks | None) -> None:
        self._worker = worker
        self._waker = waker
        self._serve_locks = serve_locks
        self._waking, self._hosting = AsyncExitStack(), AsyncExitStack()
        self._stopping_hosts: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> None:
        client = self._worker.client
        try:
            await self._move_to(client)
        except BaseException:
            await self._stop()
            raise
        self._following = asyncio.create_task(self._follow(client))

    async def __aexit__(self, *exc_info: object) -> None:
        self._following.cancel()
        try:
            await asyncio.wait([self._following])
        finally:
            await self._stop()

    async def _stop(self) -> None:
        await self._waking.aclose()
        await asyncio.gather(self._hosting.aclose(), *self._stopping_hosts)

    async def _follow(self, client: Client) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._worker.client.service_client is not client.service_client:
                client = self._worker.client
                await self._move_to(client)

    async def _move_to(self, client: Client) -> None:
        await self._waking.aclose()
        await self._waking.enter_async_context(self._waker.serving(plain_client(client)))
        if self._serve_locks is None:
            return
        # The old host is left and not moved, as others who still use its connection may share it.
        # That takes long if the connection is dead, so the new host does not wait for it.
        stopping = asyncio.create_task(self._hosting.pop_all().aclose())
        self._stopping_hosts.add(stopping)
        stopping.add_done_callback(self._stopping_hosts.discard)
        try:
            await self._hosting.enter_async_context(self._serve_locks(client))
        except Exception:
            # If this were raised, the user's worker would never run, and its shutdown would hang.
            logger.exception("This process cannot serve the lock task queue")

"""The worker that serves the lock task queue beside a process's own workers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import ClassVar

from temporalio.client import Client
from temporalio.worker import Plugin, Worker

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.background import in_background
from temporal_threads.locks.server.activities import LockActivities
from temporal_threads.locks.server.lock_workflow import (
    LOCK_WORKFLOWS,
)
from temporal_threads.locks.server.proxy_workflow import ProxyWorkflow, stay_alive
from temporal_threads.locks.server.services import HostServices
from temporal_threads.runtime.settings import Settings

logger = logging.getLogger(__name__)

# This is how long a lock that was cached on a dead host waits before another host takes it.
_STICKY_TIMEOUT = timedelta(seconds=2)
_HAND_OFF_SECONDS = 1.0

HOSTED_WORKFLOWS = (*LOCK_WORKFLOWS, ProxyWorkflow)


class Host:
    """The worker that runs lock workflows and proxy workflows, on the background loop.

    A second worker for the same connection, namespace and task queue would not start, so all the
    users in a process share one through ``Host.shared``. It shuts down when the last user leaves.
    """

    _running: ClassVar[dict[tuple[int, str, str], Host]] = {}
    _stay_until: ClassVar[float] = 0.0
    """The monotonic time before which no host in this process shuts down."""

    def __init__(self, client: Client, task_queue: str, settings: Settings, plugin: Plugin) -> None:
        activities = LockActivities(settings)
        self._users = 0
        self._worker = Worker(
            plain_client(client),
            task_queue=task_queue,
            workflows=HOSTED_WORKFLOWS,
            activities=[activities.recover, activities.find_closed_holders, stay_alive],
            plugins=[plugin, HostServices(settings.tuning)],
            sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
            # A running local activity has to finish, or its workflow task is left to time out.
            graceful_shutdown_timeout=timedelta(seconds=2),
        )
        self._task = asyncio.create_task(self._worker.run())
        self._task.add_done_callback(self._log_failure)

    @classmethod
    @asynccontextmanager
    async def shared(
        cls, client: Client, task_queue: str, settings: Settings, plugin: Callable[[], Plugin]
    ) -> AsyncIterator[None]:
        """Serve ``task_queue`` for as long as anyone in this process is inside this block.

        ``plugin`` makes the worker's plugin, and is called only if a new worker is needed.
        """
        joined = in_background(cls._join(client, task_queue, settings, plugin))

        async def leave() -> None:
            await in_background((await joined)._leave())

        try:
            await asyncio.shield(joined)
            yield
        finally:
            await asyncio.shield(leave())

    @classmethod
    def stay_for_hand_off(cls) -> None:
        """Keep this process's hosts up for another second, while a lock passes to its next holder.

        A worker that is shutting down can take a workflow task and drop it, which would stall the
        lock for 10 s.
        """
        cls._stay_until = time.monotonic() + _HAND_OFF_SECONDS

    @classmethod
    async def _join(
        cls, client: Client, task_queue: str, settings: Settings, plugin: Callable[[], Plugin]
    ) -> Host:
        key = (id(client.service_client), client.namespace, task_queue)
        # A host with no users is shutting down, and has to be gone before another can start.
        while (host := cls._running.get(key)) and not host._users:
            await asyncio.wait([host._task])
        if host is None:
            host = cls._running[key] = cls(client, task_queue, settings, plugin())
            host._task.add_done_callback(lambda _: cls._running.pop(key))
        host._users += 1
        return host

    async def _leave(self) -> None:
        if self._users == 1:
            await asyncio.sleep(max(self._stay_until - time.monotonic(), 0))
        self._users -= 1
        if not self._users:
            await self._worker.shutdown()
            await asyncio.wait([self._task])

    def _log_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            logger.error(
                "This process no longer serves the lock task queue %r",
                self._worker.task_queue,
                exc_info=task.exception(),
            )

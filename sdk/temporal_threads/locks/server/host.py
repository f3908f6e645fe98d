"""The worker that serves the lock task queue beside a process's own workers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import ClassVar

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Plugin, Worker

from temporal_threads.client.lookup import describe, open_runs, plain_client
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.compat import os_threads
from temporal_threads.compat.shutdown import free_task_queue
from temporal_threads.locks.background import in_background
from temporal_threads.locks.server.activities import LockActivities
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.locks.server.proxy_workflow import ProxyWorkflow, stay_alive
from temporal_threads.runtime.settings import Settings

logger = logging.getLogger(__name__)

# This is how long a lock that was cached on a dead host waits before another host takes it.
_STICKY_TIMEOUT = timedelta(seconds=2)
_HAND_OFF_SECONDS = 1.0
_LINGER_POLL_SECONDS = 0.2
_MAX_RESTART_SECONDS = 30.0

HOSTED_WORKFLOWS = (*LOCK_WORKFLOWS, ProxyWorkflow)

_Plugins = Callable[[], list[Plugin]]


class Host:
    """The worker that runs lock workflows and proxy workflows, on the background loop.

    A second worker for the same connection, namespace and task queue would not start, so all the
    users in a process share one through ``Host.shared``. It shuts down when the last user leaves.
    Until then, a worker that fails is replaced.
    """

    _running: ClassVar[dict[tuple[int, str, str], Host]] = {}
    _stay_until: ClassVar[float] = 0.0
    """The monotonic time before which no host in this process shuts down."""

    def __init__(
        self, client: Client, task_queue: str, settings: Settings, plugins: _Plugins
    ) -> None:
        self._client = plain_client(client)
        self._task_queue = task_queue
        self._settings = settings
        self._plugins = plugins
        self._users = 0
        self._lingering: asyncio.Task[None] | None = None
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._executor = os_threads.executor("temporal-threads-lock-workflows")
        try:
            # A set-up that can never work is refused here, where the caller hears of it.
            worker = self._new_worker()
        except BaseException:
            self._executor.shutdown(wait=False)
            raise
        self._task = asyncio.create_task(self._serve(worker))

    @classmethod
    @asynccontextmanager
    async def shared(
        cls, client: Client, task_queue: str, settings: Settings, plugins: _Plugins
    ) -> AsyncIterator[None]:
        """Serve ``task_queue`` for as long as anyone in this process is inside this block.

        ``plugins`` makes the plugins for each new worker.
        """
        joined = in_background(cls._join(client, task_queue, settings, plugins))

        async def leave() -> None:
            await in_background((await joined)._leave())

        try:
            await asyncio.shield(joined)
            yield
        finally:
            await asyncio.shield(leave())

    @classmethod
    def any_is_running(cls) -> bool:
        return bool(cls._running)

    @classmethod
    def stay_for_hand_off(cls) -> None:
        """Keep this process's hosts up for another second, while a lock passes to its next holder.

        A worker that is shutting down can take a workflow task and drop it, which would stall the
        lock for 10 s.
        """
        cls._stay_until = time.monotonic() + _HAND_OFF_SECONDS

    @classmethod
    async def _join(
        cls, client: Client, task_queue: str, settings: Settings, plugins: _Plugins
    ) -> Host:
        key = (id(client.service_client), client.namespace, task_queue)
        # A host with no users is shutting down, and has to be gone before another can start.
        while (host := cls._running.get(key)) and not host._users:
            await asyncio.wait([host._task])
        if host is None:
            host = cls._running[key] = cls(client, task_queue, settings, plugins)
            host._task.add_done_callback(lambda _: cls._running.pop(key))
        host._users += 1
        return host

    async def _leave(self) -> None:
        if self._users == 1 and await self._is_irreplaceable() and self._users == 1:
            self._lingering = asyncio.create_task(self._linger())
        else:
            await self._drop_user()

    async def _is_irreplaceable(self) -> bool:
        """Say whether this host has open workflows on the time-skipping server.

        That server never moves a workflow away from the worker that has cached it, and skips no
        time while a workflow task waits. So without this host, its locks and the clock would stop.
        """
        if not await is_time_skipping_server(self._client):
            return False
        with suppress(RPCError):
            for workflow_id, run_id in await open_runs(self._client):
                run = await describe(self._client, workflow_id, run_id)
                if run is not None and run.task_queue == self._task_queue:
                    return True
        return False

    async def _linger(self) -> None:
        """Stand in for the last user, until those workflows have closed or the server has gone."""
        while await self._is_irreplaceable():
            await asyncio.sleep(_LINGER_POLL_SECONDS)
        await self._drop_user()

    async def _drop_user(self) -> None:
        if self._users == 1:
            await asyncio.sleep(max(self._stay_until - time.monotonic(), 0))
        self._users -= 1
        if not self._users:
            self._stopping.set_result(None)
            await asyncio.wait([self._task])

    def _new_worker(self) -> Worker:
        activities = LockActivities(self._settings)
        return Worker(
            self._client,
            task_queue=self._task_queue,
            workflows=HOSTED_WORKFLOWS,
            activities=[activities.recover, activities.find_closed_holders, stay_alive],
            plugins=self._plugins(),
            workflow_task_executor=self._executor,
            sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
            # A running local activity has to finish, or its workflow task is left to time out.
            graceful_shutdown_timeout=timedelta(seconds=2),
        )

    async def _serve(self, worker: Worker | None) -> None:
        """Run one worker after another, with a growing pause, until the last user has left."""
        first_pause = pause = self._settings.tuning.host_restart_seconds
        while worker is not None or not self._stopping.done():
            began = time.monotonic()
            try:
                await self._run(worker or self._new_worker())
            except Exception:
                if time.monotonic() - began > _MAX_RESTART_SECONDS:
                    pause = first_pause
                logger.exception(
                    "The worker for the lock task queue %r has failed%s",
                    self._task_queue,
                    "" if self._stopping.done() else f", and will be restarted in {pause:g} s",
                )
                await asyncio.wait([self._stopping], timeout=pause)
                pause = min(pause * 2, _MAX_RESTART_SECONDS)
            worker = None
        self._executor.shutdown(wait=False)

    async def _run(self, worker: Worker) -> None:
        """Run ``worker`` until the host stops. Raises ``RuntimeError`` if it ends otherwise."""
        running = asyncio.create_task(worker.run())
        await asyncio.wait([running, self._stopping], return_when=asyncio.FIRST_COMPLETED)
        # This is not awaited, as it never returns for a worker that has failed before it polled.
        shutdown = asyncio.create_task(worker.shutdown())
        await asyncio.wait([running])
        shutdown.cancel()
        error = None if running.cancelled() else running.exception()
        if error is not None or not self._stopping.done():
            free_task_queue(worker)
            raise RuntimeError("the worker has ended") from error

"""What a host's process does for the lock workflows that it runs, besides running them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from temporalio import workflow
from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import Interceptor, Worker, WorkerConfig, WorkflowInterceptorClassInput

from temporal_threads.locks.server.watcher import HolderWatcher
from temporal_threads.locks.status.query import recent_pollers
from temporal_threads.runtime.tuning import Tuning

_EXTERN_NAME = "temporal-threads.host-services"
_BUILD_ID = "temporal-threads.lock-host-2"
"""The server shows this among a queue's pollers. A host of the first release has another."""
# A worker renews each of its polls at least this often.
_POLL_SECONDS = 90
_FIRST_LOOK_SECONDS = 2.0


class HostServices(SimplePlugin, Interceptor):
    """A plugin for a host's worker. It watches holders, and knows what other hosts there are."""

    def __init__(self, tuning: Tuning, *, takes_over: bool) -> None:
        """With ``takes_over``, it begins by taking up the watches of any host that has crashed."""
        super().__init__("temporal-threads.lock-host")
        self.watcher = HolderWatcher(self._client, keep_seconds=2 * tuning.quiet_probe_seconds)
        self.older_host_polls = False
        """Whether a host of the first release serves the same task queue."""
        self._takes_over = takes_over
        self._worker: Worker | None = None

    @staticmethod
    def of_workflow() -> HostServices | None:
        """Give the services of the host that runs the calling workflow. A replayer has none."""
        find = workflow.extern_functions().get(_EXTERN_NAME)
        return cast(HostServices, find()) if find else None

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        input.unsafe_extern_functions[_EXTERN_NAME] = lambda: self

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config["build_id"] = _BUILD_ID
        config["interceptors"] = [*config.get("interceptors", ()), self]
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        self._worker = worker
        has_had_hosts = await self._look_at_hosts(worker.task_queue)
        chores = [self.watcher.run(), self._wait_out_older_hosts(worker.task_queue)]
        if has_had_hosts and self._takes_over:
            chores.append(self.watcher.take_over(worker.task_queue))
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            await next(worker)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.watcher.hand_over()

    def _client(self) -> Client:
        assert self._worker is not None
        return self._worker.client

    async def _look_at_hosts(self, task_queue: str) -> bool:
        """Update ``older_host_polls``, and say whether any host may have polled lately."""
        with suppress(RPCError, TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                pollers = await recent_pollers(self._client(), task_queue)
            latest = max((poller.last_access_time.seconds for poller in pollers), default=0)
            self.older_host_polls = any(
                poller.worker_version_capabilities.build_id not in (_BUILD_ID, "")
                and poller.last_access_time.seconds > latest - _POLL_SECONDS
                for poller in pollers
            )
            return bool(pollers)
        return True

    async def _wait_out_older_hosts(self, task_queue: str) -> None:
        while self.older_host_polls:
            await asyncio.sleep(_POLL_SECONDS)
            await self._look_at_hosts(task_queue)

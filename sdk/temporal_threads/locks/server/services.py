"""What a host's process does for the lock workflows that it runs, besides running them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import cast

from temporalio import workflow
from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Interceptor, Worker, WorkerConfig, WorkflowInterceptorClassInput

from temporal_threads.locks.server.peers import BRIEF_BUILD_ID, BUILD_ID, Peers
from temporal_threads.locks.server.watcher import HolderWatcher
from temporal_threads.locks.status.query import recent_pollers
from temporal_threads.runtime.tuning import Tuning

logger = logging.getLogger(__name__)

_EXTERN_NAME = "temporal-threads.host-services"
_LOOK_TIMEOUT_SECONDS = 10.0
_RETRY_SECONDS = 2.0


class HostServices(SimplePlugin, Interceptor):
    """A plugin for a host's worker. It watches holders, and knows what other hosts there are."""

    def __init__(self, tuning: Tuning, *, takes_over: bool) -> None:
        """With ``takes_over``, it takes up the watches of any host that has died."""
        super().__init__("temporal-threads.lock-host")
        self.watcher = HolderWatcher(self._client, keep_seconds=2 * tuning.quiet_probe_seconds)
        self._peers: Peers | None = None
        self._look_seconds = tuning.host_look_seconds
        self._has_warned = False
        self._takes_over = takes_over
        self._worker: Worker | None = None

    @property
    def older_host_polls(self) -> bool:
        """Whether a host of the first release serves the same task queue, or may."""
        return self._peers is None or self._peers.has_older

    @staticmethod
    def of_workflow() -> HostServices | None:
        """Give the services of the host that runs the calling workflow. A replayer has none."""
        find = workflow.extern_functions().get(_EXTERN_NAME)
        return cast(HostServices, find()) if find else None

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        input.unsafe_extern_functions[_EXTERN_NAME] = lambda: self

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config["build_id"] = BUILD_ID if self._takes_over else BRIEF_BUILD_ID
        config["interceptors"] = [*config.get("interceptors", ()), self]
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        self._worker = worker
        await self._look_at_peers(worker.task_queue)
        chores = [self.watcher.run(), self._follow_peers(worker.task_queue)]
        if self._takes_over:
            chores.append(self._take_over_at_start(worker.task_queue))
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

    async def _take_over_at_start(self, task_queue: str) -> None:
        """This host may be the replacement of one that has just died, and still counts as live."""
        if self._peers is not None and not self._peers.live:
            # Nobody has just died, though the server forgets its pollers when it restarts.
            await asyncio.sleep(self._look_seconds)
        await self.watcher.take_over(task_queue)

    async def _follow_peers(self, task_queue: str) -> None:
        async with asyncio.TaskGroup() as tasks:
            taking_over: asyncio.Task[None] | None = None
            while True:
                before = self._peers
                await asyncio.sleep(self._look_seconds if before else _RETRY_SECONDS)
                await self._look_at_peers(task_queue)
                now = self._peers
                is_leader = self._takes_over and now and now.leader == self._client().identity
                if is_leader and before and now and before.live - now.live:
                    if taking_over is not None:
                        taking_over.cancel()
                    taking_over = tasks.create_task(self.watcher.take_over(task_queue, now.live))

    async def _look_at_peers(self, task_queue: str) -> None:
        """Update what is known of the other hosts. If the server will not tell, that stands."""
        try:
            async with asyncio.timeout(_LOOK_TIMEOUT_SECONDS):
                self._peers = Peers.of(await recent_pollers(self._client(), task_queue))
        except (RPCError, TimeoutError) as error:
            if getattr(error, "status", None) == RPCStatusCode.UNIMPLEMENTED:
                # This is the time-skipping server, which serves one test.
                self._peers = Peers()
            elif self._peers is None and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Cannot describe the task queue %r. Until that works, its locks allow for "
                    "hosts of the first release, which makes waiting costly: %r",
                    task_queue,
                    error,
                )

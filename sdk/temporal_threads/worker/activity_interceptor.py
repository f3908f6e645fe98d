"""The one activity interceptor. It acts on the headers that the workflow interceptor has added."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from temporalio.client import Client
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    WorkerConfig,
)

from temporal_threads import compat
from temporal_threads.fanout.activity.heartbeat import AutoHeartbeat
from temporal_threads.fanout.activity.pacing import WorkerPacing
from temporal_threads.fanout.activity.roles import run_in_role
from temporal_threads.locks.in_activity.running import note_running_activity
from temporal_threads.locks.in_activity.supervisor import run_under_leases
from temporal_threads.threads.current import with_current_thread


class ActivityInbound(ActivityInboundInterceptor):
    """Runs an activity as a call of its thread, under its leases, and in its fan-out's role."""

    def __init__(
        self,
        next: ActivityInboundInterceptor,
        client: Callable[[], Client],
        config: Callable[[], WorkerConfig],
        pacing: WorkerPacing,
    ) -> None:
        """``client`` gives the worker's connection, without the user's converter."""
        super().__init__(next)
        self._client = client
        self._config = config
        self._pacing = pacing

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeat = AutoHeartbeat(outbound)
        super().init(self._heartbeat)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        note_running_activity(input.headers)
        return await run_under_leases(input, self._execute_in_role, self._client, self._cancel)

    def _cancel(self) -> None:
        compat.cancel_activity(self)

    async def _execute_in_role(self, input: ExecuteActivityInput) -> Any:
        input, execute = with_current_thread(input), self.next.execute_activity
        return await run_in_role(
            input, execute, self._heartbeat, self._client, self._config, self._pacing, self._cancel
        )

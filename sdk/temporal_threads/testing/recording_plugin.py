"""The plugin of a test's client, which records what every worker on that client does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    Worker,
    WorkerConfig,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.client.replay import replayer_options
from temporal_threads.compat import task_logs
from temporal_threads.locks.delivery.messages import DELIVER_ACTIVITY
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire
from temporal_threads.runtime.settings import Limits
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.testing.run_registry import RunRegistry, WorkerRecord
from temporal_threads.worker.plugin import ThreadsPlugin


class RecordingPlugin(ThreadsPlugin):
    """A ``ThreadsPlugin`` that adds its workers, and their runs and locks, to a registry.

    The worker that hosts the locks gets a copy with ``for_host`` set. That worker's runs are
    recorded but the worker is not, because any replayer with the plugin can replay a lock.
    """

    def __init__(
        self,
        registry: RunRegistry,
        *,
        lock_task_queue: str,
        limits: Limits | None = None,
        tuning: Tuning | None = None,
        for_host: bool = False,
    ) -> None:
        super().__init__(
            lock_task_queue=lock_task_queue, host_locks=not for_host, limits=limits, tuning=tuning
        )
        self._registry = registry
        self._for_host = for_host

    def _host_plugin(self) -> ThreadsPlugin:
        return RecordingPlugin(
            self._registry, lock_task_queue=self.lock_task_queue, tuning=self.tuning, for_host=True
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        interceptors = config.get("interceptors", ())
        if not any(isinstance(each, _RecordingInterceptor) for each in interceptors):
            worker = None
            if not self._for_host:
                options = replayer_options(config["client"], config)
                worker = self._registry.add_worker(config["task_queue"], options)
            config["interceptors"] = [_RecordingInterceptor(self._registry, worker), *interceptors]
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        with task_logs.owned_by(self._registry):
            await super().run_worker(worker, next)


class _RecordingInterceptor(Interceptor):
    """Records each run that one worker loads, and each lock that its workflows send messages to."""

    def __init__(self, registry: RunRegistry, worker: WorkerRecord | None) -> None:
        self._registry = registry
        self._worker = worker

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        registry, worker = self._registry, self._worker

        class RunRecordingInbound(WorkflowInboundInterceptor):
            """Records the run whenever the worker creates an instance of the workflow."""

            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                info = outbound.info()
                registry.add_run((info.workflow_id, info.run_id), worker)
                super().init(outbound)

        return RunRecordingInbound

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _LockRecordingInbound(next, self._registry)


class _LockRecordingInbound(ActivityInboundInterceptor):
    """Records the ID of each lock to which the library's local activity delivers a message."""

    def __init__(self, next: ActivityInboundInterceptor, registry: RunRegistry) -> None:
        super().__init__(next)
        self._registry = registry

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if compat.activity_definition(input.fn)[0] == DELIVER_ACTIVITY:
            for delivery in wire.decode(input.args[0], Deliveries).deliveries:
                self._registry.add_lock(delivery.lock_id)
        return await super().execute_activity(input)

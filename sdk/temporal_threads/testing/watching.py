"""The plugin of a test's client, which tells the ledger what every worker on that client does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from temporalio.client import Client
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    Plugin,
    Worker,
    WorkerConfig,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.compat import task_logs
from temporal_threads.locks.delivery import DELIVER_ACTIVITY
from temporal_threads.proto.locks_pb2 import Deliveries
from temporal_threads.runtime import wire
from temporal_threads.testing.ledger import Ledger, Setup
from temporal_threads.worker.plugin import ThreadsPlugin

_SHARED_WITH_REPLAYER = (
    "workflows",
    "workflow_runner",
    "unsandboxed_workflow_runner",
    "workflow_failure_exception_types",
    "debug_mode",
)


class WatchingPlugin(ThreadsPlugin):
    def __init__(self, ledger: Ledger, *, for_host: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._ledger = ledger
        self._for_host = for_host

    def _host_plugin(self) -> ThreadsPlugin:
        return WatchingPlugin(
            self._ledger,
            for_host=True,
            lock_task_queue=self.lock_task_queue,
            host_locks=False,
            tuning=self.tuning,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        interceptors = config.get("interceptors", ())
        if not any(isinstance(each, _Recorder) for each in interceptors):
            setup = None
            if not self._for_host:
                setup = Setup(config["task_queue"], replayer_options(config["client"], config))
                self._ledger.setups.append(setup)
                self._ledger.task_queues[setup.task_queue] = None
            config["interceptors"] = [_Recorder(self._ledger, setup), *interceptors]
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        with task_logs.owned_by(self._ledger):
            await super().run_worker(worker, next)


def replayer_options(client: Client, worker: Mapping[str, Any]) -> dict[str, Any]:
    """The options as they were before any plugin changed them, since the replayer has those too."""
    config = client.config()
    plugins = [*config["plugins"], *worker.get("plugins", ())]
    interceptors = [*config["interceptors"], *worker.get("interceptors", ())]
    return {
        **{name: worker[name] for name in _SHARED_WITH_REPLAYER if name in worker},
        "namespace": config["namespace"],
        "data_converter": config["data_converter"],
        "header_codec_behavior": config["header_codec_behavior"],
        "plugins": [each for each in plugins if isinstance(each, Plugin)],
        "interceptors": [each for each in interceptors if isinstance(each, Interceptor)],
    }


class _Recorder(Interceptor):
    def __init__(self, ledger: Ledger, setup: Setup | None) -> None:
        self._ledger = ledger
        self._setup = setup

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        ledger, setup = self._ledger, self._setup

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                info = outbound.info()
                ledger.add((info.workflow_id, info.run_id), setup)
                super().init(outbound)

        return Inbound

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Deliveries(next, self._ledger)


class _Deliveries(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, ledger: Ledger) -> None:
        super().__init__(next)
        self._ledger = ledger

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if compat.activity_definition(input.fn)[0] == DELIVER_ACTIVITY:
            for delivery in wire.decode(input.args[0], Deliveries).deliveries:
                self._ledger.lock_ids[delivery.lock_id] = None
        return await super().execute_activity(input)

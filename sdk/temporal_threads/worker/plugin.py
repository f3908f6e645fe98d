"""The one thing to add to a client or a replayer."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from temporalio.client import Client, ClientConfig, WorkflowHistory
from temporalio.common import VersioningBehavior
from temporalio.converter import DataConverter
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    Plugin,
    Replayer,
    ReplayerConfig,
    Worker,
    WorkerConfig,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowReplayResult,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from temporal_threads import compat
from temporal_threads.channels.carry.pages import PageWorkflow, VersionedPageWorkflow
from temporal_threads.client.lookup import plain_client
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.compat import plugin_order
from temporal_threads.fanout.activity.pacing import WorkerPacing
from temporal_threads.fanout.workflow.coordinator import fan_out, pinned_fan_out
from temporal_threads.locks.delivery.activity import DeliveryActivity
from temporal_threads.locks.in_process.hosting import register_plugin_class
from temporal_threads.locks.protocol import DEFAULT_TASK_QUEUE
from temporal_threads.locks.protocol.codec import needs_bypass, with_bypass
from temporal_threads.locks.server.deadlocks import DeadlockSearcher
from temporal_threads.locks.server.host import HOSTED_WORKFLOWS, Host
from temporal_threads.locks.server.services import HostServices
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.settings import Limits, Settings
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.worker.activity_interceptor import ActivityInbound
from temporal_threads.worker.quiet_stop import QuietStop
from temporal_threads.worker.services import WorkerServices
from temporal_threads.worker.workflow_interceptor import WorkflowInbound

_REPLAYED_WORKFLOWS = (*HOSTED_WORKFLOWS, fan_out.workflow, PageWorkflow)
_Replaying = AbstractAsyncContextManager[AsyncIterator[WorkflowReplayResult]]


class ThreadsPlugin(SimplePlugin):
    """The plugin that lets a worker or a replayer run workflows that use the library.

    Pass it as ``plugins=[ThreadsPlugin()]`` to ``Client.connect``, whose workers inherit it, and
    to each ``Replayer``. Workers that run only activities need it too. It changes nothing in a
    workflow that never calls the library.

    It works with the rest of a worker's set-up as follows.

    - **Other plugins** may come in any order.
    - **Interceptors** see each of your calls once. They also see the library's own activities,
      child workflows and signals, and see a fan-out's batch as one activity. A client's
      interceptors do not see calls to locks. A signal that is held over continue-as-new is seen
      in the run that handles it.
    - **A payload codec** must pass through a payload that it did not encode, as in plain
      temporalio. The server writes one when an activity is cancelled before it starts, which
      happens whenever a fan-out ends early. With a codec or external storage, a worker raises
      ``ValueError`` unless the plugin is on its client.
    - **Headers** work under every ``HeaderCodecBehavior``. The library's own bypass your codec,
      so a worker without the plugin that decodes headers needs a codec that passes unknown
      encodings through.
    - **External storage** works with any threshold. Lock messages and the library's headers are
      never offloaded.
    - **Versioned workers** need a ``versioning_behavior`` on each ``@thread``, unless the worker
      has a default. Locks are served by an unversioned worker.
    - **The workflow cache** should stay on in production. Without it, temporalio can stall a
      workflow task that has a local activity until the task times out, and asking for a lock uses
      a local activity.
    - **Certificate rotation** by ``worker.client = new`` works if the new client has the plugin
      too. The lock host moves to it within a second, and running activities use it for their next
      call to a lock. A lock that you made with ``client=`` keeps that client, unless it was
      ``activity.client()``.
    - **gevent, uvloop and trio-asyncio** work, because locks are served on a real thread with a
      standard event loop. Under gevent, temporalio still needs executors with real threads.

    **Stopping.** A worker stops by cancelling its polls, and a workflow task that is on its way
    to one of them is lost for 10 s. That could stall every waiter of a contended lock. So a
    worker first waits for a lull if its locks, or its workflows that use the library, have had
    eight signals in the last four seconds. This adds 0.35 to 1.1 s to its shutdown. A worker that
    is killed cannot do this.

    **Restarting.** A lock host that fails logs ``The worker for the lock task queue ... has
    failed``, and restarts after 1 s. The pause doubles with each failure in a row, up to 30 s.

    Args:
        lock_task_queue: The task queue on which lock workflows run, by default
            ``"temporal-threads-locks"``. Everyone who shares a lock needs the same one. While
            ``host_locks`` is on, your own workflows need another queue.
        host_locks: Whether a process also serves ``lock_task_queue`` while it runs a worker that
            has workflows. If not, something else must: ``temporal-threads worker``, or
            ``serve_locks``.
        limits: The server's limits, if they differ from Temporal's defaults.
        tuning: For the library's own tests. Leave it out.

    Raises:
        ValueError: ``lock_task_queue`` is empty, or is not a string.
    """

    def __init__(
        self,
        *,
        lock_task_queue: str = DEFAULT_TASK_QUEUE,
        host_locks: bool = True,
        limits: Limits | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        if not isinstance(lock_task_queue, str) or not lock_task_queue:
            raise ValueError(
                f"lock_task_queue must be a task queue's name, not {lock_task_queue!r}"
            )
        super().__init__("temporal-threads")
        self.lock_task_queue = lock_task_queue
        """The task queue on which lock workflows run."""
        self.host_locks = host_locks
        """Whether a worker that has workflows also serves the lock task queue."""
        self.limits = limits or Limits()
        """The server's limits, which the library stays under."""
        self.tuning = tuning or Tuning()

    def serve_locks(
        self, client: Client, *, briefly: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Serve the lock task queue during an ``async with`` block, with no worker of your own.

        Args:
            client: A client of the Temporal namespace whose locks to serve.
            briefly: Pass True if the block is short, as in a script. The host then does not look
                for locks that a crashed host was watching, which costs a signal for each
                contended lock.
        """

        def plugins() -> list[Plugin]:
            return [self._host_plugin(), HostServices(self.tuning, takes_over=not briefly)]

        return Host.shared(
            client, self.lock_task_queue, Settings(self.limits, self.tuning), plugins
        )

    def _host_plugin(self) -> ThreadsPlugin:
        return ThreadsPlugin(
            lock_task_queue=self.lock_task_queue,
            host_locks=False,
            limits=self.limits,
            tuning=self.tuning,
        )

    # Only the interceptor takes its place among other plugins' in the order given. Everything else
    # is decided from the finished configuration, so that it is the same in any order.

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        plugin_order.after_client_plugins(_finish_client)
        return config

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        compat.check_temporalio()
        if not _installed(config.get("interceptors", ())):
            interceptor = self._interceptor()
            _install(config, interceptor)
            plugin_order.after_worker_plugins(partial(self._finish_worker, interceptor))
        return config

    def _finish_worker(self, interceptor: _WorkerInterceptor, config: WorkerConfig) -> None:
        client, workflows = config["client"], config.get("workflows", ())
        if needs_bypass(client.data_converter):
            raise ValueError(
                "with a payload codec or external storage, ThreadsPlugin has to be on the client: "
                "pass plugins=[ThreadsPlugin()] to Client.connect(), and not to Worker()"
            )
        if workflows and self.host_locks and config["task_queue"] == self.lock_task_queue:
            raise ValueError(
                f"task queue {self.lock_task_queue!r} is for locks: give this worker another"
            )
        _install(config, interceptor)
        if workflows and config["task_queue"] != self.lock_task_queue:
            workflows = config["workflows"] = _adding(workflows, _child_workflows(config))
        activities = config.get("activities", ())
        types = [compat.workflow_type(cls) for cls in workflows]
        names = [compat.activity_definition(fn)[0] for fn in activities]
        settings = interceptor.settings
        settings.workflow_types = None if None in types else frozenset(filter(None, types))
        settings.activity_types = frozenset(filter(None, names))
        settings.transforms_payloads = _transforms_payloads(client.data_converter)
        if workflows:
            # The library's activity is local. A worker that has no other must not start to poll
            # for activities, or it would take those meant for other workers on this task queue.
            config["no_remote_activities"] = config.get("no_remote_activities") or not activities
            delivery = DeliveryActivity(self.lock_task_queue, self.tuning)
            config["activities"] = [*activities, delivery.deliver_all]

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        _install(config, self._interceptor())
        # This lets a replayer with no workflows of its own be made, to replay locks.
        config["workflows"] = _adding(config.get("workflows", ()), _REPLAYED_WORKFLOWS)
        return config

    def run_replayer(  # type: ignore[override]
        self,
        replayer: Replayer,
        histories: AsyncIterator[WorkflowHistory],
        next: Callable[[Replayer, AsyncIterator[WorkflowHistory]], _Replaying],
    ) -> _Replaying:
        config = plugin_order.replayer_config(replayer)
        settings = _install(config, self._interceptor()).settings
        config["workflows"] = _adding(config["workflows"], _REPLAYED_WORKFLOWS)
        converter = with_bypass(config.get("data_converter", DataConverter.default))
        config["data_converter"] = converter
        settings.transforms_payloads = _transforms_payloads(converter)
        return next(replayer, histories)

    def _interceptor(self) -> _WorkerInterceptor:
        return _WorkerInterceptor(self, Settings(self.limits, self.tuning))

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        config = worker.config(active_config=True)
        interceptor = _installed(config["interceptors"])
        if interceptor is None or interceptor.worker is not None:
            return await next(worker)
        interceptor.worker = worker
        QuietStop(worker, interceptor.settings.traffic).install()
        serve_locks = self.serve_locks if self.host_locks and config["workflows"] else None
        searcher = interceptor.start_searcher()
        try:
            if config["workflows"]:
                interceptor.settings.skips_time = await is_time_skipping_server(worker.client)
            async with WorkerServices(worker, interceptor.settings.waker, serve_locks):
                await next(worker)
        finally:
            for run in list(interceptor.used_runs):
                run.unwind()
            await searcher.hand_over(wake=not interceptor.settings.skips_time)


register_plugin_class(ThreadsPlugin)


class _WorkerInterceptor(Interceptor):
    """Makes the workflow and activity interceptors of one worker, and holds what they share."""

    def __init__(self, plugin: ThreadsPlugin, settings: Settings) -> None:
        self._plugin = plugin
        self._pacing = WorkerPacing(self._client_with_plugin, self.config)
        self.settings = settings
        self.worker: Worker | None = None
        """Set when the worker starts to run."""
        self.used_runs: WeakSet[Run] = WeakSet()
        """The cached runs that have used the library."""
        self._inbound = WorkflowInbound.for_worker(settings, self.used_runs)

    def start_searcher(self) -> DeadlockSearcher:
        """Have this worker's runs search for deadlocks."""
        self._inbound.searcher = searcher = DeadlockSearcher(self.client, self.settings.tuning)
        return searcher

    def client(self) -> Client:
        assert self.worker is not None
        return plain_client(self.worker.client)

    def _client_with_plugin(self) -> Client:
        """Give a plain client that takes locks as the plugin says, be that only on the worker."""
        plain = self.client()
        return Client(plain.service_client, namespace=plain.namespace, plugins=[self._plugin])

    def config(self) -> WorkerConfig:
        assert self.worker is not None
        return self.worker.config(active_config=True)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return self._inbound

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return ActivityInbound(next, self.client, self.config, self._pacing)


def _finish_client(config: ClientConfig) -> None:
    config["data_converter"] = with_bypass(config["data_converter"])


def _install(
    config: WorkerConfig | ReplayerConfig, interceptor: _WorkerInterceptor
) -> _WorkerInterceptor:
    """Pass the library through the sandbox, and add ``interceptor`` unless one of ours is there.

    This is done at our turn, because a later plugin may hide the sandbox in a runner of its own.
    It is done again at the end, because a later plugin may replace the runner or the interceptors.
    """
    config["workflow_runner"] = _pass_through(config["workflow_runner"])
    if installed := _installed(config.get("interceptors", ())):
        return installed
    config["interceptors"] = [*config.get("interceptors", ()), interceptor]
    return interceptor


def _installed(interceptors: Sequence[Interceptor]) -> _WorkerInterceptor | None:
    """Give our interceptor, if the plugin was on the client as well and has added it already."""
    return next((each for each in interceptors if isinstance(each, _WorkerInterceptor)), None)


def _transforms_payloads(converter: DataConverter) -> bool:
    return converter.payload_codec is not None or converter.external_storage is not None


def _pass_through(runner: WorkflowRunner) -> WorkflowRunner:
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules("temporal_threads")
    )


def _adding(workflows: Sequence[type], ours: Sequence[type]) -> list[type]:
    """Registering a type twice is an error."""
    taken = {compat.workflow_type(cls) for cls in workflows}
    return [*workflows, *(cls for cls in ours if compat.workflow_type(cls) not in taken)]


def _child_workflows(config: WorkerConfig) -> list[type]:
    """Give the library's workflows that run on the user's task queue.

    A versioned worker needs a behaviour for each workflow, and any other must have none.
    """
    deployment = config.get("deployment_config")
    needs_one = (
        deployment is not None
        and deployment.use_worker_versioning
        and deployment.default_versioning_behavior == VersioningBehavior.UNSPECIFIED
    )
    if needs_one:
        return [pinned_fan_out.workflow, VersionedPageWorkflow]
    return [fan_out.workflow, PageWorkflow]

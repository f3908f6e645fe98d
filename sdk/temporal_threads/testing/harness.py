"""One test's share of a server: its task queues, its workers, and the histories that it made."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from temporalio import workflow
from temporalio.client import Client, WorkflowHandle, WorkflowHistory
from temporalio.service import RPCError
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    Worker,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from temporal_threads.plugin import ThreadsPlugin
from temporal_threads.runtime.settings import Limits

_WORKER_LOG = logging.getLogger("temporalio.worker._workflow_instance")
_REPLAYER_OPTIONS = ("workflow_runner", "workflow_failure_exception_types")


class WorkflowTaskFailed(AssertionError):
    """Workflow code raised a bug, which Temporal would retry for ever. It is the ``__cause__``."""


class Harness:
    """Made by ``Harness.connect``, or by the ``temporal`` fixture."""

    def __init__(self, client: Client, plugin: ThreadsPlugin, task_queue: str) -> None:
        self.client = client
        self.plugin = plugin
        self.task_queue = task_queue
        """Unique to this test."""
        self.allow_task_failures = False
        """Whether ``result`` goes on waiting after a workflow task has failed."""
        self.task_failures: list[BaseException] = []
        self._task_failed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._workflows: dict[type, None] = {}
        self._task_queues = {task_queue: None, plugin.lock_task_queue: None}
        self._replayer_options: dict[str, Any] = {}
        self._runs: dict[str, str] = {}

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, address: str, *, limits: Limits | None = None, **client_options: Any
    ) -> AsyncIterator[Self]:
        """Connect with the plugin. A block that ends well has every history replayed.

        Whatever still runs at the end is terminated.
        """
        task_queue = f"test-{uuid.uuid4().hex[:12]}"
        plugin = ThreadsPlugin(lock_task_queue=f"{task_queue}-locks", limits=limits)
        plugins = [plugin, *client_options.pop("plugins", ())]
        client = await Client.connect(address, plugins=plugins, **client_options)
        harness = cls(client, plugin, task_queue)
        _WORKER_LOG.addFilter(harness._note_task_failure)
        try:
            yield harness
            await harness.replay()
        finally:
            _WORKER_LOG.removeFilter(harness._note_task_failure)
            for workflow_id, run_id in await harness._all_runs():
                with suppress(RPCError):
                    await client.get_workflow_handle(workflow_id, run_id=run_id).terminate()

    def worker(
        self,
        workflows: Sequence[type] = (),
        activities: Sequence[Callable[..., Any]] = (),
        **options: Any,
    ) -> Worker:
        """A ``Worker`` on this test's task queue, to use with ``async with``."""
        self.know(*workflows)
        self._task_queues[options.setdefault("task_queue", self.task_queue)] = None
        self._replayer_options.update({k: options[k] for k in _REPLAYER_OPTIONS if k in options})
        options["interceptors"] = [_Recorder(self._runs), *options.get("interceptors", ())]
        return Worker(self.client, workflows=workflows, activities=activities, **options)

    def know(self, *workflows: type) -> None:
        """Name workflows that workers made elsewhere run, so that their histories can replay."""
        self._workflows.update(dict.fromkeys(workflows))

    async def start(self, run: Any, *args: Any, **options: Any) -> WorkflowHandle[Any, Any]:
        """``client.start_workflow`` with a new ID, on this test's task queue."""
        options.setdefault("id", f"{self.task_queue}-{uuid.uuid4().hex[:8]}")
        options.setdefault("task_queue", self.task_queue)
        handle: WorkflowHandle[Any, Any] = await self.client.start_workflow(
            run, args=args, **options
        )
        return handle

    async def result(self, handle: WorkflowHandle[Any, Any]) -> Any:
        """``handle.result()``, which raises ``WorkflowTaskFailed`` where that would hang."""
        return await self.unless_task_fails(handle.result())

    async def run(self, run: Any, *args: Any, **options: Any) -> Any:
        return await self.result(await self.start(run, *args, **options))

    async def unless_task_fails(self, awaitable: Any) -> Any:
        """Await anything, but raise ``WorkflowTaskFailed`` if a task of this test fails first."""
        if self.allow_task_failures:
            return await awaitable
        waiting = asyncio.ensure_future(awaitable)
        failed = asyncio.ensure_future(self._task_failed.wait())
        try:
            await asyncio.wait([waiting, failed], return_when=asyncio.FIRST_COMPLETED)
            if self.task_failures:
                raise WorkflowTaskFailed(repr(self.task_failures[0])) from self.task_failures[0]
            return waiting.result()
        finally:
            waiting.cancel()
            failed.cancel()

    async def task_failure(self) -> BaseException:
        """Wait for a workflow task to fail, and give its exception."""
        await self._task_failed.wait()
        return self.task_failures[0]

    async def histories(self) -> list[WorkflowHistory]:
        """Of every run on this test's task queues so far, the locks' included."""
        return [
            await self.client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
            for workflow_id, run_id in await self._all_runs()
        ]

    async def replay(self) -> None:
        """Raise if any history does not replay. One whose last task failed is left out."""
        histories = [history for history in await self.histories() if not _stuck(history)]
        if not histories:
            return

        async def each() -> AsyncIterator[WorkflowHistory]:
            for history in histories:
                yield history

        await Replayer(
            workflows=list(self._workflows),
            plugins=[self.plugin],
            data_converter=self.client.data_converter,
            namespace=self.client.namespace,
            **self._replayer_options,
        ).replay_workflows(each())

    async def _all_runs(self) -> list[tuple[str, str]]:
        # The server's list lags a little, and the workers' own record misses other processes.
        queues = ", ".join(f"'{queue}'" for queue in self._task_queues)
        listing = self.client.list_workflows(f"TaskQueue IN ({queues})")
        runs = self._runs | {run.run_id: run.id async for run in listing}
        return [(workflow_id, run_id) for run_id, workflow_id in runs.items()]

    def _note_task_failure(self, record: logging.LogRecord) -> bool:
        ours = getattr(record, "temporal_workflow", {}).get("task_queue") in self._task_queues
        if ours and record.exc_info and record.exc_info[1] and "Failed activation" in record.msg:
            self.task_failures.append(record.exc_info[1])
            self._loop.call_soon_threadsafe(self._task_failed.set)
        return True


def _stuck(history: WorkflowHistory) -> bool:
    """Whether the code has yet to get through the events at the end of ``history``."""
    for event in reversed(history.events):
        if event.HasField("workflow_task_completed_event_attributes"):
            return False
        if event.workflow_task_failed_event_attributes.HasField("failure"):
            return True
    return True


class _Recorder(Interceptor):
    def __init__(self, runs: dict[str, str]) -> None:
        self._runs = runs

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        runs = self._runs

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                runs[workflow.info().run_id] = workflow.info().workflow_id
                return await super().execute_workflow(input)

        return Inbound

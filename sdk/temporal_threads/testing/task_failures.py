"""Noticing that one of a test's workflow tasks has failed, so that the test does not hang."""

import asyncio
from contextlib import AbstractContextManager, suppress

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.workflow import NondeterminismError

from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.compat import error_texts, task_logs
from temporal_threads.testing.run_registry import RunRegistry

_SERVER_CHECK_SECONDS = 1.0
# A busy machine may trip the deadlock detector now and then. Blocking code trips it every time.
_DEADLOCKS_TOLERATED = 2
_NONDETERMINISM = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR
_RAISED = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE


class WorkflowTaskFailed(AssertionError):
    """A workflow task failed, and Temporal would retry it for ever.

    The exception that failed the task is the ``__cause__``. It may be a bug in workflow code,
    nondeterminism, or a workflow type that the worker lacks.
    """


class TaskFailureMonitor:
    """Collects the exceptions that fail a test's workflow tasks.

    Most come from the workers' logs, on any thread. The server is asked about the rest while
    somebody waits in ``first``, which may be called on any event loop.
    """

    def __init__(self, client: Client, registry: RunRegistry) -> None:
        self.failures: list[BaseException] = []
        self._client = client
        self._registry = registry
        self._waiters: set[asyncio.Future[None]] = set()
        self._deadlocks = 0

    def listening(self) -> AbstractContextManager[None]:
        """Collect the failures that the test's workers log during the block."""
        registry = self._registry
        return task_logs.listening(
            registry, lambda run: registry.has_task_queue(run.task_queue), self._add
        )

    async def first(self) -> BaseException:
        """Wait until a task has failed, and return the first failure."""
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.add(woken)
        try:
            while not self.failures:
                await asyncio.wait([woken], timeout=_SERVER_CHECK_SECONDS)
                # A worker drops a run whose task failed, and loads it again for the retry.
                while not self.failures and (run := self._registry.pop_replayed()):
                    # A test may have stopped the server on purpose.
                    with suppress(RPCError):
                        await self._check_for_unlogged_failure(run)
            return self.failures[0]
        finally:
            self._waiters.remove(woken)

    async def _check_for_unlogged_failure(self, run: RunKey) -> None:
        """Read a failure from the history if the log cannot have shown it.

        temporalio's core detects nondeterminism by itself and tells only the server, which may also
        refuse a command. An exception in workflow code goes unlogged if the log level is raised.
        """
        handle = self._client.get_workflow_handle(run[0], run_id=run[1])
        attempt = (await handle.describe()).raw_description.pending_workflow_task.attempt
        # The time-skipping server does not describe workflow tasks, so only the history can tell.
        if attempt < 2 and not await is_time_skipping_server(self._client):
            return
        for event in reversed((await handle.fetch_history()).events):
            if events.kind_of(event) == "workflow_task_completed":
                return
            if events.kind_of(event) == "workflow_task_failed":
                failed = event.workflow_task_failed_event_attributes
                if failed.cause == _NONDETERMINISM:
                    self._add(NondeterminismError(failed.failure.message))
                elif "_BAD_" in WorkflowTaskFailedCause.Name(failed.cause):
                    self._add(
                        RuntimeError(f"the server refused a command: {failed.failure.message}")
                    )
                elif failed.cause == _RAISED and task_logs.muted():
                    self._add(await self._client.data_converter.decode_failure(failed.failure))
                return

    def _add(self, error: BaseException) -> None:
        if error_texts.is_deadlock(error):
            self._deadlocks += 1
            if self._deadlocks <= _DEADLOCKS_TOLERATED:
                return
        self.failures.append(error)
        for waiter in list(self._waiters):
            # The waiter's loop may have closed. Unlike set_result, cancel can be called twice.
            with suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(waiter.cancel)

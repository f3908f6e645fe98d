"""Notice a workflow that Temporal would retry for ever, and never report to its caller."""

import asyncio
import contextlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause
from temporalio.api.workflowservice.v1 import (
    GetWorkflowExecutionHistoryReverseRequest,
)
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from temporal_threads.cli import output
from temporal_threads.cli.errors import CommandError, remote_error

_SECONDS_BETWEEN_ROUNDS = 0.25
_SECONDS_BETWEEN_WORKFLOWS = 0.05
_WORKER_LOGGERS = ("temporalio.worker._workflow", "temporalio.worker._workflow_instance")


class StallWatch:
    """Watches a workflow and its descendants through the server.

    The server also knows of the tasks that it refused, which a worker takes for successes.
    """

    def __init__(self, client: Client, workflow_id: str, task_queue: str) -> None:
        self._client = client
        self._workflow_id = workflow_id
        self._known_queues = {task_queue, ""}
        self._logged_failures: Counter[str] = Counter()

    @contextlib.contextmanager
    def counting_logged_failures(self) -> Iterator[None]:
        """Count the worker's failed tasks in place of logging each one's traceback.

        A worker reports only a task's first failure, and lets later attempts time out. Its log
        tells of the second one ten seconds before the server can.
        """
        for name in _WORKER_LOGGERS:
            logging.getLogger(name).addFilter(self._count)
        try:
            yield
        finally:
            for name in _WORKER_LOGGERS:
                logging.getLogger(name).removeFilter(self._count)

    async def watch(self) -> NoReturn:
        """Raise :class:`CommandError` once one of the workflows is stuck."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
            workflow_ids = [self._workflow_id]
            while workflow_ids:
                # A child may not have started yet, or be gone; the next round asks again.
                with contextlib.suppress(RPCError):
                    run = await self._client.get_workflow_handle(workflow_ids.pop()).describe()
                    if run.close_time is None:
                        await self._check_task(run)
                        await self._check_activities(run)
                        self._mention_other_queues(run)
                        children = run.raw_description.pending_children
                        workflow_ids += [child.workflow_id for child in children]
                await asyncio.sleep(_SECONDS_BETWEEN_WORKFLOWS)

    def _count(self, record: logging.LogRecord) -> bool:
        found = re.match(r"Failed (?:handling )?activation .*run ID (\S+)$", record.getMessage())
        if found is None or not record.exc_info:
            return True
        self._logged_failures[found[1]] += 1
        record.msg, record.args = "A workflow task failed: %r", (record.exc_info[1],)
        record.exc_info = None
        return self._logged_failures[found[1]] == 1

    async def _check_task(self, run: WorkflowExecutionDescription) -> None:
        attempt = run.raw_description.pending_workflow_task.attempt
        if attempt < 2 or (attempt == 2 and self._logged_failures[run.run_id] < 2):
            return
        history = await self._client.workflow_service.get_workflow_execution_history_reverse(
            GetWorkflowExecutionHistoryReverseRequest(
                namespace=self._client.namespace, execution=run.raw_info.execution
            )
        )
        for event in history.history.events:
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                return
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                failed = event.workflow_task_failed_event_attributes
                error: BaseException = ApplicationError(WorkflowTaskFailedCause.Name(failed.cause))
                if failed.HasField("failure"):
                    context = WorkflowSerializationContext(self._client.namespace, run.id)
                    converter = self._client.data_converter.with_context(context)
                    error = await converter.decode_failure(failed.failure)
                raise remote_error(f"a task of {_name(run)} keeps failing", error)

    async def _check_activities(self, run: WorkflowExecutionDescription) -> None:
        for pending in run.raw_description.pending_activities:
            if pending.last_failure.application_failure_info.type == "NotFoundError":
                error = await self._client.data_converter.decode_failure(pending.last_failure)
                if "is not registered on this worker" in str(error):
                    raise CommandError(
                        f"{_name(run)} calls the activity {pending.activity_type.name}, which is "
                        "not registered: define it in the module, or import it there"
                    )

    def _mention_other_queues(self, run: WorkflowExecutionDescription) -> None:
        activities = run.raw_description.pending_activities
        queues = {run.task_queue, *(each.activity_options.task_queue.name for each in activities)}
        for queue in sorted(queues - self._known_queues):
            output.note(f"{_name(run)} uses the task queue {queue}, which needs another worker.")
        self._known_queues |= queues


def _name(run: WorkflowExecutionDescription) -> str:
    return f"{run.workflow_type} ({run.id})"

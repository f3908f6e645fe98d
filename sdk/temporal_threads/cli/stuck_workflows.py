"""Detecting a workflow that Temporal would retry for ever without telling its caller."""

import asyncio
import contextlib
import logging
from collections import Counter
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
from temporal_threads.compat import error_texts, says_unregistered, task_logs

_SECONDS_BETWEEN_ROUNDS = 0.25
_SECONDS_BETWEEN_WORKFLOWS = 0.05


class StuckWorkflowDetector:
    """Polls a workflow and its descendants for a failing task or an unregistered activity.

    It asks the server instead of relying on the worker, because only the server knows of the tasks
    whose commands it refused. The worker takes those for successes.
    """

    def __init__(self, client: Client, workflow_id: str, task_queue: str) -> None:
        self._client = client
        self._workflow_id = workflow_id
        self._known_queues = {task_queue, ""}
        self._logged_failures: Counter[str] = Counter()

    def counting_logged_failures(self) -> contextlib.AbstractContextManager[None]:
        """During the block, count the worker's failed tasks instead of logging each traceback.

        A worker reports only a task's first failure to the server, and lets later attempts time
        out. Its log therefore shows the second failure ten seconds before the server knows of it.
        """
        return task_logs.filtering(self._count_and_shorten)

    async def watch(self) -> NoReturn:
        """Raise :class:`CommandError` once one of the workflows is stuck."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
            workflow_ids = [self._workflow_id]
            while workflow_ids:
                # A child may not have started yet, or may be gone. The next round asks again.
                with contextlib.suppress(RPCError):
                    run = await self._client.get_workflow_handle(workflow_ids.pop()).describe()
                    if run.close_time is None:
                        await self._check_task(run)
                        await self._check_activities(run)
                        self._mention_other_queues(run)
                        children = run.raw_description.pending_children
                        workflow_ids += [child.workflow_id for child in children]
                await asyncio.sleep(_SECONDS_BETWEEN_WORKFLOWS)

    def _count_and_shorten(self, record: logging.LogRecord) -> bool:
        """Count a failed task. Log only the first failure of each run, and that as one line."""
        run_id = task_logs.failed_run_id(record)
        if run_id is None or not record.exc_info:
            return True
        self._logged_failures[run_id] += 1
        record.msg, record.args = "A workflow task failed: %r", (record.exc_info[1],)
        record.exc_info = None
        return self._logged_failures[run_id] == 1

    async def _check_task(self, run: WorkflowExecutionDescription) -> None:
        """Raise if the run's current workflow task has failed at least twice."""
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
        """Raise if one of the run's activities has failed because the worker does not have it."""
        for pending in run.raw_description.pending_activities:
            if error_texts.may_be_unregistered_activity(pending.last_failure):
                error = await self._client.data_converter.decode_failure(pending.last_failure)
                if says_unregistered(error):
                    raise CommandError(
                        f"{_name(run)} calls the activity {pending.activity_type.name}, which is "
                        "not registered: define it in the module, or import it there"
                    )

    def _mention_other_queues(self, run: WorkflowExecutionDescription) -> None:
        """Tell the user, once, of each task queue in use that this command does not serve."""
        activities = run.raw_description.pending_activities
        queues = {run.task_queue, *(each.activity_options.task_queue.name for each in activities)}
        for queue in sorted(queues - self._known_queues):
            output.note(f"{_name(run)} uses the task queue {queue}, which needs another worker.")
        self._known_queues |= queues


def _name(run: WorkflowExecutionDescription) -> str:
    return f"{run.workflow_type} ({run.id})"

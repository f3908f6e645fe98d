"""Finding the runs that a command passes through, and querying them."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.client.querying import query_raw
from temporal_threads.compat import error_texts
from temporal_threads.control.messages import CONTROL_QUERY
from temporal_threads.errors import ThreadCommandError
from temporal_threads.observe.collect.queries import CONCURRENT_CALLS, status_of
from temporal_threads.observe.record.snapshot import TREE_QUERY
from temporal_threads.proto.control_pb2 import (
    ControlQuery,
)
from temporal_threads.runtime import wire

M = TypeVar("M", bound=Message)

# temporalio answers this query itself, so no dynamic handler ever sees it.
_METADATA_QUERY = "__temporal_workflow_metadata"
_TIMED_OUT = (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class CommandedRuns:
    """The runs of one workflow and its relatives. A failed query is a ``ThreadCommandError``."""

    def __init__(
        self, client: Client, workflow_id: str, run_id: str | None, timeout: float
    ) -> None:
        self._client = client
        self._workflow_id = workflow_id
        self._run_id = run_id
        self._timeout = timeout
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)

    async def root(self) -> WorkflowExecutionDescription:
        """Give the run that the operator has named, which must be open."""
        if self._run_id:
            run = await describe(self._client, self._workflow_id, self._run_id)
        else:
            run = await self.latest(self._workflow_id)
        if run is None:
            which = f"run {self._run_id} of workflow" if self._run_id else "workflow"
            raise ThreadCommandError(
                f"namespace {self._client.namespace} has no {which} {self._workflow_id}",
                reason="no_workflow",
            )
        require_open(run)
        return run

    async def child_of(
        self, parent: WorkflowExecutionDescription, workflow_id: str
    ) -> WorkflowExecutionDescription | None:
        run = await self.latest(workflow_id)
        # An unrelated workflow may since have reused the child's ID.
        return run if run and run.parent_id == parent.id else None

    async def latest(self, workflow_id: str) -> WorkflowExecutionDescription | None:
        async with self._slots:
            run = await describe(self._client, workflow_id)
            # The server finds the latest run and then reads it, and it may continue in between.
            return await describe(self._client, workflow_id) if has_continued(run) else run

    async def require_support(self, run: WorkflowExecutionDescription) -> None:
        """Raise unless the run's worker takes commands, and this client can read its payloads.

        A signal that the worker's codec could not decode would fail its task for ever.
        """
        metadata = await self.query(run, _METADATA_QUERY, [], WorkflowMetadata)
        queries = {each.name for each in metadata.definition.query_definitions}
        if CONTROL_QUERY in queries:
            return
        if TREE_QUERY in queries:
            raise ThreadCommandError(
                f"workflow {run.id} runs on a version of temporal-threads that takes no commands: "
                f"upgrade the workers of task queue {run.task_queue}",
                reason="old_worker",
            )
        raise ThreadCommandError(
            f"workflow {run.id} has no threads: its worker lacks ThreadsPlugin", reason="no_plugin"
        )

    async def ask(
        self,
        run: WorkflowExecutionDescription,
        query: ControlQuery,
        kind: type[M],
        value: object = None,
    ) -> M:
        return await self.query(run, CONTROL_QUERY, [wire.encode(query, clear=True), value], kind)

    async def query(
        self, run: WorkflowExecutionDescription, name: str, args: Sequence[object], kind: type[M]
    ) -> M:
        """Send the query called ``name`` to that very run, and read its answer as a ``kind``."""
        handle = self._client.get_workflow_handle(run.id, run_id=run.run_id)
        trouble = (
            f"no worker answered for workflow {run.id} on task queue {run.task_queue} within "
            f"{self._timeout:g} s"
        )
        try:
            # The call's own timeout would not do, because the client retries after it.
            async with self._slots, asyncio.timeout(self._timeout):
                answer = await query_raw(self._client, handle, name, args)
        except WorkflowQueryFailedError as error:
            trouble = f"workflow {run.id} could not answer: {error}"
        except RPCError as error:
            if error.status not in _TIMED_OUT and not error_texts.is_unpolled_queue(error):
                trouble = f"workflow {run.id} cannot be asked: {error}"
        except TimeoutError:
            pass
        else:
            try:
                return wire.decode(answer, kind)
            except ValueError:
                raise ThreadCommandError(
                    f"the answer of workflow {run.id} is encoded: use a client that has its "
                    "codec (--client on the command line)",
                    reason="no_codec",
                ) from None
        now = await describe(self._client, run.id, run.run_id)
        if now and (attempt := now.raw_description.pending_workflow_task.attempt) > 1:
            trouble = (
                f"the task of workflow {run.id} is failing (attempt {attempt} is next), and its "
                "code has to be fixed first"
            )
        raise ThreadCommandError(trouble, reason="no_answer")


def has_continued(run: WorkflowExecutionDescription | None) -> bool:
    return run is not None and run.status is WorkflowExecutionStatus.CONTINUED_AS_NEW


def require_open(run: WorkflowExecutionDescription) -> None:
    if not is_running(run):
        status = status_of(run).replace("_", " ")
        raise ThreadCommandError(
            f"run {run.run_id} of workflow {run.id} has closed ({status}), and its threads with it",
            reason="closed",
        )

"""Querying a run from outside, and saying why if that fails."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    SerializationContext,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.observe.record.journal import headline
from temporal_threads.observe.record.snapshot import JOURNAL_QUERY, TREE_QUERY
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime import wire

M = TypeVar("M", bound=Message)

CONCURRENT_CALLS = 8

_SILENCE = (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class NoAnswerError(Exception):
    """A run could not be asked. The message says why, and what to do."""


class Asker:
    """Waits ``timeout`` seconds for a task queue with no worker once, and not for each run."""

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.timeout = timeout
        self._silent: set[str] = set()
        self._answering: set[str] = set()
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)

    async def tree(self, run: WorkflowExecutionDescription, request: pb.TreeRequest) -> pb.Tree:
        return await self._ask(run, TREE_QUERY, pb.Tree, request)

    async def journal(self, run: WorkflowExecutionDescription) -> pb.Journal:
        return await self._ask(run, JOURNAL_QUERY, pb.Journal)

    async def _ask(
        self,
        run: WorkflowExecutionDescription,
        query: str,
        answer: type[M],
        request: Message | None = None,
    ) -> M:
        # In clear, since a worker fails the whole task on an argument that it cannot decode.
        args = [] if request is None else [wire.encode(request, clear=True)]
        async with self._slots:
            sent = await self._query(run, query, args)
        try:
            return wire.decode(sent, answer)
        except ValueError:
            raise NoAnswerError(
                f"the answer of workflow {run.id} is encoded: pass --client with its codec"
            ) from None

    async def _query(
        self, run: WorkflowExecutionDescription, query: str, args: Sequence[RawValue]
    ) -> object:
        queue = run.task_queue
        if queue not in self._silent:
            handle = self.client.get_workflow_handle(run.id, run_id=run.run_id)
            try:
                # The client would retry past a call's own timeout.
                async with asyncio.timeout(self.timeout):
                    sent = await handle.query(query, args=args, result_type=RawValue)
            except WorkflowQueryFailedError as error:
                reason = "its worker needs ThreadsPlugin" if query in error.message else error
                raise NoAnswerError(f"workflow {run.id} could not answer: {reason}") from None
            except RPCError as error:
                if error.status not in _SILENCE and "no poller" not in error.message:
                    _raise_if_wedged(run)
                    raise NoAnswerError(f"workflow {run.id} cannot be asked: {error}") from None
            except TimeoutError:
                pass
            else:
                self._answering.add(queue)
                return sent
        _raise_if_wedged(run)
        if queue not in self._answering:
            self._silent.add(queue)
        raise NoAnswerError(
            f"no worker answered on task queue {queue} within {self.timeout:g} s: start one, or "
            "name the workflow's code with --replay FILE_OR_MODULE"
        )

    def converter(self, context: str | SerializationContext) -> DataConverter:
        """The client's, set up for a workflow's ID or for an activity."""
        if isinstance(context, str):
            context = WorkflowSerializationContext(self.client.namespace, context)
        return self.client.data_converter.with_context(context)

    async def failure(self, context: str | SerializationContext, failure: Failure) -> str:
        """Its type and message."""
        try:
            return ": ".join(headline(await self.converter(context).decode_failure(failure)))
        except Exception:
            return "a failure that this client cannot decode"


def _raise_if_wedged(run: WorkflowExecutionDescription) -> None:
    if (attempt := run.raw_description.pending_workflow_task.attempt) > 1:
        raise NoAnswerError(
            f"workflow {run.id} did not answer, and its task has failed (attempt {attempt} is "
            "next): see the state before it with --replay FILE_OR_MODULE"
        ) from None


def activity_context(
    run: WorkflowExecutionDescription, activity_id: str, activity_type: str, task_queue: str
) -> ActivitySerializationContext:
    return ActivitySerializationContext(
        namespace=run.namespace,
        activity_id=activity_id,
        activity_type=activity_type,
        activity_task_queue=task_queue or run.task_queue,
        workflow_id=run.id,
        workflow_type=run.workflow_type,
        is_local=False,
    )


def status_of(run: WorkflowExecutionDescription) -> str:
    """In the words of ``ThreadStatus``, where it has one."""
    status = run.status.name.lower() if run.status else "running"
    return "cancelled" if status == "canceled" else status

"""Sending the library's queries to a run, and explaining why one got no answer."""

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

from temporal_threads.compat import error_texts
from temporal_threads.observe.record.journal import headline
from temporal_threads.observe.record.snapshot import JOURNAL_QUERY, TREE_QUERY
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime import wire

M = TypeVar("M", bound=Message)

CONCURRENT_CALLS = 8

_TIMED_OUT = (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class NoAnswerError(Exception):
    """A run did not answer a query. The message says why, and what the user can do."""


class RunQuerier:
    """Queries runs through their workers, and decodes their payloads with the client's converter.

    A query that gets no answer within ``timeout`` seconds raises ``NoAnswerError``. If no worker on
    its task queue has ever answered, later queries to that queue raise at once, so that a missing
    worker costs one timeout and not one for each run.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.timeout = timeout
        self._unserved_queues: set[str] = set()
        self._served_queues: set[str] = set()
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)

    async def tree(
        self, run: WorkflowExecutionDescription, request: pb.TreeRequest
    ) -> pb.TreeAnswer:
        """Return the run's threads, and what each of them waits for."""
        return await self._query_message(run, TREE_QUERY, pb.TreeAnswer, request)

    async def journal(self, run: WorkflowExecutionDescription) -> pb.JournalAnswer:
        """Return the run's record of its threads, lock waits and lock holds."""
        return await self._query_message(run, JOURNAL_QUERY, pb.JournalAnswer)

    async def _query_message(
        self,
        run: WorkflowExecutionDescription,
        query: str,
        kind: type[M],
        request: Message | None = None,
    ) -> M:
        # The argument bypasses the codec, because a worker that cannot decode an argument fails
        # the whole workflow task.
        args = [] if request is None else [wire.encode(request, clear=True)]
        async with self._slots:
            answer = await self._query(run, query, args)
        try:
            return wire.decode(answer, kind)
        except ValueError:
            raise NoAnswerError(
                f"the answer of workflow {run.id} is encoded: pass --client with its codec"
            ) from None

    async def _query(
        self, run: WorkflowExecutionDescription, query: str, args: Sequence[RawValue]
    ) -> object:
        queue = run.task_queue
        if queue not in self._unserved_queues:
            handle = self.client.get_workflow_handle(run.id, run_id=run.run_id)
            try:
                # The call's own timeout would not do, because the client retries after it.
                async with asyncio.timeout(self.timeout):
                    answer = await handle.query(query, args=args, result_type=RawValue)
            except WorkflowQueryFailedError as error:
                no_plugin = error_texts.is_unknown_query(error, query)
                reason = "its worker needs ThreadsPlugin" if no_plugin else error
                raise NoAnswerError(f"workflow {run.id} could not answer: {reason}") from None
            except RPCError as error:
                if error.status not in _TIMED_OUT and not error_texts.is_unpolled_queue(error):
                    _raise_if_task_failing(run)
                    raise NoAnswerError(f"workflow {run.id} cannot be asked: {error}") from None
            except TimeoutError:
                pass
            else:
                self._served_queues.add(queue)
                return answer
        _raise_if_task_failing(run)
        if queue not in self._served_queues:
            self._unserved_queues.add(queue)
        raise NoAnswerError(
            f"no worker answered on task queue {queue} within {self.timeout:g} s: start one, or "
            "name the workflow's code with --replay FILE_OR_MODULE"
        )

    def converter(self, context: str | SerializationContext) -> DataConverter:
        """Return the client's converter for a context. A string stands for that workflow's."""
        if isinstance(context, str):
            context = WorkflowSerializationContext(self.client.namespace, context)
        return self.client.data_converter.with_context(context)

    async def failure(self, context: str | SerializationContext, failure: Failure) -> str:
        """Return a failure's type and message as one line."""
        try:
            return ": ".join(headline(await self.converter(context).decode_failure(failure)))
        except Exception:
            return "a failure that this client cannot decode"


def _raise_if_task_failing(run: WorkflowExecutionDescription) -> None:
    """Blame a failing workflow task, if the run has one, for a query that got no answer."""
    if (attempt := run.raw_description.pending_workflow_task.attempt) > 1:
        raise NoAnswerError(
            f"workflow {run.id} did not answer, and its task has failed (attempt {attempt} is "
            "next): see the state before it with --replay FILE_OR_MODULE"
        ) from None


def activity_context(
    run: WorkflowExecutionDescription, activity_id: str, activity_type: str, task_queue: str
) -> ActivitySerializationContext:
    """Return the context with which a converter or codec wrote the payloads of an activity."""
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
    """Return the run's status in lower case, spelled as ``ThreadStatus`` spells it."""
    status = run.status.name.lower() if run.status else "running"
    return "cancelled" if status == "canceled" else status

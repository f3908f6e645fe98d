"""Starting an item of a ``@thread`` function as a child-workflow thread."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Memo, SearchAttributes
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.converter import decode_typed_search_attributes
from temporalio.exceptions import ApplicationError

from temporal_threads.fanout import values
from temporal_threads.fanout.item_ids import item_id
from temporal_threads.fanout.options import priority_of
from temporal_threads.fanout.retries import retry_policy
from temporal_threads.fanout.workflow.backlog import ItemRange
from temporal_threads.fanout.workflow.children import RunningChildren
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import FanOutJob, FanOutState
from temporal_threads.threads.child.placement import ChildWorkflow, ThreadDefinition

# With an index, the default ID of an item stays under the server's limit.
_MAX_PREFIX_BYTES = 900


class ThreadItems:
    """The starter of a job's threads. Like any others, they cannot outlive their parent's run."""

    def __init__(self, state: FanOutState, events: EventQueue, children: RunningChildren) -> None:
        job = self._job = state.job
        self._events = events
        self._children = children
        self._shared_args = [*map(values.raw, values.unpack(job.work.args))]
        self._definition = _definition(job, 1 + len(self._shared_args))
        self._placement = _placement(job)
        self._prefix = state.lineage.first_id.encode()[-_MAX_PREFIX_BYTES:].decode(errors="ignore")

    def start(
        self, span: ItemRange, allowance: int, on_end: Callable[[RawValue | BaseException], None]
    ) -> None:
        """Start the one item of ``span``. If it can have no ID, that is its failure.

        A result that nobody wants is dropped if it takes more than ``allowance`` bytes.
        """
        try:
            placement = replace(self._placement, id=self._id_of(span))
        except ValueError as error:
            failure = ApplicationError(str(error), type="ValueError", non_retryable=True)
            return self._events.post(partial(on_end, failure))
        reuse = WorkflowIDReusePolicy
        if span.earlier.count and placement.id_reuse_policy is reuse.REJECT_DUPLICATE:
            # The ID's last run is this item's own, which has failed.
            placement = replace(placement, id_reuse_policy=reuse.ALLOW_DUPLICATE_FAILED_ONLY)
        args = [values.raw(span.items[0]), *self._shared_args]
        definition = self._definition
        if not self._job.keep_results:
            definition = replace(definition, drops_result_over=allowance)
        self._children.start(_stand_in(definition), args, self._job.threads.name, placement, on_end)

    def _id_of(self, span: ItemRange) -> str:
        if not (template := self._job.threads.id):
            return f"{self._prefix}/{span.first}"
        return item_id(template, workflow.payload_converter(), span.items[0], span.first)


def _definition(job: FanOutJob, arity: int) -> ThreadDefinition:
    """Describe the user's function as one whose arguments and result need no converting."""
    names = [f"argument_{number}" for number in range(arity)]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    hints = dict.fromkeys([*names, "return"], RawValue)
    return ThreadDefinition(
        job.threads.name, job.work.activity, inspect.Signature(parameters), hints
    )


def _stand_in(definition: ThreadDefinition) -> Callable[..., Awaitable[RawValue]]:
    """Make what ``spawn`` takes in place of the user's function, which this workflow lacks."""

    def function(*args: RawValue) -> Any:
        raise AssertionError("a thread that is placed in a child workflow is only called there")

    vars(function)["__thread_definition__"] = definition
    return function


def _placement(job: FanOutJob) -> ChildWorkflow:
    spec = job.threads
    memo = Memo.FromString(spec.memo).fields
    attributes = SearchAttributes.FromString(spec.search_attributes)
    return ChildWorkflow(
        task_queue=spec.task_queue or None,
        execution_timeout=spec.execution_seconds or None,
        run_timeout=spec.run_seconds or None,
        task_timeout=spec.task_seconds or None,
        id_reuse_policy=WorkflowIDReusePolicy(
            spec.id_reuse_policy or WorkflowIDReusePolicy.ALLOW_DUPLICATE
        ),
        retry_policy=retry_policy(spec.retry, attempts_used=0) if spec.HasField("retry") else None,
        memo={key: RawValue(memo[key]) for key in sorted(memo)} or None,
        search_attributes=decode_typed_search_attributes(attributes) or None,
        static_summary=spec.static_summary or None,
        static_details=spec.static_details or None,
        priority=priority_of(job.work),
    )

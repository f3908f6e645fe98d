"""Checking and describing a fan-out whose items are child-workflow threads."""

from __future__ import annotations

from collections.abc import Sequence

from temporalio import workflow
from temporalio.api.common.v1 import Memo, Payload, SearchAttributes
from temporalio.common import Priority, RetryPolicy
from temporalio.converter import encode_search_attributes
from temporalio.exceptions import FailureError

from temporal_threads.fanout import values
from temporal_threads.fanout.caller.activity_specs import describe_calls, describe_retry
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.item_ids import check_template, item_id
from temporal_threads.fanout.options import WAIT_FOR_CANCEL
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.proto.fanout_pb2 import ActivitySpec, ThreadSpec
from temporal_threads.runtime.durations import seconds
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.placement import ChildWorkflow, ThreadDefinition
from temporal_threads.threads.child.sharing import Shareable, shared_type

_ONE_ATTEMPT = RetryPolicy(maximum_attempts=1)

# The options that only activities have, each with its default and with what a thread has instead.
_ACTIVITY_OPTIONS: dict[str, tuple[object, str | None]] = {
    "start_to_close_timeout": (None, "run_timeout"),
    "schedule_to_close_timeout": (None, "execution_timeout"),
    "schedule_to_start_timeout": (None, "execution_timeout"),
    "heartbeat_timeout": (None, None),
    "task_queue": (None, "task_queue"),
    "cancellation_type": (WAIT_FOR_CANCEL, None),
    "summary": (None, "static_summary"),
    "priority": (Priority.default, "priority"),
    "batch_size": (None, None),
}


def describe_threads(
    run: Run, call: Arguments, sizes: PayloadSizes
) -> tuple[ThreadSpec, ActivitySpec, type | None]:
    """Give the job's ``threads`` and ``work``, and the type of one item's result."""
    placement = call.placement
    if not isinstance(placement, ChildWorkflow):
        raise TypeError(f"placement must be ChildWorkflow() or None, not {placement!r}")
    definition: ThreadDefinition | None = getattr(call.fn, "__thread_definition__", None)
    if definition is None:
        raise TypeError(
            f"placement is for a @thread function, and {getattr(call.fn, '__name__', call.fn)!r} "
            "is not one: leave placement out to run an activity, or mark an async function of "
            "workflow code with @thread"
        )
    _check_options(definition, call, placement)
    (item_parameter, _), *shared = definition.bind([None, *call.args]).items()
    work = describe_calls(
        definition.workflow_type,
        [_copy(definition, parameter, value) for parameter, value in shared],
        retry_policy=call.activity_options.get("retry_policy") or _ONE_ATTEMPT,
        task_queue=placement.task_queue,
        priority=placement.priority,
        sizes=sizes,
    )
    if placement.id is not None:
        check_template(placement.id)
    if isinstance(call.items, Sequence) and not isinstance(call.items, str | bytes) and call.items:
        first = _copy(definition, item_parameter, call.items[0])
        if placement.id is not None:
            item_id(placement.id, workflow.payload_converter(), first, 0)
    definition.check_served(run, placement.task_queue)
    return _describe_placement(definition, placement), work, definition.hints.get("return")


def _check_options(definition: ThreadDefinition, call: Arguments, placement: ChildWorkflow) -> None:
    given = {**call.activity_options, "batch_size": call.batch_size}
    for name, (default, instead) in _ACTIVITY_OPTIONS.items():
        if given[name] not in (None, default):
            fix = f"pass placement=ChildWorkflow({instead}=...)" if instead else "leave it out"
            raise TypeError(
                f"{name} is for activities, and each item of {definition.name}() is a child "
                f"workflow: {fix}"
            )
    if placement.retry_policy is not None and call.rate is not None:
        raise ValueError(
            "the server would retry a child workflow without asking the rate limit: pass "
            "retry_policy to the fan-out, which paces each attempt, and not to its placement"
        )


def _copy(definition: ThreadDefinition, parameter: str, value: object) -> bytes:
    """Serialize an argument, or raise ``TypeError`` if the thread would not get it as it is."""
    where = f"the items of {definition.name}() are children of the fan-out's workflow"
    wants_channel = value is not None and shared_type(definition.hints.get(parameter)) is not None
    if wants_channel or isinstance(value, Shareable):
        raise TypeError(
            f"{where}, so {parameter!r} cannot be a channel of this one: return each result and "
            "take it from parallel_stream(), or use spawn_each()"
        )
    try:
        copy = values.serialize(workflow.payload_converter(), value)
    except FailureError:
        raise
    except Exception as error:
        raise TypeError(
            f"{where}, so {parameter!r} must be a value that can be copied: {error}"
        ) from None
    definition.check_untyped(parameter, value, Payload.FromString(copy))
    return copy


def _describe_placement(definition: ThreadDefinition, placement: ChildWorkflow) -> ThreadSpec:
    spec = ThreadSpec(
        name=definition.name,
        id=placement.id,
        task_queue=placement.task_queue,
        id_reuse_policy=placement.id_reuse_policy,
        retry=describe_retry(placement.retry_policy) if placement.retry_policy else None,
        static_summary=placement.static_summary,
        static_details=placement.static_details,
    )
    for kind in ("execution", "run", "task"):
        if (timeout := getattr(placement, f"{kind}_timeout")) is not None:
            setattr(spec, f"{kind}_seconds", seconds(timeout, f"{kind}_timeout"))
    if placement.memo:
        converter = workflow.payload_converter()
        memo = Memo(fields={key: converter.to_payload(v) for key, v in placement.memo.items()})
        spec.memo = memo.SerializeToString(deterministic=True)
    if placement.search_attributes:
        attributes = SearchAttributes()
        encode_search_attributes(placement.search_attributes, attributes)
        spec.search_attributes = attributes.SerializeToString(deterministic=True)
    return spec

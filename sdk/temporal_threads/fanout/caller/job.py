"""Checking the arguments of a fan-out, and making a job of them.

Everything is checked here, before a command is sent, so that an error has the user's traceback.
"""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from temporalio import workflow
from temporalio.converter import ActivitySerializationContext

from temporal_threads.fanout import values
from temporal_threads.fanout.activity.per_item import definition_of
from temporal_threads.fanout.caller.activity_specs import (
    describe_loader,
    describe_on_failed,
    describe_work,
)
from temporal_threads.fanout.caller.arguments import Arguments
from temporal_threads.fanout.caller.thread_specs import describe_threads
from temporal_threads.fanout.names import VERSION, WORKFLOW_TYPE
from temporal_threads.fanout.options import OMITTED, check_count
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.sizes import PayloadSizes, too_large
from temporal_threads.fanout.totals import deserialize_totals
from temporal_threads.locks.api.rate_limit import RateLimit, describe_rate_limit
from temporal_threads.proto.fanout_pb2 import FanOutJob
from temporal_threads.proto.locks_pb2 import NamedRate
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.threads.current import current_thread

_MAX_UINT32 = 2**32 - 1


class Results(Enum):
    """What a fan-out does with the results of its items."""

    DROPPED = auto()
    KEPT = auto()
    STREAMED = auto()
    COMBINED = auto()


@dataclass(frozen=True)
class PreparedJob:
    """A checked job, and the parts of the call that stay in the caller."""

    job: FanOutJob
    items: Sequence[object] | None
    """The items, or None if a loader reads them."""
    result_type: type | None
    initial: bytes | None
    """The serialized value with which the results are combined, if there is one."""


def prepare_job(call: Arguments, results: Results) -> PreparedJob:
    """Describe a call of a fan-out, or raise ``TypeError``, ``ValueError`` or ``LimitError``."""
    tolerated_failures = _tolerated_failures(call)
    run, thread = current_run(), current_thread()
    sizes = PayloadSizes(run.part(Budget).max_payload)
    check_count("concurrency", call.concurrency)
    if call.batch_size is not None:
        check_count("batch_size", call.batch_size)
    _check_converter(run)
    definition = definition_of(call.fn)
    if results is Results.COMBINED and not (definition and definition.combine):
        raise TypeError(
            f"map_reduce() does not know how to combine the results of "
            f"{getattr(call.fn, '__name__', call.fn)}(): mark that function with "
            "@per_item(combine=...) or @per_batch(combine=...)"
        )
    if call.placement is None:
        threads, (work, returns) = None, describe_work(call, sizes)
    else:
        threads, work, returns = describe_threads(run, call, sizes)
    job = FanOutJob(
        version=VERSION,
        work=work,
        threads=threads,
        batched=definition is not None,
        per_batch=definition is not None and definition.per_batch,
        concurrency=min(call.concurrency, _MAX_UINT32),
        batch_size=min(call.batch_size or 0, _MAX_UINT32),
        keep_results=results in (Results.KEPT, Results.STREAMED),
        streams=results is Results.STREAMED,
        combines=results is Results.COMBINED,
        tolerated_failures=tolerated_failures,
        rate=_describe_rate(call),
        caller_path=thread.path,
        caller_name=thread.name,
        started_at=workflow.time(),
    )
    items = _add_input(job, call.items, sizes)
    if call.on_failed is not None:
        job.on_failed.CopyFrom(describe_on_failed(call, job, sizes))
    _check_shared_size(job, sizes)
    initial = _serialize_initial(call, returns, sizes)
    return PreparedJob(job, items, call.result_type or returns, initial)


def _tolerated_failures(call: Arguments) -> int | None:
    if call.tolerated_failures is OMITTED:
        return 0 if call.on_failed is None else None
    if call.tolerated_failures is not None:
        check_count("tolerated_failures", call.tolerated_failures, least=0)
    return call.tolerated_failures


def _check_converter(run: Run) -> None:
    """Refuse a payload converter that depends on the serialization context.

    A fan-out writes each value in one workflow or activity, and reads it in another.
    """
    info = run.info
    in_activity = ActivitySerializationContext(
        info.namespace, None, None, info.task_queue, WORKFLOW_TYPE, WORKFLOW_TYPE, is_local=False
    )
    own = workflow.payload_converter()
    if run.converter(WORKFLOW_TYPE) is not own or run.converter(in_activity) is not own:
        raise TypeError(
            "a fan-out cannot use a payload converter that depends on the serialization context: "
            "move that part into a payload codec, or have with_context() return self"
        )


def _describe_rate(call: Arguments) -> NamedRate | None:
    rate = call.rate
    if rate is None:
        return None
    if not isinstance(rate, RateLimit):
        raise TypeError(
            f'rate must be a RateLimit, as in RateLimit("api", "crm", rate=50), not {rate!r}'
        )
    definition = definition_of(call.fn)
    if definition and definition.per_batch and (call.batch_size or 1) > rate.burst:
        raise ValueError(
            f"each item of a batch takes a token, and {rate!r} never has {call.batch_size:,} at "
            "once: lower batch_size, or raise the burst. To count calls and not items, leave rate= "
            "out, and take() a token in the function"
        )
    return describe_rate_limit(rate)


def _add_input(
    job: FanOutJob, items: Sequence[object] | Paged[object], sizes: PayloadSizes
) -> Sequence[object] | None:
    """Describe the input in ``job``, and give the items if the caller holds them."""
    if isinstance(items, Paged):
        job.loader.CopyFrom(describe_loader(items, job, sizes))
        job.page_size = min(items.page_size, _MAX_UINT32)
        if items.total is not None:
            job.total = items.total
        return None
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        fix = "sorted(items)" if isinstance(items, set | frozenset) else "a list or paged(...)"
        raise TypeError(f"items must be a sequence, not a {type(items).__name__}: pass {fix}")
    job.total = len(items)
    # The user may change their list while the fan-out runs. A range cannot change, and may be huge.
    return items if isinstance(items, range) else tuple(items)


def _check_shared_size(job: FanOutJob, sizes: PayloadSizes) -> None:
    """Refuse a job whose other parts do not fit in the room for the items' shared arguments."""
    others = len(job.on_failed.args) + job.threads.ByteSize()
    if others and (size := len(job.work.args) + others) > sizes.args:
        parts = {"on_failed's arguments": job.on_failed.args, "the placement": job.threads.name}
        named = " and ".join(name for name, present in parts.items() if present)
        what = f"what every call of {job.work.activity}() shares, with {named},"
        raise too_large(what, size, sizes.args)


def _serialize_initial(call: Arguments, hint: type | None, sizes: PayloadSizes) -> bytes | None:
    """Serialize ``initial``, which like every total is read by the function's return ``hint``."""
    if call.initial is OMITTED:
        return None
    converter = workflow.payload_converter()
    initial = values.serialize(converter, call.initial)
    if len(initial) > sizes.total:
        raise too_large("initial", len(initial), sizes.total)
    refusal = TypeError(
        f"initial={reprlib.repr(call.initial)} does not fit the return hint of the function, by "
        f"which the total is read: pass a value of the type {hint!r}, or widen that hint"
    )
    try:
        [read] = deserialize_totals(converter, [initial], hint)
    except Exception as error:
        raise refusal from error
    # The default converter reads 0.5 as the integer 0.
    if type(read) is int and type(call.initial) is float and read != call.initial:
        raise refusal
    return initial

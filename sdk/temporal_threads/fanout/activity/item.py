"""What makes a call in a batch look like an activity of its own to the function that is called."""

from __future__ import annotations

import hashlib
import pickle
import time
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

from temporalio import activity
from temporalio.converter import PayloadConverter

from temporal_threads import compat
from temporal_threads.fanout import values
from temporal_threads.fanout.names import CHECKPOINT_PREFIX
from temporal_threads.fanout.retries import retry_policy
from temporal_threads.proto.fanout_pb2 import BatchRequest

_IMMUTABLE = (type(None), bool, int, float, str, bytes)


class BatchContext:
    """The activity that runs a batch, from which each call derives its ``activity.info()``."""

    def __init__(self, request: BatchRequest) -> None:
        self.activity = compat.ActivityContext()
        self.alone = request.alone
        self.began = time.monotonic()
        self._request = request
        self._info = activity.info()
        self._converter = activity.payload_converter()

    def call_info(self, indexes: Sequence[int], began: float) -> activity.Info:
        """Describe the call for ``indexes``, which began at the ``time.monotonic()`` ``began``."""
        info, checkpoint = self._shared_info, self._request.earlier.checkpoint
        activity_id = f"{_name_of(indexes)}-{info.workflow_run_id}"
        details = info.heartbeat_details
        if checkpoint and not details:
            details = values.deserialize(self._converter, values.unpack(checkpoint), None)
        return replace(
            info,
            activity_id=activity_id,
            heartbeat_details=[*details],
            started_time=info.started_time + timedelta(seconds=began - self.began),
            # The real token would let one item complete or fail its whole batch.
            task_token=f"a call in a batch has no task token: {activity_id}".encode(),
        )

    @cached_property
    def _shared_info(self) -> activity.Info:
        """What all the calls of the batch have in common."""
        info, request = self._info, self._request
        # The run ID and the activity ID make the usual idempotency key, so neither may depend on
        # the batch or on the run that the item is in.
        run_id = request.first_run_id or info.workflow_run_id
        info = replace(info, workflow_run_id=run_id, attempt=request.earlier.count + info.attempt)
        if not request.HasField("item_options"):
            return info
        options = request.item_options
        total = options.schedule_to_close_seconds
        return replace(
            info,
            start_to_close_timeout=timedelta(seconds=request.item_seconds),
            schedule_to_close_timeout=timedelta(seconds=total) if total else None,
            retry_policy=retry_policy(options.retry, attempts_used=0),
        )


def _name_of(indexes: Sequence[int]) -> str:
    """Give a name that is the same only for the same items."""
    first, last = indexes[0], indexes[-1]
    if len(indexes) == 1:
        return f"item-{first}"
    if [*indexes] == [*range(first, first + len(indexes))]:
        return f"items-{first}-{last}"
    return f"items-{first}-{last}-{hashlib.sha256(repr([*indexes]).encode()).hexdigest()[:32]}"


class Call:
    """One call of the user's function, as the functions of ``temporalio.activity`` show it.

    A task or thread that the call leaves behind still sees this call, and not a later one.
    """

    __slots__ = ("_batch", "_info", "began", "checkpoint", "indexes")

    def __init__(self, batch: BatchContext, indexes: Sequence[int]) -> None:
        self._batch = batch
        self._info: activity.Info | None = None
        self.indexes = indexes
        """The indexes of the items that the function was given."""
        self.began = 0.0
        """The ``time.monotonic()`` at which the function was called."""
        self.checkpoint: Sequence[object] = ()
        """The details of the call's latest heartbeat."""

    def info(self) -> activity.Info:
        # Making this takes longer than a quick item does, and most items never ask for it.
        if self._info is None:
            self._info = self._batch.call_info(self.indexes, self.began)
        return self._info

    def heartbeat(self, *details: object) -> None:
        self.checkpoint = details
        if details and not self._batch.alone:
            # If the batch dies, this tells the workflow whose checkpoint the server has kept. That
            # of several items is nobody's, because they will not all share their next call.
            owner = self.indexes[0] if len(self.indexes) == 1 else "list"
            details = (f"{CHECKPOINT_PREFIX}{owner}", *details)
        self._batch.activity.heartbeat(*details)


class SharedArguments:
    """The arguments that follow the item, of which each call gets copies that it may change."""

    def __init__(
        self, converter: PayloadConverter, packed: bytes, hints: Sequence[type | None]
    ) -> None:
        self._originals: list[object] = []
        self._copiers: list[tuple[int, Callable[[], object]]] = []
        for position, (value, hint) in enumerate(zip(values.unpack(packed), hints, strict=False)):
            convert = partial(_convert, converter, value, hint)
            original = convert()
            self._originals.append(original)
            if type(original) not in _IMMUTABLE:
                self._copiers.append((position, _unpickler(original) or convert))

    def for_one_call(self) -> list[object]:
        if not self._copiers:
            return self._originals
        arguments = self._originals.copy()
        for position, copy in self._copiers:
            arguments[position] = copy()
        return arguments


def _convert(converter: PayloadConverter, value: bytes, hint: type | None) -> object:
    return values.deserialize(converter, [value], hint)[0]


def _unpickler(value: object) -> Callable[[], object] | None:
    """Give a function that copies ``value``, or None if pickling cannot make an equal copy.

    Unpickling a dataclass is many times as fast as converting it again.
    """
    with suppress(Exception):
        copy = partial(pickle.loads, pickle.dumps(value))
        if copy() == value:
            return copy
    return None


@types.coroutine
def resume_in(
    context: Context, coroutine: Coroutine[Any, Any, object], awaited: object
) -> Generator[Any, None, object]:
    """Run the rest of a coroutine in ``context``, after its first step has yielded ``awaited``."""
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                step = partial(coroutine.throw, error)
            else:
                step = partial(coroutine.send, None)
            awaited = context.run(step)
    except StopIteration as returned:
        return returned.value

"""Running the items of one batch, inside the activity of a ``@per_item`` function."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from temporalio import activity, exceptions
from temporalio.common import RawValue

from temporal_threads import compat
from temporal_threads.errors import LimitError, LockLostError
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.item import BatchContext, Item, SharedArguments, resume_in
from temporal_threads.fanout.sizes import VALUE_OVERHEAD, too_large
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult
from temporal_threads.runtime import wire

# A batch stops at this many failures. Each may need an activity of its own for its retry, and the
# history of the fan-out's workflow could not take thousands of those at once.
_MAX_FAILURES = 32
# Between quick items, a batch checks whether it should stop no more often than this.
_CHECK_INTERVAL_SECONDS = 0.01
# Items are converted this many at a time, because nearly half the cost of converting one small
# value is the call itself.
_ITEMS_PER_CONVERSION = 100


@dataclass
class _UnreadableItem:
    """The stand-in for an item that the converter refused. Running it raises ``error``."""

    error: Exception


@dataclass
class _FailedItem:
    """An item's serialized failure, the packed details of its last heartbeat, and its duration."""

    failure: bytes
    checkpoint: bytes
    seconds: float


class BatchRunner:
    """One execution of a batch, which runs its items one after another.

    It stops early when its time or its room for results is used up, after many failures, on a
    cancel, and when the worker shuts down. Nothing is lost by that: it reports the items that ran,
    and the workflow sends the rest again.

    Each item has its own arguments, context variables and ``activity.info()``. Whatever it raises
    is its own failure, which is reported in the result. Only an item that runs alone fails the
    activity, so that the server applies the timeouts and the retry policy to it.
    """

    def __init__(self, definition: WorkDefinition, argument: RawValue) -> None:
        self._fn = definition.fn
        self._name = definition.name
        self._request = request = wire.decode(argument, BatchRequest)
        self._converter = activity.payload_converter()
        self._item_hint, hints = definition.item_type, definition.argument_types
        self._args = SharedArguments(self._converter, request.args, hints)
        self._batch = BatchContext(request)
        self._is_cancelled = self._batch.activity.is_cancelled
        self._value_bytes, self._item_seconds = request.value_bytes, request.item_seconds
        self._first = request.first
        # Each entry is an item's result or failure. One append records it, because temporalio can
        # raise a cancel in a sync activity's thread between any two statements.
        self._outcomes: list[bytes | _FailedItem] = []
        self._failure_count = 0
        self._bytes_left = request.outcome_bytes
        self._item: Item | None = None
        """The item that began last."""
        self._item_began = self._last_check = time.monotonic()
        self._done = self._timed_out = False
        self._busy_seconds = 0.0
        """The time spent in items. With the batch's own costs, a single item would look slow."""

    def run_sync(self) -> RawValue:
        """Run the batch of a sync function, and give its ``BatchResult``.

        A sync item cannot be interrupted at its timeout, so it is failed when it returns late.
        """
        in_thread = self._batch.activity.in_thread
        try:
            for value in self._items():
                context = self._begin_item()
                try:
                    result = self._serialize_result(context.run(self._call, value))
                except BaseException as error:
                    context.run(self._record_failure, error)
                else:
                    self._record_result(result, context)
                if in_thread and self._is_cancelled():
                    # The item swallowed the cancel, which nothing would raise in the next one.
                    break
        except exceptions.CancelledError:
            if not self._outcomes:
                raise
        return self._batch_result()

    async def run_async(self) -> RawValue:
        """Run the batch of an async function, and give its ``BatchResult``.

        An item that passes its timeout is cancelled.
        """
        this_task, items = asyncio.current_task(), self._items()
        assert this_task is not None
        # An interceptor, or an event loop that is closing, may cancel just the task.
        self._is_cancelled = lambda: activity.is_cancelled() or this_task.cancelling() > 0
        while not self._done:
            try:
                await asyncio.create_task(self._run_in_one_task(items))
            except asyncio.CancelledError:
                # This may also come from an item that has cancelled its own task and then returned.
                if not self._outcomes or (this_task.cancelling() and not activity.is_cancelled()):
                    raise
            if self._is_cancelled():
                break
        return self._batch_result()

    async def _run_in_one_task(self, items: Iterator[object]) -> None:
        """Run items until one has waited or has cancelled the task, or until the next check.

        So no two items that wait share a task. A task for every item would take longer than a
        quick item does. Ending at each check keeps quick items from blocking heartbeats.
        """
        task, check = asyncio.current_task(), None
        assert task is not None
        for value in items:
            check = check or self._last_check
            context, waited = self._begin_item(), False
            try:
                coroutine = self._call(value)
                try:
                    awaited = context.run(coroutine.send, None)
                except StopIteration as stop:
                    returned = stop.value
                else:
                    waited = True
                if waited:
                    returned = await self._in_time(task, resume_in(context, coroutine, awaited))
                result = self._serialize_result(returned)
            except BaseException as error:
                context.run(self._record_failure, error)
            else:
                self._record_result(result, context)
            if waited or check != self._last_check or task.cancelling():
                return
        self._done = True

    async def _in_time(self, task: asyncio.Task[None], rest: Awaitable[object]) -> object:
        """Await the rest of the item, and cancel its task if it passes its timeout."""
        if self._batch.alone:
            return await rest

        def expire() -> None:
            self._timed_out = True
            task.cancel()

        left = self._item_began + self._item_seconds - time.monotonic()
        timer = asyncio.get_running_loop().call_later(left, expire)
        try:
            return await rest
        finally:
            timer.cancel()

    def _items(self) -> Iterator[object]:
        """Yield the items in turn, until the batch should stop."""
        serialized = values.unpack(self._request.items)
        for item in self._deserialize_items(
            serialized[:1] if self._request.rate_limited else serialized
        ):
            yield item
            if self._bytes_left <= 0 or self._failure_count >= _MAX_FAILURES:
                return
            now = time.monotonic()
            if now - self._last_check >= _CHECK_INTERVAL_SECONDS:
                self._last_check = now
                out_of_time = now - self._batch.began >= self._request.slice_seconds
                if out_of_time or self._is_cancelled() or activity.is_worker_shutdown():
                    return

    def _deserialize_items(
        self, serialized: list[bytes], step: int = _ITEMS_PER_CONVERSION
    ) -> Iterator[object]:
        """Yield the items, with an ``_UnreadableItem`` for each that the converter refuses."""
        for first in range(0, len(serialized), step):
            some = serialized[first : first + step]
            try:
                items: Iterable[object] = values.deserialize(self._converter, some, self._item_hint)
            except Exception as error:
                items = self._deserialize_items(some, 1) if step > 1 else [_UnreadableItem(error)]
            yield from items

    def _begin_item(self) -> Context:
        """Start the next item's clock, and give the context that it runs in."""
        item = self._item = Item(self._batch, self._first + len(self._outcomes))
        context = self._batch.activity.variant(item.info, item.heartbeat)
        self._timed_out = False
        item.began = self._item_began = time.monotonic()
        return context

    def _call(self, item: object) -> Any:
        if type(item) is _UnreadableItem:
            raise item.error
        return self._fn(item, *self._args.for_one_call())

    def _serialize_result(self, result: object) -> bytes:
        """Serialize ``result``, or give no bytes if the caller does not want results."""
        return values.serialize(self._converter, result) if self._value_bytes else b""

    def _record_result(self, result: bytes, context: Context) -> None:
        seconds = time.monotonic() - self._item_began
        if seconds > self._item_seconds and not self._batch.alone:
            # The server would discard a late result too, if the item had run alone.
            return context.run(self._record_failure, _timeout_error())
        if result:
            if len(result) > self._value_bytes:
                raise too_large(self._describe("the result"), len(result), self._value_bytes)
            self._bytes_left -= len(result) + VALUE_OVERHEAD
        self._busy_seconds += seconds
        self._outcomes.append(result)

    def _record_failure(self, error: BaseException) -> None:
        """Record what the item raised. It is called in the item's context, for the log's sake."""
        if self._is_cancelled():
            if self._batch.alone and not compat.asks_to_complete_async(error):
                raise error
            # The cancel may have caused the error, so it must not cost the item an attempt.
            raise (
                asyncio.CancelledError
                if inspect.iscoroutinefunction(self._fn)
                else exceptions.CancelledError()
            ) from error
        error = _timeout_error() if self._timed_out else self._as_failure(error)
        # If one of these failed the activity, it would pass for the plugin's and end the fan-out.
        looks_fatal = isinstance(error, LimitError | LockLostError) and error.non_retryable
        if self._batch.alone and not looks_fatal:
            raise error
        benign = getattr(error, "category", None) is exceptions.ApplicationErrorCategory.BENIGN
        activity.logger.log(
            logging.DEBUG if benign else logging.WARNING,
            "Item %d failed",
            self._first + len(self._outcomes),
            exc_info=error,
        )
        max_size = self._request.outcome_bytes // 8
        try:
            checkpoint = self._checkpoint()
            failure = values.serialize_failure(self._converter, error, max_size)
        except Exception as refusal:
            # The converter has refused the details of the item's heartbeat, or of its error.
            checkpoint, failure = b"", values.serialize_failure(self._converter, refusal, max_size)
        self._bytes_left -= len(failure) + len(checkpoint) + 3 * VALUE_OVERHEAD
        self._failure_count += 1
        seconds = time.monotonic() - self._item_began
        self._busy_seconds += seconds
        self._outcomes.append(_FailedItem(failure, checkpoint, seconds))

    def _as_failure(self, error: BaseException) -> Exception:
        """Give an exception that fails the item, and that means nothing else to temporalio."""
        if compat.asks_to_complete_async(error):
            return exceptions.ApplicationError(
                f"{self._name}() cannot complete asynchronously, because its items may share an "
                "activity: mark it with @activity.defn in place of @per_item",
                type="TypeError",
                non_retryable=True,
            )
        if isinstance(error, Exception) and not isinstance(
            error, exceptions.CancelledError | StopIteration
        ):
            return error
        failure = exceptions.ApplicationError(str(error), type=type(error).__name__)
        return failure.with_traceback(error.__traceback__)

    def _checkpoint(self) -> bytes:
        """Pack the details of the last heartbeat of the item that began last."""
        if self._item is None or not self._item.checkpoint:
            return b""
        packed = values.pack_all(self._converter, self._item.checkpoint)
        if len(packed) > (max_size := self._request.outcome_bytes):
            raise too_large(self._describe("the heartbeat"), len(packed), max_size)
        return packed

    def _describe(self, what: str) -> str:
        return f"{what} of {self._name}() for item {self._first + len(self._outcomes)}"

    def _batch_result(self) -> RawValue:
        numbered = enumerate(self._outcomes, self._first)
        failed = {index: each for index, each in numbered if isinstance(each, _FailedItem)}
        checkpoints = {index: each.checkpoint for index, each in failed.items() if each.checkpoint}
        result = BatchResult(
            ran=len(self._outcomes),
            seconds=self._busy_seconds,
            results=values.pack([each for each in self._outcomes if type(each) is bytes and each]),
            failures=values.pack([each.failure for each in failed.values()], failed),
            rate_limited=self._request.rate_limited,
        )
        if self._request.item_options.schedule_to_close_seconds:
            result.failure_seconds.extend(each.seconds for each in failed.values())
        if self._item is not None and self._item.index == self._first + result.ran:
            result.interrupted = True
            # The finished items must be handed in, even if this one has to start from nothing.
            with suppress(Exception):
                checkpoints[self._item.index] = self._checkpoint()
        result.checkpoints = values.pack([*checkpoints.values()], checkpoints)
        return wire.encode(result)


def _timeout_error() -> exceptions.TimeoutError:
    """Make the error that the server would give for an item that timed out while running alone."""
    return exceptions.TimeoutError(
        "activity StartToClose timeout",
        type=exceptions.TimeoutType.START_TO_CLOSE,
        last_heartbeat_details=[],
    )

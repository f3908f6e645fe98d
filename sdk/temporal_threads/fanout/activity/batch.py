"""Calling the user's function again and again, inside the activity that runs one batch."""

from __future__ import annotations

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from temporalio import activity, exceptions
from temporalio.common import RawValue

from temporal_threads import compat
from temporal_threads.errors import FanOutError, LimitError
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.combining import Combiner
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.failures import looks_fatal, portable, timeout_error
from temporal_threads.fanout.activity.item import BatchContext, Call, SharedArguments, resume_in
from temporal_threads.fanout.activity.outcomes import BatchOutcomes
from temporal_threads.locks.in_activity.attempt import note_part_failed
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult

# Between quick calls, a batch checks whether it should stop no more often than this.
_CHECK_INTERVAL_SECONDS = 0.01
# Items are converted this many at a time, because nearly half the cost of converting one small
# value is the call itself.
_ITEMS_PER_CONVERSION = 100


@dataclass
class UnreadableItem:
    """The stand-in for an item that the converter refused, and which fails with ``error``."""

    error: Exception


class BatchRunner(ABC):
    """One execution of a batch, which makes one call of the user's function after another.

    A subclass decides which items each call gets, and what its end means for them.

    The batch stops early when its time or its room for results is used up, on a cancel, and when
    the worker shuts down. Nothing is lost by that: it reports the items that are settled, and the
    workflow sends the rest again.

    Each call has its own arguments, context variables and ``activity.info()``. The failure of an
    item is reported in the result. Only an item that runs alone fails the activity, so that the
    server applies the timeouts and the retry policy to it.
    """

    def __init__(self, definition: WorkDefinition, request: BatchRequest) -> None:
        self._definition = definition
        self._fn = definition.fn
        self._request = request
        self._converter = activity.payload_converter()
        self._serialize = values.serializer(self._converter)
        self._args = SharedArguments(self._converter, request.args, definition.argument_types)
        self._batch = BatchContext(request)
        self._is_cancelled = self._batch.activity.is_cancelled
        self._indexes, self._items = items_of(request)
        self._outcomes = BatchOutcomes(definition, request, self._indexes)
        self._combiner = Combiner(definition, request) if request.combines else None
        self._wants_results = bool(request.value_bytes)
        self._call_seconds = request.item_seconds
        if request.version and (total := request.item_options.schedule_to_close_seconds):
            self._call_seconds = min(request.item_seconds, total - request.earlier.seconds)
        self._current: Call | None = None
        """The call that began last."""
        self._call_began = self._last_check = time.monotonic()
        self._done = self._timed_out = False

    @abstractmethod
    def _calls(self) -> Iterator[tuple[Sequence[int], object]]:
        """Yield the items' indexes and the first argument of each call, until it should stop."""

    @abstractmethod
    def _call(self, argument: object) -> Any:
        """Call the user's function."""

    @abstractmethod
    def _record_return(self, result: object, seconds: float) -> None:
        """Record what the call returned in time."""

    @abstractmethod
    def _record_raise(self, error: BaseException, seconds: float) -> None:
        """Record what the call raised."""

    @abstractmethod
    def _describe_rest(self, result: BatchResult) -> None:
        """Add to ``result`` what the workflow should know about the items that are not settled."""

    def run_sync(self) -> RawValue:
        """Run the batch of a sync function, and give its ``BatchResult``.

        A sync call cannot be interrupted at its timeout, so it is failed when it returns late.
        """
        try:
            self._raise_if_unpaced()
            self._make_sync_calls()
            for _ in self._combine():
                pass
            return self._batch_result()
        except (FanOutError, LimitError) as error:
            if self._batch.activity.in_thread:
                raise
            raise portable(self._converter, error, self._request.outcome_bytes) from None

    async def run_async(self) -> RawValue:
        """Run the batch of an async function, and give its ``BatchResult``.

        A call that passes its timeout is cancelled.
        """
        self._raise_if_unpaced()
        this_task, calls = asyncio.current_task(), self._calls()
        assert this_task is not None
        # An interceptor, or an event loop that is closing, may cancel just the task.
        self._is_cancelled = lambda: activity.is_cancelled() or this_task.cancelling() > 0
        while not self._done:
            try:
                await asyncio.create_task(self._run_in_one_task(calls))
            except asyncio.CancelledError:
                # This may also come from a call that has cancelled its own task and then returned.
                only_task = this_task.cancelling() and not activity.is_cancelled()
                if not self._outcomes.settled or only_task:
                    raise
            if self._is_cancelled():
                break
        for _ in self._combine():
            if self._is_time_to_check():
                # A slow combine must not block heartbeats.
                await asyncio.sleep(0)
        return self._batch_result()

    def _raise_if_unpaced(self) -> None:
        if self._request.paced and not self._request.has_tokens:
            raise FanOutError(
                f"the worker that took {self._definition.name}() has no ThreadsPlugin, which rate= "
                "needs: add it to every worker on its task queue",
                non_retryable=True,
            )

    def _make_sync_calls(self) -> None:
        in_thread = self._batch.activity.in_thread
        try:
            for indexes, argument in self._calls():
                if in_thread and self._is_cancelled():
                    # Something has swallowed the cancel, which nothing would raise in this call.
                    raise exceptions.CancelledError
                context = self._begin_call(indexes)
                try:
                    returned = context.run(self._call, argument)
                except BaseException as error:
                    context.run(self._call_raised, error)
                else:
                    context.run(self._call_returned, returned)
        except exceptions.CancelledError:
            if not self._outcomes.settled:
                raise

    async def _run_in_one_task(self, calls: Iterator[tuple[Sequence[int], object]]) -> None:
        """Make calls until one has waited or has cancelled the task, or until the next check.

        So no two calls that wait share a task. A task for every call would take longer than a
        quick item does. Ending at each check keeps quick items from blocking heartbeats.
        """
        task, check = asyncio.current_task(), None
        assert task is not None
        for indexes, argument in calls:
            check = check or self._last_check
            context, waited = self._begin_call(indexes), False
            try:
                coroutine = self._call(argument)
                try:
                    awaited = context.run(coroutine.send, None)
                except StopIteration as stop:
                    returned = stop.value
                else:
                    waited = True
                if waited:
                    returned = await self._in_time(task, resume_in(context, coroutine, awaited))
            except BaseException as error:
                context.run(self._call_raised, error)
            else:
                context.run(self._call_returned, returned)
            if waited or check != self._last_check or task.cancelling():
                return
        self._done = True

    async def _in_time(self, task: asyncio.Task[None], rest: Awaitable[object]) -> object:
        """Await the rest of the call, and cancel its task if it passes its timeout."""
        if self._batch.alone:
            return await rest

        def expire() -> None:
            self._timed_out = True
            task.cancel()

        left = self._call_began + self._call_seconds - time.monotonic()
        timer = asyncio.get_running_loop().call_later(left, expire)
        try:
            return await rest
        finally:
            timer.cancel()

    def _should_stop(self) -> bool:
        """Whether the batch should make no further call."""
        if self._outcomes.is_full:
            return True
        return self._is_time_to_check() and (
            self._last_check - self._batch.began >= self._request.slice_seconds
            or self._is_cancelled()
            or activity.is_worker_shutdown()
        )

    def _is_time_to_check(self) -> bool:
        now = time.monotonic()
        if now - self._last_check < _CHECK_INTERVAL_SECONDS:
            return False
        self._last_check = now
        return True

    def _deserialize_items(
        self, serialized: list[bytes], step: int = _ITEMS_PER_CONVERSION
    ) -> Iterator[object]:
        """Yield the items, with an ``UnreadableItem`` for each that the converter refuses."""
        hint = self._definition.item_type
        for first in range(0, len(serialized), step):
            some = serialized[first : first + step]
            try:
                items: Iterable[object] = values.deserialize(self._converter, some, hint)
            except Exception as error:
                self._raise_if_cancelled(error)
                items = self._deserialize_items(some, 1) if step > 1 else [UnreadableItem(error)]
            yield from items

    def _begin_call(self, indexes: Sequence[int]) -> Context:
        """Start the next call's clock, and give the context that it runs in."""
        call = self._current = Call(self._batch, indexes)
        context = self._batch.activity.variant(call.info, call.heartbeat)
        self._timed_out = False
        call.began = self._call_began = time.monotonic()
        return context

    # These two run in the call's context, so that the log names the call.

    def _call_returned(self, returned: object) -> None:
        seconds = time.monotonic() - self._call_began
        if seconds > self._call_seconds and not self._batch.alone:
            # The server would discard a late result too, if the call had been an activity.
            return self._call_raised(timeout_error())
        self._outcomes.busy_seconds += seconds
        self._record_return(returned, seconds)

    def _call_raised(self, error: BaseException) -> None:
        self._raise_if_cancelled(error)
        note_part_failed(self._call_began)
        seconds = time.monotonic() - self._call_began
        self._outcomes.busy_seconds += seconds
        self._record_raise(timeout_error() if self._timed_out else error, seconds)

    def _settle_with_result(self, result: object, seconds: float) -> None:
        """Record the result of the next item, or its failure if the converter refuses that."""
        if self._combiner:
            self._combiner.check(result)
        try:
            serialized = self._serialize(result) if self._wants_results else b""
        except Exception as refusal:
            self._settle_with_error(refusal, seconds)
        else:
            self._outcomes.add_result(serialized)

    def _settle_with_error(self, error: BaseException, seconds: float) -> None:
        """Record that the attempt at the next item has failed after ``seconds``."""
        self._raise_if_cancelled(error)
        error = self._as_failure(error)
        # If such an error failed the activity, it would pass for the plugin's and end the fan-out.
        if self._batch.alone and not looks_fatal(error):
            raise error
        call = self._call_of_next_item()
        self._outcomes.add_failure(error, seconds, call.checkpoint if call else ())

    def _raise_if_cancelled(self, error: BaseException) -> None:
        """Raise the cancel if there has been one, as it may have caused ``error``.

        Such an error must not cost an item an attempt.
        """
        if not self._is_cancelled():
            return
        if self._batch.alone and not compat.asks_to_complete_async(error):
            raise error
        raise (
            asyncio.CancelledError
            if inspect.iscoroutinefunction(self._fn)
            else exceptions.CancelledError()
        ) from error

    def _as_failure(self, error: BaseException) -> Exception:
        """Give an exception that fails the item, and that means nothing else to temporalio."""
        if compat.asks_to_complete_async(error):
            return exceptions.ApplicationError(
                f"{self._definition.name}() cannot complete asynchronously, because its items may "
                "share an activity: mark it with @activity.defn in place of "
                f"{self._definition.decorator}",
                type="TypeError",
                non_retryable=True,
            )
        if isinstance(error, Exception) and not isinstance(
            error, exceptions.CancelledError | StopIteration
        ):
            return error
        failure = exceptions.ApplicationError(str(error), type=type(error).__name__)
        return failure.with_traceback(error.__traceback__)

    def _call_of_next_item(self) -> Call | None:
        """Give the call that began last, if it was for the first unsettled item and no other."""
        call, position = self._current, len(self._outcomes.settled)
        if call and len(call.indexes) == 1 and position < len(self._indexes):
            return call if call.indexes[0] == self._indexes[position] else None
        return None

    def _combine(self) -> Iterator[None]:
        """Combine the results into one if the request asks for that, and yield after each step.

        This comes after the last call, so that the total is of exactly the items that are reported.
        If a cancel interrupts it, the activity fails and none of its items is counted.
        """
        if self._combiner:
            began = time.monotonic()
            yield from self._combiner.combine(self._outcomes.results())
            self._outcomes.busy_seconds += time.monotonic() - began

    def _batch_result(self) -> RawValue:
        result, checkpoints = BatchResult(), {}
        self._describe_rest(result)
        if call := self._call_of_next_item():
            result.interrupted = True
            # The finished items must be handed in, even if this one has to start from nothing.
            with suppress(Exception):
                checkpoints[call.indexes[0]] = self._outcomes.pack_checkpoint(call.checkpoint)
        results = self._combiner.totals if self._combiner else self._outcomes.results()
        return self._outcomes.encode(result, results, checkpoints)


def items_of(request: BatchRequest) -> tuple[Sequence[int], list[bytes]]:
    """Give the indexes of a request's items, and the serialized items."""
    return values.unpack_from(request.first, request.newer_items or request.items)

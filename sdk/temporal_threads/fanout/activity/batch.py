"""Running the items of one batch, inside the activity of a ``@per_item`` function."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from temporalio import activity, exceptions
from temporalio.common import RawValue

from temporal_threads.errors import LimitError
from temporal_threads.fanout import values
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
class PerItemDefinition:
    """A ``@per_item`` function and its activity type.

    The type hints are resolved on first use, as they may name classes that are defined after the
    function.
    """

    name: str
    fn: Callable[..., Any]

    @cached_property
    def hints(self) -> dict[str, type]:
        return get_type_hints(self.fn)

    @cached_property
    def parameter_hints(self) -> list[type | None]:
        return [self.hints.get(name) for name in inspect.signature(self.fn).parameters]


@dataclass
class _UnreadableItem:
    """The stand-in for an item that the converter refused. Running it raises ``error``."""

    error: Exception


class BatchRunner:
    """One execution of a batch, which runs its items one after another.

    It stops early when its time or its room for results is used up, after many failures, on a
    cancel, and when the worker shuts down. Nothing is lost by that: it reports the items that ran,
    and the workflow sends the rest again.

    An item's failure is reported in the result. Only an item that runs alone fails the activity,
    so that the server applies the timeouts and the retry policy to it.
    """

    def __init__(self, definition: PerItemDefinition, argument: RawValue) -> None:
        self._fn = definition.fn
        self._name = definition.name
        self._request = request = wire.decode(argument, BatchRequest)
        self._converter = activity.payload_converter()
        self._item_hint, *hints = definition.parameter_hints
        self._args = [
            values.deserialize(self._converter, [arg], hint)[0]
            for arg, hint in zip(values.unpack(request.args), hints, strict=False)
        ]
        self._value_bytes, self._item_seconds = request.value_bytes, request.item_seconds
        # Each entry says whether an item succeeded, and holds its result or failure. One append
        # records all of that, because temporalio can raise a cancel in a sync activity's thread
        # between any two statements.
        self._outcomes: list[tuple[bool, bytes]] = []
        self._failure_count = 0
        self._bytes_left = request.outcome_bytes
        self._busy_seconds = 0.0
        self._began = self._item_began = self._last_check = time.monotonic()

    def run_sync(self) -> RawValue:
        """Run the batch of a sync function, and give its ``BatchResult``.

        A sync item cannot be interrupted at its timeout, so it is failed when it returns late.
        """
        try:
            for item in self._items():
                try:
                    result = self._serialize_result(self._call(item))
                except Exception as error:
                    self._record_failure(error)
                else:
                    self._record_result(result)
        except exceptions.CancelledError:
            if not self._outcomes:
                raise
        return self._batch_result()

    async def run_async(self) -> RawValue:
        """Run the batch of an async function, and give its ``BatchResult``.

        An item that passes its timeout is cancelled, and the batch ends with it.
        """
        loop, last_yield = asyncio.get_running_loop(), None
        try:
            async with asyncio.timeout(None) as timeout:
                for item in self._items():
                    # Yielding and moving the deadline are too slow to do for every quick item, so
                    # they are done once for each check, and the deadline allows for that interval.
                    if last_yield != self._last_check and not self._request.alone:
                        timeout.reschedule(None)
                        # Items that never wait would otherwise block heartbeats and cancels.
                        await asyncio.sleep(0)
                        timeout.reschedule(
                            loop.time() + self._item_seconds + _CHECK_INTERVAL_SECONDS
                        )
                        last_yield = self._last_check = self._item_began = time.monotonic()
                    try:
                        result = self._serialize_result(await self._call(item))
                    except Exception as error:
                        self._record_failure(error)
                    else:
                        self._record_result(result)
                    if timeout.expired():
                        # The item swallowed its cancellation, and an expired timeout cannot be
                        # set again for the next item.
                        break
        except TimeoutError:
            if not timeout.expired():
                raise
            self._record_failure(_timeout_error())
        except asyncio.CancelledError:
            if not self._outcomes or not activity.is_cancelled():
                raise
        return self._batch_result()

    def _items(self) -> Iterator[object]:
        """Yield the items in turn and time them, until the batch should stop."""
        for item in self._deserialize_items(values.unpack(self._request.items)):
            yield item
            now = time.monotonic()
            self._busy_seconds += now - self._item_began
            self._item_began = now
            if self._bytes_left <= 0 or self._failure_count >= _MAX_FAILURES:
                return
            if now - self._last_check >= _CHECK_INTERVAL_SECONDS:
                self._last_check = now
                out_of_time = now - self._began >= self._request.slice_seconds
                if out_of_time or activity.is_cancelled() or activity.is_worker_shutdown():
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

    def _call(self, item: object) -> Any:
        if type(item) is _UnreadableItem:
            raise item.error
        return self._fn(item, *self._args)

    def _serialize_result(self, result: object) -> bytes:
        """Serialize ``result``, or give no bytes if the caller does not want results."""
        return values.serialize(self._converter, result) if self._value_bytes else b""

    def _record_result(self, result: bytes) -> None:
        if time.monotonic() - self._item_began > self._item_seconds and not self._request.alone:
            # The server would discard a late result too, if the item had run alone.
            return self._record_failure(_timeout_error())
        if result:
            if len(result) > self._value_bytes:
                raise self._too_large(result)
            self._bytes_left -= len(result) + VALUE_OVERHEAD
        self._outcomes.append((True, result))

    def _record_failure(self, error: Exception) -> None:
        if self._request.alone:
            raise error
        if activity.is_cancelled():
            # The cancel may have caused the error, so it must not cost the item an attempt.
            raise (
                asyncio.CancelledError
                if inspect.iscoroutinefunction(self._fn)
                else exceptions.CancelledError()
            ) from error
        activity.logger.warning("Item %d failed", self._current_index, exc_info=error)
        failure = values.serialize_failure(self._converter, error, self._request.outcome_bytes // 8)
        self._bytes_left -= len(failure) + VALUE_OVERHEAD
        self._failure_count += 1
        self._outcomes.append((False, failure))

    @property
    def _current_index(self) -> int:
        return self._request.first + len(self._outcomes)

    def _too_large(self, result: bytes) -> LimitError:
        what = f"the result of {self._name}() for item {self._current_index}"
        return too_large(what, len(result), self._value_bytes)

    def _batch_result(self) -> RawValue:
        numbered = enumerate(self._outcomes, self._request.first)
        failures = {index: value for index, (succeeded, value) in numbered if not succeeded}
        results = [value for succeeded, value in self._outcomes if succeeded and value]
        return wire.encode(
            BatchResult(
                ran=len(self._outcomes),
                seconds=self._busy_seconds + time.monotonic() - self._item_began,
                results=values.pack(results),
                failures=values.pack([*failures.values()], failures),
            )
        )


def _timeout_error() -> exceptions.TimeoutError:
    """Make the error that the server would give for an item that timed out while running alone."""
    return exceptions.TimeoutError(
        "activity StartToClose timeout",
        type=exceptions.TimeoutType.START_TO_CLOSE,
        last_heartbeat_details=[],
    )

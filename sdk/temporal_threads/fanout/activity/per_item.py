"""``@per_item``: a function of one item, and the activity that runs it over a batch."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ParamSpec, Protocol, TypeVar, cast, get_type_hints, overload

from temporalio import activity, exceptions
from temporalio.common import RawValue

from temporal_threads.errors import LimitError
from temporal_threads.fanout import values
from temporal_threads.proto.fanout_pb2 import Batch, Outcome
from temporal_threads.runtime import wire

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

FAILURES_PER_BATCH = 32
"""Each may need an activity of its own, so one batch must not bring a run thousands."""

# Between quick items, a batch looks up no more often than this.
_TICK_SECONDS = 0.01
# Nearly half the cost of converting a small value is the call.
_READ_TOGETHER = 100


class PerItemFunction(Protocol[P, T_co]):
    """A function marked with ``@per_item``."""

    __name__: str
    activity: Callable[..., Any]
    """The activity to register on workers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


@dataclass
class Definition:
    name: str
    fn: Callable[..., Any]

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.fn)

    @cached_property
    def parameter_hints(self) -> list[Any]:
        return [self.hints.get(name) for name in inspect.signature(self.fn).parameters]


def definition_of(fn: object) -> Definition | None:
    return getattr(fn, "__per_item_definition__", None)


@overload
def per_item(fn: Callable[P, T], /) -> PerItemFunction[P, T]: ...


@overload
def per_item(*, name: str | None = None) -> Callable[[Callable[P, T]], PerItemFunction[P, T]]: ...


def per_item(fn: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Let ``parallel_map`` and ``for_each`` run ``fn(item, *args)`` many items to an activity.

    It stays an ordinary function. Register ``fn.activity`` on the worker; its activity type is
    ``name``, by default the function's name. A sync function runs on the worker's
    ``activity_executor``.
    """

    def mark(fn: Any) -> Any:
        _check(fn)
        definition = Definition(name or fn.__name__, fn)

        async def run_async(batch: RawValue) -> RawValue:
            return await _Batch(definition, batch).run_async()

        def run_sync(batch: RawValue) -> RawValue:
            return _Batch(definition, batch).run_sync()

        run = cast(Any, run_async if inspect.iscoroutinefunction(fn) else run_sync)
        # The name that a process pool finds it by.
        run.__module__, run.__qualname__ = fn.__module__, f"{fn.__qualname__}.activity"
        run.__per_item_activity__ = True
        fn.activity = activity.defn(name=definition.name)(run)
        fn.__per_item_definition__ = definition
        return fn

    return mark if fn is None else mark(fn)


def _check(fn: Any) -> None:
    if (
        not inspect.isfunction(fn)
        or inspect.isgeneratorfunction(fn)
        or inspect.isasyncgenfunction(fn)
    ):
        raise TypeError(f"@per_item needs a plain or async function, not {fn!r}")
    parameters = list(inspect.signature(fn).parameters.values())
    if not parameters or parameters[0].name == "self":
        raise TypeError(f"@per_item needs a function whose first parameter is the item: {fn!r}")
    for parameter in parameters:
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not positional and parameter.default is parameter.empty:
            raise TypeError(
                f"@per_item {fn.__name__}() cannot take {parameter}: it gets the item and a fixed "
                "list of positional arguments"
            )


@dataclass
class _Unreadable:
    error: Exception


class _Batch:
    """Runs items one after another. Stopping early is never a loss: the rest are sent again."""

    def __init__(self, definition: Definition, sent: RawValue) -> None:
        self._fn = definition.fn
        self._name = definition.name
        self._batch = batch = wire.decode(sent, Batch)
        self._converter = activity.payload_converter()
        self._item_hint, *hints = definition.parameter_hints
        self._args = [
            values.deserialize(self._converter, [arg], hint)[0]
            for arg, hint in zip(values.unpack(batch.args), hints, strict=False)
        ]
        self._value_bytes, self._item_seconds = batch.value_bytes, batch.item_seconds
        # One append settles an item, as a cancel can reach a thread between any two statements.
        self._outcomes: list[tuple[bool, bytes]] = []
        self._failures = 0
        self._room = batch.outcome_bytes
        self._busy = 0.0
        self._began = self._item_began = self._ticked = time.monotonic()

    def run_sync(self) -> RawValue:
        try:
            for item in self._items():
                try:
                    result = self._keep(self._call(item))
                except Exception as error:
                    self._fail(error)
                else:
                    self._succeed(result)
        except exceptions.CancelledError:
            if not self._outcomes:
                raise
        return self._outcome()

    async def run_async(self) -> RawValue:
        loop, yielded = asyncio.get_running_loop(), None
        try:
            async with asyncio.timeout(None) as limit:
                for item in self._items():
                    if yielded != self._ticked and not self._batch.alone:
                        limit.reschedule(None)
                        # Items that never wait would keep heartbeats and cancels out.
                        await asyncio.sleep(0)
                        limit.reschedule(loop.time() + self._item_seconds + _TICK_SECONDS)
                        yielded = self._ticked = self._item_began = time.monotonic()
                    try:
                        result = self._keep(await self._call(item))
                    except Exception as error:
                        self._fail(error)
                    else:
                        self._succeed(result)
                    if limit.expired():
                        break
        except TimeoutError:
            if not limit.expired():
                raise
            self._fail(_timeout())
        except asyncio.CancelledError:
            if not self._outcomes or not activity.is_cancelled():
                raise
        return self._outcome()

    def _items(self) -> Iterator[Any]:
        for item in self._read(values.unpack(self._batch.items)):
            yield item
            now = time.monotonic()
            self._busy += now - self._item_began
            self._item_began = now
            if self._room <= 0 or self._failures >= FAILURES_PER_BATCH:
                return
            if now - self._ticked >= _TICK_SECONDS:
                self._ticked = now
                out_of_time = now - self._began >= self._batch.slice_seconds
                if out_of_time or activity.is_cancelled() or activity.is_worker_shutdown():
                    return

    def _read(self, sent: list[bytes], step: int = _READ_TOGETHER) -> Iterator[Any]:
        """The items, with an ``_Unreadable`` for each that the converter refuses."""
        for first in range(0, len(sent), step):
            some = sent[first : first + step]
            try:
                items: Iterable[Any] = values.deserialize(self._converter, some, self._item_hint)
            except Exception as error:
                items = self._read(some, 1) if step > 1 else [_Unreadable(error)]
            yield from items

    def _call(self, item: Any) -> Any:
        if type(item) is _Unreadable:
            raise item.error
        return self._fn(item, *self._args)

    def _keep(self, result: Any) -> bytes:
        return values.serialize(self._converter, result) if self._value_bytes else b""

    def _succeed(self, result: bytes) -> None:
        if time.monotonic() - self._item_began > self._item_seconds and not self._batch.alone:
            # As the server treats a result that comes late.
            return self._fail(_timeout())
        if result:
            if len(result) > self._value_bytes:
                raise self._too_large(result)
            self._room -= len(result) + values.VALUE_OVERHEAD
        self._outcomes.append((True, result))

    def _fail(self, error: Exception) -> None:
        if self._batch.alone:
            raise error
        if activity.is_cancelled():
            raise (
                asyncio.CancelledError
                if inspect.iscoroutinefunction(self._fn)
                else exceptions.CancelledError()
            ) from error
        activity.logger.warning("Item %d failed", self._index, exc_info=error)
        failure = values.serialize_failure(self._converter, error, self._batch.outcome_bytes // 8)
        self._room -= len(failure) + values.VALUE_OVERHEAD
        self._failures += 1
        self._outcomes.append((False, failure))

    @property
    def _index(self) -> int:
        return self._batch.first + len(self._outcomes)

    def _too_large(self, result: bytes) -> LimitError:
        what = f"the result of {self._name}() for item {self._index}"
        return values.too_large(what, len(result), self._value_bytes)

    def _outcome(self) -> RawValue:
        numbered = enumerate(self._outcomes, self._batch.first)
        failures = {index: value for index, (succeeded, value) in numbered if not succeeded}
        results = [value for succeeded, value in self._outcomes if succeeded and value]
        return wire.encode(
            Outcome(
                ran=len(self._outcomes),
                seconds=self._busy + time.monotonic() - self._item_began,
                results=values.pack(results),
                failures=values.pack([*failures.values()], failures),
            )
        )


def _timeout() -> exceptions.TimeoutError:
    return exceptions.TimeoutError(
        "activity StartToClose timeout",
        type=exceptions.TimeoutType.START_TO_CLOSE,
        last_heartbeat_details=[],
    )

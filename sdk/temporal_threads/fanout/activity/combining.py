"""Making one result of many, for ``map_reduce``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from temporalio import activity

from temporal_threads.errors import FanOutError
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.failures import portable, summarize
from temporal_threads.fanout.sizes import too_large
from temporal_threads.fanout.totals import deserialize_totals
from temporal_threads.proto.fanout_pb2 import BatchRequest


class Combiner:
    """Combines the subtotals of a request and the results of its items into one total.

    The user's ``combine`` only ever sees values that were serialized and then read by the return
    hint. So it may change them, and it sees the same types however the items were batched.
    """

    def __init__(self, definition: WorkDefinition, request: BatchRequest) -> None:
        if definition.combine is None:
            raise FanOutError(
                f"{definition.name}() has no combine= on the worker that took it: deploy "
                f"{definition.decorator}(combine=...) to every worker on its task queue",
                non_retryable=True,
            )
        self._definition = definition
        self._combine = definition.combine
        self._request = request
        self._converter = activity.payload_converter()
        self.totals: list[bytes] = []
        """The serialized total once ``combine`` has ended, unless there was nothing to combine."""

    def check(self, result: object) -> None:
        """Refuse a result that the converter would cut short, as it reads it by the return hint."""
        if self._definition.result_type is int and isinstance(result, float) and result % 1:
            raise self._failure(TypeError(f"{result!r} is not an int"))

    def combine(self, results: list[bytes]) -> Iterator[None]:
        """Work out ``totals`` from serialized ``results``, and yield after each step."""
        totals = [*values.unpack(self._request.subtotals), *results]
        if totals:
            try:
                hint = self._definition.result_type
                parts = deserialize_totals(self._converter, totals, hint)
                yield from self._reduce(parts)
                totals = [values.serialize(self._converter, parts[0])]
                # A total that does not fit the hint would otherwise fail the caller's task.
                deserialize_totals(self._converter, totals, hint)
            except GeneratorExit:
                raise
            except BaseException as error:
                if activity.is_cancelled():
                    raise
                cause = portable(self._converter, error, self._request.outcome_bytes // 8)
                raise self._failure(error) from cause
        if totals and (size := len(totals[0])) > (max_size := self._request.value_bytes):
            fix = "keep less in it, or store each result and use for_each()"
            raise too_large(f"the total of {self._definition.name}()", size, max_size, fix)
        self.totals = totals

    def _reduce(self, parts: list[Any]) -> Iterator[None]:
        """Combine ``parts`` into ``parts[0]``.

        They are paired as in a tree. From left to right, a ``combine`` that copies its arguments
        would copy the growing total once for each part.
        """
        stride = 1
        while stride < len(parts):
            for left in range(0, len(parts) - stride, 2 * stride):
                combined = self._combine(parts[left], parts[left + stride])
                if combined is None and parts[left] is not None:
                    raise ValueError("combine returned None, and must return the combined value")
                parts[left] = combined
                parts[left + stride] = None
                yield
            stride *= 2

    def _failure(self, error: BaseException) -> FanOutError:
        name = self._definition.name
        message = f"the results of {name}() could not be combined: {summarize(error)}"
        if self._definition.result_type is None:
            message += f" (give {name}() a return hint, by which its results can be read)"
        elif isinstance(error, TypeError):
            message += f" (the return hint of {name}() must fit its results and their total)"
        return FanOutError(message, non_retryable=True)

"""Running the batch of a ``@per_item`` function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from temporal_threads.fanout.activity.batch import BatchRunner, UnreadableItem
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.give_back import offer_rest
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult


class ItemRunner(BatchRunner):
    """A batch that calls its function for each item. What a call raises is its item's failure."""

    def __init__(self, definition: WorkDefinition, request: BatchRequest) -> None:
        super().__init__(definition, request)
        self._has_given_back = False
        offer_rest(request, len(self._items), self._give_back_rest)

    def _give_back_rest(self) -> int:
        # The flag is set first. So another thread can begin only the first item that is unsettled.
        self._has_given_back = True
        return len(self._outcomes.settled) + 1

    def _calls(self) -> Iterator[tuple[Sequence[int], object]]:
        serialized = self._items[:1] if self._request.rate_limited else self._items
        for index, item in zip(self._indexes, self._deserialize_items(serialized), strict=False):
            yield (index,), item
            if self._has_given_back or self._should_stop():
                return

    def _call(self, argument: object) -> Any:
        if type(argument) is UnreadableItem:
            raise argument.error
        return self._fn(argument, *self._args.for_one_call())

    _record_return = BatchRunner._settle_with_result
    _record_raise = BatchRunner._settle_with_error

    def _describe_rest(self, result: BatchResult) -> None:
        result.rate_limited = self._request.rate_limited

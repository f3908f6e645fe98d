"""The results and failures that have yet to go to the caller. This module does no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import (
    MAX_COST_PER_MESSAGE,
    VALUE_OVERHEAD,
    conversion_cost,
    packed_size,
)
from temporal_threads.proto.fanout_pb2 import ResultDelivery


class ResultOutbox:
    """A queue of serialized results and failures, which leave it one delivery at a time.

    A delivery holds at most ``delivery_bytes``, and about as much as the caller can convert in one
    workflow task.
    """

    def __init__(self, delivery_bytes: int) -> None:
        self._delivery_bytes = delivery_bytes
        # Each entry is an item's index, its result or failure, and whether it is a failure.
        self._entries: deque[tuple[int, bytes, bool]] = deque()
        self._cost = 0
        self.size = 0
        """The most bytes that the entries can take once they are packed."""

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def deliveries_needed(self) -> float:
        """How many deliveries the entries would fill, as a fraction."""
        return max(self._cost / MAX_COST_PER_MESSAGE, self.size / self._delivery_bytes)

    @property
    def failed_indexes(self) -> list[int]:
        return [index for index, _, failed in self._entries if failed]

    def add(self, indexes: Iterable[int], outcomes: list[bytes], *, failed: bool = False) -> None:
        """Queue the results of the items at ``indexes``, or their failures if ``failed``."""
        self._entries.extend((i, value, failed) for i, value in zip(indexes, outcomes, strict=True))
        self.size += packed_size(outcomes)
        self._cost += sum(map(conversion_cost, outcomes))

    def take(self) -> ResultDelivery:
        """Remove as many entries as one delivery holds, and at least one if there are any."""
        results: dict[int, bytes] = {}
        failures: dict[int, bytes] = {}
        size = cost = 0
        while self._entries and cost < MAX_COST_PER_MESSAGE:
            index, value, failed = self._entries[0]
            entry_size = len(value) + VALUE_OVERHEAD
            if size and size + entry_size > self._delivery_bytes:
                break
            size += entry_size
            cost += conversion_cost(value)
            (failures if failed else results)[index] = value
            self._entries.popleft()
        self.size -= size
        self._cost -= cost
        return ResultDelivery(
            results=values.pack([*results.values()], results),
            failures=values.pack([*failures.values()], failures),
        )

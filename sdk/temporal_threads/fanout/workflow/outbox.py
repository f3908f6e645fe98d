"""A fan-out workflow's line to its caller: results go up it, and a sequence's items come down.

One delivery is open at a time, and the caller answers only if its history has room for another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from temporal_threads.fanout import values
from temporal_threads.proto.fanout_pb2 import Delivery, Supply
from temporal_threads.runtime.signals import Signal

DELIVERY = Signal("temporal-threads.delivery", Delivery)
SUPPLY = Signal("temporal-threads.supply", Supply)


class Outbox:
    def __init__(self, message_bytes: int) -> None:
        self._message_bytes = message_bytes
        self._entries: deque[tuple[int, bytes, bool]] = deque()
        self._effort = 0
        self.weight = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def messages(self) -> float:
        """How many deliveries it would fill."""
        return max(self._effort / values.EFFORT_PER_MESSAGE, self.weight / self._message_bytes)

    def add(self, indexes: Iterable[int], outcomes: list[bytes], *, failed: bool = False) -> None:
        self._entries.extend((i, value, failed) for i, value in zip(indexes, outcomes, strict=True))
        self.weight += values.weigh(outcomes)
        self._effort += sum(map(values.effort, outcomes))

    def take(self) -> Delivery:
        """As much as one message holds, and at least one outcome if there is any."""
        results: dict[int, bytes] = {}
        failures: dict[int, bytes] = {}
        size = effort = 0
        while self._entries and effort < values.EFFORT_PER_MESSAGE:
            index, value, failed = self._entries[0]
            weight = len(value) + values.VALUE_OVERHEAD
            if size and size + weight > self._message_bytes:
                break
            size += weight
            effort += values.effort(value)
            (failures if failed else results)[index] = value
            self._entries.popleft()
        self.weight -= size
        self._effort -= effort
        return Delivery(
            results=values.pack([*results.values()], results),
            failures=values.pack([*failures.values()], failures),
        )

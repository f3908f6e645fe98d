"""The items that are waiting to run. This module does no I/O."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import VALUE_OVERHEAD, packed_size
from temporal_threads.proto.fanout_pb2 import CarriedRange, EarlierAttempts

# Each round of splitting a failed batch may cost a whole timeout. Splitting in ten takes the
# largest automatic batch down to single items in three rounds.
_SPLIT_WAYS = 10
# The most bytes that a ``CarriedRange`` takes besides its items.
_RANGE_OVERHEAD = 100


@dataclass
class ItemRange:
    """Consecutive items of the input, serialized, of which the first has the index ``first``."""

    first: int
    items: list[bytes]
    max_batch: int = 0
    """The most of these items that may share a batch, or zero for no limit."""
    retry_at: float = 0
    """When the next attempt is due, for a single item that has run before. Otherwise zero."""
    earlier: EarlierAttempts = field(default_factory=EarlierAttempts)
    size: int = field(init=False)
    """The most bytes that carrying this range to the next run can take."""

    def __post_init__(self) -> None:
        self.size = packed_size(self.items) + len(self.earlier.checkpoint) + _RANGE_OVERHEAD

    def after(self, count: int) -> ItemRange:
        """Give the range without its first ``count`` items."""
        return ItemRange(self.first + count, self.items[count:], self.max_batch, 0, self.earlier)

    def split(self) -> ItemRange:
        """Give the same items, marked to run again in smaller batches than this one."""
        max_batch = math.ceil(len(self.items) / _SPLIT_WAYS)
        earlier = EarlierAttempts(count=self.earlier.count + 1)
        return ItemRange(self.first, self.items, max_batch, 0, earlier)


class Backlog:
    """The items that are ready to run, and the items that are waiting for a retry.

    Ready items leave in order of index, so an item that was put back does not wait behind newer
    ones. Retries leave in the order in which they are due.
    """

    def __init__(self, carried: Iterable[CarriedRange] = ()) -> None:
        # Both lists are heaps. Their entries are (first, items, max_batch, earlier) and
        # (retry_at, first, range).
        self._ready: list[tuple[int, deque[bytes], int, EarlierAttempts]] = []
        self._retries: list[tuple[float, int, ItemRange]] = []
        self.item_count = 0
        """The number of items, including those that are waiting for a retry."""
        self.size = 0
        """The most bytes that carrying the backlog to the next run can take."""
        for each in carried:
            earlier = each.earlier
            if each.retry_at and not earlier.count:
                earlier = EarlierAttempts(count=1, charged=1)
            items = values.unpack(each.items)
            self.add(ItemRange(each.first, items, each.most, each.retry_at, earlier))

    @property
    def retry_count(self) -> int:
        return len(self._retries)

    @property
    def next_retry_at(self) -> float:
        """When the earliest retry is due, or infinity if there is none."""
        return self._retries[0][0] if self._retries else math.inf

    def is_crowded_out(self, now: float, running: int) -> bool:
        """Whether the earliest retry is due, and may not start beside ``running`` activities."""
        return self.next_retry_at <= now and 0 < self._retries[0][2].earlier.crowd <= running

    def add(self, span: ItemRange) -> None:
        if not span.items:
            return
        if span.retry_at:
            heapq.heappush(self._retries, (span.retry_at, span.first, span))
        else:
            entry = (span.first, deque(span.items), span.max_batch, span.earlier)
            heapq.heappush(self._ready, entry)
        self.item_count += len(span.items)
        self.size += span.size

    def take_retry(self, now: float) -> ItemRange | None:
        """Remove and give the earliest retry, if it is due."""
        if self.next_retry_at > now:
            return None
        return self._taken(heapq.heappop(self._retries)[2])

    def take(self, count: int, size: int) -> ItemRange | None:
        """Remove and give up to ``count`` ready items, of up to ``size`` bytes in all.

        If any item is ready, at least one is given, however large it is.
        """
        if not self._ready:
            return None
        first, waiting, max_batch, earlier = heapq.heappop(self._ready)
        items = [waiting.popleft()]
        size -= len(items[0])
        for _ in range(min(count, max_batch or count, len(waiting) + 1) - 1):
            size -= len(waiting[0]) + VALUE_OVERHEAD
            if size < 0:
                break
            items.append(waiting.popleft())
        if waiting:
            heapq.heappush(self._ready, (first + len(items), waiting, max_batch, earlier))
            # One range has become two, and the one that is taken subtracts its overhead below.
            self.size += _RANGE_OVERHEAD
        return self._taken(ItemRange(first, items, max_batch, 0, earlier))

    def _taken(self, span: ItemRange) -> ItemRange:
        self.item_count -= len(span.items)
        self.size -= span.size
        return span

    def carry(self) -> list[CarriedRange]:
        """Give the whole backlog in the form that the next run starts from."""
        return [
            CarriedRange(first=first, items=values.pack([*items]), most=max_batch, earlier=earlier)
            for first, items, max_batch, earlier in self._ready
        ] + [
            CarriedRange(
                first=first, items=values.pack(span.items), retry_at=at, earlier=span.earlier
            )
            for at, first, span in self._retries
        ]

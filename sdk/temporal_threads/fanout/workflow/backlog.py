"""The items that are waiting to run. This module does no I/O."""

from __future__ import annotations

import bisect
import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
    """Serialized items of the input, with their ``indexes`` in ascending order.

    The indexes are a ``range``, except for items that failed in one batch and are retried together.
    """

    indexes: Sequence[int]
    items: list[bytes]
    max_batch: int = 0
    """The most of these items that may share a batch, or zero for no limit."""
    retry_at: float = 0
    """When the next attempt is due, for items that have run before. Otherwise zero."""
    earlier: EarlierAttempts = field(default_factory=EarlierAttempts)
    size: int = field(init=False)
    """The most bytes that carrying this range to the next run can take."""

    was_cut: bool = False
    """Whether these are the items that a running batch has kept. Even one of them is not alone."""

    def __post_init__(self) -> None:
        self.size = packed_size(self.items) + len(self.earlier.checkpoint) + _RANGE_OVERHEAD

    @classmethod
    def starting_at(cls, first: int, items: list[bytes]) -> ItemRange:
        """Make a range of consecutive items that have not run."""
        return cls(range(first, first + len(items)), items)

    @classmethod
    def from_carried(cls, carried: CarriedRange) -> ItemRange:
        earlier = carried.earlier
        if carried.retry_at and not earlier.count:
            earlier = EarlierAttempts(count=1, charged=1)
        indexes, items = values.unpack_from(carried.first, carried.items)
        return cls(indexes, items, carried.most, carried.retry_at, earlier)

    @property
    def first(self) -> int:
        return self.indexes[0]

    def item(self, index: int) -> bytes:
        """Give the item that has ``index`` in the input."""
        return self.items[bisect.bisect_left(self.indexes, index)]

    def packed(self) -> bytes:
        """Pack the items, with their indexes unless those are consecutive."""
        consecutive = self.indexes[-1] - self.first == len(self.items) - 1
        return values.pack(self.items, () if consecutive else self.indexes)

    def carried(self) -> CarriedRange:
        return CarriedRange(
            first=self.first,
            items=self.packed(),
            most=self.max_batch,
            retry_at=self.retry_at,
            earlier=self.earlier,
        )

    def before(self, count: int) -> ItemRange:
        """Give the first ``count`` items, ready to run."""
        return ItemRange(self.indexes[:count], self.items[:count], self.max_batch, 0, self.earlier)

    def after(self, count: int) -> ItemRange:
        """Give the items after the first ``count``, ready to run."""
        return ItemRange(self.indexes[count:], self.items[count:], self.max_batch, 0, self.earlier)

    def cut(self, kept: int) -> ItemRange:
        """Shorten this range to ``kept`` items, and give the others."""
        rest = self.after(kept)
        self.indexes, self.items, self.was_cut = self.indexes[:kept], self.items[:kept], True
        self.size -= packed_size(rest.items)
        return rest

    def split(self, max_batch: int = 0) -> ItemRange:
        """Give the same items, marked to run again in smaller batches than this one."""
        max_batch = max_batch or math.ceil(len(self.items) / _SPLIT_WAYS)
        before = self.earlier
        earlier = EarlierAttempts(
            count=before.count + 1, charged=before.charged, seconds=before.seconds
        )
        return ItemRange(self.indexes, self.items, max_batch, 0, earlier)


class _Ready(NamedTuple):
    """A range from whose front batches are taken. No two have the same ``first``."""

    first: int
    indexes: Sequence[int]
    items: deque[bytes]
    max_batch: int
    earlier: EarlierAttempts

    def as_range(self) -> ItemRange:
        return ItemRange(self.indexes, [*self.items], self.max_batch, 0, self.earlier)


class Backlog:
    """The items that are ready to run, and the items that are waiting for a retry.

    Ready items leave in order of index, so an item that was put back does not wait behind newer
    ones. Retries leave in the order in which they are due.
    """

    def __init__(self, carried: Iterable[CarriedRange] = ()) -> None:
        # Both lists are heaps. A retry's entry is (retry_at, first, range).
        self._ready: list[_Ready] = []
        self._retries: list[tuple[float, int, ItemRange]] = []
        self.item_count = 0
        """The number of items, including those that are waiting for a retry."""
        self.size = 0
        """The most bytes that carrying the backlog to the next run can take."""
        self.retry_count = self.retry_size = 0
        """The same figures, for only the items that are waiting for a retry."""
        for each in carried:
            self.add(ItemRange.from_carried(each))

    @property
    def retry_ranges(self) -> int:
        """How many activities the waiting retries are expected to need."""
        return len(self._retries)

    @property
    def next_retry_at(self) -> float:
        """When the earliest retry is due, or infinity if there is none."""
        return self._retries[0][0] if self._retries else math.inf

    def count_due_retries(self, now: float) -> int:
        return sum(len(span.items) for at, _, span in self._retries if at <= now)

    def is_crowded_out(self, now: float, running: int) -> bool:
        """Whether the earliest retry is due, and may not start beside ``running`` activities."""
        return self.next_retry_at <= now and 0 < self._retries[0][2].earlier.crowd <= running

    def add(self, span: ItemRange) -> None:
        if not span.items:
            return
        if span.retry_at:
            heapq.heappush(self._retries, (span.retry_at, span.first, span))
            self.retry_count += len(span.items)
            self.retry_size += span.size
        else:
            ready = _Ready(
                span.first, span.indexes, deque(span.items), span.max_batch, span.earlier
            )
            heapq.heappush(self._ready, ready)
        self.item_count += len(span.items)
        self.size += span.size

    def take_retry(self, now: float, count: int = 1) -> ItemRange | None:
        """Remove and give up to ``count`` items of the earliest retry, if it is due."""
        if self.next_retry_at > now:
            return None
        span = self._pop_retry()
        if len(span.items) <= count:
            return span
        self.add(replace(span.after(count), retry_at=span.retry_at))
        return replace(span.before(count), retry_at=span.retry_at)

    def take(self, count: int, size: int) -> ItemRange | None:
        """Remove and give up to ``count`` ready items, of up to ``size`` bytes in all.

        If any item is ready, at least one is given, however large it is.
        """
        if not self._ready:
            return None
        _, indexes, waiting, max_batch, earlier = heapq.heappop(self._ready)
        items = [waiting.popleft()]
        size -= len(items[0])
        for _ in range(min(count, max_batch or count, len(waiting) + 1) - 1):
            size -= len(waiting[0]) + VALUE_OVERHEAD
            if size < 0:
                break
            items.append(waiting.popleft())
        if waiting:
            rest = indexes[len(items) :]
            heapq.heappush(self._ready, _Ready(rest[0], rest, waiting, max_batch, earlier))
            # One range has become two, and the one that is taken subtracts its overhead below.
            self.size += _RANGE_OVERHEAD
        return self._taken(ItemRange(indexes[: len(items)], items, max_batch, 0, earlier))

    def take_any(self, size: int) -> list[CarriedRange]:
        """Remove and give ranges, due or not: at least one, and otherwise up to ``size`` bytes."""
        taken: list[CarriedRange] = []
        while self.item_count:
            if self._ready:
                span = self._taken(heapq.heappop(self._ready).as_range())
            else:
                span = self._pop_retry()
            if (size := size - span.size) < 0 and taken:
                self.add(span)
                break
            taken.append(span.carried())
        return taken

    def _pop_retry(self) -> ItemRange:
        span = heapq.heappop(self._retries)[2]
        self.retry_count -= len(span.items)
        self.retry_size -= span.size
        return self._taken(span)

    def _taken(self, span: ItemRange) -> ItemRange:
        self.item_count -= len(span.items)
        self.size -= span.size
        return span

    def carry(self) -> list[CarriedRange]:
        """Give the whole backlog in the form that the next run starts from."""
        ready = [each.as_range() for each in self._ready]
        return [span.carried() for span in (*ready, *(span for _, _, span in self._retries))]

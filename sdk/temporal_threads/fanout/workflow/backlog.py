"""The items that wait to run, and how many of them to run together. No I/O."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from temporal_threads.fanout import values
from temporal_threads.proto import fanout_pb2
from temporal_threads.proto.fanout_pb2 import Speed

MAX_BATCH = 1000

_TARGET_SECONDS = 0.5
# A shorter batch is mostly the cost of its activity, so idle slots are no reason to make one.
_WORTHWHILE_SECONDS = 0.1
_FADE = 0.7
# Each round of splitting may cost a whole timeout, so there are at most three.
_SPLIT_WAYS = 10
_PIECE_OVERHEAD = 100


@dataclass
class Piece:
    """Consecutive items. The fields are those of the message."""

    first: int
    items: list[bytes]
    most: int = 0
    retry_at: float = 0
    weight: int = field(init=False)

    def __post_init__(self) -> None:
        self.weight = values.weigh(self.items) + _PIECE_OVERHEAD

    def after(self, count: int) -> Piece:
        return Piece(self.first + count, self.items[count:], self.most)

    def split(self) -> Piece:
        """The same items, to be run in smaller batches than they were."""
        return Piece(self.first, self.items, math.ceil(len(self.items) / _SPLIT_WAYS))


class Backlog:
    """Gives out retries that are due, then the lowest indexes, so that old work never lingers."""

    def __init__(self, carried: Iterable[fanout_pb2.Piece] = ()) -> None:
        self._ready: list[tuple[int, deque[bytes], int]] = []
        self._retries: list[tuple[float, int, Piece]] = []
        self.items = 0
        self.weight = 0
        """No less than the bytes that it takes to carry."""
        for piece in carried:
            self.add(Piece(piece.first, values.unpack(piece.items), piece.most, piece.retry_at))

    @property
    def retries(self) -> int:
        return len(self._retries)

    @property
    def next_retry(self) -> float:
        return self._retries[0][0] if self._retries else math.inf

    def add(self, piece: Piece) -> None:
        if not piece.items:
            return
        if piece.retry_at:
            heapq.heappush(self._retries, (piece.retry_at, piece.first, piece))
        else:
            heapq.heappush(self._ready, (piece.first, deque(piece.items), piece.most))
        self.items += len(piece.items)
        self.weight += piece.weight

    def take_retry(self, now: float) -> Piece | None:
        if self.next_retry > now:
            return None
        return self._taken(heapq.heappop(self._retries)[2])

    def take(self, count: int, size: int) -> Piece | None:
        """Up to ``count`` items and ``size`` bytes, but at least one item."""
        if not self._ready:
            return None
        first, waiting, most = heapq.heappop(self._ready)
        items = [waiting.popleft()]
        size -= len(items[0])
        for _ in range(min(count, most or count, len(waiting) + 1) - 1):
            size -= len(waiting[0]) + values.VALUE_OVERHEAD
            if size < 0:
                break
            items.append(waiting.popleft())
        if waiting:
            heapq.heappush(self._ready, (first + len(items), waiting, most))
            self.weight += _PIECE_OVERHEAD
        return self._taken(Piece(first, items, most))

    def _taken(self, piece: Piece) -> Piece:
        self.items -= len(piece.items)
        self.weight -= piece.weight
        return piece

    def carry(self) -> list[fanout_pb2.Piece]:
        return [
            fanout_pb2.Piece(first=first, items=values.pack([*items]), most=most)
            for first, items, most in self._ready
        ] + [
            fanout_pb2.Piece(first=first, items=values.pack(piece.items), retry_at=at)
            for at, first, piece in self._retries
        ]


def observe(speed: Speed, items: int, seconds: float, result_bytes: int) -> None:
    speed.items = speed.items * _FADE + items
    speed.seconds = speed.seconds * _FADE + seconds
    speed.result_bytes = speed.result_bytes * _FADE + result_bytes


def batch_size(speed: Speed, waiting: int, free_slots: int, outcome_bytes: int) -> int:
    """Half a second's worth, or less where that spreads the items over the free slots."""
    if not speed.items:
        return 1
    per_second = speed.items / max(speed.seconds, 1e-9)
    share = max(math.ceil(waiting / free_slots), per_second * _WORTHWHILE_SECONDS)
    fitting = outcome_bytes * speed.items / max(speed.result_bytes, 1)
    return max(int(min(MAX_BATCH, per_second * _TARGET_SECONDS, share, fitting)), 1)

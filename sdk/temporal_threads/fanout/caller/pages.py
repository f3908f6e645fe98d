"""Cutting a caller's sequence into pages, and checking first that they can all be sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import workflow

from temporal_threads.fanout import values
from temporal_threads.fanout.caller.estimate import estimate_size
from temporal_threads.fanout.caller.history_room import HistoryRoom
from temporal_threads.fanout.caller.throttle import ConversionThrottle
from temporal_threads.fanout.sizes import (
    MAX_COST_PER_MESSAGE,
    MIN_COST_PER_VALUE,
    VALUE_OVERHEAD,
    PayloadSizes,
    conversion_cost,
    too_large,
)
from temporal_threads.proto.fanout_pb2 import ItemPage
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run

# A sequence is measured if it would not fit, were it this many times as large as it looks.
_ESTIMATE_MARGIN = 1.5
# Measuring converts this many pages in a workflow task. Each takes up to a tenth of a second.
_MEASURED_PAGES_PER_TASK = 3


@dataclass(frozen=True)
class _ConvertedPage:
    """A page, how many items it has, and the ``conversion_cost`` of those."""

    page: ItemPage
    count: int
    cost: int


class SequencePages:
    """The items of a sequence, as the pages that go to a fan-out's workflow.

    Items are converted when their page is asked for, so that work and conversion overlap. Only a
    sequence that may be too large is converted beforehand, to refuse it before any item has run.
    """

    def __init__(self, run: Run, items: Sequence[object], room: HistoryRoom) -> None:
        self._items = items
        self._room = room
        self._max_size = PayloadSizes(run.part(Budget).max_payload).value
        self._throttle = run.part(ConversionThrottle)
        self._serialize = values.serializer(workflow.payload_converter())
        self._converted: dict[int, _ConvertedPage] = {}

    async def first_page(self) -> tuple[ItemPage, int]:
        """Give the first page and its length, or raise ``LimitError`` if the rest cannot follow."""
        page, count = await self.page_from(0)
        if page.last:
            return page, count
        estimate, pages = estimate_size(self._items), len(self._items) / count
        size = max(estimate.total, len(page.items) * pages)
        looks_safe = estimate.largest * _ESTIMATE_MARGIN <= self._max_size and self._room.can_send(
            int(size * _ESTIMATE_MARGIN), int(pages * _ESTIMATE_MARGIN)
        )
        if looks_safe or not ReplayGate.FAN_OUT.is_open():
            self._room.expect_to_send(estimate.total)
        else:
            self._room.expect_to_send(await self._measure(count, len(page.items)))
        return page, count

    async def page_from(self, first: int) -> tuple[ItemPage, int]:
        """Give a page of as many items from ``first`` on as fit one message, and their number."""
        converted = self._converted.pop(first, None)
        if converted is None:
            await self._throttle.wait_for_turn()
            converted = self._convert(first)
            self._throttle.spend(converted.cost)
        return converted.page, converted.count

    async def _measure(self, first: int, size: int) -> int:
        """Convert and keep the pages from item ``first`` on, and give ``size`` plus their bytes."""
        while first < len(self._items):
            await self._throttle.wait_for_turn()
            self._throttle.spend(MAX_COST_PER_MESSAGE // _MEASURED_PAGES_PER_TASK + 1)
            converted = self._converted[first] = self._convert(first)
            first += converted.count
            size += len(converted.page.items)
            self._room.check_can_send(size, len(self._converted) + 1)
        return size

    def _convert(self, first: int) -> _ConvertedPage:
        serialize, max_size = self._serialize, self._max_size
        max_count = MAX_COST_PER_MESSAGE // MIN_COST_PER_VALUE
        items: list[bytes] = []
        size = cost = 0
        for item in self._items[first : first + max_count]:
            value = serialize(item)
            if len(value) > max_size:
                raise too_large(f"item {first + len(items)}", len(value), max_size)
            size += len(value) + VALUE_OVERHEAD
            if items and size > max_size:
                break
            items.append(value)
            cost += conversion_cost(value)
            if cost >= MAX_COST_PER_MESSAGE:
                break
        last = first + len(items) == len(self._items)
        return _ConvertedPage(ItemPage(items=values.pack(items), last=last), len(items), cost)

"""Handing the items that have failed for good to the ``on_failed`` activity."""

from __future__ import annotations

import asyncio
from collections import deque

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, FailureError

from temporal_threads.errors import FanOutError
from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import PayloadSizes, packed_size
from temporal_threads.fanout.workflow import start_options
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.batching import MAX_BATCH
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.fatal_errors import raise_if_fatal, raise_if_unregistered
from temporal_threads.proto.fanout_pb2 import ActivitySpec, FailedItems
from temporal_threads.runtime import wire

_NAMED_INDEXES = 10


class DeadLetters:
    """The failed items that ``on_failed`` has yet to get. It gets one list at a time.

    They never leave this run: it neither continues as new nor ends before they are delivered.
    """

    def __init__(
        self,
        spec: ActivitySpec,
        events: EventQueue,
        activities: RunningActivities,
        sizes: PayloadSizes,
    ) -> None:
        """``activities`` is for these calls alone, which go on when the others are cancelled."""
        self._spec = spec
        self._events = events
        self._activities = activities
        self._max_list_bytes = sizes.value // 2
        # Each entry is an item's index, the item and its failure.
        self._waiting: deque[tuple[int, bytes, bytes]] = deque()
        self._delivering: list[int] = []
        self._error: FailureError | None = None
        self.size = 0
        """The most bytes that the waiting items and their failures can take."""

    @property
    def pending(self) -> bool:
        """Whether some items are waiting, or are being delivered."""
        return bool(self._waiting or self._delivering)

    def add(self, index: int, item: bytes, failure: bytes) -> None:
        self._waiting.append((index, item, failure))
        self.size += packed_size((item, failure))

    def deliver(self) -> None:
        """Start ``on_failed`` with the next list, unless it is running."""
        if self._delivering or not self._waiting:
            return
        taken: list[tuple[int, bytes, bytes]] = []
        room = self._max_list_bytes
        while self._waiting and len(taken) < MAX_BATCH:
            size = packed_size(self._waiting[0][1:])
            if (room := room - size) < 0 and taken:
                break
            taken.append(self._waiting.popleft())
            self.size -= size
        indexes, items, failures = zip(*sorted(taken), strict=True)
        spec = self._spec
        letters = FailedItems(
            items=values.pack(items, indexes), failures=values.pack(failures), args=spec.args
        )
        args = [wire.encode(letters), None, *[None for _ in values.unpack(spec.args)]]
        options = start_options.first_attempt(spec)
        try:
            self._activities.start(spec.activity, args, options, self._on_end)
        except FailureError:
            # No activity has these items, so ``deliver_all`` must not wait for one.
            for each in taken:
                self.add(*each)
            raise
        self._delivering = [*indexes]

    async def deliver_all(self) -> FailureError | None:
        """Deliver what is left as the fan-out stops, and give the error if that fails."""
        while self.pending and self._error is None:
            try:
                self.deliver()
            except FailureError as refusal:
                self._error = refusal
            await self._activities.wait()
            self._events.handle_all_despite_failures()
            if self._delivering:
                # The activity has ended without storing its list.
                break
        if self.pending:
            workflow.logger.error("%s() did not get %s", self._spec.activity, self._undelivered())
        return self._error

    def _on_end(self, activity: asyncio.Future[RawValue]) -> None:
        try:
            self._raise_if_failed(activity)
        except FailureError as error:
            self._error = error
            raise
        self._delivering = []

    def _raise_if_failed(self, activity: asyncio.Future[RawValue]) -> None:
        try:
            activity.result()
        except ActivityError as error:
            raise_if_fatal(error, None)
            raise_if_unregistered(error)
            raise FanOutError(
                f"the on_failed activity {self._spec.activity}() failed, so it has not stored "
                f"{self._undelivered()}: {str(error.cause)[:300]}"
            ) from error.cause

    def _undelivered(self) -> str:
        indexes = sorted([*self._delivering, *(index for index, _, _ in self._waiting)])
        named = ", ".join(map(str, indexes[:_NAMED_INDEXES]))
        more = len(indexes) - _NAMED_INDEXES
        what = f"the failed item{'s' * (len(indexes) > 1)} {named}"
        return f"{what} and {more:,} more" if more > 0 else what

"""Combining the results of a ``map_reduce``'s batches into one."""

from __future__ import annotations

import asyncio
from collections import deque

from temporalio.common import RawValue
from temporalio.exceptions import ActivityError

from temporal_threads.errors import FanOutError
from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import VALUE_OVERHEAD, PayloadSizes, packed_size
from temporal_threads.fanout.workflow import start_options
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.fatal_errors import (
    raise_if_fatal,
    raise_if_unregistered,
    raise_if_worker_is_too_old,
)
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult, FanOutState
from temporal_threads.runtime import wire

_SUBTOTALS_PER_MERGE = 200
_MAX_MERGES = 4


class Subtotals:
    """The combined results of the batches that have ended, and the activities that merge them.

    The workflow has none of the user's code, so it has the work's own activity do each *merge*.
    A subtotal is always in one place: in this queue, in a merge or in a message. Each move is an
    event in the history, so no retry or crash can count an item twice.
    """

    def __init__(
        self,
        state: FanOutState,
        activities: RunningActivities,
        reservations: ResultReservations,
        sizes: PayloadSizes,
    ) -> None:
        self._job = state.job
        self._activities = activities
        self._reservations = reservations
        self._sizes = sizes
        self._waiting: deque[bytes] = deque()
        self.size = 0
        """The most bytes that the waiting subtotals can take once they are packed."""
        self.merges = 0
        """The number of merges whose end has not been handled yet."""
        self.add(values.unpack(state.subtotals))
        state.ClearField("subtotals")

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, subtotals: list[bytes]) -> None:
        self._waiting.extend(subtotals)
        self.size += packed_size(subtotals)

    def take(self, max_size: int) -> list[bytes]:
        """Remove and give as many subtotals as fit in ``max_size`` bytes."""
        taken: list[bytes] = []
        while self._waiting and (size := len(self._waiting[0]) + VALUE_OVERHEAD) <= max_size:
            taken.append(self._waiting.popleft())
            max_size -= size
            self.size -= size
        return taken

    def merge(self, *, now: bool) -> None:
        """Start merges if there are many subtotals or large ones, or if they are wanted ``now``."""
        job, sizes = self._job, self._sizes
        while self.merges < _MAX_MERGES and len(self) > 1:
            if not (now or len(self) >= _SUBTOTALS_PER_MERGE or self.size >= sizes.value):
                return
            request = BatchRequest(
                version=job.version,
                combines=True,
                subtotals=values.pack(self.take(sizes.value)),
                value_bytes=sizes.total,
                outcome_bytes=sizes.batch,
            )
            activity_id = self._activities.start(
                job.work.activity,
                [wire.encode(request)],
                start_options.merge(job.work),
                self._on_end,
            )
            self._reservations.open(activity_id)
            self.merges += 1

    def _on_end(self, activity: asyncio.Future[RawValue]) -> None:
        self.merges -= 1
        try:
            merged = wire.decode(activity.result(), BatchResult)
        except ActivityError as error:
            raise_if_fatal(error, None)
            raise_if_unregistered(error, ".activity")
            raise FanOutError(
                f"the results of {error.activity_type}() could not be combined: "
                f"{str(error.cause)[:300]}"
            ) from error.cause
        raise_if_worker_is_too_old(self._job, merged)
        self.add(values.unpack(merged.results))

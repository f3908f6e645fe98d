"""Keeping room in the caller's history for the messages that it exchanges with its fan-outs."""

from __future__ import annotations

from temporal_threads.errors import LimitError
from temporal_threads.proto.fanout_pb2 import FanOutJob
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import CHILD_EVENTS, SIGNAL_EVENTS, Budget, Reservation
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park

# Each page is asked for with one signal, and sent with another.
_EVENTS_PER_PAGE = 2 * SIGNAL_EVENTS
_EVENT_BYTES_PER_PAGE = 2000


class _RoomQueue:
    """The fan-outs of one run that are waiting for another to free its room."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiting: Notifier = WaitQueue()
        self.reserved = 0
        """The bytes that all the fan-outs of this run have reserved."""
        self.unsent = 0
        """About how many bytes of items the fan-outs of this run have yet to send."""

    def resize(self, reservation: Reservation, size: int) -> None:
        """Resize one fan-out's reservation, and keep the total up to date."""
        self.reserved += size - reservation.size
        reservation.resize(size=size)

    async def wait(self) -> None:
        await park(self._run, [(self._waiting, None)])

    def wake_next(self) -> None:
        """Let the call that has waited longest check again whether it fits."""
        if self._run.alive():
            self._waiting.wake_one(None)


class HistoryRoom:
    """One fan-out's room in its caller's history.

    A delivery enters the history before the caller's code sees it. So before each message to the
    fan-out's workflow, a call that gets results reserves room for the largest delivery that could
    follow.
    """

    def __init__(self, run: Run, job: FanOutJob) -> None:
        self._run = run
        self._job = job
        self._budget = run.part(Budget)
        self._queue = run.part(_RoomQueue)
        self._reservation = self._budget.reserve()
        self._unsent = 0
        self._delivery_bytes = self._budget.max_payload if job.keep_results or job.combines else 0

    def can_send(self, size: int, pages: int) -> bool:
        """Whether ``pages`` of ``size`` bytes in all fit, beside those of other fan-outs."""
        return self._limit_passed(size, pages) is None

    def check_can_send(self, size: int, pages: int) -> None:
        """Raise ``LimitError`` unless ``can_send``."""
        if limit := self._limit_passed(size, pages):
            raise self._no_room(limit)

    def expect_to_send(self, size: int) -> None:
        """Have later fan-outs leave room for pages of ``size`` bytes in all."""
        self._set_unsent(_as_base64(size))

    async def make_room(self, sending: int) -> None:
        """Make sure of room for a message of ``sending`` bytes, and for the next delivery.

        It waits while other fan-outs have reserved the room, and raises ``LimitError`` if the
        history is too full even without them.
        """
        queue = self._queue
        queue.resize(self._reservation, 0)
        delivery = self._delivery_bytes
        # This cannot deadlock: a fan-out that has a reservation is not waiting here, and it wakes
        # the next one in the queue when it ends.
        while delivery and queue.reserved and not self._fits_beside_others(sending + delivery):
            await queue.wait()
        try:
            self._budget.admit("a fan-out", events=CHILD_EVENTS, size=sending + delivery)
        except LimitError as full:
            if self._job.HasField("loader") and not self._job.keep_results:
                raise
            raise self._no_room(full.limit) from None
        self._set_unsent(max(self._unsent - sending, 0))
        queue.resize(self._reservation, delivery)
        queue.wake_next()

    def release(self) -> None:
        """Free the room, once the fan-out's workflow has ended."""
        self._set_unsent(0)
        self.expect_no_delivery()

    def expect_no_delivery(self) -> None:
        """Free the room for a delivery, as none can come before the next ``make_room``."""
        self._queue.resize(self._reservation, 0)
        self._queue.wake_next()

    def _set_unsent(self, size: int) -> None:
        self._queue.unsent += size - self._unsent
        self._unsent = size

    def _limit_passed(self, size: int, pages: int) -> str | None:
        budget, queue = self._budget, self._queue
        if not budget.has_room(shares.NEW_WORK, events=CHILD_EVENTS + pages * _EVENTS_PER_PAGE):
            return "history_events"
        # The room that other calls keep for a delivery is not counted, as this one can wait for it.
        size = _as_base64(size) + pages * _EVENT_BYTES_PER_PAGE + queue.unsent - queue.reserved
        fits = budget.has_room(shares.NEW_WORK, size=size + self._delivery_bytes)
        return None if fits else "history_bytes"

    def _no_room(self, limit: str) -> LimitError:
        what, fix = "items", "read them with paged()"
        if self._job.keep_results:
            what, fix = "items and results", "store each result and use for_each() over paged()"
        return LimitError(
            f"the {what} of {self._job.work.activity}() pass through the history of workflow "
            f"{self._run.info.workflow_id!r}, which has no room for them all: {fix}",
            limit=limit,
        )

    def _fits_beside_others(self, size: int) -> bool:
        return self._budget.has_room(shares.CONCURRENT_MAPS, events=CHILD_EVENTS, size=size)


def _as_base64(size: int) -> int:
    """Give how many bytes a message takes for a field of ``size`` bytes."""
    return size * 4 // 3

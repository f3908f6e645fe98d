"""Keeping room in a fan-out's history for the results of its running activities.

A result enters the history before workflow code sees it, so many large results at once would make
the server terminate the run. Each activity therefore has an allowance, and sends a
``ResultReservation`` before it returns a larger result. The activity's side of this exchange is in
``activity/reservation.py``.
"""

from __future__ import annotations

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.fanout.names import RESERVATION_QUERY, RESERVATION_SIGNAL
from temporal_threads.fanout.sizes import results_overflow
from temporal_threads.proto.fanout_pb2 import ResultReservation
from temporal_threads.runtime import shares, wire
from temporal_threads.runtime.budget import Budget


class ResultReservations:
    """The bytes of history that are set aside for each running activity's result.

    Once one reservation does not fit, every activity that asks is refused. A refused activity
    fails with ``LimitError``, which ends the fan-out.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.allowance = 0
        """The size of the largest result that an activity may return without asking."""
        self._by_activity: dict[str, int] = {}
        self._total = 0
        self._refused = False
        RESERVATION_SIGNAL.listen(self._on_reservation)
        workflow.set_query_handler(RESERVATION_QUERY, self._granted)

    def share_among(self, concurrency: int) -> None:
        """Set the allowance of the activities that start from now on."""
        share = int(self._budget.limits.history_bytes * shares.FAN_OUT_RESULT_BYTES)
        self.allowance = max(min(share // concurrency, self._budget.max_payload), 1)

    def open(self, activity_id: str) -> None:
        """Set the allowance aside for an activity that has just been started."""
        self._by_activity[activity_id] = self.allowance
        self._total += self.allowance

    def close(self, activity_id: str) -> None:
        """Free the room, if any, that was set aside for an activity that has ended."""
        self._total -= self._by_activity.pop(activity_id, 0)

    def try_admit(self, size: int) -> bool:
        """Say whether the history can take ``size`` bytes on top of all the reserved results.

        If it cannot, the fan-out is about to fail, so this also begins the budget's clean-up.
        """
        fits = self._budget.has_room(shares.NEW_WORK, size=self._total + size)
        if not fits:
            self._budget.begin_clean_up()
        return fits

    def admit(self, size: int, activity_type: str) -> None:
        """Raise ``LimitError`` unless ``try_admit``."""
        if not self.try_admit(size):
            raise results_overflow(activity_type)

    def _on_reservation(self, reservation: ResultReservation) -> None:
        # An unknown activity has already timed out. Its result will be dropped, so needs no room.
        more = reservation.size - self._by_activity.get(reservation.activity_id, reservation.size)
        if more > 0:
            self._by_activity[reservation.activity_id] += more
            self._total += more
            self._refused = self._refused or not self.try_admit(0)

    def _granted(self) -> RawValue:
        # One refusal ends the fan-out, so the answer need not depend on which activity asks.
        return wire.encode(int(not self._refused), clear=True)

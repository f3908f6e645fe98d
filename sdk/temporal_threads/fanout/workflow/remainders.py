"""What a former leader sends to the leader: the items that it had left, and what came of others."""

from __future__ import annotations

from functools import partial

from temporal_threads.fanout import values
from temporal_threads.fanout.names import REMAINDER_SIGNAL
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.fanout.workflow.courier import Courier
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.subtotals import Subtotals
from temporal_threads.fanout.workflow.tally import Tally
from temporal_threads.proto.fanout_pb2 import FanOutState, Remainder


class Remainders:
    """Both ends of the ``Remainder`` signal.

    A former leader handles the ends of its items as it did before. Whatever that leaves in its
    backlog, its outbox and its subtotals is moved to the same place in the leader. Remainders only
    add to the leader's figures, so they may come in any order.
    """

    def __init__(
        self,
        state: FanOutState,
        *,
        events: EventQueue,
        courier: Courier,
        backlog: Backlog,
        outbox: ResultOutbox,
        subtotals: Subtotals,
        tally: Tally,
        reservations: ResultReservations,
        sizes: PayloadSizes,
    ) -> None:
        self._state = state
        self._events = events
        self._courier = courier
        self._backlog = backlog
        self._outbox = outbox
        self._subtotals = subtotals
        self._tally = tally
        self._reservations = reservations
        self._sizes = sizes
        # These two are this run's own figures, as far as the leader has been told of them.
        self._succeeded = self._running = 0
        self._sent = 0
        self.all_sent = False
        self.peak_size = 0
        """The most bytes that the backlog has had after a remainder was added to it."""

    @property
    def all_received(self) -> bool:
        """Whether every former leader has sent its last remainder, and all of them have come."""
        return not (self._state.lineage.former_leaders or self._state.lineage.remainders_due)

    def listen(self) -> None:
        REMAINDER_SIGNAL.listen(lambda each: self._events.post(partial(self._receive, each)))

    def begin_sending(self, running: int) -> None:
        """Note in the state what this run keeps as it hands over, such as its ``running`` slots."""
        self._tally.leave_counting_to_next_leader()
        lineage = self._state.lineage
        lineage.former_leaders += 1
        lineage.running_elsewhere += running
        lineage.items_in_transit += self._backlog.item_count
        self._succeeded, self._running = self._state.succeeded, running

    def send_next(self, running: int, *, more_will_come: bool) -> None:
        """Give the courier a remainder, if there is news and the courier can send it at once."""
        if self.all_sent or self._courier.busy or not self._courier.leader_id:
            return
        remainder = self._take_values()
        remainder.succeeded = self._state.succeeded - self._succeeded
        remainder.slots_freed = self._running - running
        self._succeeded, self._running = self._state.succeeded, running
        if not (more_will_come or self._backlog.item_count or self._outbox or self._subtotals):
            self.all_sent, remainder.last_of = True, self._sent + 1
        if remainder.ByteSize():
            self._sent += 1
            self._send(remainder)

    def _send(self, remainder: Remainder) -> None:
        envelope = REMAINDER_SIGNAL.of(remainder)
        self._check_room(envelope.size)
        self._courier.send(envelope)

    def _check_room(self, size: int) -> None:
        """Fail in good order if large results have filled this history, before the server acts."""
        self._reservations.admit(size, self._state.job.work.activity)

    def _take_values(self) -> Remainder:
        """Take values of only one kind, because each kind may fill a payload."""
        if self._backlog.item_count:
            return Remainder(pieces=self._backlog.take_any(self._sizes.carried))
        if self._outbox:
            outcomes = self._outbox.take()
            return Remainder(results=outcomes.results, failures=outcomes.failures)
        return Remainder(subtotals=values.pack(self._subtotals.take(self._sizes.value)))

    def _receive(self, remainder: Remainder) -> None:
        if self._courier.forwards:
            return self._send(remainder)
        self._check_room(0)
        lineage = self._state.lineage
        lineage.remainders_due += remainder.last_of - 1
        lineage.former_leaders -= bool(remainder.last_of)
        lineage.running_elsewhere -= remainder.slots_freed
        for piece in remainder.pieces:
            span = ItemRange.from_carried(piece)
            self._backlog.add(span)
            lineage.items_in_transit -= min(len(span.items), lineage.items_in_transit)
        self.peak_size = max(self.peak_size, self._backlog.size)
        results = values.unpack_indexed(remainder.results)
        self._tally.add_successes(remainder.succeeded, results, [*results.values()])
        self._subtotals.add(values.unpack(remainder.subtotals))
        for index, failure in values.unpack_indexed(remainder.failures).items():
            self._tally.add_failure(index, None, failure)
        self._tally.raise_if_too_many()

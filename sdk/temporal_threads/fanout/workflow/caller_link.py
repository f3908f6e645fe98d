"""The workflow's side of its exchange with the caller: results go out, and items come in."""

from __future__ import annotations

from functools import partial

from temporalio import workflow

from temporal_threads.fanout.names import ACKNOWLEDGEMENT_SIGNAL, DELIVERY_SIGNAL
from temporal_threads.fanout.workflow.courier import Courier
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.source import ItemSource
from temporal_threads.proto.fanout_pb2 import FanOutState, ItemPage, ResultDelivery
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run

# A delivery adds about ten events to the caller's history. Once they have taken a tenth of it, a
# stream gathers its results before each further one. That pause grows so that the history lasts for
# years. At Temporal's own limits, it stays under a hundredth of the stream's age.
_EVENTS_PER_PROMPT_DELIVERY = 100
_FIRST_PAUSE_SECONDS = 0.1
_PAUSE_GROWTH_EVENTS = 500


class CallerLink:
    """The sender of deliveries to the fan-out's caller. It owns the state's ``deliveries``.

    Only one delivery may be unacknowledged at a time. The caller acknowledges it only once its own
    history has room for another, so the results cannot overrun the caller.
    """

    def __init__(
        self,
        run: Run,
        state: FanOutState,
        *,
        events: EventQueue,
        reservations: ResultReservations,
        outbox: ResultOutbox,
        source: ItemSource,
        courier: Courier,
    ) -> None:
        self._run = run
        self._state = state
        self._events = events
        self._reservations = reservations
        self._outbox = outbox
        self._source = source
        self._courier = courier
        self._last_sent_at = 0.0
        self.awaiting_acknowledgement = False

    def listen(self) -> None:
        """Start to receive the caller's acknowledgements."""
        ACKNOWLEDGEMENT_SIGNAL.listen(
            lambda page: self._events.post(partial(self._on_acknowledgement, page))
        )

    def has_results_due(self) -> bool:
        """Whether the outbox should go now. If it is for a stream, wake the loop when it should."""
        if self._outbox.deliveries_needed >= 1:
            return True
        if not (self._state.job.streams and self._outbox):
            return False
        if (due := self._last_sent_at + self._gathering_seconds()) > workflow.time():
            self._events.wake_by(due)
            return False
        return True

    def _gathering_seconds(self) -> float:
        events = self._run.settings.limits.history_events
        late = self._state.deliveries - events // _EVENTS_PER_PROMPT_DELIVERY
        return _FIRST_PAUSE_SECONDS * (1 + _PAUSE_GROWTH_EVENTS / events) ** late if late > 0 else 0

    def next_delivery(self) -> ResultDelivery:
        """Make the next delivery from the outbox, without sending it."""
        delivery, state = self._outbox.take(), self._state
        state.deliveries += 1
        delivery.workflow_id, delivery.number = state.lineage.first_id, state.deliveries
        delivery.succeeded, delivery.failed = state.succeeded, state.failed
        return delivery

    def deliver(self, ask_for_items: bool) -> None:
        """Signal the next delivery to the caller.

        Raises ``LimitError`` if this run's own history has no room for the signal.
        """
        delivery, job = self.next_delivery(), self._state.job
        if ask_for_items:
            delivery.wants_from = self._state.loaded
        if self._state.lineage.number:
            delivery.reply_to = self._run.info.workflow_id
        caller_id, envelope = self._state.lineage.caller_id, DELIVERY_SIGNAL.of(delivery)
        if job.keep_results:
            self._reservations.admit(envelope.size, job.work.activity)
        sending = self._run.spawn_system_task(signals.send(caller_id, envelope))
        # If the signal cannot be sent, its error is raised in the coordinator's loop.
        sending.add_done_callback(lambda _: self._events.post(sending.result))
        self.awaiting_acknowledgement, self._last_sent_at = True, workflow.time()

    def _on_acknowledgement(self, page: ItemPage) -> None:
        if self._courier.forwards:
            # A worker of the first release has run the caller, and does not know ``reply_to``.
            self._courier.send(ACKNOWLEDGEMENT_SIGNAL.of(page))
        # A caller that was reset acknowledges earlier deliveries again. Those are ignored.
        elif self.awaiting_acknowledgement and page.answers == self._state.deliveries:
            self.awaiting_acknowledgement = False
            self._source.add_page(page)

"""Sending without a round trip, into room that the parent has kept in a channel's buffer.

Credit comes with a reply, and what is not used at once goes back with the next signal. So an idle
child never keeps room from other senders.
"""

from __future__ import annotations

from temporalio import workflow

from temporal_threads.channels.remote import messages
from temporal_threads.channels.remote.outbox import Outbox, QueuedStep

_GROWTH = 8


class ChannelCredit:
    """One run's credit on one channel, and how much it should ask for."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._fill: QueuedStep | None = None
        self._count = 0
        self._burst_time = self._burst = 0
        self.waiting_sends = 0
        """The sends that the parent has yet to answer, which no later one may overtake."""
        self.closed = False
        """Whether this run has closed the channel."""

    def grant(self, count: int, fill: QueuedStep) -> None:
        self._count, self._fill = count, fill

    @property
    def is_usable(self) -> bool:
        is_open = self._fill is not None and not self._fill.left and not self.closed
        return is_open and self._count > 0 and not self.waiting_sends

    def try_send(self, value: bytes) -> bool:
        """Send ``value`` on credit that is usable, unless it is too large for that."""
        assert self._fill is not None
        if not self._outbox.make_room_in(self._fill, len(value) + messages.VALUE_OVERHEAD):
            return False
        self._fill.step.fill.values.append(value)
        self._count -= 1
        self.note_send()
        return True

    def note_send(self) -> None:
        self._burst_time, self._burst = workflow.time_ns(), self._sends_just_now() + 1

    def wanted(self) -> int:
        """Give the credit to ask for: none, unless a send follows others without a wait."""
        return min(_GROWTH * self._sends_just_now(), messages.MAX_CREDIT)

    def _sends_just_now(self) -> int:
        return self._burst if self._burst_time == workflow.time_ns() else 0

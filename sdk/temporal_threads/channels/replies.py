"""A parent's replies to one child about channels, and the room that they have in its history."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from temporalio.api.common.v1 import Payload

from temporal_threads import compat
from temporal_threads.channels.remote import messages
from temporal_threads.errors import LimitError
from temporal_threads.proto.channels_pb2 import Credit, Outcome, Outcomes, Steps, Taken
from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest
from temporal_threads.runtime import shares, wire
from temporal_threads.runtime.budget import SIGNAL_EVENTS, Budget
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.ancestor_client import check_room, refusal_of
from temporal_threads.threads.child.ancestor_server import AncestorServer


class _SpareAllowance:
    """What one run's children are allowed beyond their first allowance, in total."""

    def __init__(self, run: Run) -> None:
        self.left = int(run.settings.limits.history_bytes * shares.SPARE_ALLOWANCE)


class Replies:
    """Gathers one workflow task's outcomes into one signal, with credit and more allowance.

    All that the child may send without asking is reserved in the history. Once there is no room
    for more, every ask is withdrawn, and the child raises ``LimitError``.
    """

    def __init__(
        self,
        run: Run,
        request: AncestorRequest,
        grant: Callable[[int, int], Credit | None],
        give_back: Callable[[Taken], None],
        withdraw_all: Callable[[], None],
    ) -> None:
        self._run = run
        self._budget = run.part(Budget)
        self._request = request
        self._grant = grant
        self._give_back = give_back
        self._withdraw_all = withdraw_all
        self._outcomes: deque[Outcome] = deque()
        self._outcome_bytes = 0
        self._wanted: dict[int, tuple[int, int]] = {}
        """For each channel, how many values the child would send on credit, and their size."""
        self._allowance = self._last_spent = self._shortage = 0
        self._reservation = self._budget.reserve()
        self._spare, self._spare_taken = run.part(_SpareAllowance), 0
        self._refusal: LimitError | None = None
        self._sending_soon = self._ended = False

    @property
    def takes_asks(self) -> bool:
        return self._refusal is None and not self._ended

    def start_anew(self) -> None:
        """Note that a new run of the child has spoken."""
        self._allowance, self._shortage = messages.FIRST_ALLOWANCE, 0

    def end(self) -> None:
        """Note that the child has ended, so that no outcome can reach it."""
        self._ended = True
        self._reservation.release()
        self._spare.left += self._spare_taken
        self._undo(list(self._outcomes))
        self._outcomes.clear()

    def note_steps(self, steps: Steps) -> None:
        self._allowance = max(0, self._allowance - steps.spent_bytes)
        self._last_spent = steps.spent_bytes or self._last_spent
        self._shortage += steps.short_of_bytes
        self._reserve()
        self._refuse_unless_room_for(self._shortage)
        if self._shortage:
            self._send_soon()

    def check_room_for(self, value: Payload) -> None:
        """Raise ``LimitError`` if ``value`` cannot be sent to the child."""
        size = value.ByteSize() + messages.VALUE_OVERHEAD
        self._budget.check_payload(size, "a value for a child workflow's channel")
        self._refuse_unless_room_for(size)
        if self._refusal is not None:
            raise LimitError(self._refusal.message, limit=self._refusal.limit)

    def want_credit(self, channel: int, count: int, size: int) -> None:
        self._wanted[channel] = count, size + messages.VALUE_OVERHEAD

    def add(self, outcome: Outcome) -> None:
        if self._ended:
            self._undo([outcome])
            return
        self._outcomes.append(outcome)
        self._outcome_bytes += _size_of(outcome)
        self._reserve()
        self._send_soon()

    def _reserve(self) -> None:
        # The child's next signal and its reply take these events.
        size = self._allowance + self._outcome_bytes
        self._reservation.resize(events=2 * SIGNAL_EVENTS, size=size)
        taken = max(0, self._allowance - messages.FIRST_ALLOWANCE)
        self._spare.left -= taken - self._spare_taken
        self._spare_taken = taken

    def _refuse_unless_room_for(self, size: int) -> None:
        try:
            if self._refusal is None:
                check_room(self._run, self._request, size)
        except LimitError as error:
            self._refusal = error
            # Answering them one by one could take any number of events.
            self._withdraw_all()

    def _send_soon(self) -> None:
        if not self._sending_soon:
            self._sending_soon = True
            self._run.spawn_system_task(self._send_when_idle())

    async def _send_when_idle(self) -> None:
        # By then the receivers have made what room they can, so there is more credit to give.
        await compat.loop_idle()
        self._sending_soon = False
        if not self._ended:
            self._refuse_unless_room_for(self._shortage)
            self._send(self._with_grants(self._take_outcomes()))
            while self._outcomes:
                self._send(self._take_outcomes())

    def _take_outcomes(self) -> Outcomes:
        taken, size = Outcomes(), 0
        while self._outcomes:
            if size and size + _size_of(self._outcomes[0]) > self._budget.max_payload:
                break
            size += _size_of(self._outcomes[0])
            taken.outcomes.append(self._outcomes.popleft())
        self._outcome_bytes -= size
        return taken

    def _with_grants(self, reply: Outcomes) -> Outcomes:
        wanted, self._wanted = self._wanted, {}
        reply.covers_shortage, shortage, self._shortage = bool(self._shortage), self._shortage, 0
        if self._refusal is not None:
            return reply
        spare = max(0, self._spare.left)
        while spare and not self._budget.has_room(shares.ANCESTOR_CALLS, size=shortage + 2 * spare):
            # Near the limit, guesses must not take the room that real values need.
            spare //= 4
        may_have = self._allowance + spare
        needed = messages.idle_allowance(self._last_spent)
        for channel, (count, size) in wanted.items():
            # Values differ in size, so each is allowed twice that of the last.
            count = min(count, min(may_have - needed, self._budget.max_payload) // (2 * size))
            if count > 0 and (credit := self._grant(channel, count)):
                reply.credits.append(credit)
                needed += 2 * credit.count * size
        needed = min(needed, max(may_have, messages.FIRST_ALLOWANCE))
        reply.more_bytes = shortage + max(0, needed - self._allowance)
        self._allowance += reply.more_bytes
        return reply

    def _send(self, outcomes: Outcomes) -> None:
        self._reserve()
        refusal, request = self._refusal, self._request
        self._run.part(AncestorServer).reply(
            request,
            refusal_of(request, refusal) if refusal else AncestorReply(outcome=AncestorReply.DONE),
            wire.encode_binary(outcomes),
            if_undelivered=partial(self._undo, list(outcomes.outcomes)),
        )

    def _undo(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.kind == Outcome.RECEIVED:
                self._give_back(outcome.received)


def _size_of(outcome: Outcome) -> int:
    """Leave out the error's text, whose length a new release may change under a replay."""
    error = 1000 if outcome.kind == Outcome.RAISED else 0
    return len(outcome.received.value) + messages.VALUE_OVERHEAD + error

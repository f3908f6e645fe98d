"""A child's asks, and what it makes of its parent's replies."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.channels.remote import messages
from temporal_threads.channels.remote.credit import ChannelCredit
from temporal_threads.channels.remote.outbox import Outbox, QueuedStep
from temporal_threads.errors import LimitError, ThreadsError
from temporal_threads.proto.channels_pb2 import Ask, Fill, Outcome, Outcomes, Step, Taken
from temporal_threads.proto.threads_pb2 import AncestorReply
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.child.ancestor_client import AncestorClient, Answer, check_room
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import LocalTree, scope_of_caller

ASKS_FOR_A_CLEAN_UP: ContextVar[bool] = ContextVar("temporal_threads_clean_up", default=False)
"""Set in a task that passes on a child's ask which has ``cleans_up``."""


@dataclass
class PendingAsk:
    """A select that the parent is making for this run."""

    id: int
    sends_on: list[ChannelCredit]
    receives: bool
    outcome: asyncio.Future[Outcome]
    withdrawn: bool = False
    abandoned: bool = False
    """Whether it is a bare task's, and the run is ending."""


class ChannelClient:
    """Speaks for one run about all the channels that it has from its parent."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._outbox = Outbox(run)
        self._pending: dict[int, PendingAsk] = {}
        self._refusal: AncestorReply | None = None
        self._last_duty: QueuedStep | None = None
        self._received: set[int] = set()
        """The asks that have had a value. A parent that is reset answers them again."""
        self._cancel_is_due = False
        run.part(LocalTree).top.when_stopping(self._ask_anew)
        self.credit: defaultdict[int, ChannelCredit] = defaultdict(
            partial(ChannelCredit, self._outbox)
        )

    def check_reach(self) -> None:
        """Raise if the parent takes no more asks, or this run has no room to make them."""
        self.raise_any_refusal()
        check_room(self._run, self._outbox.request)

    def raise_any_refusal(self) -> None:
        if self._refusal is None:
            return
        if self._refusal.outcome == AncestorReply.OVER_LIMIT:
            raise LimitError(self._refusal.message, limit=self._refusal.limit)
        # ChannelClosedError would end an ``async for`` as if it had seen every value.
        raise ThreadsError(self._refusal.message, non_retryable=True)

    def ask(self, cases: Sequence[Ask.Case]) -> PendingAsk:
        """Have the parent wait until one of ``cases`` can go ahead, and carry that one out."""
        self.check_reach()
        size = sum(len(case.value) + messages.VALUE_OVERHEAD for case in cases)
        self._run.part(Budget).check_payload(size, "a value for a channel of another workflow")
        sends_on = [self.credit[case.channel] for case in cases if case.HasField("value")]
        for credit in sends_on:
            credit.waiting_sends += 1
        ask = Ask(id=workflow.random().getrandbits(64), cases=cases, cleans_up=self._cleans_up())
        if len(cases) == len(sends_on) == 1:
            ask.wants_credit = sends_on[0].wanted()
        pending = PendingAsk(
            ask.id, sends_on, len(sends_on) < len(cases), self._run.loop.create_future()
        )
        self._pending[ask.id] = pending
        self._outbox.add(Step(ask=ask), size, needs_allowance=True)
        self._finish_before_the_run_ends()
        return pending

    def withdraw(self, ask: PendingAsk) -> None:
        """Have ``ask`` answered now. The answer may still be that a case has gone ahead."""
        if not ask.withdrawn and not ask.outcome.done() and self._run.alive():
            ask.withdrawn = True
            self._outbox.add(Step(withdraw=ask.id), messages.VALUE_OVERHEAD)

    def close(self, channel: int) -> None:
        if not self.credit[channel].closed and self._run.alive():
            self.credit[channel].closed = True
            self._add_duty(Step(close=channel))

    def give_back(self, taken: Taken) -> None:
        self._add_duty(Step(give_back=taken))

    def receive(self, answer: Answer) -> None:
        reply, is_from_service = answer.reply, answer.value.metadata["encoding"] != b"binary/null"
        outcomes = Outcomes.FromString(answer.value.data)
        self._outbox.note_reply(outcomes)
        for credit in outcomes.credits:
            fill = self._add_duty(Step(fill=Fill(channel=credit.channel)))
            self.credit[credit.channel].grant(credit.count, fill)
        for outcome in outcomes.outcomes:
            self._settle(outcome)
        if reply.outcome != AncestorReply.DONE:
            self._refusal = self._refusal or reply
            unsent = self._outbox.drop_asks()
            # Only the service still answers the asks that it has been sent.
            for ask_id in unsent if is_from_service else list(self._pending):
                self._settle(Outcome(id=ask_id, kind=Outcome.WITHDRAWN))

    def _cleans_up(self) -> bool:
        return self._cancel_is_due or ASKS_FOR_A_CLEAN_UP.get() or caller_is_stopping(self._run)

    def _ask_anew(self) -> None:
        """A parent that has cancelled this thread serves only the asks that are made after that."""
        for ask in self._pending.values():
            if ask.receives:
                self.withdraw(ask)

    def _settle(self, outcome: Outcome) -> None:
        if outcome.id in self._received:
            return
        if outcome.kind == Outcome.RECEIVED:
            self._received.add(outcome.id)
        if outcome.kind == Outcome.CANCEL_IS_DUE:
            self._cancel_is_due, outcome.kind = True, Outcome.WITHDRAWN
        if ask := self._pending.pop(outcome.id, None):
            for credit in ask.sends_on:
                credit.waiting_sends -= 1
            ask.outcome.set_result(outcome)
        elif outcome.kind == Outcome.RECEIVED:
            # An earlier run asked for it, before a timeout or a reset.
            self.give_back(outcome.received)

    def _add_duty(self, step: Step) -> QueuedStep:
        """Queue a step that no code waits for, but that has to reach the parent."""
        queued = self._last_duty = self._outbox.add(step, step.ByteSize() + messages.VALUE_OVERHEAD)
        self._run.part(AncestorClient).keep_calls_behind(queued.delivered)
        self._finish_before_the_run_ends()
        return queued

    def _finish_before_the_run_ends(self) -> None:
        self._run.part(LocalTree).top.scope.add_finalizer(self, self._finish)

    async def _finish(self, _: Ending) -> bool:
        """The threads have ended. A value that went to a bare task after this would be lost."""
        left = list(self._pending.values())
        for ask in left:
            ask.abandoned = True
            self.withdraw(ask)

        async def wait() -> None:
            for ask in left:
                await ask.outcome
            await compat.loop_idle()
            if self._last_duty is not None:
                await self._last_duty.delivered

        return await wait_ignoring_cancel(self._run, self._run.spawn_system_task(wait()))


def caller_is_stopping(run: Run) -> bool:
    """Whether the caller's thread, or one above it in this run, is cancelled or has failed."""
    return any(thread.stopping for thread in scope_of_caller(run).thread.lineage())


def follow_parents_replies(run: Run) -> None:
    """Call this as any run starts, since the first reply may be meant for the run before it."""
    if run.part(LocalTree).start is not None:
        run.part(AncestorClient).follow(
            messages.REQUEST_ID, lambda answer: run.part(ChannelClient).receive(answer)
        )

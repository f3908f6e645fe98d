"""Holding the starts of a fan-out's activities to what its rate limit can serve."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.fanout.names import GRANT_SIGNAL, PAUSED_QUERY
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import BatchResult, FanOutState, TokensGranted
from temporal_threads.runtime import wire

# A @per_item batch has at most the tokens of this long, so that calls come evenly.
_RATE_SECONDS_PER_BATCH = 0.2
# It is also expected to end after this long, which leaves room to be wrong before tokens expire.
_WORK_SECONDS_PER_BATCH = 0.25
# While a burst lasts nobody waits, so the waits alone would let the window grow far too large.
_MAX_WINDOW_SECONDS = 1.5
_FIRST_WINDOW = 2
# With next to no wait, some of the rate may be going unused, and the window doubles in each round.
_NO_WAIT_SECONDS = 0.05
# Otherwise it gains the tokens of this long, so that fan-outs which share a limit even out.
_GAIN_SECONDS = 0.05
# After a long wait it also loses a part, or all of it after one that is far too long.
# Waits are reported late, so a sharper cut would leave the rate unused afterwards.
_LONG_WAIT_SECONDS = 0.5
_FAR_TOO_LONG_SECONDS = 3.0


class Pace:
    """What the dispatcher asks before each start. This base class is for a job without a rate."""

    @property
    def busy(self) -> bool:
        """Whether something is under way that the run has to wait for before it ends."""
        return False

    def admits(self, free_slots: int, count_due: Callable[[], int]) -> bool:
        """Whether one more activity or thread may start. If not, an event follows once it may."""
        return True

    def cap(self, batch_size: int) -> int:
        """Give how many items the next batch may have, of ``batch_size``."""
        return batch_size

    def started(self, activity_id: str, items: int) -> None:
        """Note a start. A thread has no ``activity_id``."""

    def ended(self, activity_id: str, result: BatchResult | None) -> None:
        """Note the end of an activity, which has no ``result`` if it has failed."""

    def give_up_tokens(self) -> None:
        """Note that nothing will start for a while."""


class ActivityPace(Pace):
    """The pace of activities, which take their tokens on their workers.

    An activity that waits for tokens takes up a worker's slot. So only a few may be *waiters*: from
    their start until they end, or signal that they have their tokens. Another starts only while the
    waiters want fewer tokens than the *window*. That grows while waits are short, and shrinks while
    they are long, as when other callers share the limit.
    """

    def __init__(self, state: FanOutState, events: EventQueue) -> None:
        self._state = state
        terms = self._terms = state.job.rate.terms
        self._per_second = terms.rate / terms.per_seconds
        state.token_window = state.token_window or _FIRST_WINDOW
        self._waiters: dict[str, int] = {}
        """The number of tokens that each waiter wants, by its activity ID."""
        GRANT_SIGNAL.listen(lambda grant: events.post(partial(self._on_signal, grant)))
        workflow.set_query_handler(PAUSED_QUERY, self._is_paused)

    def admits(self, free_slots: int, count_due: Callable[[], int]) -> bool:
        return sum(self._waiters.values()) < self._state.token_window

    def cap(self, batch_size: int) -> int:
        most: float = self._terms.burst
        if not self._state.job.per_batch:
            speed = self._state.speed
            items_per_second = speed.items / max(speed.seconds, 1e-9)
            in_time = items_per_second * _WORK_SECONDS_PER_BATCH
            most = min(most, self._per_second * _RATE_SECONDS_PER_BATCH, in_time)
        return max(min(batch_size, math.floor(most)), 1)

    def started(self, activity_id: str, items: int) -> None:
        self._waiters[activity_id] = items

    def ended(self, activity_id: str, result: BatchResult | None) -> None:
        if result is not None and result.ran:
            self._note_grant(activity_id, result.waited_seconds)
        self._waiters.pop(activity_id, None)

    def _note_grant(self, activity_id: str, seconds: float) -> None:
        tokens, window = self._waiters.pop(activity_id, 0), self._state.token_window
        change = 1.0
        if seconds > _NO_WAIT_SECONDS:
            change = self._per_second * _GAIN_SECONDS / max(window, tokens)
        if seconds > _LONG_WAIT_SECONDS:
            change -= min(seconds / _FAR_TOO_LONG_SECONDS, 1)
        most = max(self._per_second * _MAX_WINDOW_SECONDS, _FIRST_WINDOW)
        self._state.token_window = min(max(window + change * tokens, 1), most)

    def _on_signal(self, grant: TokensGranted) -> None:
        self._note_grant(grant.activity_id, grant.seconds)

    def _is_paused(self) -> RawValue:
        return wire.encode(int(self._state.paused), clear=True)

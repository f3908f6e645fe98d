"""Taking the tokens for a fan-out's ``@thread`` items, in the fan-out's own workflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import cast

from temporalio import workflow

from temporal_threads.errors import FanOutError, LimitError, LockError
from temporal_threads.fanout.token_life import LIFE_SECONDS
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.pace import Pace
from temporal_threads.locks.api.rate_limit import rate_limit_from
from temporal_threads.locks.tokens import Tokens
from temporal_threads.proto.fanout_pb2 import FanOutJob
from temporal_threads.threads.spawn import spawn
from temporal_threads.threads.tree import ThreadNode

# A take costs a few workflow tasks, so it is for the tokens of this long.
_RATE_SECONDS_PER_TAKE = 0.5
# A grant that reaches the coordinator later than this has expired, as after an outage.
_LATE_SECONDS = 2.0
_FULL_QUEUE_SECONDS = 2.0


class ThreadPace(Pace):
    """The pace of threads. One take at a time runs beside the coordinator, in a thread of its own.

    A take is for no more items than could start at once, and at most for ``max_count``.
    """

    def __init__(self, job: FanOutJob, events: EventQueue, max_count: int) -> None:
        self._name = job.threads.name
        self._events = events
        limit = self._limit = rate_limit_from(job.rate, None)
        evenly = math.ceil(limit.rate / limit.per * _RATE_SECONDS_PER_TAKE)
        self._max_count = min(max_count, limit.burst, evenly)
        self._taking: ThreadNode[Tokens] | None = None
        self._is_wanted = False
        self._tokens = 0
        self._expires_at = 0.0
        self._late_seconds = _LATE_SECONDS

    @property
    def busy(self) -> bool:
        return self._taking is not None

    def admits(self, free_slots: int, count_due: Callable[[], int]) -> bool:
        if self._tokens and workflow.time() <= self._expires_at:
            return True
        if not self.busy and (count := min(free_slots, self._max_count, count_due())):
            taking = cast("ThreadNode[Tokens]", spawn(self._take, count, name="tokens"))
            self._taking, self._is_wanted = taking, True
            taking.when_ended(partial(self._post_end, taking))
        return False

    def started(self, activity_id: str, items: int) -> None:
        self._tokens -= items

    def give_up_tokens(self) -> None:
        self._tokens = 0
        if self._taking and self._is_wanted:
            self._is_wanted = False
            self._taking.cancel()

    async def _take(self, count: int) -> Tokens:
        while True:
            try:
                return await self._limit.take(count)
            except LimitError as error:
                if error.limit != "lock_waiters":
                    raise
                await workflow.sleep(_FULL_QUEUE_SECONDS)
            except LockError as error:
                raise FanOutError(
                    f"{self._name}() cannot be paced: {error.message}", non_retryable=True
                ) from error

    def _post_end(self, taking: ThreadNode[Tokens]) -> None:
        taking.mark_waited_for()
        self._events.post(partial(self._on_end, taking))

    def _on_end(self, taking: ThreadNode[Tokens]) -> None:
        self._taking = None
        if not self._is_wanted:
            return
        if isinstance(taking.error, FanOutError | LimitError):
            raise taking.error
        if taking.error:
            # An operator has cancelled the thread. The items still need their tokens.
            return
        tokens, now = taking.result, workflow.time()
        if now > tokens.granted_at.timestamp() + self._late_seconds:
            # On a worker that is always this slow, no item would ever start.
            self._late_seconds *= 2
        else:
            self._late_seconds = _LATE_SECONDS
            self._tokens, self._expires_at = tokens.count, now + LIFE_SECONDS

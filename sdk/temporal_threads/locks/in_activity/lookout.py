"""What all the guards on one connection share, and how often they may ask the server.

A server that limits a namespace's requests serves a description before any worker's poll. So the
guards keep to a budget, as far as safety allows:

- A lock is described once for all the attempts under it. Nothing else keeps two holders apart, so
  this is never put off for more than half a grace period.
- A holder has one long poll, which ends when the holder closes.
- The workflows that started the attempts are described in turn, one at a time.

Everything here runs on the background loop.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakValueDictionary

from temporalio.client import Client

from temporal_threads.locks.in_activity.sightings import Sighting, WatchedRun
from temporal_threads.proto.leases_pb2 import Leases

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 5.0
_LOCK_CALLS_PER_SECOND = 8
_THROTTLED_LOCK_CALLS_PER_SECOND = 2
# A refusal for too many requests lowers the budget for this long.
_THROTTLED_SECONDS = 60.0
# Attempts that start within this time of each other share their first check.
_SHARED_START_SECONDS = 0.5
# A description lists every pending activity with its heartbeat details, which can be megabytes.
_TURN_BYTES_PER_SECOND = 100_000
# A frontend allows a namespace 1,200 long polls of histories, which `handle.result()` needs too.
_MAX_CLOSE_POLLS = 64
# What is known outlives its last attempt by this long, for the sake of the next.
_KEEP_SECONDS = 5.0
# Two clocks run at slightly different rates, so a reading this old gives way to any new one.
_CLOCK_READING_SECONDS = 60.0


class WatchedLease:
    """What the attempts under one lease know in common."""

    def __init__(self, ref: Leases.LeaseRef, lock: WatchedRun, holder: WatchedRun) -> None:
        self.ref, self.lock, self.holder = ref, lock, holder
        self.first_seen_at = time.monotonic()
        """An answer from before this time may be from before the grant."""
        self.holder_is_warned = False
        """Whether the holder has been told that work may outlast its release."""
        self.warning = asyncio.Lock()
        self.has_asked_the_time = False
        self.server_ahead_by = -math.inf
        """The least by which the server's clock is ahead of the monotonic one."""
        self._clock_read_at = -math.inf

    def read_clock(self, sighting: Sighting) -> None:
        """Learn the server's time from a run's open workflow task, which began in the past."""
        task = sighting.run.pending_workflow_task if sighting.run else None
        if task is None or not task.HasField("started_time"):
            return
        ahead_by = task.started_time.ToMicroseconds() / 1e6 - sighting.answered_at
        is_old = sighting.answered_at - self._clock_read_at > _CLOCK_READING_SECONDS
        if is_old or ahead_by > self.server_ahead_by:
            self.server_ahead_by, self._clock_read_at = ahead_by, sighting.answered_at


class Lookout:
    """The runs and leases that one connection's guards watch, and the pace of their checks."""

    _of_connection: ClassVar[WeakValueDictionary[object, Lookout]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._runs: WeakValueDictionary[object, WatchedRun] = WeakValueDictionary()
        self._leases: WeakValueDictionary[object, WatchedLease] = WeakValueDictionary()
        # These three count the attempts that are being guarded.
        self._locks: Counter[WatchedRun] = Counter()
        self._holders: Counter[WatchedRun] = Counter()
        self._starters: Counter[WatchedRun] = Counter()
        """The runs that started those attempts, and holders without a poll, in order of turn."""
        self._newest: WeakValueDictionary[str, WatchedRun] = WeakValueDictionary()
        """For each workflow ID, the run that started its latest attempt."""
        self._close_polls: dict[WatchedRun, asyncio.Task[None]] = {}
        self._throttled_until = self._last_turn_at = self._last_fresh_start_at = -math.inf
        self._last_in_turn: WatchedRun | None = None

    @classmethod
    def of(cls, client: Client) -> Lookout:
        key = (asyncio.get_running_loop(), client.service_client, client.namespace)
        return cls._of_connection.get(key) or cls._of_connection.setdefault(key, cls())

    def run(self, workflow_id: str, run_id: str = "") -> WatchedRun:
        key = (workflow_id, run_id)
        return self._runs.get(key) or self._runs.setdefault(key, WatchedRun(*key, self._slow_down))

    def lease(self, ref: Leases.LeaseRef) -> WatchedLease:
        lease = WatchedLease(ref, self.run(ref.lock_id), self.run(ref.workflow_id, ref.run_id))
        return self._leases.setdefault((ref.lock_id, ref.id, ref.run_id, ref.token), lease)

    @contextmanager
    def guarding(
        self, client: Callable[[], Client], starter: WatchedRun, leases: Sequence[WatchedLease]
    ) -> Iterator[None]:
        """Count one attempt during the block, and watch for the close of its leases' holders."""
        counts = [(self._starters, starter)]
        self._newest[starter.workflow_id] = starter
        for lease in leases:
            counts += [(self._locks, lease.lock), (self._holders, lease.holder)]
            if lease.holder in self._close_polls:
                continue
            if len(self._close_polls) >= _MAX_CLOSE_POLLS:
                counts.append((self._starters, lease.holder))
            else:
                poll = asyncio.create_task(self._wait_for_close(client, lease))
                self._close_polls[lease.holder] = poll
        for counter, run in counts:
            counter[run] += 1
        try:
            yield
        finally:
            for counter, run in counts:
                counter[run] -= 1
                if not counter[run]:
                    del counter[run]
            for holder in self._close_polls.keys() - self._holders.keys():
                self._close_polls.pop(holder).cancel()
            asyncio.get_running_loop().call_later(_KEEP_SECONDS, lambda: (self, starter, leases))

    def has_successor(self, starter: WatchedRun) -> bool:
        """Return whether another run of its workflow has started an attempt, as after a reset."""
        return self._newest.get(starter.workflow_id, starter) is not starter

    def interval(self, grace: float) -> float:
        """Give the time between two checks of a lock whose lease has this grace period."""
        usual = min(max(grace / 4, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        budget = _THROTTLED_LOCK_CALLS_PER_SECOND if self._is_throttled else _LOCK_CALLS_PER_SECOND
        return max(usual, min(len(self._locks) / budget, grace / 2))

    def oldest_answer_for_start(self, grace: float) -> float:
        """Give the monotonic time of the oldest answer on which an attempt may start now."""
        return time.monotonic() - min(_SHARED_START_SECONDS, self.interval(grace) / 2)

    def oldest_answer_after_queueing(self, grace: float) -> float:
        """The same for an attempt that has waited for a thread. The first of many asks anew."""
        if self._last_fresh_start_at < self.oldest_answer_for_start(grace):
            self._last_fresh_start_at = time.monotonic()
        return self._last_fresh_start_at

    def next_in_turn(self, grace: float) -> WatchedRun | None:
        """Give the starter that the caller has to describe now, or None if it is too soon."""
        last = self._last_in_turn and self._last_in_turn.latest
        size = last.run.ByteSize() if last and last.run else 0
        # The check that takes a turn can come a little sooner than an interval after the last.
        pause = max(self.interval(grace) * 0.75, size / _TURN_BYTES_PER_SECOND)
        now = time.monotonic()
        if now < self._last_turn_at + pause or not self._starters:
            return None
        starter = next(iter(self._starters))
        self._last_turn_at, self._last_in_turn = now, starter
        self._starters[starter] = self._starters.pop(starter)
        return starter

    @property
    def _is_throttled(self) -> bool:
        return time.monotonic() < self._throttled_until

    def _slow_down(self) -> None:
        self._throttled_until = time.monotonic() + _THROTTLED_SECONDS

    async def _wait_for_close(self, client: Callable[[], Client], lease: WatchedLease) -> None:
        # A short attempt is over before this, and so costs no poll.
        await asyncio.sleep(self.interval(lease.ref.grace_ms / 1000) / 2)
        await lease.holder.wait_for_close(client)

"""Deciding whether an attempt of an activity may still run under its leases.

The guard only describes workflows, which the server answers by itself, so it works even while the
holder's and the lock's workers are down. A lock lists its valid leases in its memo, and removes a
lease from there at least one grace period before it moves on. The guard checks four times in that
period.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence

from temporalio import activity
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import is_running
from temporal_threads.locks.delivery.messages import running_work_notice
from temporal_threads.locks.in_activity.sightings import RETRY_SECONDS, Sighting, sight
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL
from temporal_threads.proto.leases_pb2 import Leases

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 5.0
# However short the grace period, a busy worker must not be mistaken for one that is cut off.
_MIN_PATIENCE_SECONDS = 3.0
# Attempts that start within this time of each other share their first check.
_SHARED_START_SECONDS = 0.5
_MIN_PAUSE_SECONDS = 0.02
_UNCONFIRMED_ERROR_TYPE = "LeaseUnconfirmed"
_REFUSALS = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED)


class Guard:
    """Checks with the server whether one attempt of an activity may still run."""

    def __init__(self, client: Client, leases: Sequence[Leases.LeaseRef]) -> None:
        self._client = client
        self._leases = leases
        self._info = info = activity.info()
        self._own_run = (info.workflow_id or "", info.workflow_run_id or "")
        grace = min(lease.grace_ms for lease in leases) / 1000
        self._interval = min(max(grace / 4, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        self._patience = max(grace * 0.75, _MIN_PATIENCE_SECONDS)
        self._began_at = self._confirmed_at = time.monotonic()
        self._earliest_deadline = math.inf
        self._oldest_answer = self._began_at - _SHARED_START_SECONDS
        self._warned = False

    def seconds_until_check(self) -> float:
        """Give the time until the next check. Guards that shared one check meet at the next."""
        due = min(self._confirmed_at + self._interval, self._earliest_deadline)
        return max(due - time.monotonic(), _MIN_PAUSE_SECONDS)

    def require_answers_since(self, at: float) -> None:
        """Have later verdicts use no answer from before the monotonic time ``at``."""
        self._oldest_answer = max(self._oldest_answer, at)

    async def verdict(self) -> ApplicationError | None:
        """Return the error that the activity must fail with now, or None if it may run.

        It may run on answers that another guard has just had. It has to fail if the server could
        not confirm its leases for too long.
        """
        now = time.monotonic()
        since = max(now - self._interval / 2, self._oldest_answer)
        try:
            async with asyncio.timeout(self._confirmed_at + self._patience - now):
                # An older answer may be from before a grant or an extension, so it fails nothing.
                return await self._check(since) and await self._check(now)
        except TimeoutError:
            return self.unconfirmed(f" for {self._patience:g} s")

    def unconfirmed(self, detail: str) -> ApplicationError:
        """Make the error for a lease that may still be valid, so that the activity can retry."""
        return ApplicationError(
            f"the lease on {self._leases[0].resource!r} could not be confirmed{detail}",
            type=_UNCONFIRMED_ERROR_TYPE,
        )

    async def server_answers(self) -> bool:
        """Say whether the server can be reached now."""
        try:
            async with asyncio.timeout(_MIN_PATIENCE_SECONDS):
                await sight(self._client, *self._own_run, since=time.monotonic() - RETRY_SECONDS)
        except (RPCError, TimeoutError) as error:
            return isinstance(error, RPCError) and error.status in _REFUSALS
        return True

    async def _check(self, since: float) -> ApplicationError | None:
        while True:
            try:
                return await self._check_once(since)
            except (RPCError, TimeoutError, _LockRecoveringError):
                await asyncio.sleep(RETRY_SECONDS)
                since = max(since, time.monotonic() - RETRY_SECONDS)

    async def _check_once(self, since: float) -> ApplicationError | None:
        info, wanted = self._info, {self._own_run: since}
        for lease in self._leases:
            wanted[lease.workflow_id, lease.run_id] = wanted[lease.lock_id, ""] = since
        if info.attempt > 1:
            # Only an answer from after this attempt began can say how the previous one ended.
            wanted[self._own_run] = max(since, self._began_at)
        found = await asyncio.gather(
            *(sight(self._client, *run, since=at) for run, at in wanted.items())
        )
        runs = dict(zip(wanted, found, strict=True))
        own, deadlines = runs[self._own_run], []
        for lease in self._leases:
            if not is_running(runs[lease.workflow_id, lease.run_id].run) or not is_running(own.run):
                return _lost(lease, "its workflow has closed")
            lock = runs[lease.lock_id, ""]
            if lock.run is None or lock.run.status == WorkflowExecutionStatus.COMPLETED:
                return _lost(lease, "the lock has no holder")
            if (deadline := self._deadline_of(lease, lock)) is None:
                return _lost(lease, "the lock has ended it")
            if deadline <= time.monotonic():
                return _lost(lease, "its unlock_timeout passed")
            deadlines.append(deadline)
        if not info.is_local and own.asked_at >= self._began_at:
            pending = own.pending_attempts.get((info.activity_id, info.attempt))
            if pending is None:
                # The workflow no longer waits for this attempt, and may release at any moment.
                return ApplicationError("this attempt has timed out", type="AttemptSuperseded")
            await self._warn_of_earlier_attempt(pending.last_failure)
        self._confirmed_at = min(each.asked_at for each in found)
        self._earliest_deadline = min(deadlines)
        return None

    def _deadline_of(self, lease: Leases.LeaseRef, lock: Sighting) -> float | None:
        """Give the lease's deadline as a monotonic time, or None if the lock has ended it."""
        if lock.validity is None:
            raise _LockRecoveringError
        deadline_ms = lease.deadline_ms
        if lease.token <= lock.validity.through:
            if lease.token not in lock.validity.deadlines_ms:
                return None
            deadline_ms = lock.validity.deadlines_ms[lease.token]
        if not deadline_ms:
            return math.inf
        # The time is counted from the server's start time, as this machine's clock may differ.
        return self._began_at + deadline_ms / 1000 - self._info.started_time.timestamp()

    async def _warn_of_earlier_attempt(self, failure: Failure) -> None:
        """Tell the holders, once, if an earlier attempt of this activity may still be running.

        An attempt that timed out may outlast this one. A workflow sees only the last attempt, so
        without this notice it would release the lease as if all its work had stopped.
        """
        # An attempt that could not reach the server may have failed to send this notice itself.
        unconfirmed = failure.application_failure_info.type == _UNCONFIRMED_ERROR_TYPE
        if not self._warned and (failure.HasField("timeout_failure_info") or unconfirmed):
            for lease in self._leases:
                holder = self._client.get_workflow_handle(lease.workflow_id, run_id=lease.run_id)
                await holder.signal(NOTICE_SIGNAL, running_work_notice(lease))
            self._warned = True


def _lost(lease: Leases.LeaseRef, reason: str) -> ApplicationError:
    return lost(lease.resource, lease.token, reason, non_retryable=True)


class _LockRecoveringError(Exception):
    """The lock's run has not yet recovered the leases that its previous run granted."""

"""Keeping an activity from running once the lease that it was started under has ended.

It asks only the server, so it works while the holder's and the lock's workers are down. The lock
changes its memo a grace period before it moves on, and the guard looks four times in that period.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from temporalio import activity
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from temporal_threads import compat
from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.in_workflow.holds import LEASES_HEADER, unquiet_notice
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL, VALIDITY_MEMO
from temporal_threads.proto.locks_pb2 import Leases, Validity
from temporal_threads.runtime import wire

_MIN_INTERVAL = 0.1
_MAX_INTERVAL = 5.0
# A busy worker must not be mistaken for one that is cut off.
_MIN_PATIENCE = 3.0
_UNCONFIRMED = "LeaseUnconfirmed"


class GuardInbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, client: Callable[[], Client]) -> None:
        super().__init__(next)
        self._client = client

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        under = wire.header(input.headers, LEASES_HEADER, Leases)
        if under is None:
            return await super().execute_activity(input)
        guard = _Guard(self._client(), under.leases)
        if verdict := await guard.verdict():
            raise verdict
        watch = asyncio.create_task(self._watch(guard))
        try:
            return await super().execute_activity(input)
        except (asyncio.CancelledError, CancelledError):
            # The server did not ask for this cancel, and would not accept it as an outcome.
            if watch.done():
                raise watch.result() from None
            raise
        finally:
            watch.cancel()

    async def _watch(self, guard: _Guard) -> ApplicationError:
        while True:
            await asyncio.sleep(guard.interval)
            if verdict := await guard.verdict():
                activity.logger.warning("Cancelling the activity: %s", verdict.message)
                compat.cancel_activity(self)
                return verdict


class _Guard:
    def __init__(self, client: Client, leases: Sequence[Leases.Lease]) -> None:
        self._client = client
        self._leases = leases
        self._info = activity.info()
        grace = min(lease.grace_ms for lease in leases) / 1000
        self.interval = min(max(grace / 4, _MIN_INTERVAL), _MAX_INTERVAL)
        self._patience = max(grace * 0.75, _MIN_PATIENCE)
        self._began = self._confirmed = time.monotonic()
        self._warned = False

    async def verdict(self) -> ApplicationError | None:
        """Why the activity may not run now, if it may not. Not knowing for too long counts."""
        try:
            async with asyncio.timeout(self._confirmed + self._patience - time.monotonic()):
                while True:
                    asked = time.monotonic()
                    try:
                        error = await self._look()
                    except (RPCError, _Recovering):
                        await asyncio.sleep(_MIN_INTERVAL)
                    else:
                        self._confirmed = asked
                        return error
        except TimeoutError:
            # The lease may well stand, so the retry policy applies.
            return ApplicationError(
                f"the lease on {self._leases[0].resource!r} could not be confirmed for "
                f"{self._patience:g} s",
                type=_UNCONFIRMED,
            )

    async def _look(self) -> ApplicationError | None:
        info = self._info
        own = (info.workflow_id or "", info.workflow_run_id or "")
        wanted = [own]
        for lease in self._leases:
            wanted += [(lease.workflow_id, lease.run_id), (lease.lock_id, "")]
        wanted = list(dict.fromkeys(wanted))
        found = await asyncio.gather(*(describe(self._client, *run) for run in wanted))
        runs = dict(zip(wanted, found, strict=True))
        for lease in self._leases:
            holder = runs[lease.workflow_id, lease.run_id]
            if not is_running(holder) or not is_running(runs[own]):
                reason: str | None = "its workflow has closed"
            else:
                reason = self._why_ended(lease, runs[lease.lock_id, ""])
            if reason:
                return lost(lease.resource, lease.token, reason, non_retryable=True)
        if not info.is_local:
            pending = self._still_wanted(runs[own])
            if pending is None:
                return ApplicationError("this attempt has timed out", type="AttemptSuperseded")
            await self._warn_of_earlier_attempt(pending.last_failure)
        return None

    async def _warn_of_earlier_attempt(self, failure: Failure) -> None:
        """One that timed out may outlast this one, and a workflow sees only the last attempt."""
        # An unconfirmed attempt may have been unable to give this warning.
        unconfirmed = failure.application_failure_info.type == _UNCONFIRMED
        if not self._warned and (failure.HasField("timeout_failure_info") or unconfirmed):
            for lease in self._leases:
                holder = self._client.get_workflow_handle(lease.workflow_id, run_id=lease.run_id)
                await holder.signal(NOTICE_SIGNAL, unquiet_notice(lease))
            self._warned = True

    def _why_ended(
        self, lease: Leases.Lease, lock: WorkflowExecutionDescription | None
    ) -> str | None:
        if lock is None or lock.status == WorkflowExecutionStatus.COMPLETED:
            return "the lock has no holder"
        memo = lock.raw_info.memo.fields
        if VALIDITY_MEMO not in memo:
            raise _Recovering
        validity = wire.decode(memo[VALIDITY_MEMO], Validity)
        deadline_ms = lease.deadline_ms
        if lease.token <= validity.through:
            if lease.token not in validity.deadlines_ms:
                return "the lock has ended it"
            deadline_ms = validity.deadlines_ms[lease.token]
        # Counted from the server's time, as this machine's clock may differ.
        now = self._info.started_time.timestamp() + time.monotonic() - self._began
        return "its unlock_timeout passed" if 0 < deadline_ms <= now * 1000 else None

    def _still_wanted(self, own: WorkflowExecutionDescription | None) -> PendingActivityInfo | None:
        """Once the server has given up on an attempt, its holder may release at any moment."""
        assert own is not None
        this = (self._info.activity_id, self._info.attempt)
        pending = own.raw_description.pending_activities
        return next((p for p in pending if (p.activity_id, p.attempt) == this), None)


class _Recovering(Exception):
    """The lock's run has not yet read what its predecessor granted."""

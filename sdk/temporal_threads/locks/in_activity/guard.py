"""Keeping an activity from running once the lease that it was started under has ended.

The guard only describes workflows, which the server answers by itself, so it works even while the
holder's and the lock's workers are down. A lock lists its valid leases in its memo, and removes a
lease from there one grace period before it moves on. The guard checks four times in that period.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER, running_work_notice
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL, VALIDITY_MEMO
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Validity
from temporal_threads.runtime import wire

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 5.0
# However short the grace period, a busy worker must not be mistaken for one that is cut off.
_MIN_PATIENCE_SECONDS = 3.0
_UNCONFIRMED_ERROR_TYPE = "LeaseUnconfirmed"


@asynccontextmanager
async def guarding(
    headers: Mapping[str, Payload], client: Callable[[], Client], cancel: Callable[[], None]
) -> AsyncIterator[None]:
    """Guard the activity that runs in this block, if its headers name any leases.

    Such an activity starts only if all its leases are valid. When one of them ends, ``cancel`` is
    called to stop it, and it then fails with the guard's error.
    """
    header = wire.header(headers, LEASES_HEADER, Leases)
    if header is None:
        yield
        return
    guard = _Guard(client(), header.leases)
    if verdict := await guard.verdict():
        raise verdict
    watch = asyncio.create_task(_watch(guard, cancel))
    try:
        yield
    except (asyncio.CancelledError, CancelledError):
        # If the guard cancelled the activity, report a failure. The server did not ask for that
        # cancellation, and would not accept it as an outcome.
        if watch.done():
            raise watch.result() from None
        raise
    finally:
        watch.cancel()


async def _watch(guard: _Guard, cancel: Callable[[], None]) -> ApplicationError:
    """Check until the activity may no longer run, then cancel it and return the reason."""
    while True:
        await asyncio.sleep(guard.interval)
        if verdict := await guard.verdict():
            activity.logger.warning("Cancelling the activity: %s", verdict.message)
            cancel()
            return verdict


class _Guard:
    """Checks with the server whether one attempt of an activity may still run."""

    def __init__(self, client: Client, leases: Sequence[Leases.LeaseRef]) -> None:
        self._client = client
        self._leases = leases
        self._info = activity.info()
        grace = min(lease.grace_ms for lease in leases) / 1000
        self.interval = min(max(grace / 4, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        self._patience = max(grace * 0.75, _MIN_PATIENCE_SECONDS)
        self._began_at = self._confirmed_at = time.monotonic()
        self._warned = False

    async def verdict(self) -> ApplicationError | None:
        """Return the error that the activity must fail with now, or None if it may run.

        It also has to fail if the server could not confirm its leases for too long.
        """
        try:
            async with asyncio.timeout(self._confirmed_at + self._patience - time.monotonic()):
                while True:
                    asked = time.monotonic()
                    try:
                        error = await self._check_once()
                    except (RPCError, _LockRecoveringError):
                        await asyncio.sleep(_MIN_INTERVAL_SECONDS)
                    else:
                        self._confirmed_at = asked
                        return error
        except TimeoutError:
            # The lease may still be valid, so this error leaves the activity free to retry.
            return ApplicationError(
                f"the lease on {self._leases[0].resource!r} could not be confirmed for "
                f"{self._patience:g} s",
                type=_UNCONFIRMED_ERROR_TYPE,
            )

    async def _check_once(self) -> ApplicationError | None:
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
            pending = self._pending_attempt(runs[own])
            if pending is None:
                return ApplicationError("this attempt has timed out", type="AttemptSuperseded")
            await self._warn_of_earlier_attempt(pending.last_failure)
        return None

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

    def _why_ended(
        self, lease: Leases.LeaseRef, lock: WorkflowExecutionDescription | None
    ) -> str | None:
        """Return why ``lease`` has ended according to its lock's memo, or None if it is valid."""
        if lock is None or lock.status == WorkflowExecutionStatus.COMPLETED:
            return "the lock has no holder"
        memo = lock.raw_info.memo.fields
        if VALIDITY_MEMO not in memo:
            raise _LockRecoveringError
        validity = wire.decode(memo[VALIDITY_MEMO], Validity)
        deadline_ms = lease.deadline_ms
        if lease.token <= validity.through:
            if lease.token not in validity.deadlines_ms:
                return "the lock has ended it"
            deadline_ms = validity.deadlines_ms[lease.token]
        # The time is counted from the server's start time, as this machine's clock may differ.
        now = self._info.started_time.timestamp() + time.monotonic() - self._began_at
        return "its unlock_timeout passed" if 0 < deadline_ms <= now * 1000 else None

    def _pending_attempt(
        self, own: WorkflowExecutionDescription | None
    ) -> PendingActivityInfo | None:
        """Return the server's record of this attempt, or None if the server has given up on it.

        After that the workflow no longer waits for this attempt, and may release at any moment.
        """
        assert own is not None
        this = (self._info.activity_id, self._info.attempt)
        pending = own.raw_description.pending_activities
        return next((p for p in pending if (p.activity_id, p.attempt) == this), None)


class _LockRecoveringError(Exception):
    """The lock's run has not yet recovered the leases that its previous run granted."""

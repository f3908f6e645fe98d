"""Deciding whether an attempt of an activity may still run under its leases.

The guard asks only what the server answers by itself, so it works even while the holder's and the
lock's workers are down. A lock lists its valid leases in its memo, and removes a lease from there
at least one grace period before it moves on. The guard checks several times in that period, at the
pace that its ``Lookout`` sets.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto

from temporalio import activity
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from temporal_threads.client.lookup import is_missing_workflow, refuses_credentials
from temporal_threads.locks.delivery.messages import running_work_notice
from temporal_threads.locks.in_activity.lookout import Lookout, WatchedLease
from temporal_threads.locks.in_activity.sightings import Sighting
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL
from temporal_threads.proto.leases_pb2 import Leases

# However short the grace period, a busy worker must not be mistaken for one that is cut off.
_MIN_PATIENCE_SECONDS = 3.0
_MIN_PAUSE_SECONDS = 0.02
_RETRY_SECONDS = 0.25
_UNCONFIRMED_ERROR_TYPE = "LeaseUnconfirmed"


class Occasion(Enum):
    """Why a guard is asked for its verdict."""

    ARRIVAL = auto()
    """The worker has just been given the attempt."""
    END_OF_QUEUE = auto()
    """The attempt has waited for a thread, and is about to start."""
    ROUTINE = auto()


class Guard:
    """Checks with the server whether one attempt of an activity may still run.

    It is made in the activity's context, and used on the background loop between ``open`` and
    ``close``. ``client`` gives the worker's present client, which the user may replace.
    """

    def __init__(self, client: Callable[[], Client], leases: Sequence[Leases.LeaseRef]) -> None:
        self._client = client
        self._refs = leases
        self._info = activity.info()
        self._grace = min(lease.grace_ms for lease in leases) / 1000
        self._patience = max(self._grace * 0.75, _MIN_PATIENCE_SECONDS)
        self._began_at = self._confirmed_at = time.monotonic()
        self._was_confirmed = False
        self._earliest_deadline = math.inf
        self._waiting_for_server_since = math.inf
        self._guarding = ExitStack()

    def open(self) -> None:
        self._lookout = lookout = Lookout.of(self._client())
        self._leases = [lookout.lease(ref) for ref in self._refs]
        self._starter = lookout.run(self._info.workflow_id or "", self._info.workflow_run_id or "")
        self._guarding.enter_context(lookout.guarding(self._client, self._starter, self._leases))

    def close(self) -> None:
        self._guarding.close()

    def seconds_until_check(self) -> float:
        """Give the time until the next check. Guards that shared one check meet at the next."""
        due = min(self._confirmed_at + self._lookout.interval(self._grace), self._earliest_deadline)
        return max(due - time.monotonic(), _MIN_PAUSE_SECONDS)

    async def verdict(self, occasion: Occasion = Occasion.ROUTINE) -> ApplicationError | None:
        """Return the error that the activity must fail with now, or None if it may run.

        It may run on answers that another guard has just had. It has to fail if the server could
        not confirm its leases for too long.
        """
        try:
            async with asyncio.timeout(self._confirmed_at + self._patience - time.monotonic()):
                await self._check_leases(occasion)
                if occasion is Occasion.ARRIVAL:
                    await self._warn_of_earlier_attempt()
            if occasion is Occasion.ROUTINE:
                await self._look_at_starter()
            self._check_starter()
        except ApplicationError as error:
            return error
        except TimeoutError:
            cause = next((f": {each.lock.error}" for each in self._leases if each.lock.error), "")
            return self.unconfirmed(f" for {self._patience:g} s{cause}")
        return None

    def unconfirmed(self, detail: str) -> ApplicationError:
        """Make the error for a lease that may still be valid, so that the activity can retry."""
        return ApplicationError(
            f"the lease on {self._refs[0].resource!r} could not be confirmed{detail}",
            type=_UNCONFIRMED_ERROR_TYPE,
        )

    async def server_answers(self) -> bool:
        """Say whether the server would take the attempt's outcome now."""
        lock = self._leases[0].lock
        # A slow server may answer only during a later call of this method, and that counts.
        since = min(self._waiting_for_server_since, time.monotonic() - _RETRY_SECONDS)
        self._waiting_for_server_since = since
        try:
            async with asyncio.timeout(_MIN_PATIENCE_SECONDS):
                await lock.sight(self._client, since)
        except TimeoutError:
            # Credentials that worked before have expired. Others may only lack the right to look.
            return not self._was_confirmed and refuses_credentials(lock.error)
        return True

    # The leases. These methods, and the starter's, raise the error that the attempt fails with.

    async def _check_leases(self, occasion: Occasion) -> None:
        since = self._oldest_answer(occasion)
        checks = [self._check_lease(lease, since, occasion) for lease in self._leases]
        tasks = list(map(asyncio.create_task, checks))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        self._confirmed_at = min(task.result()[0] for task in tasks)
        self._earliest_deadline = min(task.result()[1] for task in tasks)
        self._was_confirmed = True

    def _oldest_answer(self, occasion: Occasion) -> float:
        if occasion is Occasion.ARRIVAL:
            return self._lookout.oldest_answer_for_start(self._grace)
        if occasion is Occasion.END_OF_QUEUE:
            return self._lookout.oldest_answer_after_queueing(self._grace)
        # Any newer answer will do, so all the guards of a lock fall into step.
        newer = math.nextafter(self._confirmed_at, math.inf)
        return max(newer, time.monotonic() - self._lookout.interval(self._grace))

    async def _check_lease(
        self, lease: WatchedLease, since: float, occasion: Occasion
    ) -> tuple[float, float]:
        """Return as of when the lease is known to be valid, and its deadline."""
        if self._info.is_local and lease.ref.deadline_ms and not lease.has_asked_the_time:
            lease.has_asked_the_time = True
            lease.read_clock(await self._starter.sight(self._client, self._began_at))
        if self._must_describe_holder(lease, occasion):
            await lease.holder.sight(self._client, since)
        while not lease.holder.has_closed:
            lock = await lease.lock.sight(self._client, since)
            reason = _why_ended(lease.ref, lock)
            if reason and lock.asked_at >= lease.first_seen_at:
                raise _lost(lease, reason)
            if reason:
                since = lease.first_seen_at
            elif lock.validity is None:
                # The lock's run has yet to recover the leases that its previous run granted.
                since = lock.asked_at + _RETRY_SECONDS
                await asyncio.sleep(since - time.monotonic())
            else:
                deadline_ms = lock.validity.deadlines_ms.get(lease.ref.token, lease.ref.deadline_ms)
                deadline = self._on_monotonic_clock(lease, deadline_ms)
                if deadline > time.monotonic():
                    return lock.asked_at, deadline
                # The answer may be from before an extension. Where time is skipped, the deadline
                # can seem to be older than any answer, so this attempt's start counts too.
                since = max(deadline, self._began_at)
                if lock.asked_at >= since:
                    raise _lost(lease, "its unlock_timeout passed")
        raise _lost(lease, "its workflow has closed")

    def _must_describe_holder(self, lease: WatchedLease, occasion: Occasion) -> bool:
        if occasion is Occasion.ROUTINE or lease.holder.is_close_awaited or lease.holder.has_closed:
            return False
        # The server hands out no attempt of a workflow that has closed.
        just_handed_out = occasion is Occasion.ARRIVAL and not self._info.is_local
        return not (just_handed_out and lease.holder is self._starter)

    def _on_monotonic_clock(self, lease: WatchedLease, deadline_ms: int) -> float:
        """Convert a deadline without this machine's wall clock, which may be wrong.

        The result can be late but never early. At the deadline the lock ends the lease too.
        """
        if not deadline_ms:
            return math.inf
        if self._info.is_local:
            # The times in a local activity's info are from this machine's wall clock.
            return deadline_ms / 1000 - lease.server_ahead_by
        return self._began_at + deadline_ms / 1000 - self._info.started_time.timestamp()

    # The starter, which is the run that started the attempt.

    async def _look_at_starter(self) -> None:
        """Describe a starter if that is due. The leases are valid, so no failure here counts."""
        limit = self._lookout.interval(self._grace) / 2
        is_urgent = self._may_have_timed_out() or self._lookout.has_successor(self._starter)
        due = [self._starter if is_urgent else self._lookout.next_in_turn(self._grace)]
        # A holder that is not a starter has no turn, so this stands in for a poll that is refused.
        holders = (lease.holder for lease in self._leases if lease.holder is not self._starter)
        due += [holder for holder in holders if holder.poll_has_failed]
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                for run in filter(None, due):
                    await run.sight(self._client, time.monotonic() - limit)
        if not any(due) and self._starter.is_being_described:
            await self._starter.wait_for_answer(limit)
        if self._info.is_local and self._starter.latest:
            for lease in self._leases:
                lease.read_clock(self._starter.latest)

    def _may_have_timed_out(self) -> bool:
        if self._info.is_local:
            return False
        cancel, limit = activity.cancellation_details(), self._info.start_to_close_timeout
        if cancel and (cancel.timed_out or cancel.not_found):
            return True
        return bool(limit and time.monotonic() - self._began_at > limit.total_seconds())

    def _check_starter(self) -> None:
        if self._starter.has_closed:
            raise _lost(self._leases[0], "its workflow has closed")
        seen, info = self._starter.latest, self._info
        if info.is_local or seen is None or seen.asked_at < self._began_at:
            return
        if (info.activity_id, info.attempt) not in seen.pending_attempts:
            # The workflow no longer waits for this attempt, and may release at any moment.
            raise ApplicationError("this attempt has timed out", type="AttemptSuperseded")

    async def _warn_of_earlier_attempt(self) -> None:
        """Tell the holders, once, if an earlier attempt of this activity may still be running.

        An attempt that timed out may outlast this one. A workflow sees only the last attempt, so
        without this notice it would release the lease as if all its work had stopped.
        """
        info = self._info
        timeouts = filter(None, [info.start_to_close_timeout, info.heartbeat_timeout])
        had_time = any(info.started_time - info.scheduled_time >= each for each in timeouts)
        all_warned = all(lease.holder_is_warned for lease in self._leases)
        if info.is_local or info.attempt == 1 or not had_time or all_warned:
            return
        # Only an answer from after this attempt began can say how the previous one ended.
        seen = await self._starter.sight(self._client, self._began_at)
        self._check_starter()
        if pending := seen.pending_attempts.get((info.activity_id, info.attempt)):
            failure = pending.last_failure
            # An attempt that could not reach the server may have failed to send this notice itself.
            unconfirmed = failure.application_failure_info.type == _UNCONFIRMED_ERROR_TYPE
            if failure.HasField("timeout_failure_info") or unconfirmed:
                for lease in self._leases:
                    await self._warn(lease)

    async def _warn(self, lease: WatchedLease) -> None:
        ref = lease.ref
        async with lease.warning:
            while not lease.holder_is_warned:
                holder = self._client().get_workflow_handle(ref.workflow_id, run_id=ref.run_id)
                try:
                    await holder.signal(NOTICE_SIGNAL, running_work_notice(ref))
                    lease.holder_is_warned = True
                except RPCError as error:
                    if is_missing_workflow(error):
                        raise _lost(lease, "its workflow has closed") from None
                    await asyncio.sleep(_RETRY_SECONDS)


def _why_ended(lease: Leases.LeaseRef, lock: Sighting) -> str:
    """Give the reason why the lock says that the lease is over, or "" if it does not say so."""
    completed = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED
    if lock.run is None or lock.run.workflow_execution_info.status == completed:
        return "the lock has no holder"
    valid = lock.validity
    if valid and lease.token <= valid.through and lease.token not in valid.deadlines_ms:
        return "the lock has ended it"
    return ""


def _lost(lease: WatchedLease, reason: str) -> ApplicationError:
    return lost(lease.ref.resource, lease.ref.token, reason, non_retryable=True)

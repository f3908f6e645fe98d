"""The workflow that waits for and holds a lock on behalf of a process outside Temporal.

The process shows that it is alive by heartbeating one of this workflow's activities. Heartbeats add
nothing to any history, so a lease can last any time. ``in_process.proxy`` is the process's side.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta
from enum import Enum, auto
from typing import cast

from temporalio import activity, exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from temporal_threads.errors import LockLostError, ThreadsError
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.acquire import acquire
from temporal_threads.locks.in_workflow.lease import WorkflowLease
from temporal_threads.locks.protocol import Address, encode
from temporal_threads.locks.protocol.address import AddressKind
from temporal_threads.proto.proxy_pb2 import ProxyStart, ProxyStatus
from temporal_threads.runtime.durations import MAX_SECONDS
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS
from temporal_threads.threads.spawn import spawn

HEARTBEAT_ACTIVITY_ID = "alive"
"""The one detail of each heartbeat is the milliseconds since the process started its proxy."""

# A timeout can be a second or two late. If it is later than this, the server may have been down.
_LATE_MS = 3_000


@activity.defn(name="temporal-threads.stay-alive")
async def stay_alive() -> None:
    """Leave the activity open and free the worker. The process heartbeats it by its ID."""
    activity.raise_complete_async()


class _ProcessState(Enum):
    """What the proxy knows of the process's work under the lease. It never goes back."""

    RUNNING = auto()
    """The process may be working, and may not know of a loss."""
    STOPPING = auto()
    """The process knows that the lease is gone, or can no longer heartbeat."""
    STOPPED = auto()
    """The process has released the lease, or has been silent for longer than its grace period."""


@workflow.defn(name="temporal-threads.proxy", sandboxed=False)
class ProxyWorkflow:
    """Holds one lease for one process, and releases it once that process has stopped.

    A process that takes longer than its grace period to stop reports that to the lock itself.

    To the lock it is an ordinary workflow. The process follows it with the update ``watch``, whose
    answer has one of these phases:

    ================= =========================================================== ========
    From              Event                                                       To
    ================= =========================================================== ========
    unspecified       The lock is granted.                                        HELD
    unspecified       The lock is taken, and the request will not queue.          BUSY
    unspecified       The request fails. ``watch`` then raises that error.        RELEASED
    unspecified, HELD The heartbeat activity ends.                                LOST
    HELD              The lease is lost, or this workflow is cancelled.           LOST
    unspecified, HELD This workflow ends for any other reason, such as a release. RELEASED
    ================= =========================================================== ========
    """

    def __init__(self) -> None:
        self._lease: WorkflowLease | None = None
        self._phase = ProxyStatus.PHASE_UNSPECIFIED
        self._loss_reason = ""
        self._refusal: ThreadsError | None = None
        self._process = _ProcessState.RUNNING
        self._is_abandoned: bool | None = None
        """Whether the lease ended before the process gave it up. The first news counts."""
        self._is_unused = False
        self._silence_ms = 0
        self._grace = 0.0
        """How many seconds the process has to stop, once it has begun to."""

    @workflow.run
    async def run(self, sent: RawValue) -> None:
        start = protocol.decode(sent, ProxyStart)
        self._silence_ms, self._grace = (
            _silence_until_stopped_ms(start),
            start.terms.grace_ms / 1000,
        )
        heartbeats = workflow.start_activity(
            stay_alive,
            activity_id=HEARTBEAT_ACTIVITY_ID,
            start_to_close_timeout=timedelta(seconds=MAX_SECONDS / 2),
            # This includes the grace period, so that the server times both even with no worker up.
            heartbeat_timeout=timedelta(milliseconds=self._silence_ms),
            retry_policy=RetryPolicy(
                non_retryable_error_types=["TemporalTimeout:Heartbeat"],
                # The time-skipping server would retry that timeout all the same.
                maximum_attempts=1 if current_run().settings.skips_time else 0,
            ),
        )
        heartbeats.add_done_callback(self._on_heartbeats_ended)
        holder = spawn(self._hold, start, name="holder")
        try:
            # The proxy stays open after a refusal too, as the process may not have fetched it yet.
            await workflow.wait_condition(lambda: self._process_stopped() or heartbeats.done())
        finally:
            holder.cancel()
            with suppress(ThreadsError):
                await holder
            self._end(ProxyStatus.RELEASED)
            await workflow.wait_condition(workflow.all_handlers_finished)

    @workflow.update
    async def watch(self, known: int) -> RawValue:
        """Answer once the phase is no longer ``known``, or raise why the request failed."""
        await workflow.wait_condition(lambda: self._phase != known)
        if self._refusal is not None:
            raise self._refusal
        return self._status()

    @workflow.update
    async def extend(self, seconds: float) -> RawValue:
        """Extend the lease, and answer once the lock has confirmed that or the lease is lost."""
        if self._lease is not None and self._lease.held:
            with suppress(LockLostError):
                await self._lease.extend(seconds)
        if self._lease is not None and self._lease.attachment.loss_reason:
            self._end(ProxyStatus.LOST, self._lease.attachment.loss_reason)
        return self._status()

    @workflow.signal
    def stopping(self) -> None:
        """The process has learned that its lease is lost, so its grace period begins."""
        self._note_abandoned(True)
        self._note_process_stopping()

    @workflow.signal
    def release(self) -> None:
        """The process has finished with the lease, or no longer waits for it."""
        self._note_abandoned(False)
        self._process = _ProcessState.STOPPED

    @workflow.signal
    def unused(self) -> None:
        """The process is about to release a lease that its user's code never had."""
        self._is_unused = True

    async def _hold(self, start: ProxyStart) -> None:
        """Take the lease and keep it. This runs as a thread, whose end releases the lease."""
        namespace, resource = (
            text.decode(errors="surrogatepass") for text in (start.namespace, start.resource)
        )
        address = Address(cast(AddressKind, start.kind), namespace, resource)
        wait = start.wait_timeout_ms / 1000 if start.HasField("wait_timeout_ms") else None
        # A process that is cut off from the server notices only at its heartbeat timeout, so the
        # lock has to allow for that on top of the grace period.
        start.terms.grace_ms = self._silence_ms
        try:
            lease = self._lease = next(iter(await acquire(address, [start.terms], wait)), None)
        except ThreadsError as refusal:
            self._refusal = refusal
            self._end(ProxyStatus.RELEASED)
            return
        if lease is None:
            self._end(ProxyStatus.BUSY)
            return
        if self._phase == ProxyStatus.PHASE_UNSPECIFIED:
            self._phase = ProxyStatus.HELD
        try:
            await asyncio.Future()
        finally:
            if self._is_unused:
                lease._note_unused()
            elif self._is_abandoned is not False:
                lease.note_abandoned()
            if not self._process_stopped():
                reason = lease.attachment.loss_reason or "its proxy workflow was cancelled"
                self._end(ProxyStatus.LOST, reason)
                await self._wait_for_process()

    async def _wait_for_process(self) -> None:
        """Wait until the process has stopped, or has had its grace period since it began to."""
        give_up_at = None
        while not self._process_stopped() and (give_up_at is None or workflow.time() < give_up_at):
            # The lease's loss and the run method each cancel this thread once.
            with suppress(asyncio.CancelledError, TimeoutError):
                if give_up_at is None:
                    await workflow.wait_condition(lambda: self._process != _ProcessState.RUNNING)
                    give_up_at = workflow.time() + self._grace
                else:
                    left = max(give_up_at - workflow.time(), SHORTEST_TIMER_SECONDS)
                    await workflow.wait_condition(self._process_stopped, timeout=left)

    def _on_heartbeats_ended(self, heartbeats: asyncio.Future[None]) -> None:
        self._end(ProxyStatus.LOST, "this process was silent for longer than its patience")
        cause = None if heartbeats.cancelled() else getattr(heartbeats.exception(), "cause", None)
        # On the time-skipping server, the process completes the activity just before it releases.
        self._note_abandoned(heartbeats.cancelled() or heartbeats.exception() is not None)
        if not isinstance(cause, exceptions.TimeoutError):
            self._note_process_stopping()
        elif self._may_follow_outage(cause) and ReplayGate.LOCK_WORKFLOW.is_open():
            # The process may still be running, and has had no chance to tell the lock so.
            self._grace = current_run().settings.tuning.reconnect_seconds
            self._note_process_stopping()
        else:
            # The timeout included the grace period.
            self._process = _ProcessState.STOPPED

    def _may_follow_outage(self, timeout: exceptions.TimeoutError) -> bool:
        """Whether the holder's heartbeats timed out well before this workflow could hear of it."""
        if self._lease is None or self._process_stopped():
            return False
        last_beat_ms = next((d for d in timeout.last_heartbeat_details if type(d) is int), 0)
        age = workflow.now() - workflow.info().workflow_start_time
        return age > timedelta(milliseconds=last_beat_ms + self._silence_ms + _LATE_MS)

    def _note_abandoned(self, is_abandoned: bool) -> None:
        if self._is_abandoned is None:
            self._is_abandoned = is_abandoned

    def _note_process_stopping(self) -> None:
        if self._process is _ProcessState.RUNNING:
            self._process = _ProcessState.STOPPING

    def _process_stopped(self) -> bool:
        return self._process is _ProcessState.STOPPED

    def _end(self, phase: ProxyStatus.Phase, loss_reason: str = "") -> None:
        """Move to a final phase, unless one has been reached already."""
        if self._phase in (ProxyStatus.PHASE_UNSPECIFIED, ProxyStatus.HELD):
            self._phase, self._loss_reason = phase, loss_reason

    def _status(self) -> RawValue:
        status = ProxyStatus(
            phase=self._phase, reason=self._loss_reason, now_ms=workflow.time_ns() // 1_000_000
        )
        if self._lease is not None:
            status.token, status.deadline_ms = self._lease.token, self._lease.deadline_ms
            status.member, status.previous = self._lease.member, self._lease.grant.previous
            status.lease.CopyFrom(self._lease.attachment.description)
        return encode(status)


def _silence_until_stopped_ms(start: ProxyStart) -> int:
    """After this long without a heartbeat, the process has noticed and had its grace period."""
    return min(start.terms.grace_ms + start.heartbeat_timeout_ms, int(MAX_SECONDS * 1000 / 4))

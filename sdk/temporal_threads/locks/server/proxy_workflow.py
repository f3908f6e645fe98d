"""The workflow that waits for and holds a lock on behalf of a process outside Temporal.

The process shows that it lives by heartbeating one of this workflow's activities, which adds
nothing to any history, so a hold can last any time.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from temporalio import activity, exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from temporal_threads.errors import LockLostError, ThreadsError
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow import lease as workflow_lease
from temporal_threads.locks.in_workflow.lease import WorkflowLease
from temporal_threads.locks.protocol import Address, encode
from temporal_threads.proto.locks_pb2 import Errand, Standing
from temporal_threads.runtime.durations import MAX_SECONDS
from temporal_threads.threads.spawn import spawn

HEARTBEAT_ACTIVITY_ID = "alive"


@activity.defn(name="temporal-threads.stay-alive")
async def stay_alive() -> None:
    activity.raise_complete_async()


def _silence_ms(errand: Errand) -> int:
    """After this long without a heartbeat, the process has noticed and had its grace period."""
    return min(errand.terms.grace_ms + errand.heartbeat_timeout_ms, int(MAX_SECONDS * 1000 / 4))


@workflow.defn(name="temporal-threads.proxy", sandboxed=False)
class ProxyWorkflow:
    def __init__(self) -> None:
        self._lease: WorkflowLease | None = None
        self._phase = Standing.PHASE_UNSPECIFIED
        self._reason = ""
        self._refusal: ThreadsError | None = None
        self._stopping = False
        """The process knows that the lease is gone, or has been silent long enough to assume so."""
        self._stopped = False

    @workflow.run
    async def run(self, sent: RawValue) -> None:
        errand = protocol.decode(sent, Errand)
        alive = workflow.start_activity(
            stay_alive,
            activity_id=HEARTBEAT_ACTIVITY_ID,
            start_to_close_timeout=timedelta(seconds=MAX_SECONDS / 2),
            # With the grace period in it, the server times both while no worker is up.
            heartbeat_timeout=timedelta(milliseconds=_silence_ms(errand)),
            retry_policy=RetryPolicy(non_retryable_error_types=["TemporalTimeout:Heartbeat"]),
        )
        alive.add_done_callback(self._on_silence)
        holder = spawn(self._hold, errand, name="holder")
        try:
            # Also after a refusal, which a slow process may not have come to fetch yet.
            await workflow.wait_condition(lambda: self._stopped or alive.done())
        finally:
            holder.cancel()
            with suppress(ThreadsError):
                await holder
            self._end(Standing.RELEASED)
            await workflow.wait_condition(workflow.all_handlers_finished)

    def _on_silence(self, alive: asyncio.Future[None]) -> None:
        self._end(Standing.LOST, "this process sent no heartbeat in time")
        cause = None if alive.cancelled() else getattr(alive.exception(), "cause", None)
        self._stopping = True
        self._stopped |= isinstance(cause, exceptions.TimeoutError)

    async def _hold(self, errand: Errand) -> None:
        namespace, resource = (
            text.decode(errors="surrogatepass") for text in (errand.namespace, errand.resource)
        )
        grace = errand.terms.grace_ms / 1000
        # A process that is cut off learns of nothing until its own heartbeat timeout.
        errand.terms.grace_ms = _silence_ms(errand)
        wait = errand.wait_timeout_ms / 1000 if errand.HasField("wait_timeout_ms") else None
        address = Address(cast(Any, errand.kind), namespace, resource)
        try:
            lease = self._lease = await workflow_lease.acquire(address, errand.terms, wait)
        except ThreadsError as refusal:
            self._refusal = refusal
            self._end(Standing.RELEASED)
            return
        if lease is None:
            self._end(Standing.BUSY)
            return
        self._phase = self._phase or Standing.HELD
        try:
            await asyncio.Future()
        finally:
            if not self._stopped:
                self._end(Standing.LOST, lease.hold.lost or "its proxy workflow was cancelled")
                await self._await_stop(grace)

    async def _await_stop(self, grace: float) -> None:
        """The thread's end releases the lease, so this holds on until the process has stopped."""
        give_up = None
        while not self._stopped and (give_up is None or workflow.time() < give_up):
            # The lease's loss and the run method each cancel this thread once.
            with suppress(asyncio.CancelledError, TimeoutError):
                if give_up is None:
                    await workflow.wait_condition(lambda: self._stopping or self._stopped)
                    give_up = workflow.time() + grace
                else:
                    left = max(give_up - workflow.time(), 0.001)
                    await workflow.wait_condition(lambda: self._stopped, timeout=left)

    def _end(self, phase: Standing.Phase, reason: str = "") -> None:
        if self._phase in (Standing.PHASE_UNSPECIFIED, Standing.HELD):
            self._phase, self._reason = phase, reason

    def _standing(self) -> RawValue:
        standing = Standing(
            phase=self._phase, reason=self._reason, now_ms=workflow.time_ns() // 1_000_000
        )
        if self._lease is not None:
            ref = self._lease.hold.ref
            standing.token, standing.deadline_ms = ref.token, ref.deadline_ms
            standing.member = self._lease.member
        return encode(standing)

    @workflow.update
    async def watch(self, known: int) -> RawValue:
        """Answers once the phase is no longer ``known``."""
        await workflow.wait_condition(lambda: self._phase != known)
        if self._refusal is not None:
            raise self._refusal
        return self._standing()

    @workflow.update
    async def extend(self, seconds: float) -> RawValue:
        if self._lease is not None and self._lease.held:
            with suppress(LockLostError):
                await self._lease.extend(seconds)
        if self._lease is not None and self._lease.hold.lost:
            self._end(Standing.LOST, self._lease.hold.lost)
        return self._standing()

    @workflow.signal
    def stopping(self) -> None:
        self._stopping = True

    @workflow.signal
    def release(self) -> None:
        self._stopped = True

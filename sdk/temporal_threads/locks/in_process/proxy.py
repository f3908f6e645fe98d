"""The client side of the proxy workflow, which waits for a lock and holds it for this process."""

from __future__ import annotations

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatByIdRequest
from temporalio.client import (
    Client,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateHandle,
    WorkflowUpdateRPCTimeoutOrCancelledError,
    WorkflowUpdateStage,
)
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode
from temporalio.workflow import UpdateMethodMultiParam

from temporal_threads.client.lookup import is_missing_workflow, plain_client, refuses_credentials
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.errors import LimitError, ThreadsError
from temporal_threads.locks.in_activity.reporter import WorkReporter
from temporal_threads.locks.in_activity.running import present_client
from temporal_threads.locks.in_process.heartbeats import holder_interval, waiter_interval
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.in_process.refusals import (
    RENEWAL_SECONDS,
    RETRY_SECONDS,
    despite_refusals,
)
from temporal_threads.locks.in_process.reporter import ProcessReporter
from temporal_threads.locks.protocol import Address, encode
from temporal_threads.locks.protocol.terms import version_of_request
from temporal_threads.locks.protocol.waits import PROXY_ID_PREFIX, new_proxy_id
from temporal_threads.locks.server.host import Host
from temporal_threads.locks.server.proxy_workflow import HEARTBEAT_ACTIVITY_ID, ProxyWorkflow
from temporal_threads.locks.status.holders import query_occupancy
from temporal_threads.locks.status.query import has_pollers, query_state
from temporal_threads.locks.table.loans import borrowed_members
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Request, State
from temporal_threads.proto.proxy_pb2 import ProxyStart, ProxyStatus
from temporal_threads.proto.waits_pb2 import Waits
from temporal_threads.runtime import wire
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.threads.failures import unpack

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HAND_OFF_QUERY_SECONDS = 1
_REPORT_POLL_SECONDS = 0.05
# An update that fails with any other status is retried. A script cannot work with a server that has
# no updates.
_PERMANENT_UPDATE_ERRORS = (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNIMPLEMENTED)

_Update = UpdateMethodMultiParam[[ProxyWorkflow, Any], RawValue]


async def wait_out_dead_holder(client: Client, address: Address) -> bool:
    """After a "busy" answer, return whether the lock may be free by now and is worth asking again.

    If the holder was a process that has died, and it was the only one to serve locks, its proxy
    could not release until this process began to serve them. This waits for that release, and the
    caller has to go on serving locks meanwhile.
    """
    if not plugin_of(client).host_locks:
        return False
    plain = plain_client(client)
    # The dead process may have taken a workflow task with it, which takes 10 s to time out.
    limit = plugin_of(client).tuning.try_answer_seconds
    with suppress(RPCError, TimeoutError, WorkflowFailureError):
        async with asyncio.timeout(limit):
            occupancy = await query_occupancy(plain, address.lock_id)
            if occupancy is None:
                return False
            for holder in occupancy.holders:
                if holder.ticket.workflow_id.startswith(PROXY_ID_PREFIX):
                    proxy = plain.get_workflow_handle(holder.ticket.workflow_id)
                    # A proxy's one activity is pending for as long as its process heartbeats it.
                    if not (await proxy.describe()).raw_description.pending_activities:
                        await proxy.result()
                        return True
            return not occupancy.holders
    return False


class ProxyClient:
    """Starts one proxy workflow, heartbeats it, and tracks until when its lease is valid.

    Its coroutines must run on the background loop. Other threads may read its public attributes
    and call ``why_ended``. ``on_loss`` is called, from the background thread, when the proxy
    answers that it does not hold the lock.

    From the end of the lease until ``close``, it reports to the lock that ``holder`` still runs.
    """

    def __init__(
        self,
        client: Client,
        address: Address,
        terms: Request,
        wait: float | None,
        patience: float | None,
        tuning: Tuning,
        *,
        holder: str,
        family: str,
        on_loss: Callable[[], object],
    ) -> None:
        self.grant = ProxyStatus()
        """The proxy's latest answer in the phase HELD. It is empty until the lock is granted."""
        self.loss_reason: str | None = None
        """The first reason for a loss, from the proxy or from the holder's own clock."""

        self.is_used = False
        """Whether the user's code has had the lease. The holder sets this."""
        self.waits: Waits | None = None
        """What the heartbeats tell a search for deadlocks. The caller sets this while it waits."""
        self._may_have_grant = True

        # These three times are on this machine's monotonic clock.
        self._expires_at = math.inf
        self._confirmed_at = time.monotonic()
        """When the latest heartbeat that the server accepted was sent."""
        self._lost_at = math.inf

        self._tuning = tuning
        self._heartbeat_timeout = patience or tuning.heartbeat_timeout_seconds
        self._silence = self._heartbeat_timeout + terms.grace_ms / 1000
        """How long the proxy waits for a heartbeat."""
        self._interval = holder_interval(self._heartbeat_timeout)
        self._waiting_interval = waiter_interval(self._heartbeat_timeout, terms.grace_ms / 1000)
        self._call_seconds = min(self._heartbeat_timeout, tuning.heartbeat_timeout_seconds) / 4
        """How long the server may take over a call before something is taken to be wrong."""
        self._short_pause = self._call_seconds / 5
        self._holder = holder
        # A process that was given patience because it keeps the GIL cannot renew a report either.
        self._report_term_ms = max(terms.grace_ms, round((patience or 0) * 1000))
        self._reporter: WorkReporter | None = None
        self._started_at = 0.0
        self._on_loss = on_loss
        self._on_validity: Callable[[float], object] = lambda _: None
        self._users_client = client
        self.client = present_client(client)
        self._lock_id = address.lock_id
        self.id = new_proxy_id(family)
        self._start_argument = ProxyStart(
            # An older host would drop the terms that it does not know, and ask on the others.
            version=version_of_request(terms),
            kind=address.kind,
            namespace=address.namespace.encode(errors="surrogatepass"),
            resource=address.resource.encode(errors="surrogatepass"),
            terms=terms,
            wait_timeout_ms=None if wait is None else math.ceil(wait * 1000),
            heartbeat_timeout_ms=round(self._heartbeat_timeout * 1000),
        )
        self._cleanup = AsyncExitStack()
        self._starting = asyncio.Lock()
        """Makes ``close`` wait for a start in progress, whose proxy it then has to release."""
        self._tasks: list[asyncio.Task[object]] = []
        self._closed = False
        self._may_update = False
        """Whether the server has taken an update, which shows that the credentials are right."""
        self._extensions = 0

    @property
    def _handle(self) -> WorkflowHandle[Any, Any]:
        return self.client().get_workflow_handle(self.id)

    @property
    def valid_until(self) -> float:
        """When the holder must begin to stop, on the monotonic clock.

        The lock moves on no sooner than the grace period after this.
        """
        return min(self._expires_at, self._confirmed_at + self._heartbeat_timeout, self._lost_at)

    def why_ended(self) -> str | None:
        """Return why the lease is no longer valid, or None while it is."""
        now = time.monotonic()
        if self.loss_reason or now < self.valid_until:
            return self.loss_reason
        if now >= self._expires_at:
            return "its unlock_timeout passed"
        return (
            f"the server has not confirmed it for {self._heartbeat_timeout:g} s, which is all that "
            "its patience allows"
        )

    async def watch_validity(self, listener: Callable[[float], object]) -> None:
        """Call ``listener(valid_until)`` now and at each change.

        The listener hears of a loss before the proxy is told that the holder is stopping.
        """
        self._on_validity = listener
        listener(self.valid_until)

    async def request(self) -> ProxyStatus:
        """Start the proxy, and wait until it has the lock or has given up."""
        async with self._starting:
            task_queue = await self._cleanup.enter_async_context(serving_locks(self._users_client))
            self._started_at = time.monotonic()
            await despite_refusals(
                lambda: self.client().start_workflow(
                    ProxyWorkflow.run,
                    encode(self._start_argument),
                    id=self.id,
                    task_queue=task_queue,
                )
            )
            self._cleanup.push_async_callback(self._release)
            waiting = self._start_task(self._keep_heartbeating(self._waiting_interval))
            self._start_task(self._warn_if_unserved(task_queue))
            asking = self._start_task(
                self._update(ProxyWorkflow.watch, ProxyStatus.PHASE_UNSPECIFIED)
            )
        try:
            answer = await asking
        except ThreadsError:
            self._may_have_grant = False
            raise
        self._may_have_grant = answer.token > 0
        self._record(answer)
        if answer.phase == ProxyStatus.HELD and not self._closed:
            waiting.cancel()
            self._start_task(self._update_and_record(ProxyWorkflow.watch, ProxyStatus.HELD))
            await self._confirm_grant()
            if not self._closed:
                self._start_task(self._keep_heartbeating(self._interval))
        return answer

    async def extend(self, seconds: float) -> None:
        """Ask for a later deadline, and wait until that is confirmed or the lease has ended."""
        self._extensions += 1
        if self._extensions > self._tuning.max_extensions:
            raise LimitError(
                f"a lease outside a workflow can be extended {self._tuning.max_extensions:,} "
                "times: extend it by more, or hold it with unlock_timeout=None",
                limit="lease_extensions",
            )
        if not self._closed:
            extending = self._start_task(self._update_and_record(ProxyWorkflow.extend, seconds))
            await asyncio.wait([extending])

    async def acknowledge_loss(self, reason: str) -> None:
        """Stop heartbeating, and tell the proxy that the holder knows of its loss.

        The grace period runs from this signal, or from the heartbeat timeout if it never arrives.
        """
        if not self._closed:
            self._record_loss(reason)
            self._cancel_tasks()
            self._start_reporting()
            self._start_task(self._signal_stopping())

    async def watch_holder(self, is_gone: Callable[[], bool]) -> None:
        """Until ``close``, do what the holder's own event loop cannot when it is blocked or closed.

        That is to start reporting once the lease has ended, and to close once the holder is gone.
        """
        while not self._closed:
            if is_gone():
                await self.close()
            elif self.why_ended():
                self._start_reporting()
            else:
                # A late heartbeat can make the lease valid again, if the holder saw no loss.
                await self._stop_reporting()
            await asyncio.sleep(self._short_pause)

    async def close(self) -> None:
        """Release the lease or withdraw the request, and then stop serving locks for it."""
        async with self._starting:
            self._closed = True
            self._cancel_tasks()
            await self._stop_reporting()
            await self._cleanup.aclose()

    def _start_reporting(self) -> None:
        # A proxy of the first release does not describe the lease, and its host takes no reports.
        if self._reporter is None and self.grant.HasField("lease"):
            lease = Leases.LeaseRef()
            lease.CopyFrom(self.grant.lease)
            lease.grace_ms = self._report_term_ms
            self._reporter = ProcessReporter.join(self.client, lease, self._holder)

    async def _stop_reporting(self) -> None:
        reporter, self._reporter = self._reporter, None
        if reporter is not None:
            await reporter.leave(self._holder)

    def _start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks = [*(each for each in self._tasks if not each.done()), task]
        return task

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _signal_stopping(self) -> None:
        # The proxy releases a grace period after this signal, so the report has to be there first.
        while self._reporter is not None and not self._reporter.has_reported:
            await asyncio.sleep(_REPORT_POLL_SECONDS)
        with suppress(RPCError):
            await despite_refusals(lambda: self._handle.signal(ProxyWorkflow.stopping), math.inf)

    async def _release(self) -> None:
        try:
            async with asyncio.timeout(self._tuning.server_patience_seconds):
                # Only a lease is worth more than a short wait for credentials.
                seconds = math.inf if self.grant.token else RENEWAL_SECONDS
                if self._may_have_grant and not self.is_used:
                    await despite_refusals(
                        lambda: self._handle.signal(ProxyWorkflow.unused), seconds
                    )
                await self._let_time_skip_again()
                await despite_refusals(lambda: self._handle.signal(ProxyWorkflow.release), seconds)
                # This process may be the only one that can run the proxy to its end.
                with suppress(WorkflowFailureError):
                    await despite_refusals(lambda: self._handle.result())
        except (RPCError, TimeoutError) as error:
            if not (isinstance(error, RPCError) and is_missing_workflow(error)):
                logger.warning("A lock's release is unconfirmed; it follows as heartbeats stop")
        hosts_locks = plugin_of(self._users_client).host_locks
        if self.grant.token and hosts_locks and await self._may_be_handing_off():
            Host.stay_for_hand_off()

    async def _let_time_skip_again(self) -> None:
        """The time-skipping server skips no more once a workflow has closed on an open activity."""
        client = self.client()
        if await is_time_skipping_server(client):
            heartbeats = client.get_async_activity_handle(
                workflow_id=self.id, run_id=None, activity_id=HEARTBEAT_ACTIVITY_ID
            )
            with suppress(RPCError):
                await heartbeats.complete(None)

    async def _may_be_handing_off(self) -> bool:
        """After the release, return whether the lock may be on its way to another caller."""
        with suppress(RPCError, TimeoutError, WorkflowQueryFailedError):
            async with asyncio.timeout(_HAND_OFF_QUERY_SECONDS):
                state = await query_state(self.client(), self._lock_id) or State()
            # A pool returns a member's mutex when somebody waits for that mutex directly.
            mutex_returned = state.pool and self.grant.member not in borrowed_members(state)
            return bool(state.holders or mutex_returned)
        return True

    def _record(self, answer: ProxyStatus) -> None:
        """Take in an answer of the proxy. Answers can cross, so an earlier deadline is ignored."""
        if answer.phase != ProxyStatus.HELD:
            self._record_loss(answer.reason or "its proxy workflow has ended")
            self._on_loss()
        elif answer.deadline_ms >= (known := self.grant.deadline_ms):
            # Only durations are taken from the server, as this machine's clock may differ.
            if known:
                self._expires_at += (answer.deadline_ms - known) / 1000
            elif answer.deadline_ms:
                self._expires_at = time.monotonic() + (answer.deadline_ms - answer.now_ms) / 1000
            self.grant = answer
            self._on_validity(self.valid_until)

    def _record_loss(self, reason: str) -> None:
        self.loss_reason = self.loss_reason or reason
        self._lost_at = min(self._lost_at, time.monotonic())
        self._on_validity(self.valid_until)

    async def _warn_if_unserved(self, task_queue: str) -> None:
        await asyncio.sleep(self._call_seconds)
        with suppress(RPCError):
            if not self.grant.token and not await has_pollers(self.client(), task_queue):
                logger.warning(
                    "No worker serves the lock task queue %r, so no lock can be granted: leave "
                    "ThreadsPlugin's host_locks on, or run `temporal-threads worker`",
                    task_queue,
                )

    async def _keep_heartbeating(self, interval: float) -> None:
        while True:
            # A failed heartbeat is retried soon, so the lease survives as long an outage as it can.
            due_in = self._confirmed_at + interval - time.monotonic()
            await asyncio.sleep(max(due_in, self._short_pause))
            await self.heartbeat()

    async def _confirm_grant(self) -> None:
        """Heartbeat now, if the last heartbeat is too old for a holder, as a waiter's may be."""
        now = time.monotonic()
        while self._confirmed_at < now - self._interval:
            give_up_at = min(self._confirmed_at + self._silence, self._expires_at)
            await self.heartbeat()
            if self.loss_reason or self._closed or time.monotonic() >= give_up_at:
                return
            if self._confirmed_at < now:
                await asyncio.sleep(self._short_pause)

    async def heartbeat(self) -> bool:
        """Send one heartbeat, and return whether the server took it."""
        sent, client, waits = time.monotonic(), self.client(), self.waits
        request = RecordActivityTaskHeartbeatByIdRequest(
            namespace=client.namespace,
            workflow_id=self.id,
            activity_id=HEARTBEAT_ACTIVITY_ID,
            details=await client.data_converter.encode_wrapper(
                [
                    round((sent - self._started_at) * 1000),
                    *([] if waits is None else [encode(waits)]),
                ]
            ),
            identity=client.identity,
        )
        # temporalio's own retries would back off for seconds, just when the server may be back.
        with suppress(RPCError):
            answer = await client.workflow_service.record_activity_task_heartbeat_by_id(
                request, timeout=timedelta(seconds=self._call_seconds)
            )
            if not (answer.cancel_requested or answer.activity_paused or answer.activity_reset):
                self._confirmed_at = max(self._confirmed_at, sent)
                self._on_validity(self.valid_until)
                return True
        return False

    async def _update_and_record(self, update: _Update, argument: float) -> None:
        try:
            self._record(await self._update(update, argument))
        except RPCError as error:
            self._record(ProxyStatus(reason=f"the server refuses to tell of it: {error}"))

    async def _update(self, update: _Update, argument: float) -> ProxyStatus:
        """Send an update to the proxy, retrying through any outage of the server.

        If the proxy has closed, the answer is that the lease is lost.
        """
        update_id, task = str(uuid.uuid4()), asyncio.current_task()
        give_up_at = None
        while True:
            try:
                sent: WorkflowUpdateHandle[RawValue] = await self._handle.start_update(
                    update, argument, id=update_id, wait_for_stage=WorkflowUpdateStage.ACCEPTED
                )
                give_up_at, self._may_update = None, True
                return wire.decode(await sent.result(), ProxyStatus)
            except WorkflowUpdateFailedError as failure:
                if isinstance(refusal := unpack(failure.cause), ThreadsError):
                    raise refusal from None
                break
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                # temporalio also raises this error when the calling task is cancelled.
                if task is not None and task.cancelling():
                    raise asyncio.CancelledError from None
            except RPCError as error:
                if is_missing_workflow(error):
                    break
                if error.status in _PERMANENT_UPDATE_ERRORS:
                    raise
                if refuses_credentials(error) or error.status == RPCStatusCode.NOT_FOUND:
                    give_up_at = give_up_at or time.monotonic() + self._seconds_to_bear_refusals()
                    if time.monotonic() >= give_up_at:
                        raise
            await asyncio.sleep(RETRY_SECONDS)
        return ProxyStatus(phase=ProxyStatus.LOST, reason="its proxy workflow has closed")

    def _seconds_to_bear_refusals(self) -> float:
        """Give how long an update is repeated, if the server begins now to refuse it."""
        if self.grant.token:
            # A holder cannot hear of a loss meanwhile, and the lock allows for just this long.
            return self._heartbeat_timeout
        return self._silence if self._may_update else RENEWAL_SECONDS

"""A process's side of its proxy workflow. Its coroutines run on the background loop."""

from __future__ import annotations

import asyncio
import logging
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio.client import (
    AsyncActivityCancelledError,
    Client,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import plain_client
from temporal_threads.errors import LimitError, ThreadsError
from temporal_threads.locks.delivery import is_served, status, status_through_loan
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.server.host import Host
from temporal_threads.locks.server.proxy_workflow import HEARTBEAT_ACTIVITY_ID, ProxyWorkflow
from temporal_threads.locks.table.loans import borrowed_members
from temporal_threads.proto.locks_pb2 import Errand, Request, Standing, State
from temporal_threads.runtime import wire
from temporal_threads.threads.failures import unpack

logger = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT = 20.0
"""With the default grace, a killed process frees its lock within 30 s."""

PATIENCE = 10.0
"""How long to go on trying to reach the server, where giving up costs only time."""

MAX_EXTENSIONS = 1_000
"""Each is an update of the proxy, and the server limits those and the history that they make."""

_ID_PREFIX = "lock-proxy:"
_FINAL = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.UNIMPLEMENTED,
)


@asynccontextmanager
async def serving(client: Client) -> AsyncIterator[str]:
    """Serve the lock task queue as the client's plugin, or a default one, would. Gives its name."""
    # The plugin is made of this package, so it cannot be imported first.
    from temporal_threads.worker.plugin import ThreadsPlugin

    plugins = (p for p in client.config()["plugins"] if isinstance(p, ThreadsPlugin))
    plugin = next(plugins, None) or ThreadsPlugin()
    async with AsyncExitStack() as stack:
        if plugin.host_locks:
            await stack.enter_async_context(plugin.serve_locks(client))
        yield plugin.lock_task_queue


async def dead_holder_left(client: Client, address: Address) -> bool:
    """After a refusal: whether a holder whose process is dead has now been seen off.

    If that process was the only one to serve locks, its proxy could not run until this one did.
    """
    plain = plain_client(client)
    with suppress(RPCError, TimeoutError, WorkflowFailureError):
        async with serving(client), asyncio.timeout(PATIENCE):
            state = await status_through_loan(plain, address.lock_id)
            for holder in state.holders if state else ():
                if holder.workflow_id.startswith(_ID_PREFIX):
                    handle = plain.get_workflow_handle(holder.workflow_id)
                    if not (await handle.describe()).raw_description.pending_activities:
                        await handle.result()
                        return True
            return state is not None and not state.holders
    return False


class Proxy:
    """Other threads may read its public attributes."""

    def __init__(
        self,
        client: Client,
        address: Address,
        terms: Request,
        wait: float | None,
        on_loss: Callable[[], object],
    ) -> None:
        self.standing = Standing()
        """The latest that said HELD."""
        self.expires = math.inf
        """The deadline on this machine's monotonic clock."""
        self.confirmed = time.monotonic()
        """When the latest heartbeat that the server took was sent."""
        self.lost: str | None = None
        self._lost_at = math.inf
        self._on_loss = on_loss
        self._users_client = client
        self._client = plain_client(client)
        self._lock_id = address.lock_id
        self._handle: WorkflowHandle[Any, Any] = self._client.get_workflow_handle(
            f"{_ID_PREFIX}{uuid.uuid4()}"
        )
        self._errand = Errand(
            version=VERSION,
            kind=address.kind,
            namespace=address.namespace.encode(errors="surrogatepass"),
            resource=address.resource.encode(errors="surrogatepass"),
            terms=terms,
            wait_timeout_ms=None if wait is None else math.ceil(wait * 1000),
            heartbeat_timeout_ms=round(HEARTBEAT_TIMEOUT * 1000),
        )
        self._resources = AsyncExitStack()
        self._starting = asyncio.Lock()
        self._duties: list[asyncio.Task[Any]] = []
        self._closed = False
        self._extensions = 0
        self._report: Callable[[float], object] = lambda _: None

    @property
    def valid_until(self) -> float:
        """On the monotonic clock. The lock moves on no sooner than the grace period after it."""
        return min(self.expires, self.confirmed + HEARTBEAT_TIMEOUT, self._lost_at)

    async def report_to(self, report: Callable[[float], object]) -> None:
        """Call ``report(valid_until)`` now and at each change, before the proxy hears of it."""
        self._report = report
        report(self.valid_until)

    def why_ended(self) -> str | None:
        now = time.monotonic()
        if self.lost or now < self.valid_until:
            return self.lost
        if now >= self.expires:
            return "its unlock_timeout passed"
        return f"the server has not confirmed it for {HEARTBEAT_TIMEOUT:g} s"

    async def ask(self) -> Standing:
        """Start the proxy, and wait for its answer."""
        async with self._starting:
            task_queue = await self._resources.enter_async_context(serving(self._users_client))
            await self._client.start_workflow(
                ProxyWorkflow.run, encode(self._errand), id=self._handle.id, task_queue=task_queue
            )
            self._resources.push_async_callback(self._release)
            self._start(self._heartbeat())
            self._start(self._warn_if_unserved(task_queue))
            answer = self._start(self._update(ProxyWorkflow.watch, Standing.PHASE_UNSPECIFIED))
        standing: Standing = await answer
        self._note(standing)
        if standing.phase == Standing.HELD and not self._closed:
            self._start(self._follow(ProxyWorkflow.watch, Standing.HELD))
            if self.why_ended():
                await self._beat()
        return standing

    async def extend(self, seconds: float) -> None:
        self._extensions += 1
        if self._extensions > MAX_EXTENSIONS:
            raise LimitError(
                f"a lease outside a workflow can be extended {MAX_EXTENSIONS:,} times: extend it "
                "by more, or hold it with unlock_timeout=None",
                limit="lease_extensions",
            )
        if not self._closed:
            await asyncio.wait([self._start(self._follow(ProxyWorkflow.extend, seconds))])

    async def stopping(self, reason: str) -> None:
        """The holder knows of its loss. The grace period runs from this, or from its silence."""
        if not self._closed:
            self._lose(reason)
            self._stop_duties()
            self._start(self._signal(ProxyWorkflow.stopping))

    async def close(self) -> None:
        """Release or withdraw."""
        async with self._starting:
            self._closed = True
            self._stop_duties()
            await self._resources.aclose()

    def _start(self, duty: Any) -> asyncio.Task[Any]:
        self._duties = [*(d for d in self._duties if not d.done()), asyncio.create_task(duty)]
        return self._duties[-1]

    def _stop_duties(self) -> None:
        for duty in self._duties:
            duty.cancel()

    async def _signal(self, signal: Any) -> None:
        with suppress(RPCError):
            await self._handle.signal(signal)

    async def _release(self) -> None:
        try:
            async with asyncio.timeout(PATIENCE):
                await self._handle.signal(ProxyWorkflow.release)
                # This process may be the only one that can run the proxy to its end.
                with suppress(WorkflowFailureError):
                    await self._handle.result()
        except (RPCError, TimeoutError) as error:
            if getattr(error, "status", None) != RPCStatusCode.NOT_FOUND:
                logger.warning("A lock's release is unconfirmed; it follows as heartbeats stop")
        if self.standing.token and await self._passes_on():
            Host.stay_for_hand_off()

    async def _passes_on(self) -> bool:
        """After the release: whether the lock may be going to somebody else."""
        with suppress(RPCError, TimeoutError, WorkflowQueryFailedError):
            async with asyncio.timeout(1):
                state = await status(self._client, self._lock_id) or State()
            given_back = state.pool and self.standing.member not in borrowed_members(state)
            return bool(state.holders or given_back)
        return True

    async def _follow(self, update: Any, argument: float) -> None:
        try:
            self._note(await self._update(update, argument))
        except RPCError as error:
            self._note(Standing(reason=f"the server refuses to tell of it: {error}"))

    def _note(self, standing: Standing) -> None:
        if standing.phase != Standing.HELD:
            self._lose(standing.reason or "its proxy workflow has ended")
            self._on_loss()
        elif standing.deadline_ms >= (known := self.standing.deadline_ms):
            # Only the time left is taken from the server, as this machine's clock may differ.
            if known:
                self.expires += (standing.deadline_ms - known) / 1000
            elif standing.deadline_ms:
                self.expires = time.monotonic() + (standing.deadline_ms - standing.now_ms) / 1000
            self.standing = standing
            self._report(self.valid_until)

    def _lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self._lost_at = min(self._lost_at, time.monotonic())
        self._report(self.valid_until)

    async def _warn_if_unserved(self, task_queue: str) -> None:
        await asyncio.sleep(HEARTBEAT_TIMEOUT / 4)
        with suppress(RPCError):
            if not self.standing.token and not await is_served(self._client, task_queue):
                logger.warning(
                    "No worker serves the lock task queue %r, so no lock can be granted: leave "
                    "ThreadsPlugin's host_locks on, or run `temporal-threads worker`",
                    task_queue,
                )

    async def _heartbeat(self) -> None:
        while True:
            # One that failed is soon tried again, to use all the time that an outage leaves.
            due = self.confirmed + HEARTBEAT_TIMEOUT / 4 - time.monotonic()
            await asyncio.sleep(max(due, HEARTBEAT_TIMEOUT / 20))
            await self._beat()

    async def _beat(self) -> None:
        sent = time.monotonic()
        alive = self._client.get_async_activity_handle(
            workflow_id=self._handle.id, run_id=None, activity_id=HEARTBEAT_ACTIVITY_ID
        )
        with suppress(RPCError, AsyncActivityCancelledError):
            await alive.heartbeat(rpc_timeout=timedelta(seconds=HEARTBEAT_TIMEOUT / 4))
            self.confirmed = max(self.confirmed, sent)
            self._report(self.valid_until)

    async def _update(self, update: Any, argument: float) -> Standing:
        """Ask the proxy, through any outage of the server. A closed proxy has lost the lease."""
        update_id, task = str(uuid.uuid4()), asyncio.current_task()
        while True:
            try:
                answer: RawValue = await self._handle.execute_update(update, argument, id=update_id)
                return wire.decode(answer, Standing)
            except WorkflowUpdateFailedError as failure:
                if isinstance(refusal := unpack(failure.cause), ThreadsError):
                    raise refusal from None
                break
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                # temporalio raises this for a cancel too.
                if task is not None and task.cancelling():
                    raise asyncio.CancelledError from None
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    break
                if error.status in _FINAL:
                    raise
            await asyncio.sleep(0.2)
        return Standing(phase=Standing.LOST, reason="its proxy workflow has closed")

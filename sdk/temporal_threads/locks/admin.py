"""Reading locks and ending their leases, as an operator does. Reading needs no worker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import compat
from temporal_threads.client.lookup import describe, is_running, plain_client, quoted
from temporal_threads.errors import LockError
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery import deliver, delivery_of, is_served, status
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.recovery import inherited_state
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.locks.table.loans import borrowed_members, borrower_of, holders_under
from temporal_threads.proto.locks_pb2 import Release, Revoke, Start, State, Ticket

ANSWER_SECONDS = 5.0
"""A query for a lock that was cached on a dead host takes two of them to reach another."""

_KINDS = ("mutex", "semaphore", "pool")
_CONCURRENT_READS = 16
# How the server says that it found nobody to answer a query.
_UNANSWERED = (
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
)

_Reads = dict[str, "asyncio.Task[tuple[State, str, bool]]"]


@dataclass(frozen=True)
class Holding:
    """A caller's lease. A pool's loan is none, though the lease of the pool's caller is."""

    resource: str
    ticket: Ticket
    lock_id: str
    """Of the lock that granted it."""


@dataclass(frozen=True)
class Reading:
    """A lock at one moment."""

    address: Address
    state: State
    task_queue: str
    served: bool
    """If not, ``state`` is from its history, and nothing changes until a worker comes."""
    holdings: list[Holding]
    """For a pool, also those of its members that it did not grant."""

    @property
    def in_use(self) -> bool:
        return bool(self.holdings or self.state.waiters or self.state.members)


class Admin:
    """``task_queue`` is the one that a lock which is not running would start on.

    Say ``hosted`` if this process serves it, as the server may not have heard its first poll yet.
    """

    def __init__(self, client: Client, task_queue: str, *, hosted: bool = False) -> None:
        self._client = plain_client(client)
        self._task_queue = task_queue
        self._hosted = task_queue if hosted else None
        self._slots = asyncio.Semaphore(_CONCURRENT_READS)
        self._silent: set[str] = set()
        """Task queues that have left a query unanswered, and are not waited for again."""

    async def read(self, address: Address) -> Reading:
        """A lock that was never used reads as free."""
        return await self._read_whole(address, {})

    async def _read_whole(self, address: Address, reads: _Reads) -> Reading:
        state, task_queue, served = await self._read_once(address.lock_id, reads)
        granter, tickets = address.lock_id, list(state.holders)
        if borrower := borrower_of(tickets):
            granter = borrower.workflow_id
            pool, pools_queue, pool_served = await self._read_once(granter, reads)
            tickets = holders_under(pool, borrower.request.id)
            if served and not pool_served:
                task_queue, served = pools_queue, False
        holdings = [Holding(t.member or address.resource, t, granter) for t in tickets]
        borrowed = borrowed_members(state)
        others = [address.member(m.name) for m in state.members if m.name not in borrowed]
        for mutex in await asyncio.gather(*(self._read_whole(each, reads) for each in others)):
            holdings += mutex.holdings
        return Reading(address, state, task_queue, served, holdings)

    def _read_once(self, lock_id: str, reads: _Reads) -> asyncio.Task[tuple[State, str, bool]]:
        """Every mutex that a pool has borrowed leads to that pool."""
        if lock_id not in reads:
            reads[lock_id] = asyncio.create_task(self._read(lock_id))
        return reads[lock_id]

    async def read_all(self, namespace: str | None = None) -> list[Reading]:
        """The locks that have holders, waiters or members. One made just now may be missing."""
        addresses = {address: None async for address in self._running(namespace)}
        reads: _Reads = {}
        readings = await asyncio.gather(*(self._read_whole(each, reads) for each in addresses))
        in_use = [reading for reading in readings if reading.in_use]
        return sorted(in_use, key=lambda r: (r.address.namespace, r.address.resource))

    async def revoke(self, holding: Holding, reason: str) -> None:
        """End that lease, and no later one. Its holder is told."""
        lock_id = holding.lock_id
        run = await describe(self._client, lock_id)
        if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
            return
        if not is_running(run):
            # A release of nothing starts the successor, which takes the lease over.
            nothing = delivery_of(Address.of(lock_id, None), Release(), lock_id)
            await deliver(self._client, run.task_queue, nothing)
        revoke = Revoke(version=VERSION, token=holding.ticket.token, reason=reason)
        handle = self._client.get_workflow_handle(lock_id)
        await handle.signal(protocol.REVOKE_SIGNAL, encode(revoke))
        # The answer follows the task that tells the holder, and the caller may be its only host.
        await self._read(lock_id)

    async def _running(self, namespace: str | None) -> AsyncIterator[Address]:
        types = ", ".join(quoted(str(compat.workflow_type(cls))) for cls in LOCK_WORKFLOWS)
        query = f"ExecutionStatus = 'Running' AND WorkflowType IN ({types})"
        # Names are compared here, as visibility stores differ on case and wildcards in a prefix.
        async for run in self._client.list_workflows(query):
            kind, _, names = run.id.partition(":")
            if kind not in _KINDS or ":" not in names:
                continue
            if namespace is None or names.startswith(f"{namespace}:"):
                yield Address.of(run.id, namespace)

    async def _read(self, lock_id: str) -> tuple[State, str, bool]:
        async with self._slots:
            run = await describe(self._client, lock_id)
            task_queue = run.task_queue if run and is_running(run) else self._task_queue
            # Pollers stay listed for minutes, so only an answer shows that one is still there.
            served = task_queue not in self._silent and (
                task_queue == self._hosted or await is_served(self._client, task_queue)
            )
            if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
                return State(), task_queue, served
            if is_running(run):
                if (state := await self._ask(run, served)) is not None:
                    return state, task_queue, True
                served = False
            return await self._from_history(run), task_queue, served

    async def _ask(self, run: WorkflowExecutionDescription, polled: bool) -> State | None:
        if not polled:
            return None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    return await status(self._client, run.id)
        except WorkflowQueryFailedError as error:
            raise LockError(
                f"{run.id} does not tell its state, as when a Go worker hosts it: {error.message}",
                resource=run.id,
            ) from error
        except RPCError as error:
            if error.status not in _UNANSWERED:
                raise
        self._silent.add(run.task_queue)
        return None

    async def _from_history(self, run: WorkflowExecutionDescription) -> State:
        start = Start(pool=run.id.startswith("pool:"), looked=True, previous_run_id=run.run_id)
        return await inherited_state(self._client, run.id, "", start)

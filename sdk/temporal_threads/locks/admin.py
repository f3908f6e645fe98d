"""Reading locks and ending their leases, as an operator does. Reading needs no worker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.errors import LockError
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery import deliver, delivery_of, is_served, status
from temporal_threads.locks.host import plain_client
from temporal_threads.locks.ledger import rebuild
from temporal_threads.locks.loans import borrower_of, holders_under
from temporal_threads.locks.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.locks.lookup import describe, is_running, quoted
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.recovery import inherited_state, was_reset
from temporal_threads.proto.locks_pb2 import Release, Revoke, Start, State, Ticket
from temporal_threads.runtime import quirks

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


@dataclass(frozen=True)
class Holding:
    """A caller's lease. A pool's loan is none, though the lease of the pool's caller is."""

    resource: str
    ticket: Ticket
    granter: Address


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
        state, task_queue, served = await self._read(address.lock_id)
        holdings = await self._holdings(address, state)
        borrowed = {loan.member for loan in state.loans if loan.ends_ms}
        others = [address.member(m.name) for m in state.members if m.name not in borrowed]
        for mutex in await asyncio.gather(*map(self.read, others)):
            holdings += mutex.holdings
        # The pool may have borrowed one between the two reads.
        holdings = list({(h.resource, h.ticket.token): h for h in holdings}.values())
        return Reading(address, state, task_queue, served, holdings)

    async def _holdings(self, address: Address, state: State) -> list[Holding]:
        granter, tickets = address, list(state.holders)
        if borrower := borrower_of(tickets):
            granter = _address_of(borrower.workflow_id, address.namespace)
            pool, *_ = await self._read(borrower.workflow_id)
            tickets = holders_under(pool, borrower.request.id)
        return [Holding(t.member or address.resource, t, granter) for t in tickets]

    async def read_all(self, namespace: str | None = None) -> list[Reading]:
        """The locks that have holders, waiters or members. One made just now may be missing."""
        addresses = {address: None async for address in self._running(namespace)}
        readings = await asyncio.gather(*map(self.read, addresses))
        in_use = [reading for reading in readings if reading.in_use]
        return sorted(in_use, key=lambda r: (r.address.namespace, r.address.resource))

    async def revoke(self, holding: Holding, reason: str) -> None:
        """End that lease, and no later one. Its holder is told."""
        address = holding.granter
        run = await describe(self._client, address.lock_id)
        if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
            return
        if not is_running(run):
            # A release of nothing starts the successor, which takes the lease over.
            await deliver(self._client, run.task_queue, delivery_of(address, Release()))
        revoke = Revoke(version=VERSION, token=holding.ticket.token, reason=reason)
        handle = self._client.get_workflow_handle(address.lock_id)
        await handle.signal(protocol.REVOKE_SIGNAL, encode(revoke))
        # The answer follows the task that tells the holder, and the caller may be its only host.
        await self._read(address.lock_id)

    async def _running(self, namespace: str | None) -> AsyncIterator[Address]:
        types = ", ".join(quoted(str(quirks.workflow_type(cls))) for cls in LOCK_WORKFLOWS)
        query = f"ExecutionStatus = 'Running' AND WorkflowType IN ({types})"
        # Names are compared here, as visibility stores differ on case and wildcards in a prefix.
        async for run in self._client.list_workflows(query):
            kind, _, names = run.id.partition(":")
            if kind not in _KINDS or ":" not in names:
                continue
            if namespace is None or names.startswith(f"{namespace}:"):
                yield _address_of(run.id, namespace)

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
        handle = self._client.get_workflow_handle(run.id, run_id=run.run_id)
        events = (await handle.fetch_history()).events
        started = events[0].workflow_execution_started_event_attributes
        start, _ = protocol.read_start(started.input.payloads)
        if was_reset(events):
            return await inherited_state(self._client, run.id, run.run_id, Start(pool=start.pool))
        inherited = None
        if not start.HasField("state") and not any(map(quirks.local_activity_result, events)):
            inherited = await inherited_state(self._client, run.id, run.run_id, start)
        return await asyncio.to_thread(rebuild, events, inherited)


def _address_of(lock_id: str, namespace: str | None) -> Address:
    """One with this ID. Unless its namespace is known, that is taken to have no colon."""
    kind, _, names = lock_id.partition(":")
    if namespace is None or not names.startswith(f"{namespace}:"):
        namespace = names.partition(":")[0]
    return Address(cast(Any, kind), namespace, names[len(namespace) + 1 :])

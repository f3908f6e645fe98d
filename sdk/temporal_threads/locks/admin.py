"""Reading locks and ending their leases, as an operator does. Reading needs no worker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from temporal_threads.locks.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.locks.lookup import describe, is_running, quoted
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.recovery import inherited_state, rebuild
from temporal_threads.proto.locks_pb2 import Release, Revoke, State, Ticket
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
class Reading:
    """A lock at one moment."""

    address: Address
    state: State
    task_queue: str
    served: bool
    """If not, ``state`` is from its history, and nothing changes until a worker comes."""
    mutexes: dict[str, State] = field(default_factory=dict)
    """For a pool: the mutex of each member, and of any that was removed and is still held."""

    @property
    def in_use(self) -> bool:
        return bool(self.state.holders or self.state.waiters or self.state.members)

    def lease_of(self, slot: Ticket) -> Ticket | None:
        """The lease on a pool's member that goes with the pool's reservation of it."""
        leases = self.mutexes[slot.member].holders
        return next((t for t in leases if _belong_together(self.address.lock_id, slot, t)), None)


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
        reading = Reading(address, *await self._read(address.lock_id))
        state = reading.state
        names = [*(m.name for m in state.members), *(t.member for t in state.holders if t.member)]
        names = sorted(set(names))
        mutexes = await asyncio.gather(*(self._read(_mutex(address, n).lock_id) for n in names))
        return replace(reading, mutexes={n: m[0] for n, m in zip(names, mutexes, strict=True)})

    async def read_all(self, namespace: str | None = None) -> list[Reading]:
        """The locks that have holders, waiters or members. One made just now may be missing."""
        addresses = {address: None async for address in self._running(namespace)}
        readings = await asyncio.gather(*map(self.read, addresses))
        in_use = [reading for reading in readings if reading.in_use]
        return sorted(in_use, key=lambda r: (r.address.namespace, r.address.resource))

    async def revoke(self, reading: Reading, resource: str, token: int, reason: str) -> None:
        """End a lease that ``reading`` shows, and no later one. Its holder is told.

        The lease on a pool's member and the pool's reservation of it end together.
        """
        address, state = reading.address, reading.state
        if address.kind == "pool" and reading.mutexes[resource].holders:
            address, state = _mutex(address, resource), reading.mutexes[resource]
        doomed = [(address, token)]
        lease = next(ticket for ticket in state.holders if ticket.token == token)
        if pool_id := lease.request.pool_id:
            doomed += [
                (_address_of(pool_id, address.namespace), slot.token)
                for slot in (await self._read(pool_id))[0].holders
                if slot.member == resource and _belong_together(pool_id, slot, lease)
            ]
        await asyncio.gather(*(self._revoke(*each, reason) for each in doomed))

    async def _revoke(self, address: Address, token: int, reason: str) -> None:
        run = await describe(self._client, address.lock_id)
        if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
            return
        if not is_running(run):
            # A release of nothing starts the successor, which takes the lease over.
            await deliver(self._client, run.task_queue, delivery_of(address, Release()))
        revoke = Revoke(version=VERSION, token=token, reason=reason)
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
        inherited = None
        if not start.HasField("state") and not any(map(quirks.local_activity_result, events)):
            inherited = await inherited_state(self._client, run.id, run.run_id, start)
        return await asyncio.to_thread(rebuild, events, inherited)


def _mutex(pool: Address, member: str) -> Address:
    return Address("mutex", pool.namespace, member)


def _belong_together(pool_id: str, slot: Ticket, lease: Ticket) -> bool:
    return lease.request.pool_id == pool_id and lease.request.run_id == slot.request.run_id


def _address_of(lock_id: str, namespace: str | None) -> Address:
    """One with this ID. Unless its namespace is known, that is taken to have no colon."""
    kind, _, names = lock_id.partition(":")
    if namespace is None or not names.startswith(f"{namespace}:"):
        namespace = names.partition(":")[0]
    return Address(cast(Any, kind), namespace, names[len(namespace) + 1 :])

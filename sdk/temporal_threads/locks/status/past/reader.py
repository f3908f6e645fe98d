"""Reading a lock's past, together with that of the locks which share its resources.

A pool's history does not show who locked a member directly, and a borrowed mutex's history does
not show to whom the pool granted it. So both are read, and so is any other pool that borrowed it.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, plain_client, refuses_credentials
from temporal_threads.errors import LockError
from temporal_threads.locks.protocol import Address, NewerProtocolError
from temporal_threads.locks.status.past.ledger import Ledger, MemberRecord, RequestRecord
from temporal_threads.locks.status.past.runs import RunFinder
from temporal_threads.locks.status.summary import moment
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.custody import holding_run
from temporal_threads.locks.table.groups import is_grouped, key_of_group
from temporal_threads.runtime.tuning import Tuning

_CONCURRENT_READS = 8


@dataclass(frozen=True)
class Window:
    """A stretch of time, in milliseconds since 1970."""

    since_ms: int
    until_ms: int

    def overlaps(self, began_ms: int, ended_ms: int) -> bool:
        """An ``ended_ms`` of 0 means that it has not ended."""
        return began_ms <= self.until_ms and (ended_ms or self.until_ms) >= self.since_ms

    def clip(self, began_ms: int, ended_ms: int) -> tuple[int, int]:
        return max(began_ms, self.since_ms), min(ended_ms or self.until_ms, self.until_ms)


@dataclass(frozen=True)
class LockPast:
    """What happened at one lock. The records may reach outside the window, or lie outside it."""

    address: Address
    window: Window
    """The part of the time asked for that the server's histories cover."""
    is_cut_short: bool
    is_known: bool
    """Whether the lock has run in the window, or was in use from before it."""
    requests: list[RequestRecord]
    """The callers' requests. A pool's own requests for a mutex are not among them."""
    members: dict[str, MemberRecord]
    other_leases: dict[str, list[RequestRecord]]
    """For each member, or for a mutex itself, the leases on it that another lock granted."""
    notes: list[str]
    """What is missing, and why."""

    def waits(self) -> list[list[RequestRecord]]:
        """Give each call that waited in the window, with the requests of a group together.

        A caller that would not queue, and was turned away, has not waited.
        """
        calls: dict[object, list[RequestRecord]] = {}
        for record in self.requests:
            if record.granted_ms or not record.ticket.request.only_if_free:
                key = key_of_group(record.ticket) if is_grouped(record.ticket) else id(record)
                calls.setdefault(key, []).append(record)
        return [
            parts
            for parts in calls.values()
            if self.window.overlaps(parts[0].asked_ms, parts[0].granted_ms or parts[0].ended_ms)
        ]


async def read_past(
    client: Client, address: Address, since_ms: int, until_ms: int, *, tuning: Tuning
) -> LockPast:
    """Read what happened at a lock between those times, or in as much of that as the server has."""
    client, notes, asked_ms = plain_client(client), list[str](), since_ms
    retention_ms = await _retention_ms(client)
    if retention_ms is None:
        notes.append(
            "These credentials may not read the namespace's retention, so anything that it has "
            "deleted is missing unnoticed."
        )
    # A window of just the retention's length began a moment before this call, and is not cut.
    elif retention_ms and since_ms < (horizon := _now() - retention_ms) - 60_000:
        since_ms = horizon
    reader = _LedgerReader(client, since_ms, TableConfig.of(tuning))
    [own] = await reader.read([address.lock_id])
    mutexes = {address.resource: own} if address.kind == "mutex" else {}
    if address.kind == "pool":
        ledgers = await reader.read([address.member(name).lock_id for name in own.members])
        mutexes = dict(zip(own.members, ledgers, strict=True))
    loans = (r for mutex in mutexes.values() for r in mutex.requests if r.ticket.request.loan)
    borrowers = {record.ticket.workflow_id for record in loans} - {address.lock_id}
    other_leases = {
        name: [] if mutex is own else [r for r in _callers(mutex) if r.granted_ms]
        for name, mutex in mutexes.items()
    }
    for pool in await reader.read(sorted(borrowers)):
        for record in pool.requests:
            other_leases.get(record.member, []).append(record)

    if reader.complete_from_ms > since_ms:
        since_ms, why = reader.complete_from_ms, "the server has deleted an earlier run"
    else:
        why = f"the namespace's retention is {(retention_ms or 0) / 3_600_000:g} h"
    if since_ms > asked_ms:
        start = f"{moment(since_ms):%Y-%m-%d %H:%M:%S} UTC"
        if since_ms >= until_ms:
            raise LockError(
                f"nothing is known of the time before {start}, because {why}",
                resource=address.resource,
            )
        notes.append(f"The window is cut short: it begins at {start}, because {why}.")
    notes += [f"Runs of {each} that a Go worker hosted are left out." for each in reader.go_hosted]
    return LockPast(
        address,
        Window(since_ms, until_ms),
        since_ms > asked_ms,
        bool(own.requests or own.members),
        _callers(own),
        own.members,
        other_leases,
        notes,
    )


class _LedgerReader:
    """Makes the ledgers of locks, and keeps track of what they lack."""

    def __init__(self, client: Client, since_ms: int, config: TableConfig) -> None:
        self.complete_from_ms = 0
        self.go_hosted: list[str] = []
        self._client = client
        self._config = config
        self._deleted_by_ms = since_ms - 1
        self._began_ms = _now()
        """A caller that closed after this may have released after its lock's history was read."""
        self._slots = asyncio.Semaphore(_CONCURRENT_READS)
        self._finder = RunFinder(client, since_ms, self._slots)

    async def read(self, lock_ids: Sequence[str]) -> list[Ledger]:
        listed = await self._finder.listed(lock_ids)
        return await asyncio.gather(*(self._ledger(each, listed[each]) for each in lock_ids))

    async def _ledger(self, lock_id: str, listed: Sequence[WorkflowExecutionInfo]) -> Ledger:
        ledger = Ledger(lock_id)
        try:
            found = await self._finder.fetch(lock_id, listed)
            ledger.follow([run for run in found.runs if not run.go_hosted], self._config, _now())
        except (NewerProtocolError, ValueError) as error:
            message = f"cannot read the history of {lock_id}: {error}"
            raise LockError(message, resource=lock_id) from error
        self.complete_from_ms = max(self.complete_from_ms, found.complete_from_ms)
        if any(run.go_hosted for run in found.runs):
            self.go_hosted.append(lock_id)
        await asyncio.gather(*(self._check_run(r) for r in _callers(ledger) if r.may_have_closed))
        return ledger

    async def _check_run(self, record: RequestRecord) -> None:
        """End a wait or a lease by when its caller's run closed."""
        caller = holding_run(record.ticket)
        async with self._slots:
            run = await describe(self._client, caller.workflow_id, caller.run_id)
        if run is None and not record.ended_ms:
            # A run that retention has deleted closed before any window that can be read.
            record.caller_closed(self._deleted_by_ms, self._began_ms)
        elif run and run.close_time and not caller.hands_over:
            record.caller_closed(run.raw_info.close_time.ToMilliseconds(), self._began_ms)


def _callers(ledger: Ledger) -> list[RequestRecord]:
    return [record for record in ledger.requests if not record.ticket.request.loan]


async def _retention_ms(client: Client) -> int | None:
    """Give how long the server keeps a closed run: 0 if for ever, or None if it will not say."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        namespace = await client.workflow_service.describe_namespace(request, retry=True)
    except RPCError as error:
        if refuses_credentials(error):
            return None
        raise
    return namespace.config.workflow_execution_retention_ttl.ToMilliseconds()


def _now() -> int:
    return time.time_ns() // 1_000_000

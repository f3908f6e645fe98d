"""Reading all that an operator wants to know of a lock, whether or not a worker serves it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowQueryFailedError,
)
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import describe, is_running, plain_client
from temporal_threads.errors import LockError
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.rates import is_from_process
from temporal_threads.locks.recovery import inherited_state
from temporal_threads.locks.status.cycles import Cycle, find_cycle
from temporal_threads.locks.status.holders import LockHolder, read_occupancy
from temporal_threads.locks.status.query import has_pollers, query_state
from temporal_threads.locks.status.rates import recorded_bucket
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.loans import borrowed_members
from temporal_threads.proto.locks_pb2 import Start, State, Ticket
from temporal_threads.runtime.tuning import Tuning

_CONCURRENT_READS = 16
# The statuses with which the server says that it found no worker to answer a query.
_UNANSWERED = (
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
)


@dataclass(frozen=True)
class TableReading:
    """The table of one lock workflow, and whether a worker serves that workflow."""

    state: State
    task_queue: str
    served: bool


@dataclass(frozen=True)
class LockReading:
    """A lock at one moment, with every caller that holds it."""

    address: Address
    state: State
    holders: list[LockHolder]
    """For a pool, this includes callers that hold a member without a grant from this pool."""
    task_queue: str
    """The lock's own task queue, or that of a pool which has borrowed it and is not served."""
    served: bool
    """Whether a worker serves ``task_queue``. If none does, nothing changes until one comes."""
    ageing_ms: int
    """How long a waiter takes to rise by one level of priority."""
    deadlock: Cycle | None = None

    @property
    def in_use(self) -> bool:
        """Whether the lock has a holder, a waiter, a member, a size or a rate."""
        state = self.state
        has_rate = state.bucket.HasField("terms")
        return bool(self.holders or state.waiters or state.members or state.permits or has_rate)


_Readings = dict[str, "asyncio.Task[TableReading]"]
"""The reads that one call has begun, by lock ID. Many mutexes can lead to the same pool."""


class LockReader:
    """Reads locks by query, and from their histories when no worker answers.

    A lock that was never used reads as free. A task queue that has left one query unanswered is
    not queried again, so make a new reader to look afresh.

    Args:
        task_queue: The task queue on which a lock that is not running would start.
        tuning: Says how long to wait for the answer to a query, among other things.
        hosted: Whether this process serves ``task_queue``. The server may not yet have seen its
            first poll.
        stopped_host: The identity of a host that has stopped, which the server may still list.
    """

    def __init__(
        self,
        client: Client,
        task_queue: str,
        *,
        tuning: Tuning,
        hosted: bool = False,
        stopped_host: str = "",
    ) -> None:
        self._client = plain_client(client)
        self._task_queue = task_queue
        self._tuning = tuning
        self._hosted_queue = task_queue if hosted else None
        self._stopped_host = stopped_host
        self._slots = asyncio.Semaphore(_CONCURRENT_READS)
        self._silent_queues: set[str] = set()

    async def read(self, address: Address) -> LockReading:
        """Read one lock. Raises ``LockError`` if it is hosted by a worker that cannot tell."""
        return await self._read_status(address, {})

    async def read_many(self, addresses: Iterable[Address]) -> list[LockReading]:
        """Read several locks at once, reading each lock workflow only once."""
        readings: _Readings = {}
        return await asyncio.gather(*(self._read_status(each, readings) for each in addresses))

    async def without_closed_waiters(self, reading: LockReading) -> LockReading:
        """Leave out the waiters whose runs have closed, at the cost of one call for each waiter.

        The lock itself finds that out only when their turn comes.
        """
        waiters = reading.state.waiters
        are_open = await asyncio.gather(*map(self._still_waits, waiters))
        state = State()
        state.CopyFrom(reading.state)
        del state.waiters[:]
        state.waiters.extend(compress(waiters, are_open))
        return replace(reading, state=state)

    async def with_deadlock(self, reading: LockReading) -> LockReading:
        """Look for a deadlock, at the cost of asking the holders what they wait for."""
        if not (reading.served and reading.holders and reading.state.waiters):
            return reading
        cycle = await find_cycle(self._client, reading.address.lock_id, tuning=self._tuning)
        return replace(reading, deadlock=cycle)

    async def read_table(self, lock_id: str) -> TableReading:
        """Read the table of one lock workflow, without following loans."""
        async with self._slots:
            run = await describe(self._client, lock_id)
            task_queue = run.task_queue if run and is_running(run) else self._task_queue
            served = await self._may_be_served(task_queue)
            if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
                return TableReading(State(), task_queue, served)
            if served and is_running(run):
                if (state := await self._query(run)) is not None:
                    return TableReading(state, task_queue, served=True)
                # Pollers stay listed for minutes, so only an answer proves that one is there.
                served = False
            return TableReading(await self._state_from_history(run), task_queue, served)

    async def _read_status(
        self, address: Address, readings: _Readings, member: str = ""
    ) -> LockReading:
        async def read_state(lock_id: str) -> State:
            if lock_id not in readings:
                readings[lock_id] = asyncio.create_task(self.read_table(lock_id))
            return (await readings[lock_id]).state

        occupancy = await read_occupancy(read_state, address.lock_id, member)
        assert occupancy is not None
        state, holders = occupancy.state, list(occupancy.holders)

        # Anybody may hold the mutex of a member that this pool has not borrowed.
        borrowed = borrowed_members(state)
        others = [each.name for each in state.members if each.name not in borrowed]
        for mutex in await asyncio.gather(
            *(self._read_status(address.member(name), readings, name) for name in others)
        ):
            holders += mutex.holders

        # A borrowed mutex moves on only while both its own workflow and the pool's are served.
        own, granter = readings[address.lock_id].result(), readings[occupancy.granted_by].result()
        deciding = granter if own.served and not granter.served else own
        ageing_ms = TableConfig.of(self._tuning).ageing_ms
        return LockReading(address, state, holders, deciding.task_queue, deciding.served, ageing_ms)

    async def _still_waits(self, waiter: Ticket) -> bool:
        if is_from_process(waiter):
            return True
        async with self._slots:
            run = await describe(self._client, waiter.workflow_id, waiter.request.run_id)
        return is_running(run)

    async def _may_be_served(self, task_queue: str) -> bool:
        if task_queue in self._silent_queues:
            return False
        return task_queue == self._hosted_queue or await has_pollers(
            self._client, task_queue, besides=self._stopped_host
        )

    async def _query(self, run: WorkflowExecutionDescription) -> State | None:
        """Query the lock's table, and return None if there is no answer."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._tuning.status_answer_seconds):
                    return await query_state(self._client, run.id)
        except WorkflowQueryFailedError as error:
            raise LockError(
                f"{run.id} does not tell its state, as when a Go worker hosts it: {error.message}",
                resource=run.id,
            ) from error
        except RPCError as error:
            if error.status not in _UNANSWERED:
                raise
        self._silent_queues.add(run.task_queue)
        return None

    async def _state_from_history(self, run: WorkflowExecutionDescription) -> State:
        """Return the table that a successor of ``run`` would recover from its history."""
        start = Start(pool=run.id.startswith("pool:"), looked=True, previous_run_id=run.run_id)
        state = await inherited_state(self._client, run.id, "", start, TableConfig.of(self._tuning))
        if state.HasField("bucket") and is_running(run):
            # A successor would start empty, but this run still has its tokens.
            history = await self._client.get_workflow_handle(
                run.id, run_id=run.run_id
            ).fetch_history()
            state.bucket.CopyFrom(recorded_bucket(history.events))
        return state

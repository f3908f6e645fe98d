"""Noticing for free that a lock's holder has closed.

A timer or an activity in the lock's workflow would be billed, and would grow its history. A long
poll for the holder's close event is neither, so the process that ran the lock's latest workflow
task keeps one open for each holder that somebody waits for.

A watch lives only in that process. Any workflow task of the lock sets it up again wherever the task
runs, so a wake signal is all that it takes to move it to another host.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import closes_during_poll, is_missing_workflow, quoted
from temporal_threads.locks import protocol
from temporal_threads.locks.server.holding_runs import open_holder
from temporal_threads.locks.table.custody import HoldingRun, closed_message, holding_run
from temporal_threads.proto.locks_pb2 import Custody, HolderClosed, Ticket
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.waker import WAKE_SIGNAL

logger = logging.getLogger(__name__)

# A holder is polled for once two ticks in a row have seen it, so quick hand-offs cost no call.
_TICK_SECONDS = 0.5
# By default a frontend allows a namespace 1,200 such polls, and users need them to await results.
_MAX_POLLS = 200
# A holder that has no poll, for that reason or because the server refuses it, is described.
_DESCRIBE_SECONDS = 3.5
_FAILURES_BEFORE_WARNING = 3
_REPORTS_OF_A_CLOSE = 3
_LATEST_EVENTS = 8
_CONCURRENT_WAKES = 16
_HAND_OVER_SECONDS = 5.0
_SIGNAL_TIMEOUT = timedelta(seconds=5)


class RunId(NamedTuple):
    """One run of a lock's workflow."""

    workflow_id: str
    run_id: str


class _Lease(NamedTuple):
    """What the lock has to be told of one lease or one waiter, if its run closes."""

    token: int
    custody_number: int | None
    """This is None unless the lease may be carried."""
    place: int = 0
    """This is set for a waiter, which has no token."""


class _Wish(NamedTuple):
    """What one run of a lock wants watched."""

    leases: dict[HoldingRun, list[_Lease]]
    made_at: float


class _Watch(NamedTuple):
    """One holder of one lock."""

    lock: RunId
    holder: HoldingRun
    leases: tuple[_Lease, ...]

    def closed_messages(self) -> list[HolderClosed | Custody]:
        plain = HolderClosed(
            version=protocol.VERSION,
            tokens=[token for token, number, _ in self.leases if token and number is None],
            places=[lease.place for lease in self.leases if not lease.token],
        )
        carried = (closed_message(token, n) for token, n, _ in self.leases if n is not None)
        return [plain, *carried] if plain.tokens or plain.places else [*carried]


class HolderWatcher:
    """Watches holders for the locks that one host has run, and tells a lock when one closes."""

    def __init__(self, client: Callable[[], Client], keep_seconds: float) -> None:
        """A lock that takes no step here for ``keep_seconds`` has closed or moved elsewhere."""
        self._client = client
        self._keep_seconds = keep_seconds
        self._wishes: dict[RunId, _Wish] = {}
        self._polls = asyncio.Semaphore(_MAX_POLLS)

    def watch(self, lock: RunId, holders: Iterable[Ticket]) -> None:
        """Watch these holders of ``lock``, and no others. Any thread may call this."""
        leases: dict[HoldingRun, list[_Lease]] = {}
        for ticket in holders:
            number = ticket.custody.number if ticket.request.carry else None
            lease = _Lease(ticket.token, number) if ticket.token else _Lease(0, None, ticket.place)
            leases.setdefault(holding_run(ticket), []).append(lease)
        if leases:
            self._wishes[lock] = _Wish(leases, time.monotonic())
        else:
            self._wishes.pop(lock, None)

    async def run(self) -> None:
        """Keep a poll open for each holder that is to be watched, until cancelled."""
        polls: dict[_Watch, asyncio.Task[None]] = {}
        seen_before: set[_Watch] = set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                wanted = self._wanted()
                for watch in polls.keys() - wanted:
                    polls.pop(watch).cancel()
                for watch in (wanted & seen_before) - polls.keys():
                    polls[watch] = tasks.create_task(self._report_close(watch))
                seen_before = wanted
                await asyncio.sleep(_TICK_SECONDS)

    async def hand_over(self) -> None:
        """Pass the watches on to the next host that polls. The worker must have stopped."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_SECONDS):
                await self._wake({watch.lock for watch in self._wanted()})

    async def take_over(self, task_queue: str, live_hosts: Container[str] = ()) -> None:
        """Wake the contended locks, in case the host that watched their holders has died.

        A wake is billed, so a lock whose latest task ran on one of ``live_hosts`` is spared it.
        """
        pause = _DESCRIBE_SECONDS
        while True:
            try:
                locks = await self._contended(task_queue) - self._wishes.copy().keys()
                if live_hosts:
                    locks = {lock for lock in locks if await self._host_of(lock) not in live_hosts}
                return await self._wake(locks)
            except RPCError as error:
                if error.status == RPCStatusCode.UNIMPLEMENTED:
                    # The time-skipping server has no visibility.
                    return
                logger.warning("Cannot list the contended locks on %r: %s", task_queue, error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, self._keep_seconds)

    async def _contended(self, task_queue: str) -> set[RunId]:
        # The server indexes the gates that a run has passed, and only contended locks pass this.
        query = (
            f"TaskQueue = {quoted(task_queue)} AND ExecutionStatus = 'Running' "
            f"AND TemporalChangeVersion = {quoted(ReplayGate.LOCK_WATCH.value)}"
        )
        return {RunId(run.id, run.run_id) async for run in self._client().list_workflows(query)}

    async def _host_of(self, lock: RunId) -> str:
        """Give the identity of the host that ran the lock's latest task, or else nothing."""
        client = self._client()
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=lock.workflow_id, run_id=lock.run_id),
            maximum_page_size=_LATEST_EVENTS,
        )
        with suppress(RPCError):
            answer = await client.workflow_service.get_workflow_execution_history_reverse(request)
            for event in answer.history.events:
                if identity := event.workflow_task_completed_event_attributes.identity:
                    return identity
        return ""

    def _wanted(self) -> set[_Watch]:
        wanted, too_old = set(), time.monotonic() - self._keep_seconds
        # Workflow threads change the dictionary meanwhile, and copying it is atomic.
        for lock, wish in self._wishes.copy().items():
            if wish.made_at > too_old:
                wanted |= {_Watch(lock, run, tuple(leases)) for run, leases in wish.leases.items()}
            elif self._wishes.get(lock) is wish:
                self._wishes.pop(lock, None)
        return wanted

    async def _report_close(self, watch: _Watch) -> None:
        holder, failures, reports = watch.holder, 0, 0
        # A lock that has acted on the report ends this watch, unless it has moved to another host.
        while reports < _REPORTS_OF_A_CLOSE:
            pause = _TICK_SECONDS
            try:
                if not await self._is_open_after_poll(holder):
                    # A Go caller that has continued as new still holds the lock. So does the next
                    # run of a holder that has handed its lease over.
                    still_open = await open_holder(self._client(), holder)
                    if still_open is None:
                        for message in watch.closed_messages():
                            await self._signal(watch.lock, *protocol.signal_for(message))
                        reports += 1
                    if still_open in (None, holder):
                        pause = _DESCRIBE_SECONDS
                    holder = still_open or holder
                failures = 0
            except Exception as error:
                failures, pause = failures + 1, _DESCRIBE_SECONDS
                if failures == _FAILURES_BEFORE_WARNING:
                    logger.warning(
                        "Cannot watch a holder of lock %r, and will keep trying: %r",
                        watch.lock.workflow_id,
                        error,
                    )
            await asyncio.sleep(pause)

    async def _is_open_after_poll(self, holder: HoldingRun) -> bool:
        """Wait for the holder to close, for about 20 s. False means that it has, or may have."""
        if self._polls.locked():
            return False
        with suppress(RPCError):
            async with self._polls:
                return not await closes_during_poll(
                    self._client(), holder.workflow_id, holder.run_id
                )
        return False

    async def _wake(self, locks: Iterable[RunId]) -> None:
        remaining = iter(locks)

        async def wake_in_turn() -> None:
            for lock in remaining:
                # A lock that misses this still checks on its holders, though much later.
                with suppress(RPCError):
                    await self._signal(lock, WAKE_SIGNAL, ())

        await asyncio.gather(*(wake_in_turn() for _ in range(_CONCURRENT_WAKES)))

    async def _signal(self, lock: RunId, name: str, args: Iterable[object]) -> None:
        """Signal that very run. If it has closed, its successor asks for its own watches."""
        handle = self._client().get_workflow_handle(lock.workflow_id, run_id=lock.run_id)
        try:
            await handle.signal(name, args=list(args), rpc_timeout=_SIGNAL_TIMEOUT)
        except RPCError as error:
            if not is_missing_workflow(error):
                raise
            self._wishes.pop(lock, None)

"""One look at the waits that can be reached from a lock: its holders, their requests, and so on."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace

from temporal_threads.locks.protocol.go import is_go_caller
from temporal_threads.locks.protocol.waits import UNDER_LOCK_RUN, LeaseKey, family_of_proxy
from temporal_threads.locks.status.callers import CONCURRENT_READS, Caller, CallerReader
from temporal_threads.locks.status.holders import read_occupancy
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.custody import holding_run
from temporal_threads.locks.table.deadlocks import (
    DeadlockFinder,
    LockView,
    Wait,
    WaitKey,
    waits_in,
)
from temporal_threads.locks.table.tickets import has_ended
from temporal_threads.proto.locks_pb2 import State, Ticket
from temporal_threads.proto.waits_pb2 import Waits


@dataclass(frozen=True)
class Asker:
    """The caller that made a request, and what it said of that request."""

    caller: Caller
    said: Waits.Wait


class Survey:
    """Follows waits from lock to lock, and finds the cycles among them.

    It asks holders what they wait for. It asks a waiter only if a cycle would pass through it.
    """

    def __init__(self, reader: CallerReader, config: TableConfig) -> None:
        self.locks: dict[str, LockView] = {}
        self.askers: dict[WaitKey, Asker] = {}
        self._reader = reader
        self._finder = DeadlockFinder(self.locks, config)
        self._queues: dict[str, list[Wait]] = {}
        self._by_ticket: dict[tuple[str, str], Wait] = {}
        """The keys are a lock's ID, with the ID of a request or of a proxy."""
        self._waits: dict[WaitKey, Wait] = {}
        """The waits that are known never to give up."""
        self._asked: set[WaitKey] = set()

    async def cycles(self, lock_ids: Iterable[str]) -> list[list[Wait]]:
        visited: set[str] = set()
        unvisited = set(lock_ids)
        while unvisited:
            visited |= unvisited
            await asyncio.gather(*map(self._visit, unvisited))
            unvisited = {wait.lock_id for wait in self._waits.values()}
            unvisited = (unvisited | self._pools_before_readers()) - visited
        while True:
            unasked = self._possible_obstructions()
            # Cycles of known waits come first, as asking any other waiter has a cost.
            known = list(self._waits.values())
            if (found := self._finder.cycles(known)) or not unasked:
                return found
            supposed = self._finder.cycles([*known, *unasked])
            if not (to_ask := [wait for cycle in supposed for wait in cycle if wait in unasked]):
                return []
            await asyncio.gather(*map(self._ask_waiter, to_ask))

    async def _view(self, lock_id: str) -> LockView:
        if lock_id not in self.locks:
            occupancy = await read_occupancy(self._reader.lock, lock_id)
            state = occupancy.state if occupancy else State()
            awaited = [loan.mutex_id for loan in state.loans if not loan.ends_ms]
            members = await asyncio.gather(*(read_occupancy(self._reader.lock, m) for m in awaited))
            holders = {
                LeaseKey(holder.locked_id, holder.ticket.token): holder.ticket
                for each in filter(None, [occupancy, *members])
                for holder in each.holders
                if not has_ended(holder.ticket)
            }
            self.locks[lock_id] = LockView(state, holders)
            self._queues[lock_id] = waits_in(lock_id, state)
            for wait in self._queues[lock_id]:
                for ticket in wait.tickets:
                    self._by_ticket[lock_id, ticket.request.id] = wait
                    self._by_ticket[lock_id, ticket.workflow_id] = wait
        return self.locks[lock_id]

    async def _visit(self, lock_id: str) -> None:
        """Ask a lock's holders, until those that are free to release would serve every waiter."""
        unasked = list((await self._view(lock_id)).holders.items())
        held = {lease for lease, _ in unasked}
        while unasked and self._finder.keeps_anyone_waiting(lock_id, held):
            batch, unasked = unasked[:CONCURRENT_READS], unasked[CONCURRENT_READS:]
            are_blocked = await asyncio.gather(*(self._ask_holder(*each) for each in batch))
            held -= {
                key for (key, _), blocked in zip(batch, are_blocked, strict=True) if not blocked
            }

    async def _ask_holder(self, lease: LeaseKey, holder: Ticket) -> bool:
        """Note the requests that block the release of ``lease``, and say whether there are any."""
        callers: list[Caller] = []
        if family := family_of_proxy(holder.workflow_id):
            for each in {family, UNDER_LOCK_RUN}:
                callers += await self._reader.family(each)
        elif not is_go_caller(holder):
            run = holding_run(holder)
            callers += filter(None, [await self._reader.caller(run.workflow_id, run.run_id)])
        found = await asyncio.gather(
            *(
                self._follow(caller, said, lease)
                for caller in callers
                for said in caller.said.waits
                if any((each.lock_id, each.token) == lease for each in said.leases)
            )
        )
        return any(found)

    async def _follow(self, caller: Caller, said: Waits.Wait, lease: LeaseKey) -> bool:
        """Go down through child workflows and activities, to the requests that they end after."""
        if said.lock_id:
            return await self._note_request(Asker(caller, said), frozenset([lease]))
        if said.activity_id:
            below = await self._reader.activity(caller, said.activity_id)
        else:
            child = await self._reader.caller(said.child_workflow_id)
            below = [child] if child and child.said.parent_run_id == caller.run_id else []
        blocking = [(each, wait) for each in below for wait in each.said.waits if wait.blocks_end]
        return any(await asyncio.gather(*(self._follow(*each, lease) for each in blocking)))

    async def _note_request(self, asker: Asker, blocks: frozenset[LeaseKey]) -> bool:
        lock_id = asker.said.lock_id
        await self._view(lock_id)
        wait = self._by_ticket.get((lock_id, asker.said.request_id or asker.caller.workflow_id))
        # A request that has yet to reach its lock has a search of its own when it does.
        if wait is None:
            return False
        if not blocks and await self._may_be_cancelled_from_above(asker.caller):
            # It may leave the queue. Nothing would tell if the timeout or the race ended first.
            self._reader.is_complete = False
            return False
        known = self._waits.get(wait.key, wait)
        self._waits[wait.key] = replace(known, blocks=known.blocks | blocks)
        self.askers[wait.key] = asker
        return True

    async def _may_be_cancelled_from_above(self, caller: Caller) -> bool:
        said = caller.said
        if not said.parent_run_id:
            return False
        if (
            parent := await self._reader.caller(said.parent_workflow_id, said.parent_run_id)
        ) is None:
            return False
        own = ("", said.activity_id) if said.activity_id else (caller.workflow_id, "")
        covered = (w for w in parent.said.waits if w.may_be_cancelled)
        if any((wait.child_workflow_id, wait.activity_id) == own for wait in covered):
            return True
        return await self._may_be_cancelled_from_above(parent)

    # Waiters that hold nothing, and keep others from what is free.

    def _pools_before_readers(self) -> set[str]:
        return {
            ticket.workflow_id
            for wait in self._waits.values()
            if wait.tickets[0].request.shared
            for ticket in self.locks[wait.lock_id].state.waiters
            if ticket.request.loan
        }

    def _possible_obstructions(self) -> list[Wait]:
        """Give the unasked waiters that may be in another's way, but only the first of a kind."""
        lenders = self._pools_before_readers()
        found: dict[object, Wait] = {}
        for lock_id, queue in self._queues.items() if self._waits else ():
            has_readers = any(wait.tickets[0].request.shared for wait in queue)
            for wait in queue:
                terms = wait.tickets[0].request
                is_writer = has_readers and not terms.shared
                may_obstruct = is_writer or terms.count or terms.group.id or lock_id in lenders
                if may_obstruct and wait.key not in self._waits and wait.key not in self._asked:
                    kind = (
                        terms.priority,
                        terms.count,
                        terms.group.id,
                        frozenset(terms.labels.items()),
                    )
                    found.setdefault((lock_id, kind), wait)
        return list(found.values())

    async def _ask_waiter(self, wait: Wait) -> None:
        self._asked.add(wait.key)
        ticket = wait.tickets[0]
        run = ticket.workflow_id, ticket.request.run_id
        if is_go_caller(ticket):
            return
        if (caller := await self._reader.caller(*run)) is None:
            if await self._reader.has_yet_to_tell(*run):
                self._reader.is_complete = False
            return
        for said in caller.said.waits:
            if said.lock_id == wait.lock_id and said.request_id in ("", ticket.request.id):
                await self._note_request(Asker(caller, said), frozenset())

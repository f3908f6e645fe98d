"""A request for any member of a pool.

The pool's table grants a *slot*, which reserves one member among the pool's callers; the lease
itself is that member's mutex. If someone has the mutex directly, this waits for it and keeps its
place in the pool's queue too, and takes whichever member comes first.
"""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import workflow

from temporal_threads.locks.claims import Claim, Claims, hand_over
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Notice, Request
from temporal_threads.runtime.waiting import RETRY, WaitQueue, park


class PoolClaim:
    """To ``acquire`` it is a Claim, whose waiter is woken with the Claim on a member's mutex."""

    def __init__(self, claims: Claims, pool: Address, terms: Request) -> None:
        self._claims = claims
        self._pool = pool
        self._terms = terms
        self.waiters = WaitQueue()
        self._open: list[Claim] = []
        self._slots: dict[str, Claim] = {}
        """For each member that turned out to be busy."""
        self._place = 0
        self._settled = False
        claims.run.chore(self._seek())

    def release(self) -> asyncio.Future[Any]:
        self._settled = True
        self.waiters.wake_all(RETRY)
        return asyncio.gather(*(claim.release() for claim in self._open))

    async def _seek(self) -> None:
        terms = Request(place=self._place)
        terms.MergeFrom(self._terms)
        # The member's mutex waits out the grace period.
        terms.grace_ms = 0
        slot = await self._ask(self._pool, terms)
        if not isinstance(slot, Claim) or slot.grant is None:
            return self._settle(slot)
        self._place, member = slot.grant.place, slot.grant.member
        already_waiting = member in self._slots
        self._slots[member] = slot
        if already_waiting:
            self._claims.run.chore(self._seek())
            return

        answer = await self._ask_member(member, only_if_free=True)
        if isinstance(answer, Notice) and answer.kind == Notice.BUSY:
            self._claims.run.chore(self._seek())
            if self._terms.only_if_free:
                return
            answer = await self._ask_member(member, only_if_free=False)
            slot = self._slots.pop(member)
            if isinstance(answer, Claim) and not await self._renew(slot, answer):
                answer.release()
                slot.release()
                return
        if isinstance(answer, Claim):
            answer.slot = slot
        self._settle(answer)

    async def _ask_member(self, member: str, *, only_if_free: bool) -> object:
        terms = Request(pool_id=self._pool.lock_id)
        terms.MergeFrom(self._terms)
        terms.labels.clear()
        terms.only_if_free = only_if_free
        return await self._ask(Address("mutex", self._pool.namespace, member), terms)

    async def _ask(self, address: Address, terms: Request) -> object:
        if self._settled:
            return RETRY
        claim = self._claims.open(address, terms)
        self._open = [*(c for c in self._open if not (c.releasing and c.releasing.done())), claim]
        return await park(self._claims.run, [(claim.waiters, None)])

    async def _renew(self, slot: Claim, mutex: Claim) -> bool:
        """After a wait: whether the member is still in the pool, and reserved for the lease."""
        if slot.releasing is not None or workflow.time() >= slot.deadline:
            return False
        slot.extend(max(mutex.deadline - slot.deadline, 0) if self._terms.timeout_ms else 0)
        answer = await park(self._claims.run, [(slot.waiters, None)])
        return isinstance(answer, Notice) and bool(answer.member)

    def _settle(self, answer: object) -> None:
        if self._settled:
            return
        self._settled = True
        if isinstance(answer, Claim):
            hand_over(answer, self.waiters)
        else:
            self.waiters.wake_all(answer)
        kept = (answer, getattr(answer, "slot", None))
        for claim in self._open:
            if claim not in kept:
                self._claims.before_exit(claim.release())

"""Taking several mutexes and semaphores, all or none."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise

from temporalio import workflow

from temporal_threads.locks.api.call import LockAcquisition, LockCall
from temporal_threads.locks.lease import Acquisition, Lease, timed_out
from temporal_threads.locks.lease_group import LeaseGroup
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration, seconds


def lock_all(
    *requests: Acquisition[Lease], wait_timeout: Duration | None = None
) -> Acquisition[LeaseGroup]:
    """Wait for several mutexes and semaphores, and hold all of them or none.

    It takes the locks one by one, in the order of their workflow IDs, and holds the earlier ones
    while it waits for the later. So callers that hold nothing else never deadlock one another, and
    each keeps its place in every queue. If it fails or is cancelled, it leaves no lock held.

    The leases have no deadline until all are held, and each ``unlock_timeout`` counts from then.

    Args:
        *requests: Calls of ``Mutex.lock`` and ``Semaphore.acquire`` that have not been awaited.
        wait_timeout: How long to wait for all the locks. A request's own ``wait_timeout`` also
            counts from the start of this call.

    Returns:
        A request, for ``await`` or ``async with``, that gives the leases in the order asked for.

    Raises:
        LockTimeoutError: A ``wait_timeout`` has passed.
        LockLostError: One of the leases was lost, even during the wait for a later one.
        TypeError: A request is for a pool, or is not a request for a lock.
        ValueError: A lock is named twice, or only some of the requests have ``carry=True``.
    """
    calls = [request.call for request in requests if isinstance(request, LockAcquisition)]
    for request in requests:
        if isinstance(request, Acquisition):
            request.take_over()
        elif asyncio.iscoroutine(request):
            request.close()
    if len(calls) < len(requests):
        raise TypeError(
            "each argument of lock_all must be a call of Mutex.lock or Semaphore.acquire that has "
            "not been awaited, as in lock_all(mutex.lock('a', 600), mutex.lock('b', 600)). For a "
            "list, write lock_all(*requests), and to give up at once, pass wait_timeout=0"
        )
    _check_locks(calls)
    wait = None if wait_timeout is None else seconds(wait_timeout, "wait_timeout")
    return _AllLocks([_within(call, wait) for call in calls])


def _check_locks(calls: Sequence[LockCall]) -> None:
    addresses = sorted((call.address for call in calls), key=lambda address: address.lock_id)
    for address in addresses:
        if address.kind == "pool":
            raise TypeError(
                f"lock_all cannot take the pool {address.resource!r}, whose members have no place "
                "in the order of locks: use the pool's acquire_all for several members"
            )
    if len({call.parts[0].carry for call in calls}) > 1:
        raise ValueError(
            "pass carry=True to all the locks of a lock_all, or to none: a next run that has some "
            "of them and waits for the others can deadlock"
        )
    for address, following in pairwise(addresses):
        if address.lock_id == following.lock_id:
            remedy = "pass count= instead" if address.kind == "semaphore" else "leave one out"
            raise ValueError(
                f"lock_all names the {address.kind} {address.resource!r} twice: {remedy}"
            )


def _within(call: LockCall, wait: float | None) -> LockCall:
    """Give ``call`` with terms of its own to change, and with no longer a wait than ``wait``."""
    wait = min((each for each in (call.wait, wait) if each is not None), default=None)
    terms = Request()
    terms.CopyFrom(call.parts[0])
    terms.only_if_free = wait == 0
    return replace(call, parts=[terms], wait=wait)


class _AllLocks(Acquisition[LeaseGroup]):
    """The request that ``lock_all`` gives."""

    def __init__(self, calls: Sequence[LockCall]) -> None:
        self._calls = calls
        super().__init__(lambda: self._take_all(None))

    async def __aenter__(self) -> LeaseGroup:
        # Each block is entered as its lease comes. The loss of a lease during the wait for the next
        # then fails this statement, and not the whole thread.
        self.take_over()
        async with AsyncExitStack() as blocks:
            leases = await self._take_all(blocks)
            self._block = blocks.pop_all()
        return leases

    async def _take_all(self, blocks: AsyncExitStack | None) -> LeaseGroup:
        in_order = sorted(self._calls, key=lambda call: call.address.lock_id)
        clock = workflow.time if workflow.in_workflow() else time.monotonic
        began, leases = clock(), dict[str, Lease]()
        try:
            for call in in_order:
                terms = call.parts[0]
                terms.deadline_deferred = bool(terms.timeout_ms) and call is not in_order[-1]
                left = call.wait and call.wait - (clock() - began)
                if call.wait and left is not None and left <= 0:
                    raise timed_out(call.address.resource)
                lease = leases[call.address.lock_id] = await replace(call, wait=left).lease()
                if blocks is not None:
                    await blocks.enter_async_context(lease)
            await _start_deadlines([(call, leases[call.address.lock_id]) for call in in_order])
        except GeneratorExit:
            raise
        except BaseException:
            for lease in leases.values():
                lease._note_unused()
            if blocks is None:
                await LeaseGroup(leases.values()).unlock()
            raise
        return LeaseGroup(leases[call.address.lock_id] for call in self._calls)


async def _start_deadlines(taken: Sequence[tuple[LockCall, Lease]]) -> None:
    """The first extension of a lease whose deadline was deferred counts from now.

    A lease that was carried over continue-as-new has its deadline already.
    """
    starts = [
        lease.extend(call.parts[0].timeout_ms / 1000)
        for call, lease in taken
        if call.parts[0].deadline_deferred and lease.deadline is None
    ]
    for outcome in await asyncio.gather(*starts, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome

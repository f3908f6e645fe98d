"""The mutex."""

from __future__ import annotations

import math

from temporal_threads.locks import workflow_lease
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration, seconds


def terms_of(unlock_timeout: Duration | None, grace: Duration) -> Request:
    lease = (
        0 if unlock_timeout is None else seconds(unlock_timeout, "unlock_timeout", positive=True)
    )
    return Request(
        timeout_ms=math.ceil(lease * 1000), grace_ms=math.ceil(seconds(grace, "grace") * 1000)
    )


class Mutex:
    """Exclusive, fair locks on the resources of one lock namespace, across all workflows."""

    def __init__(self, namespace: str) -> None:
        self.namespace = Address("mutex", namespace, "").namespace

    def __repr__(self) -> str:
        return f"Mutex({self.namespace!r})"

    def lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
    ) -> Acquisition:
        """Wait for a lease on ``resource``, in arrival order.

        With ``async with``, the block is a ``scope`` and releases at its end. With ``await``,
        call ``lease.unlock()``; the thread's end releases it otherwise. Neither releases while
        an activity started under the lease runs.

        The lease lasts ``unlock_timeout`` from its grant; with None, for as long as its run. If
        it is lost, the block or thread is cancelled and raises ``LockLostError``, and it has
        ``grace`` to stop before the lock moves on. After ``wait_timeout`` the request is withdrawn
        and ``LockTimeoutError`` raised. A cancel withdraws it too.
        """
        address, terms = Address("mutex", self.namespace, resource), terms_of(unlock_timeout, grace)
        if wait_timeout is not None and not seconds(wait_timeout, "wait_timeout"):
            terms.only_if_free, wait_timeout = True, None

        async def acquire() -> Lease:
            lease = await workflow_lease.acquire(address, terms, wait_timeout)
            if lease is None:
                raise workflow_lease.timed_out(resource)
            return lease

        return Acquisition(acquire)

    async def try_lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        grace: Duration = DEFAULT_GRACE_SECONDS,
    ) -> Lease | None:
        """``await lock(...)``, or None if the resource is taken. It never jumps the queue."""
        address, terms = Address("mutex", self.namespace, resource), terms_of(unlock_timeout, grace)
        terms.only_if_free = True
        return await workflow_lease.acquire(address, terms, None)

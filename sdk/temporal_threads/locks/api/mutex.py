"""The mutex."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from temporal_threads.locks.api.base import BaseLock, terms_of
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address
from temporal_threads.runtime.durations import Duration


class Mutex(BaseLock):
    """Exclusive, fair locks on the resources of one lock namespace.

    In a script or an activity, pass ``client``. Such callers wait in the same queue as workflows,
    and their leases belong to the calling asyncio task instead of a thread.
    """

    def lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
    ) -> Acquisition:
        """Wait for a lease on ``resource``, in arrival order.

        With ``async with``, the block is a ``scope``, and the lease is released at its end. With
        ``await``, call ``lease.unlock()``, or else the lease is released when the thread ends. In
        both forms the release waits for any activity that was started under the lease.

        The lease lasts ``unlock_timeout`` from its grant, or as long as its holder if that is None.
        If the lease is lost, the block or thread is cancelled and raises ``LockLostError``. It
        then has ``grace`` to stop before the lock moves on.

        After ``wait_timeout`` the request is withdrawn and ``LockTimeoutError`` is raised.
        Cancelling the caller also withdraws the request.
        """
        address = Address("mutex", self.namespace, resource)
        return self._wait(address, terms_of(unlock_timeout, grace), wait_timeout)

    def try_lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        grace: Duration = DEFAULT_GRACE_SECONDS,
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a lease as ``await lock(...)`` does, or None if the resource is taken.

        It never jumps the queue.
        """
        return self._try(
            Address("mutex", self.namespace, resource), terms_of(unlock_timeout, grace)
        )

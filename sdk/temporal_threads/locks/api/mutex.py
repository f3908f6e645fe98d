"""The mutex."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from temporal_threads.locks.api.kind import LockKind, terms_of
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address
from temporal_threads.runtime.durations import Duration


class Mutex(LockKind):
    """Exclusive, fair locks on the resources of one lock namespace.

    In a script or an activity, pass ``client``. Such callers share the queue with workflows, and
    their task stands in for the thread.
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

        With ``async with``, the block is a ``scope`` and releases at its end. With ``await``,
        call ``lease.unlock()``; the thread's end releases it otherwise. Neither releases while
        an activity started under the lease runs.

        The lease lasts ``unlock_timeout`` from its grant; with None, for as long as its holder.
        If it is lost, the block or thread is cancelled and raises ``LockLostError``, and it has
        ``grace`` to stop before the lock moves on. After ``wait_timeout`` the request is withdrawn
        and ``LockTimeoutError`` raised. A cancel withdraws it too.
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
        """``await lock(...)``, or None if the resource is taken. It never jumps the queue."""
        return self._try(
            Address("mutex", self.namespace, resource), terms_of(unlock_timeout, grace)
        )

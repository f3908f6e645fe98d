"""The mutex."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from temporal_threads.locks.api.base import BaseLock, terms_of
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration


class Mutex(BaseLock):
    """Fair locks on the resources of one lock namespace, each for one writer or many readers.

    In a script or an activity, pass ``client``. Such callers wait in the same queue as workflows.
    Their leases belong to the calling asyncio task, and to its event loop once that has returned.
    """

    def lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        shared: bool = False,
        priority: int = DEFAULT_PRIORITY,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Acquisition[Lease]:
        """Wait for a lease on ``resource``.

        Callers go by ``priority``, from 1 to 5, and then in arrival order. Nobody is pre-empted,
        and a waiter rises one level for each hour that it has waited.

        With ``shared``, the caller is a reader, and holds beside other readers. It does not pass a
        writer that waits.

        With ``async with``, the block is a ``scope``, and the lease is released at its end. With
        ``await``, call ``lease.unlock()``, or else the lease is released when the thread ends. In
        both forms the release waits for any activity that was started under the lease.

        The lease lasts ``unlock_timeout`` from its grant, or as long as its holder if that is None.
        If the lease is lost, the block or thread is cancelled and raises ``LockLostError``. It
        then has ``grace`` to stop before the lock moves on.

        After ``wait_timeout`` the request is withdrawn and ``LockTimeoutError`` is raised.
        Cancelling the caller also withdraws the request.

        ``patience`` is for scripts and activities. It is how long the lease outlasts this process's
        silence, as in an outage of the server or a call that keeps the GIL. The default is 20 s. If
        the process dies, the lock stays taken for that long, and then for ``grace``.

        ``carry`` is for a workflow's run method, or a ``@thread`` function. If that continues as
        new while it has the lease, the same call in the next run gives that lease at once, with its
        token and deadline, or raises ``LockLostError`` if it was lost meanwhile. If that run never
        asks, the lease ends with it.
        """
        address = Address("mutex", self.namespace, resource)
        terms = _with_mode(terms_of(unlock_timeout, grace, carry, priority), shared)
        return self._wait(address, terms, wait_timeout, patience)

    def try_lock(
        self,
        resource: str,
        unlock_timeout: Duration | None,
        *,
        shared: bool = False,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a lease as ``await lock(...)`` does, or None if the resource is taken.

        It never jumps the queue.
        """
        address = Address("mutex", self.namespace, resource)
        terms = _with_mode(terms_of(unlock_timeout, grace, carry), shared)
        return self._try(address, terms, patience)

    async def status(self, resource: str) -> LockStatus:
        """Return who holds ``resource`` and who waits. It is not for workflow code.

        It needs no worker: if none answers, it reads the lock's history.
        """
        return await self._status(Address("mutex", self.namespace, resource))


def _with_mode(terms: Request, shared: bool) -> Request:
    if not isinstance(shared, bool):
        raise TypeError(f"shared must be True or False, not {shared!r}")
    terms.shared = shared
    return terms

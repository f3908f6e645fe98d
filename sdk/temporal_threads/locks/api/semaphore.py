"""The semaphore."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from temporal_threads.locks.api.base import BaseLock, checked_integer, terms_of
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, LAB_VERSION, Address
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY, MAX_PERMITS
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.proto.locks_pb2 import Request, Resize
from temporal_threads.runtime.durations import Duration


class Semaphore(BaseLock):
    """Fair locks that a fixed number of callers may hold at once.

    They give the same leases as a ``Mutex``, with the same promises, but have no readers.

    Args:
        namespace: The lock namespace, which keeps these names apart from others. It cannot contain
            a colon.
        client: A connected client. Scripts and activities must pass it, and workflow code must not.
    """

    def acquire(
        self,
        name: str,
        unlock_timeout: Duration | None,
        *,
        permits: int,
        count: int = 1,
        priority: int = DEFAULT_PRIORITY,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Acquisition[Lease]:
        """Wait for ``count`` of the ``permits`` of the semaphore ``name``, as one lease.

        A smaller request does not pass a larger one that waits. The other arguments and errors are
        those of ``Mutex.lock``.

        Args:
            name: The name of the semaphore, which may be any string.
            permits: The semaphore's size, from 1 to 1,000. After a ``resize``, it only has to be at
                least ``count``.
            count: How many permits to take.

        Raises:
            ValueError: ``count`` is more than ``permits``.
            LockError: The present holders or waiters passed a different ``permits``, and the
                semaphore has not been resized. Or it has been resized to less than ``count``.
            RuntimeError: Too few permits can ever be free, because the caller holds the others or
                was started under them.
        """
        address = Address("semaphore", self.namespace, name)
        terms = _with_permits(terms_of(unlock_timeout, grace, carry, priority), permits, count)
        return self._wait(address, terms, wait_timeout, patience)

    def try_acquire(
        self,
        name: str,
        unlock_timeout: Duration | None,
        *,
        permits: int,
        count: int = 1,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a lease as ``await acquire(...)`` does, or None if too few permits are free.

        It never passes a waiter.

        Raises:
            LockTimeoutError: The semaphore did not answer within 30 s.
        """
        address = Address("semaphore", self.namespace, name)
        terms = _with_permits(terms_of(unlock_timeout, grace, carry), permits, count)
        return self._try(address, terms, patience)

    async def resize(self, name: str, *, permits: int | None) -> None:
        """Give the semaphore ``name`` that many permits, whatever number its callers pass.

        Shrinking evicts nobody, but a request whose ``count`` does not fit gets ``LockError``, even
        if it is already waiting. The size lasts until the next ``resize``. The semaphore's workflow
        stays open to keep it, which costs nothing.

        This waits up to 30 s for the semaphore to confirm. After that a workflow logs a warning and
        goes on. The change still takes effect once a lock host serves the semaphore.

        Args:
            name: The name of the semaphore.
            permits: The new size, from 1 to 1,000. With None, the callers' number counts again.

        Raises:
            LockError: A script or an activity had no confirmation within 30 s.
        """
        self._check_namespace()
        size = 0 if permits is None else checked_integer(permits, "permits", 1, MAX_PERMITS)
        request = Request(version=LAB_VERSION, resize=Resize(permits=size))
        setting = delivery_of(Address("semaphore", self.namespace, name), request)
        await self._change_setting(setting, f"resize {name!r}", name)

    async def status(self, name: str) -> LockStatus:
        """Return the size, holders and waiters of ``name``, as ``Mutex.status`` does."""
        return await self._status(Address("semaphore", self.namespace, name))


def _with_permits(terms: Request, permits: int, count: int) -> Request:
    terms.permits = checked_integer(permits, "permits", 1, MAX_PERMITS)
    if checked_integer(count, "count", 1, MAX_PERMITS) > permits:
        raise ValueError(f"count={count} is more than permits={permits}, so it is never granted")
    # The default is left out, so that a host of the first release can serve the request.
    terms.count = 0 if count == 1 else count
    return terms

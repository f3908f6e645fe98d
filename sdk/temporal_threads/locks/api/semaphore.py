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

    In every other way they behave like the locks of a ``Mutex``.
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
        """Wait for ``count`` of the ``permits`` of ``name``. The rest is as in ``Mutex.lock``.

        A smaller request does not pass one that waits. Raises ``LockError`` if the present holders
        or waiters passed a different ``permits``, unless the semaphore has been resized.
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
        """Return a lease as ``await acquire(...)`` does, or None if too few permits are free."""
        address = Address("semaphore", self.namespace, name)
        terms = _with_permits(terms_of(unlock_timeout, grace, carry), permits, count)
        return self._try(address, terms, patience)

    async def resize(self, name: str, *, permits: int | None) -> None:
        """Give ``name`` that many permits from now on, whatever number its callers pass.

        Shrinking evicts nobody, and a waiter whose ``count`` no longer fits gets ``LockError``.
        With ``permits=None``, the number that the callers pass counts again.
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

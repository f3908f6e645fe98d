"""The semaphore."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from temporal_threads.locks.api.base import BaseLock, terms_of
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration

MAX_PERMITS = 1_000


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
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Acquisition:
        """Wait for one of ``permits`` leases on ``name``. The other arguments are ``Mutex.lock``'s.

        Raises ``LockError`` if the present holders or waiters passed a different ``permits``.
        """
        address = Address("semaphore", self.namespace, name)
        return self._wait(
            address, _terms(unlock_timeout, grace, carry, permits), wait_timeout, patience
        )

    def try_acquire(
        self,
        name: str,
        unlock_timeout: Duration | None,
        *,
        permits: int,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a lease as ``await acquire(...)`` does, or None if every permit is taken."""
        address = Address("semaphore", self.namespace, name)
        return self._try(address, _terms(unlock_timeout, grace, carry, permits), patience)


def _terms(unlock_timeout: Duration | None, grace: Duration, carry: bool, permits: int) -> Request:
    if isinstance(permits, bool) or not isinstance(permits, int) or not 0 < permits <= MAX_PERMITS:
        raise ValueError(f"permits must be an integer from 1 to {MAX_PERMITS:,}, not {permits!r}")
    terms = terms_of(unlock_timeout, grace, carry)
    terms.permits = permits
    return terms

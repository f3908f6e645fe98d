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

    Making a ``Mutex`` sends nothing, and all those with the same namespace share their locks.
    Workflows, activities and scripts wait in the same queues. Each request has its own ID, so a
    repeated request or a late release is never mistaken for another.

    A run may ask for any number of locks at once, and sends 50 requests in each workflow task. A
    lock's workflow continues as new by itself, and loses no request in doing so.

    Args:
        namespace: The lock namespace, which keeps these names apart from others. It cannot contain
            a colon.
        client: A connected client. Scripts and activities must pass it, and workflow code must not.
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

        With ``async with``, the block is a ``scope``, and the lease is released at its end. With
        ``await``, the lease lasts until ``unlock()`` or the end of its owner. ``Lease`` says who
        that owner is, and what a release waits for.

        Waiters go by priority, and then in order of arrival. Cancelling the caller withdraws its
        request. If a grant expires before the caller sees it, as when its worker is down, the
        caller does not enter the block, and asks again.

        Args:
            resource: The name of the resource, which may be any string.
            unlock_timeout: How long the lease lasts from its grant. With None, it lasts as long as
                its holder.
            shared: Whether to hold as a reader, beside other readers. A reader does not pass a
                writer that waits. Up to 1,000 readers hold at once, and any more wait.
            priority: From 1, which goes first, to 5. The default is 3. A waiter rises one level for
                each hour that it has waited. No holder is pre-empted.
            wait_timeout: How long to wait for the grant. None waits for ever, and 0 gives up unless
                the lock is free.
            grace: How long the lock waits, after a lease has ended without a release, for the
                holder's work to stop. The default is 10 s. The lock waits longer while that work is
                reported to be running.
            patience: For scripts and activities only: how long the lease outlasts this process's
                silence, as in an outage of the server or a call that keeps the GIL. The default is
                20 s, and the least is 1 s. If the process dies, the lock stays taken for that long,
                and then for ``grace``.
            carry: For a workflow's run method or a spawned ``@thread`` function only: whether the
                lease lasts through continue-as-new. The same call in the next run gives the lease
                at once, with its token and deadline. If that run never makes the call, the lease
                ends with that run.

        Raises:
            LockTimeoutError: ``wait_timeout`` has passed. With ``wait_timeout=0``, the lock was
                taken or did not answer within 30 s.
            LockLostError: The lease was lost during its block, or while it was carried. Or three
                grants in a row expired before the caller saw them.
            DeadlockError: The request was in a deadlock, and was chosen to give way.
            LimitError: The queue has 5,000 waiters, or 1.9 MB of their IDs and labels. Or the
                calling run is near one of its own limits.
            LockError: The lock is on another task queue, which nobody serves. Or the caller is an
                activity that runs under this lock, or an interrupt handler that has paused the
                holder.
            RuntimeError: The caller holds this mutex, or was started under it in a task, thread or
                child workflow at any depth.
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

        It never passes a waiter. The arguments are those of ``lock``.

        Raises:
            LockTimeoutError: The lock did not answer within 30 s, as when no lock host runs.
        """
        address = Address("mutex", self.namespace, resource)
        terms = _with_mode(terms_of(unlock_timeout, grace, carry), shared)
        return self._try(address, terms, patience)

    async def status(self, resource: str) -> LockStatus:
        """Return who holds ``resource`` and who waits for it.

        This needs no worker. If no lock host answers within 5 s, it reads the lock's history, and
        ``served`` is false.

        Raises:
            RuntimeError: The caller is workflow code, which has to call this in an activity.
        """
        return await self._status(Address("mutex", self.namespace, resource))


def _with_mode(terms: Request, shared: bool) -> Request:
    if not isinstance(shared, bool):
        raise TypeError(f"shared must be True or False, not {shared!r}")
    terms.shared = shared
    return terms

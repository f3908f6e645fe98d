"""What the mutex, the semaphore and the pool have in common."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine
from typing import Any

from temporalio import workflow
from temporalio.client import Client

from temporal_threads.locks.in_process import lease as process_lease
from temporal_threads.locks.in_process.hosting import plugin_of
from temporal_threads.locks.in_process.work import watch_current_task
from temporal_threads.locks.in_workflow import lease as workflow_lease
from temporal_threads.locks.lease import Acquisition, Lease, timed_out
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import find_run

# With less than this, an ordinary delay of one heartbeat would end the lease.
_MIN_PATIENCE_SECONDS = 1


def terms_of(unlock_timeout: Duration | None, grace: Duration, carry: bool) -> Request:
    """Check the arguments that every kind of lock takes, and return a request that has them."""
    if not isinstance(carry, bool):
        raise TypeError(f"carry must be True or False, not {carry!r}")
    if carry and not workflow.in_workflow():
        raise TypeError(
            "carry=True is for a workflow's run method: a script or an activity does not continue "
            "as new, so leave it out"
        )
    terms = Request(grace_ms=math.ceil(seconds(grace, "grace") * 1000), carry=carry)
    if unlock_timeout is not None:
        terms.timeout_ms = math.ceil(
            seconds(unlock_timeout, "unlock_timeout", positive=True) * 1000
        )
    return terms


class BaseLock:
    """The base of ``Mutex``, ``Semaphore`` and ``ResourcePool``.

    A subclass checks its arguments and turns them into an address and terms. This class passes
    those on to ``in_workflow`` or to ``in_process``, depending on where the caller runs. Workflow
    code must not pass ``client``, and all other code must.
    """

    def __init__(self, namespace: str, *, client: Client | None = None) -> None:
        if client is not None and not isinstance(client, Client):
            raise TypeError(f"client must be a connected temporalio Client, not {client!r}")
        # Making an address checks the namespace.
        self.namespace = Address("mutex", namespace, "").namespace
        self._client = client

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.namespace!r})"

    def _wait(
        self,
        address: Address,
        terms: Request,
        wait_timeout: Duration | None,
        patience: Duration | None,
    ) -> Acquisition:
        """Return a request that queues for the lock, and raises if it is not granted in time."""
        self._check_namespace()
        silence = _checked_patience(patience)
        wait = None if wait_timeout is None else seconds(wait_timeout, "wait_timeout")
        terms.only_if_free = wait == 0
        owner = _calling_task()

        async def acquire() -> Lease:
            lease = await self._acquire(address, terms, wait, silence, owner)
            if lease is None:
                raise timed_out(address.resource)
            return lease

        return Acquisition(acquire)

    def _try(
        self, address: Address, terms: Request, patience: Duration | None
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a request that does not queue, and gives None if the lock is taken."""
        self._check_namespace()
        terms.only_if_free = True
        return self._acquire(address, terms, None, _checked_patience(patience), _calling_task())

    async def _acquire(
        self,
        address: Address,
        terms: Request,
        wait: float | None,
        patience: float | None,
        owner: asyncio.Task[object] | None,
    ) -> Lease | None:
        client = self._checked_client()
        if terms.only_if_free:
            # Even a caller that will not queue needs an answer, and no worker may serve the lock.
            tuning = find_run().settings.tuning if client is None else plugin_of(client).tuning
            wait = tuning.try_answer_seconds
        if client is None:
            return await workflow_lease.acquire(address, terms, wait)
        return await process_lease.acquire(client, address, terms, wait, patience, owner)

    def _check_namespace(self) -> None:
        """Refuse a colon, which would give different locks the same workflow ID.

        The constructor cannot do this. It may run as a module is imported, where no gate can be
        asked, and an operator needs it to remove the members of a pool that has such a namespace.
        """
        if ":" in self.namespace and (not workflow.in_workflow() or ReplayGate.LEASES.is_open()):
            first, _, rest = self.namespace.partition(":")
            raise ValueError(
                f"the lock namespace {self.namespace!r} has a colon, so its locks are also those "
                f"of {first!r}: use another character, or keep the same locks by using the "
                f"namespace {first!r} and putting {rest + ':'!r} before each name"
            )

    def _checked_client(self) -> Client | None:
        """Return the client, or None in a workflow. Raise if that does not suit the caller."""
        name = type(self).__name__
        if workflow.in_workflow() and self._client is not None:
            raise RuntimeError(f"workflow code cannot use a client: make the {name} without one")
        if not workflow.in_workflow() and self._client is None:
            raise RuntimeError(
                f"outside workflow code a {name} needs a client: pass client=, which in an "
                "activity is activity.client()"
            )
        return self._client


def _checked_patience(patience: Duration | None) -> float | None:
    if patience is None:
        return None
    if workflow.in_workflow():
        raise TypeError(
            "patience is for scripts and activities: a workflow's lease needs no heartbeat, so "
            "leave it out"
        )
    if (checked := seconds(patience, "patience")) < _MIN_PATIENCE_SECONDS:
        raise ValueError(f"patience must be {_MIN_PATIENCE_SECONDS} s or more, not {checked:g} s")
    return checked


def _calling_task() -> asyncio.Task[object] | None:
    """Return the task that will own the lease, if an event loop is running.

    It is noted when the lock is asked for, and not when the request is awaited, because
    ``wait_for`` and ``gather`` await the request in a short-lived task of their own.
    """
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    if not workflow.in_workflow():
        watch_current_task()
    return task

"""What the mutex, the semaphore and the pool have in common."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Coroutine, Sequence
from typing import Any

from temporalio import workflow
from temporalio.client import Client

from temporal_threads.client.lookup import plain_client
from temporal_threads.errors import LockError
from temporal_threads.locks.api.call import LockAcquisition, LockCall
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import Delivery
from temporal_threads.locks.delivery.settings import UNCONFIRMED, refusal_of_setting
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.in_process.work import watch_current_task
from temporal_threads.locks.in_workflow.outbox import LockOutbox
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.locks.protocol.terms import (
    DEFAULT_PRIORITY,
    FIRST_PRIORITY,
    LAST_PRIORITY,
    stated_priority,
)
from temporal_threads.locks.server.host import Host
from temporal_threads.locks.status.reader import LockReader
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.locks.status.summary import status_of
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.waiting import wait_deferring_cancel

# With less than this, an ordinary delay of one heartbeat would end the lease.
_MIN_PATIENCE_SECONDS = 1


def checked_integer(value: int, name: str, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"{name} must be an integer from {lowest} to {highest:,}, not {value!r}")
    return value


def checked_priority(priority: int) -> int:
    """Check a caller's ``priority``, and return it as a request states it."""
    return stated_priority(checked_integer(priority, "priority", FIRST_PRIORITY, LAST_PRIORITY))


def terms_of(
    unlock_timeout: Duration | None, grace: Duration, carry: bool, priority: int = DEFAULT_PRIORITY
) -> Request:
    """Check the arguments that every kind of lock takes, and return a request that has them."""
    if not isinstance(carry, bool):
        raise TypeError(f"carry must be True or False, not {carry!r}")
    if carry and not workflow.in_workflow():
        raise TypeError(
            "carry=True is for a workflow's run method: a script or an activity does not continue "
            "as new, so leave it out"
        )
    terms = Request(grace_ms=math.ceil(seconds(grace, "grace") * 1000), carry=carry)
    terms.priority = checked_priority(priority)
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
        """The lock namespace."""
        self._client = client

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.namespace!r})"

    def _wait(
        self,
        address: Address,
        terms: Request,
        wait_timeout: Duration | None,
        patience: Duration | None,
    ) -> Acquisition[Lease]:
        """Return a request that queues for the lock, and raises if it is not granted in time."""
        return LockAcquisition(self._call(address, [terms], wait_timeout, patience))

    def _try(
        self, address: Address, terms: Request, patience: Duration | None
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a request that does not queue, and gives None if the lock is taken."""
        return self._call(address, [terms], 0, patience).try_for_lease()

    def _call(
        self,
        address: Address,
        parts: Sequence[Request],
        wait_timeout: Duration | None,
        patience: Duration | None,
    ) -> LockCall:
        self._check_namespace()
        silence = _checked_patience(patience)
        wait = None if wait_timeout is None else seconds(wait_timeout, "wait_timeout")
        for terms in parts:
            terms.only_if_free = wait == 0
        return LockCall(address, parts, wait, silence, _calling_task(), self._checked_client)

    async def _change_setting(self, setting: Delivery, action: str, resource: str) -> None:
        """Send a size, a drain or a restore, and wait until the lock has taken it."""
        if (client := self._checked_client()) is None:
            run = current_run()
            refusal = await wait_deferring_cancel(run, run.part(LockOutbox).deliver(setting))
            if refusal == UNCONFIRMED:
                # An outage of the lock's hosts is no reason for a workflow to fail.
                workflow.logger.warning("Asked to %s: %s", action, refusal)
                return
        else:
            plain, tuning = plain_client(client), plugin_of(client).tuning
            async with serving_locks(client) as queue:
                await deliver(plain, queue, setting, fit(client.identity))
                refusal = await refusal_of_setting(plain, setting, tuning.try_answer_seconds)
        if refusal:
            raise LockError(f"cannot {action}: {refusal}", resource=resource, non_retryable=True)

    async def _status(self, address: Address) -> LockStatus:
        """Read a lock. This only looks, so it neither starts the lock nor serves it."""
        if workflow.in_workflow():
            raise RuntimeError(
                f"{type(self).__name__}.status() asks the server, which workflow code cannot do: "
                "call it in an activity, with client=activity.client()"
            )
        client = self._checked_client()
        assert client is not None
        plugin = plugin_of(client)
        # This process may have served locks a moment ago. A default identity is its own alone.
        is_stopped = not Host.any_is_running() and client.identity.startswith(f"{os.getpid()}@")
        stopped = client.identity if is_stopped else ""
        reader = LockReader(
            client, plugin.lock_task_queue, tuning=plugin.tuning, stopped_host=stopped
        )
        reading = await reader.without_closed_waiters(await reader.read(address))
        return status_of(await reader.with_deadlock(reading))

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

"""One call to a lock, with its arguments checked, and the side of the library that makes it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from temporalio.client import Client

from temporal_threads.locks.in_process import lease as process_lease
from temporal_threads.locks.in_process.hosting import plugin_of
from temporal_threads.locks.in_workflow import acquire as in_workflow
from temporal_threads.locks.lease import Acquisition, Lease, timed_out
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.run import find_run


def try_answer_seconds(client: Client | None) -> float:
    """Give how long a caller that will not queue waits, since no worker may serve the lock."""
    tuning = find_run().settings.tuning if client is None else plugin_of(client).tuning
    return tuning.try_answer_seconds


@dataclass(frozen=True)
class LockCall:
    """What a caller asks of one lock."""

    address: Address
    parts: Sequence[Request]
    """The terms of each lease. Only ``acquire_all`` asks for more than one."""
    wait: float | None
    patience: float | None
    owner: asyncio.Task[object] | None
    client: Callable[[], Client | None]
    """Gives the client, or None in a workflow. It raises if that does not suit the caller."""

    async def try_for_leases(self) -> Sequence[Lease]:
        """Give the leases, or none if the call will not queue and the lock is taken."""
        client, wait = self.client(), self.wait
        if self.parts[0].only_if_free:
            wait = try_answer_seconds(client)
        if client is None:
            return await in_workflow.acquire(self.address, self.parts, wait)
        return await process_lease.acquire(
            client, self.address, self.parts, wait, self.patience, self.owner
        )

    async def leases(self) -> Sequence[Lease]:
        """Give the leases, or raise ``LockTimeoutError``."""
        if leases := await self.try_for_leases():
            return leases
        raise timed_out(self.address.resource)

    async def lease(self) -> Lease:
        return (await self.leases())[0]

    async def try_for_lease(self) -> Lease | None:
        return next(iter(await self.try_for_leases()), None)


class LockAcquisition(Acquisition[Lease]):
    """A request for one lease, which ``lock_all`` can take over."""

    def __init__(self, call: LockCall) -> None:
        self.call = call
        super().__init__(call.lease)

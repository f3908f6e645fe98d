"""Taking, holding and losing a lease in a script or an activity, where a task is the owner."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self

from temporalio.client import Client

from temporal_threads.locks.background import in_background
from temporal_threads.locks.in_process import proxy
from temporal_threads.locks.lease import Lease, already_held, lost, timed_out
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.proto.locks_pb2 import Request, Standing
from temporal_threads.runtime.durations import Duration, seconds

logger = logging.getLogger(__name__)

# A grant can end while this process is paused. If it keeps doing so, the lease is too short.
_MAX_STALE_GRANTS = 3

_BLOCKS: ContextVar[tuple[ProcessLease, ...]] = ContextVar("temporal_threads_blocks", default=())
# asyncio keeps only weak references to tasks, and a holder need not keep its lease.
_OPEN: dict[ProcessLease, None] = {}


async def acquire(
    client: Client,
    address: Address,
    terms: Request,
    wait: float | None,
    owner: asyncio.Task[Any] | None,
) -> ProcessLease | None:
    """Wait for a lease. Gives None only if ``terms.only_if_free`` and it is not."""
    if owner is None or owner.done():
        owner = asyncio.current_task()
    assert owner is not None
    own = {*_BLOCKS.get(), *(lease for lease in list(_OPEN) if lease.owner is owner)}
    holding = sum(lease.held and lease.lock == _identity(client, address) for lease in own)
    if holding >= (terms.permits or 1) and not terms.only_if_free:
        raise already_held(address.resource)
    terms.holder = fit(client.identity)
    began, stale_grants, asked_twice = time.monotonic(), 0, False
    while True:
        left = None if wait is None else began + wait - time.monotonic()
        if left is not None and left <= 0:
            raise timed_out(address.resource)
        lease = ProcessLease(client, address, terms, left, owner)
        try:
            # The proxy keeps the time; this is for a server that does not answer.
            async with asyncio.timeout(None if left is None else left + proxy.PATIENCE):
                answer = await in_background(lease.proxy.ask())
        except BaseException as error:
            await lease.let_go()
            if isinstance(error, TimeoutError):
                raise timed_out(address.resource) from None
            raise
        if answer.phase == Standing.HELD and lease.take():
            return lease
        await lease.let_go()
        if answer.phase == Standing.BUSY:
            if asked_twice or not await proxy.dead_holder_left(client, address):
                return None
            asked_twice = True
        # This process was paused or cut off for so long that it lost its turn.
        stale_grants += bool(answer.token)
        if stale_grants == _MAX_STALE_GRANTS:
            reason = f"{stale_grants} grants ended before they arrived: use a longer unlock_timeout"
            raise lost(address.resource, answer.token, reason)


def _identity(client: Client, address: Address) -> tuple[str, str, str]:
    return client.service_client.config.target_host, client.namespace, address.lock_id


class ProcessLease(Lease):
    def __init__(
        self,
        client: Client,
        address: Address,
        terms: Request,
        wait: float | None,
        owner: asyncio.Task[Any],
    ) -> None:
        self._client, self._address = client, address
        self.resource, self.token, self.lock = address.resource, 0, _identity(client, address)
        self.owner = owner
        loop = self._loop = asyncio.get_running_loop()
        self.proxy = proxy.Proxy(
            client, address, terms, wait, lambda: loop.call_soon_threadsafe(self._check)
        )
        self._timer: asyncio.TimerHandle | None = None
        self._taken = self._in_block = self._cancelled_owner = False
        self._cancels_before = 0
        self._lost: str | None = None
        self._done = asyncio.Event()
        _OPEN[self] = None
        self._life = asyncio.create_task(self._live())

    async def _live(self) -> None:
        """``asyncio.run`` cancels this task and waits for it, so a script's end releases too."""
        try:
            await self._done.wait()
        finally:
            self._done.set()
            closing = in_background(self.proxy.close())
            while not closing.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([closing])
            del _OPEN[self]

    @property
    def held(self) -> bool:
        return self._taken and not (self._done.is_set() or self._lost or self.proxy.why_ended())

    @property
    def deadline(self) -> datetime | None:
        at = self.proxy.standing.deadline_ms
        return datetime.fromtimestamp(at / 1000, UTC) if at else None

    def take(self) -> bool:
        """Hand it to its owner, unless it has ended while this process was not running."""
        standing = self.proxy.standing
        self.token = standing.token
        if standing.member:
            self.resource = standing.member
            self.lock = _identity(self._client, self._address.member(self.resource))
        self._taken = not self.proxy.why_ended()
        if self._taken:
            self.owner.add_done_callback(self._owner_ended)
            self._check()
        return self._taken

    async def extend(self, duration: Duration) -> None:
        more = seconds(duration, "duration")
        if self.held:
            await in_background(self.proxy.extend(more))
        self._check()
        if self._lost:
            raise lost(self.resource, self.token, self._lost)
        if not self.held:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        """Outside a workflow no thread is there to fail, so this reports a loss, once."""
        self._check()
        report = None if self._done.is_set() else self._lost
        also_cancelled = False
        if self._cancelled_owner and asyncio.current_task() is self.owner:
            self._cancelled_owner = False
            # A cancel that has not landed yet must not hit the code after the lease.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            also_cancelled = self.owner.uncancel() > self._cancels_before
        await self.let_go()
        if also_cancelled:
            raise asyncio.CancelledError
        if report:
            raise lost(self.resource, self.token, report)

    async def let_go(self) -> None:
        self._done.set()
        self.owner.remove_done_callback(self._owner_ended)
        if self._timer is not None:
            self._timer.cancel()
        await asyncio.wait([self._life])

    async def __aenter__(self) -> Self:
        if self._in_block or self._done.is_set():
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        if not self.held:
            await self.unlock()
        task = asyncio.current_task()
        assert task is not None
        self.owner.remove_done_callback(self._owner_ended)
        self.owner, self._in_block = task, True
        self._outside = _BLOCKS.get()
        _BLOCKS.set((*self._outside, self))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self in _BLOCKS.get():
            _BLOCKS.set(self._outside)
        if not isinstance(error, GeneratorExit):
            await self.unlock()
        elif not self._loop.is_closed():
            # A generator or coroutine that is being dropped cannot wait.
            self._taken = False
            self._loop.call_soon_threadsafe(self._done.set)

    def _owner_ended(self, _: object) -> None:
        logger.warning("Releasing the lease on %r: the task that took it has ended", self.resource)
        self._done.set()

    def _check(self) -> None:
        if not self._taken or self._lost or self._done.is_set():
            return
        if self._timer is not None:
            self._timer.cancel()
        self._lost = self.proxy.why_ended()
        if not self._lost:
            left = self.proxy.valid_until - time.monotonic()
            self._timer = self._loop.call_later(left, self._check)
            return
        self._cancels_before = self.owner.cancelling()
        self._cancelled_owner = self.owner.cancel(f"the lease on {self.resource!r} is lost")
        in_background(self.proxy.stopping(self._lost))

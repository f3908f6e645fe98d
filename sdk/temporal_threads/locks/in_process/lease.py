"""Taking, holding and losing a lease in a script or an activity, where a task or a loop owns it.

This module runs on the user's event loop.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from enum import Enum, auto
from types import TracebackType
from typing import NamedTuple, Self

from temporalio import activity
from temporalio.client import Client

from temporal_threads.locks.background import in_background, start_in_background
from temporal_threads.locks.blocking import HeldLease
from temporal_threads.locks.in_activity.running import activity_task
from temporal_threads.locks.in_process.callers import check_not_held_by_callers
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.in_process.proxy import ProxyClient, wait_out_dead_holder
from temporal_threads.locks.in_process.waits import LoopWaits, family_of_caller
from temporal_threads.locks.in_process.work import LeaseWork, watch_current_task
from temporal_threads.locks.lease import (
    MAX_STALE_GRANTS,
    OUTCOMES,
    Lease,
    already_held,
    lost,
    timed_out,
)
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.locks.protocol.terms import HeldPermits, in_group, leaves_no_room
from temporal_threads.locks.protocol.waits import LeaseKey
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.proto.proxy_pb2 import ProxyStatus
from temporal_threads.runtime.durations import Duration, seconds

logger = logging.getLogger(__name__)

# ``unlock`` waits this long for the work under its lease. After that it leaves the release to
# follow, because the caller's next step may be the very thing that stops that work.
_UNLOCK_WAIT_SECONDS = 1.0
_WORK_POLL_SECONDS = 0.02

# The leases whose ``async with`` blocks enclose the running code, outermost first.
_ENCLOSING_BLOCKS: ContextVar[tuple[ProcessLease, ...]] = ContextVar(
    "temporal_threads_blocks", default=()
)
# Every lease whose proxy is still open. This also keeps them from the garbage collector, since
# asyncio has only weak references to tasks, and a holder need not keep its lease in a variable.
_OPEN_LEASES: dict[ProcessLease, None] = {}


async def acquire(
    client: Client,
    address: Address,
    parts: Sequence[Request],
    wait: float | None,
    patience: float | None,
    owner: asyncio.Task[object] | None,
) -> list[ProcessLease]:
    """Wait up to ``wait`` seconds for leases that belong to ``owner``, or to the current task.

    ``parts`` has the terms of one request, or of a group's. Return no lease only if they have
    ``only_if_free`` and the lock is taken.
    """
    if owner is None or owner.done():
        owner = asyncio.current_task()
    assert owner is not None
    terms = parts[0]
    already = _permits_held_by(owner, _LockIdentity.of(client, address))
    if leaves_no_room(already, terms) and not terms.only_if_free:
        raise already_held(address.resource)
    await check_not_held_by_callers(client, address, terms)
    watch_current_task()
    for each in parts:
        each.holder = fit(client.identity)
    leases: list[ProcessLease] = []
    try:
        # A caller that will not queue may have to ask twice. If this process stopped serving in
        # between, it could drop a workflow task of the lock, which would then stall for 10 s.
        async with serving_locks(client) if terms.only_if_free else nullcontext():
            leases = await _ask(client, address, parts, wait, patience, owner)
    except BaseException:
        await _give_back(leases)
        raise
    return leases


async def _ask(
    client: Client,
    address: Address,
    parts: Sequence[Request],
    wait: float | None,
    patience: float | None,
    owner: asyncio.Task[object],
) -> list[ProcessLease]:
    """Make requests, one after another, until one is granted in time or is refused."""
    began, stale_grants, asked_twice = time.monotonic(), 0, False
    while True:
        left = None if wait is None else began + wait - time.monotonic()
        if left is not None and left <= 0:
            raise timed_out(address.resource)
        is_group = parts[0].HasField("group")
        named = in_group(parts, uuid.uuid4().hex, across_runs=True) if is_group else parts
        leases = [ProcessLease(client, address, terms, left, patience, owner) for terms in named]
        endless = LoopWaits.waiting(
            address.lock_id, leases[0]._proxy, leases[0]._tuning, _held_in_loop
        )
        with endless if wait is None else nullcontext():
            answer = await _request_all(leases)
        if answer.phase == ProxyStatus.HELD and all(lease._accept_grant() for lease in leases):
            return leases
        await _give_back(leases)
        # A part of a group also gets BUSY when the whole group has to ask again.
        if answer.phase == ProxyStatus.BUSY and parts[0].only_if_free:
            if asked_twice or not await wait_out_dead_holder(client, address):
                return []
            began, asked_twice = time.monotonic(), True
        elif answer.token:
            # This process was paused or cut off for so long that its lease ended unused.
            stale_grants += 1
        if stale_grants == MAX_STALE_GRANTS:
            reason = f"{stale_grants} grants ended before they arrived: use a longer unlock_timeout"
            raise lost(address.resource, answer.token, reason)


async def _request_all(leases: Sequence[ProcessLease]) -> ProxyStatus:
    """Return the first answer that is no grant, or else the last. At an error, withdraw all."""
    if len(leases) == 1:
        try:
            return await leases[0]._request()
        except BaseException:
            await _give_back(leases)
            raise
    # With ``create_task``, these would count as work under any other lease of the caller's.
    asking = [asyncio.Task(lease._request()) for lease in leases]
    try:
        for answered in asyncio.as_completed(asking):
            if (answer := await answered).phase != ProxyStatus.HELD:
                break
    except BaseException:
        await _give_back(leases)
        raise
    finally:
        for task in asking:
            task.cancel()
            # Several may have failed for the same reason, which needs no logging.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return answer


async def _give_back(leases: Sequence[ProcessLease]) -> None:
    """Withdraw or release leases that the user's code never had."""
    for lease in leases:
        lease._note_unused()
        lease._begin_release()
    for lease in leases:
        await lease._release()


def _held_in_loop() -> tuple[list[HeldLease], set[asyncio.Task[None]]]:
    """Give the leases that the running loop's tasks own, and the tasks that close their proxies."""
    loop = asyncio.get_running_loop()
    leases = [lease for lease in list(_OPEN_LEASES) if lease._loop is loop]
    held = [
        HeldLease(
            LeaseKey(lease._lock.lock_id, lease.token),
            lease._address.lock_id,
            lease._owner,
            lease if lease._outer_blocks is None else None,
        )
        for lease in leases
        if lease.held and lease._owner is not None
    ]
    return held, {lease._closer for lease in leases}


def _permits_held_by(task: asyncio.Task[object], lock: _LockIdentity) -> list[HeldPermits]:
    """Describe the leases on ``lock`` that ``task`` owns, or that enclose the caller."""
    owned = (lease for lease in list(_OPEN_LEASES) if lease._owner is task)
    leases = {*_ENCLOSING_BLOCKS.get(), *owned}
    held = (lease for lease in leases if lease.held and lease._lock == lock)
    return [HeldPermits(lease._count, lease._proxy.grant.lease.resized) for lease in held]


class _LockIdentity(NamedTuple):
    """What makes two locks the same one, in a process that may use several servers."""

    server: str
    temporal_namespace: str
    lock_id: str

    @classmethod
    def of(cls, client: Client, address: Address) -> Self:
        return cls(client.service_client.config.target_host, client.namespace, address.lock_id)


class _ProcessLeaseState(Enum):
    """The states of a ``ProcessLease``. A lease only ever moves down this list."""

    REQUESTED = auto()
    """The proxy is waiting for the lock, and the user has not been given the lease."""
    HELD = auto()
    """The owner has the lease."""
    LOST = auto()
    """The lease has ended, and any task that owns it has been cancelled. The lock waits."""
    RELEASED = auto()
    """The owner has finished. Once its work has too, the proxy closes, and so releases."""


class ProcessLease(Lease):
    """A lease in a script or an activity.

    The owner is the task that asked for the lock, or the one that has entered the lease's block.
    If the lease is lost, the owner is cancelled, and ``unlock`` turns that cancellation into
    ``LockLostError``.

    A task that returns may have handed its lease on, so the lease then passes to the running
    activity, or in a script to the event loop. It is released when its owner fails or is cancelled,
    or when that activity or loop ends. Its next use then raises ``LockLostError``.

    The lock moves on only after the release, which waits for the ``LeaseWork`` under the lease.
    """

    def __init__(
        self,
        client: Client,
        address: Address,
        terms: Request,
        wait: float | None,
        patience: float | None,
        owner: asyncio.Task[object],
    ) -> None:
        self.resource, self.token = address.resource, 0
        self._client, self._address, self._wait = client, address, wait
        self._lock, self._count = _LockIdentity.of(client, address), terms.count
        self._owner: asyncio.Task[object] | None = owner
        """The task that owns the lease, or None if the event loop does."""
        self._in_activity = activity.in_activity()
        self._activity_task = activity_task() if self._in_activity else None
        self._work = LeaseWork()
        self._process_id = os.getpid()
        self._tuning = plugin_of(client).tuning
        self._loop = asyncio.get_running_loop()
        self._proxy = ProxyClient(
            client,
            address,
            terms,
            wait,
            patience,
            self._tuning,
            holder=f"activity {activity.info().activity_type}" if self._in_activity else "a script",
            family=family_of_caller(),
            on_loss=self._check_for_loss_soon,
        )
        self._state = _ProcessLeaseState.REQUESTED
        self._loss: str | None = None
        """Why the lease ended before it was unlocked. It is kept after the release."""
        self._loss_reported = False
        self._cancels_before_loss: int | None = None
        """The owner's ``cancelling()`` before the loss cancelled it, until that is taken back."""
        self._outer_blocks: tuple[ProcessLease, ...] | None = None
        """The blocks round this lease's own block. None until that block is entered."""
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._release_begun = asyncio.Event()
        # Unlike ``asyncio.run``, a loop that is closed by hand does not cancel the closer below.
        start_in_background(self._proxy.watch_holder(self._loop.is_closed))
        _OPEN_LEASES[self] = None
        self._release_delayed: asyncio.Future[None] = self._loop.create_future()
        # With ``create_task``, this would count as work under any other lease of the caller's.
        self._closer = asyncio.Task(self._close_proxy_on_release())

    @property
    def held(self) -> bool:
        usable = not self._inherited and not self._loop.is_closed()
        return usable and self._state is _ProcessLeaseState.HELD and not self._proxy.why_ended()

    @property
    def _inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's lease."""
        return os.getpid() != self._process_id

    @property
    def deadline(self) -> datetime | None:
        at = self._proxy.grant.deadline_ms
        return datetime.fromtimestamp(at / 1000, UTC) if at else None

    @property
    def loss_reason(self) -> str | None:
        """The first reason for a loss that the proxy has recorded, if any."""
        return self._proxy.loss_reason

    async def watch_validity(self, listener: Callable[[float], object]) -> None:
        """Tell ``listener`` until when the lease is valid, now and whenever that changes.

        The time is on the monotonic clock, and the calls come from the background thread.
        """
        await in_background(self._proxy.watch_validity(listener))

    async def extend(self, duration: Duration) -> None:
        more = seconds(duration, "duration")
        self._check_not_inherited()
        if self.held:
            await in_background(self._proxy.extend(more))
        self._check_for_loss()
        if self._loss:
            raise lost(self.resource, self.token, self._loss)
        if not self.held:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        """Release the lease. If it was lost, the first call raises ``LockLostError``.

        In a workflow a loss fails the holder's thread, but here there is no thread to fail.
        """
        # In a ``finally`` clause, the exception says that the work before it was cut short.
        await self._unlock(normally=sys.exception() is None)

    async def _unlock(self, *, normally: bool) -> None:
        self._check_not_inherited()
        self._check_for_loss()
        if not self._loop.is_closed():
            self._work.end(normally=normally and not self._loss)
        unreported_loss = None if self._loss_reported else self._loss
        self._loss_reported = True
        cancelled_by_others = await self._take_back_cancel()
        await self._release()
        if cancelled_by_others:
            raise asyncio.CancelledError
        if unreported_loss:
            raise lost(self.resource, self.token, unreported_loss)

    async def __aenter__(self) -> Self:
        if self._outer_blocks is None and not self.held:
            # This raises if the lease has been lost.
            await self.unlock()
        if self._outer_blocks is not None or not self.held:
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        task = asyncio.current_task()
        assert task is not None
        # From now on the block's end releases the lease, and the first owner's end does not.
        self._stop_watching_owner()
        if task is not self._owner:
            # The first owner may have started other things, which this block's failure must spare.
            self._work.abandon()
            self._work = LeaseWork()
        watch_current_task()
        self._work.follow(task)
        self._owner = task
        self._outer_blocks = _ENCLOSING_BLOCKS.get()
        _ENCLOSING_BLOCKS.set((*self._outer_blocks, self))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A block in a generator may be closed from another context than the one that entered it.
        if self._outer_blocks is not None and self in _ENCLOSING_BLOCKS.get():
            _ENCLOSING_BLOCKS.set(self._outer_blocks)
        if self._inherited:
            # A forked child may leave through its parent's block. The lease stays the parent's.
            return
        if not isinstance(error, GeneratorExit):
            await self._unlock(normally=error is None)
        elif not self._loop.is_closed():
            # A generator or coroutine that is being dropped cannot await, and the garbage
            # collector may be dropping it on another thread.
            if self._state is _ProcessLeaseState.HELD:
                self._state = _ProcessLeaseState.RELEASED
            self._loop.call_soon_threadsafe(self._begin_release)

    async def _request(self) -> ProxyStatus:
        """Ask for the lock and return the proxy's answer."""
        # The proxy workflow enforces the wait. This timeout is for a server that does not answer.
        limit = None if self._wait is None else self._wait + self._tuning.server_patience_seconds
        try:
            async with asyncio.timeout(limit):
                return await in_background(self._proxy.request())
        except TimeoutError:
            raise timed_out(self._address.resource) from None

    def _note_unused(self) -> None:
        self._proxy.is_used = False

    def _accept_grant(self) -> bool:
        """Move to HELD. Return False if the lease ended while this process was not running."""
        grant = self._proxy.grant
        self.token, self.previous_outcome = grant.token, OUTCOMES.get(grant.previous)
        if grant.member:
            self.resource = grant.member
            self._lock = _LockIdentity.of(self._client, self._address.member(grant.member))
        if self._proxy.why_ended():
            return False
        if self._state is _ProcessLeaseState.REQUESTED:
            self._state = _ProcessLeaseState.HELD
        self._proxy.is_used = True
        assert self._owner is not None
        self._belong_to(self._owner)
        self._check_for_loss()
        return True

    def _belong_to(self, task: asyncio.Task[object]) -> None:
        self._owner = task
        self._work.follow(task)
        task.add_done_callback(self._on_owner_done)

    def _check_not_inherited(self) -> None:
        if self._inherited:
            raise RuntimeError(
                f"the lease on {self.resource!r} cannot be used after a fork: it belongs to the "
                f"parent, process {self._process_id}"
            )

    def _check_for_loss_soon(self) -> None:
        """Have the user's loop look for a loss, unless it is closed. Any thread may call this."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._check_for_loss)

    def _check_for_loss(self) -> None:
        """Move from HELD to LOST if the lease has ended. Otherwise look again when it would end."""
        if self._state is not _ProcessLeaseState.HELD or self._inherited:
            return
        if self._loop.is_closed():
            self._state, self._loss = _ProcessLeaseState.RELEASED, "its event loop has ended"
            return
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
        reason = self._proxy.why_ended()
        if not reason:
            left = self._proxy.valid_until - time.monotonic()
            self._expiry_timer = self._loop.call_later(left, self._check_for_loss)
            return
        self._state, self._loss = _ProcessLeaseState.LOST, reason
        if self._owner is not None:
            cancels = self._owner.cancelling()
            if self._owner.cancel(f"the lease on {self.resource!r} is lost"):
                self._cancels_before_loss = cancels
        else:
            logger.error(
                "The lease on %r is lost: %s. The task that took it has returned, so none is "
                "cancelled: use `async with lease` in the task that works under it",
                self.resource,
                reason,
            )
        start_in_background(self._proxy.acknowledge_loss(reason))

    async def _take_back_cancel(self) -> bool:
        """In the owner, undo the cancel that the loss caused. Return whether another is left."""
        before, task = self._cancels_before_loss, asyncio.current_task()
        if before is None or task is None or task is not self._owner:
            return False
        self._cancels_before_loss = None
        # If the cancel has not been raised yet, absorb it here, or it would hit the code that
        # follows the lease.
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        return task.uncancel() > before

    def _on_owner_done(self, owner: asyncio.Task[object]) -> None:
        if owner is not self._owner or self._outer_blocks is not None:
            # Another task entered the lease's block after this call had been scheduled.
            return
        heir = self._activity_task
        if self._state is not _ProcessLeaseState.HELD:
            self._work.end(normally=False)
            self._begin_release()
        elif owner.cancelled():
            self._work.end(normally=False)
            self._release_for_owner("the task that took it was cancelled")
        elif (error := owner.exception()) is not None:
            self._work.end(normally=False)
            # asyncio no longer logs an exception that has been read, so this has to.
            self._release_for_owner(f"the task that took it failed with {error!r}", error)
        elif not self._in_activity or (heir is not None and heir.get_loop() is not self._loop):
            # A sync activity runs a loop of its own, as a script does.
            self._owner = None
        elif heir is None or heir.done():
            self._release_for_owner("the activity or task that took it has ended")
        else:
            self._belong_to(heir)

    def _release_for_owner(self, reason: str, error: BaseException | None = None) -> None:
        """Release a lease that was never unlocked. Whoever still uses it is told ``reason``."""
        logger.warning("Releasing the lease on %r: %s", self.resource, reason, exc_info=error)
        self._loss = reason
        self._begin_release()

    def _stop_watching_owner(self) -> None:
        if self._owner is not None:
            self._owner.remove_done_callback(self._on_owner_done)

    def _begin_release(self) -> None:
        self._state = _ProcessLeaseState.RELEASED
        self._release_begun.set()

    async def _release(self) -> None:
        """Move to RELEASED, and wait until the proxy has closed, unless work delays that."""
        if self._loop.is_closed():
            await in_background(self._proxy.close())
            return
        self._begin_release()
        self._stop_watching_owner()
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
        await asyncio.wait(
            [self._closer, self._release_delayed], return_when=asyncio.FIRST_COMPLETED
        )

    async def _close_proxy_on_release(self) -> None:
        """Close the proxy when the lease is released, or when this task is cancelled.

        ``asyncio.run`` cancels every task and waits for it, so a script's end releases its leases.
        """
        try:
            await self._release_begun.wait()
        except asyncio.CancelledError:
            if self._state is _ProcessLeaseState.HELD:
                self._loss = "its event loop has ended"
            self._work.end(normally=self._state is not _ProcessLeaseState.LOST)
            self._kill_processes()
        self._begin_release()
        if not self._inherited:
            await self._wait_for_work()
            closing = in_background(self._proxy.close())
            while not closing.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([closing])
        del _OPEN_LEASES[self]

    async def _wait_for_work(self) -> None:
        self._work.end(normally=True)
        announce_at = time.monotonic() + _UNLOCK_WAIT_SECONDS
        while self._work.is_running:
            if time.monotonic() > announce_at and not self._release_delayed.done():
                self._release_delayed.set_result(None)
                logger.warning(
                    "The lock on %r stays taken until a task, thread or process that was started "
                    "under it has ended",
                    self.resource,
                )
            try:
                await asyncio.sleep(_WORK_POLL_SECONDS)
            except asyncio.CancelledError:
                self._kill_processes()

    def _kill_processes(self) -> None:
        """At the loop's end, kill the processes that it waits for, as asyncio would soon after."""
        if not self._inherited:
            self._work.kill_processes()

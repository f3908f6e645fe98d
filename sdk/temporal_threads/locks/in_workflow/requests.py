"""One workflow run's requests to locks, from asking to releasing."""

from __future__ import annotations

import asyncio
import math
import zlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery import DELIVERIES_PER_CALL, Delivery, call_courier, delivery_of
from temporal_threads.locks.protocol import VERSION, Address
from temporal_threads.proto.locks_pb2 import Extend, Notice, Release, Request
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import Alarm
from temporal_threads.runtime.waiting import RETRY, WaitQueue, resolve
from temporal_threads.threads.tree import LocalTree

if TYPE_CHECKING:
    from temporal_threads.locks.in_workflow.lease import WorkflowLease

_LAST_REPEAT_SECONDS = 3600.0
_RESET = "its workflow was reset"

GO_HOSTED = (
    "it is hosted by a Go worker, which cannot keep this library's promises: serve its task "
    "queue with ThreadsPlugin, and stop the Go workers that do"
)


class Claim:
    """One request. Its ID is never used again once it has been released."""

    def __init__(self, claims: Claims, address: Address, request: Request) -> None:
        self._claims = claims
        self.address = address
        self.request = request
        self.key = (address.lock_id, request.id)
        self.waiters: WaitQueue[None, Claim | Notice | str] = WaitQueue()
        """Woken with the granted Claim, with RETRY, or with a refusal as a Notice or as text."""
        self.grant: Notice | None = None
        self.on_loss: Callable[[str], None] | None = None
        """Set once a lease has been made of the grant."""
        self.lease: WorkflowLease | None = None
        self.releasing: asyncio.Future[None] | None = None
        self._was_reset = False
        self._unanswered: Request | Extend | None = None
        self._repeat_at = math.inf
        self._repeat_after = 0.0
        self._delivered: asyncio.Future[str] | None = None

    @property
    def deadline(self) -> float:
        return self.grant.deadline_ms / 1000 if self.grant and self.grant.deadline_ms else math.inf

    @property
    def due(self) -> float:
        return min(self._repeat_at, self.deadline if self.on_loss else math.inf)

    def ask(self) -> None:
        self._await_answer(self.request, self._claims.run.settings.tuning.first_repeat_seconds)
        self._deliver(self.request, again=False)

    def hold_as(self, lease: WorkflowLease, on_loss: Callable[[str], None]) -> None:
        self.lease, self.on_loss = lease, on_loss
        self._claims.leases.setdefault(lease.hold.locked_id, {})[self] = lease
        self._claims.watch(self.deadline)

    def extend(self, seconds: float) -> int:
        """Ask for more time, on top of any already asked for. Gives the deadline asked for."""
        assert self.grant is not None
        base = self._unanswered if isinstance(self._unanswered, Extend) else self.grant
        message = Extend(version=VERSION, id=self.request.id, run_id=self.request.run_id)
        message.deadline_ms = base.deadline_ms + math.ceil(seconds * 1000)
        self._await_answer(message, 5)
        self._claims.run.spawn_system_task(self._claims.send(self.address, message))
        return message.deadline_ms

    def release(self, *, unquiet: bool = False) -> asyncio.Future[None]:
        """Release or withdraw, whichever it turns out to be. Done once the lock has the word."""
        if self.releasing is None:
            self.on_loss = None
            self._await_answer(None, math.inf)
            self.waiters.wake_all(RETRY)
            self.releasing = self._claims.run.spawn_system_task(self._release(unquiet))
        return self.releasing

    async def _await_delivery(self) -> None:
        if self._delivered is not None and not self._delivered.done():
            await asyncio.wait([self._delivered])

    async def _release(self, unquiet: bool) -> None:
        # Or the release could overtake the request.
        await self._await_delivery()
        message = Release(version=VERSION, id=self.request.id, unquiet=unquiet)
        # After a reset this differs from the request's, so the old run's lease is left alone.
        message.run_id = self._claims.run.info.run_id
        hurry = bool(self.grant and self.grant.contended)
        await self._claims.send(self.address, message, hurry=hurry)
        self._claims.forget(self)

    def drop(self, answer: Notice | str) -> None:
        """End a request that the lock does not have."""
        if self.releasing is None:
            if self._delivered is not None and not self._delivered.done():
                # A run must not end while its local activity still runs.
                self.releasing = self._claims.run.spawn_system_task(self._await_delivery())
            else:
                self.releasing = self._claims.run.loop.create_future()
                self.releasing.set_result(None)
            self._claims.forget(self)
            self.waiters.wake_all(answer)

    def on_notice(self, notice: Notice) -> None:
        if self.releasing is not None:
            return
        if notice.kind == Notice.REVOKED:
            self.lose(notice.reason)
        elif notice.kind == Notice.UNQUIET:
            if self.lease is not None:
                self.lease.hold.unquiet = True
        elif self.grant is None and notice.kind == Notice.GRANTED:
            self.grant = notice
            self._await_answer(None, math.inf)
            # One step later, an interrupt that came in the same task has paused its thread.
            self._claims.run.loop.call_soon(self._hand_over)
        elif self.grant is None:
            self.drop(GO_HOSTED if notice.kind == Notice.GO_HOSTED else notice)
        elif notice.kind == Notice.EXTENDED and notice.token == self.grant.token:
            self.grant.deadline_ms = max(self.grant.deadline_ms, notice.deadline_ms)
            if (
                self._unanswered
                and getattr(self._unanswered, "deadline_ms", 0) <= notice.deadline_ms
            ):
                self._await_answer(None, math.inf)
            if self.lease is not None:
                self.lease.hold.ref.deadline_ms = self.grant.deadline_ms
            self.waiters.wake_all(notice)

    def _hand_over(self) -> None:
        """A paused waiter must not sit on a grant, and asks again later."""
        assert self.grant is not None
        if self._was_reset:
            token, member = self.grant.token, self.grant.member
            self.waiters.wake_all(
                Notice(kind=Notice.REVOKED, token=token, member=member, reason=_RESET)
            )
        elif not self.waiters.wake_one(self, pass_over_paused=True):
            self.release()

    def lose(self, reason: str) -> None:
        if self.on_loss is not None:
            on_loss, self.on_loss = self.on_loss, None
            self._await_answer(None, math.inf)
            on_loss(reason)
            self.waiters.wake_all(RETRY)
        elif self.lease is None:
            self.release()

    def on_reset(self) -> None:
        async def ask_again() -> None:
            # First the grant, if the reset has brought one along from the old run.
            await compat.loop_idle()
            self.release()

        self._was_reset = True
        if self.lease is None:
            self._claims.run.spawn_system_task(ask_again())
        else:
            self.lose(_RESET)

    def advance(self, now: float) -> None:
        if self.on_loss and now >= self.deadline:
            self.lose("its unlock_timeout passed")
        elif self._unanswered is not None and now >= self._repeat_at:
            # The lock workflow may have been terminated, and then it takes a signal to start its
            # successor.
            self._await_answer(self._unanswered, min(self._repeat_after * 2, _LAST_REPEAT_SECONDS))
            self._deliver(self._unanswered, again=True)

    def _await_answer(self, message: Request | Extend | None, seconds: float) -> None:
        self._unanswered, self._repeat_after = message, seconds
        self._repeat_at = workflow.time() + seconds
        self._claims.watch(self._repeat_at)

    def _deliver(self, message: Request | Extend, *, again: bool) -> None:
        delivery = delivery_of(self.address, message)
        delivery.again = again
        self._delivered = self._claims.deliver(delivery)
        if not again:
            self._delivered.add_done_callback(self._on_delivered)

    def _on_delivered(self, refusal: asyncio.Future[str]) -> None:
        if not refusal.cancelled() and refusal.result():
            self.drop(f"the server refused the request: {refusal.result()}")


class Claims:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._open: dict[tuple[str, str], Claim] = {}
        self.leases: dict[str, dict[Claim, WorkflowLease]] = {}
        """By ``Hold.locked_id``."""
        self._declined: set[str] = set()
        self._outbox: deque[tuple[Delivery, asyncio.Future[str]]] = deque()
        self._delivering = False
        self._due = math.inf
        self._alarm = Alarm(run, self._ring)
        self._was_reset = False
        compat.on_reset(self._on_reset)

    def leases_on(self, address: Address) -> list[WorkflowLease]:
        return [lease for lease in self.leases.get(address.lock_id, {}).values() if lease.held]

    def open(self, address: Address, terms: Request) -> Claim:
        """Ask a lock.

        The request leaves before this workflow task commits. If the task fails, its next attempt
        may draw the same ID for another request, or see the answer before it has asked. So the
        ID depends on the terms, and one whose answer was declined is passed over.
        """
        request = Request(version=VERSION, run_id=self.run.info.run_id)
        request.MergeFrom(terms)
        digest = zlib.crc32(terms.SerializeToString(deterministic=True))
        while not request.id or request.id in self._declined:
            request.id = f"{workflow.uuid4().hex[:24]}{digest:08x}"
        claim = Claim(self, address, request)
        if not self._open:
            self.run.watch_clock(self._check)
        self._open[claim.key] = claim
        claim.ask()
        return claim

    def forget(self, claim: Claim) -> None:
        del self._open[claim.key]
        if claim.lease is not None:
            lock_id = claim.lease.hold.locked_id
            del self.leases[lock_id][claim]
            if not self.leases[lock_id]:
                del self.leases[lock_id]
        if not self._open:
            self.run.unwatch_clock(self._check)

    def on_notice(self, notice: Notice) -> None:
        if claim := self._open.get((notice.lock_id, notice.id)):
            claim.on_notice(notice)
            return
        self._declined.add(notice.id)
        if notice.kind == Notice.GRANTED:
            # A request was delivered twice, or by a workflow task that then failed.
            release = Release(version=VERSION, id=notice.id, run_id=self.run.info.run_id)
            self._answer(notice.lock_id, release)

    def on_bare_grant(self, release_name: str) -> bool:
        """Handle a grant without our details; False if no request of ours can have caused it.

        It does not say which lock it is from, so every unanswered request is given up.
        """
        unanswered = [c for c in self._open.values() if c.grant is None and c.releasing is None]
        for claim in unanswered:
            self._answer(claim.key[0], release_name)
            claim.drop(GO_HOSTED)
        return bool(unanswered)

    def _answer(self, lock_id: str, release: Release | str) -> None:
        sending = signals.try_send(lock_id, protocol.signal_for(release))
        # A signal is delivered only if its run is still open when the server gets to it.
        self.run.part(LocalTree).top.scope.keep_open_until(self.run.spawn_system_task(sending))

    def watch(self, due: float) -> None:
        self._due = min(self._due, due)
        self._alarm.ring_by(self._due)

    def _ring(self) -> None:
        self._check()
        self._alarm.ring_by(self._due)

    def _on_reset(self) -> None:
        # No workflow code is running at this point.
        self._was_reset = bool(self._open)
        self.run.loop.call_soon(self._check)

    def _check(self) -> None:
        if self._was_reset:
            self._was_reset = False
            for claim in list(self._open.values()):
                claim.on_reset()
        now = workflow.time()
        if now >= self._due:
            self._due = math.inf
            for claim in list(self._open.values()):
                claim.advance(now)
            self.watch(min((claim.due for claim in self._open.values()), default=math.inf))

    async def send(
        self, address: Address, message: Release | Extend, *, hurry: bool = False
    ) -> None:
        """Signal by a command, which takes effect only if this workflow task commits."""
        lock_id, waker = address.lock_id, self.run.settings.waker
        if not await waker.send(lock_id, protocol.signal_for(message), hurry=hurry):
            # That command has committed, so starting a successor with it is no longer early.
            delivery = delivery_of(address, message)
            if refusal := await self.deliver(delivery):
                workflow.logger.warning("Lock %r takes no signal now: %s", lock_id, refusal)
                self.run.spawn_system_task(self._insist(delivery))

    async def _insist(self, delivery: Delivery) -> None:
        """A lock with no worker can run out of signals, and has room again once it rolls over."""
        pause = self.run.settings.tuning.first_repeat_seconds
        while True:
            await workflow.sleep(pause)
            if not await self.deliver(delivery):
                return
            pause = min(pause * 2, _LAST_REPEAT_SECONDS)

    def deliver(self, delivery: Delivery) -> asyncio.Future[str]:
        """Signal with start, in order. Resolves to the server's refusal, or to ""."""
        done: asyncio.Future[str] = self.run.loop.create_future()
        self._outbox.append((delivery, done))
        if not self._delivering:
            self._delivering = True
            self.run.spawn_system_task(self._empty_outbox())
        return done

    async def _empty_outbox(self) -> None:
        # One at a time: concurrent local activities can finish in another order on replay.
        while self._outbox:
            count = min(len(self._outbox), DELIVERIES_PER_CALL)
            batch = [self._outbox.popleft() for _ in range(count)]
            refusals = await call_courier([delivery for delivery, _ in batch])
            for (_, done), refusal in zip(batch, refusals, strict=True):
                resolve(done, refusal)
        self._delivering = False

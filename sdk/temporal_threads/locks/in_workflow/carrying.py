"""Leases that outlast a run's continue-as-new.

No code is under such a lease from the end of its block in one run until the same call in the next.
For that time it is *parked* here. The lock keeps its ticket throughout, and is told only which run
has it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks.in_workflow.request import (
    AnswerKind,
    LeaseCallbacks,
    LockAnswer,
    LockRequest,
)
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.address import AddressKind
from temporal_threads.proto.leases_pb2 import CarriedLeases
from temporal_threads.proto.locks_pb2 import Custody, Request
from temporal_threads.runtime.carry_over import CarryOver, Section
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.tree import AnyThread, LocalTree

T = TypeVar("T")

_SECTION = Section("leases", CarriedLeases)
_HANDED_OVER = LockAnswer(
    AnswerKind.UNUSABLE,
    "this run is carrying it over continue-as-new, which waits for this caller to end. Wait for "
    "the caller before taking the lease, or start it with go()",
)


def check_may_carry(thread: AnyThread, address: Address) -> None:
    """Raise unless code in ``thread`` is the run method's own, in either placement alike."""
    if thread is not thread.tree.top or thread.tree.start is not None:
        raise RuntimeError(
            f"{thread.info} cannot lock {address.resource!r} with carry=True: only the entrypoint "
            "may, not a thread or a handler. Take the lease in the run method, or leave carry out"
        )


class ParkedLease:
    """A lease that no code is under. If it is lost, it is released, and keeps the reason."""

    def __init__(self, run: Run, request: LockRequest, *, work_may_be_running: bool) -> None:
        self.request = request
        self.work_may_be_running = work_may_be_running
        self.loss_reason = ""
        self.callbacks = LeaseCallbacks(self._on_lost, lambda _: None, self._on_work_may_be_running)
        self._run = run

    @property
    def held(self) -> bool:
        return self.request.is_open and not self.loss_reason

    def matches(self, address: Address, terms: Request) -> bool:
        """Say whether this is the lease that a call asks for, however long that call would wait."""
        return self.request.address == address and _terms(self.request.message) == _terms(terms)

    def release(self) -> asyncio.Future[None]:
        return self.request.release(work_may_be_running=self.work_may_be_running)

    def release_before_run_ends(self) -> None:
        self._run.part(LocalTree).top.scope.keep_open_until(self.release())

    def saved(self) -> CarriedLeases.Lease:
        request = self.request
        saved = CarriedLeases.Lease(
            kind=request.address.kind,
            namespace=request.address.namespace.encode(errors="surrogatepass"),
            resource=request.address.resource.encode(errors="surrogatepass"),
            request=request.message,
            grant=request.grant,
            custody_number=request.custody_number,
            work_may_be_running=self.work_may_be_running,
            loss_reason=self.loss_reason,
        )
        # After a reset, the next run must be as unable to release the lease as this one is.
        saved.request.run_id = request.holder.run_id
        return saved

    @classmethod
    def restore(cls, run: Run, saved: CarriedLeases.Lease) -> ParkedLease:
        names = (name.decode(errors="surrogatepass") for name in (saved.namespace, saved.resource))
        address = Address(cast(AddressKind, saved.kind), *names)
        request = run.part(RequestTable).inherit(address, saved.request)
        request.resume(saved.grant, saved.custody_number)
        parked = cls(run, request, work_may_be_running=saved.work_may_be_running)
        if saved.loss_reason:
            # The previous run may have closed before its release was delivered.
            parked._on_lost(saved.loss_reason)
        else:
            request.hold(parked.callbacks)
        return parked

    def _on_lost(self, reason: str) -> None:
        self.loss_reason = reason
        self.release_before_run_ends()

    def _on_work_may_be_running(self) -> None:
        self.work_may_be_running = True


class LeaseCarrier(Participant):
    """One run's parked leases: those that it has yet to ask for, and those that it hands over."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._inherited = run.part(CarryOver).inherited(_SECTION)
        self._unclaimed: list[ParkedLease] = []
        self._outgoing: list[ParkedLease] = []
        self._waits: dict[LockRequest, tuple[AnyThread, asyncio.Task[object] | None]] = {}
        """The requests that wait with no time limit, each with its caller."""

    # The leases of the previous run.

    def load(self) -> None:
        """Take over the inherited leases, before any code runs or any lock's notice is read."""
        inherited, self._inherited = self._inherited, None
        if inherited is not None:
            self._run.mark_used()
            self._unclaimed = [ParkedLease.restore(self._run, each) for each in inherited.leases]
            self._run.spawn_system_task(self._announce_unclaimed())

    def around(self, run_method: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
        """Give the run method, made to release the leases that it has not asked for as it ends.

        That cannot wait for the end of its threads, which may be waiting for those very locks.
        """
        self.load()

        async def run_and_release() -> T:
            try:
                return await run_method()
            finally:
                while self._unclaimed and self._run.alive():
                    self._unclaimed.pop(0).release_before_run_ends()

        return run_and_release if self._unclaimed else run_method

    def claim(self, address: Address, terms: Request) -> ParkedLease | None:
        """Take out the first inherited lease that matches. Raise, once, if it has been lost."""
        parked = next((each for each in self._unclaimed if each.matches(address, terms)), None)
        if parked is None:
            return None
        self._unclaimed.remove(parked)
        request = parked.request
        self._run.check_clock()
        if parked.loss_reason:
            resource = request.grant.member or address.resource
            raise lost(resource, request.grant.token, parked.loss_reason)
        request.announce(Custody.CLAIMED)
        return parked

    async def _announce_unclaimed(self) -> None:
        """Name this run to the lock, as the server keeps the previous one only for a while."""
        await compat.loop_idle()
        for parked in self._unclaimed:
            if parked.held:
                parked.request.announce(Custody.UNCLAIMED)

    # Requests that would wait for a parked lease.

    def check_request(self, thread: AnyThread, address: Address, terms: Request) -> None:
        """Raise if the run method asks for a lock that only its unclaimed leases keep from it."""
        if terms.only_if_free or not (blocking := _held_on(self._unclaimed, address)):
            return
        problem = (
            f"this run has inherited a lease on {address.resource!r}, which was taken with "
            f"{_arguments(blocking[0].request.message)}, and has not asked for it. Make that same "
            "call, and unlock the lease if you want other terms"
        )
        if thread is thread.tree.top and _leave_no_permit(blocking, address, terms):
            raise RuntimeError(f"locking {address.resource!r} would wait for ever: {problem}")
        if thread is thread.tree.top and terms.carry:
            workflow.logger.warning("Asking for another lease, although %s", problem)

    def note_endless_wait(self, request: LockRequest, thread: AnyThread) -> None:
        """Note that the current task, in ``thread``, is about to wait with no time limit."""
        self._waits[request] = thread, asyncio.current_task()
        if self._outgoing:
            self._review_soon()

    def note_wait_ended(self, request: LockRequest) -> None:
        self._waits.pop(request, None)

    def _turn_away_hopeless_waits(self) -> None:
        for request, (thread, task) in self._waits.items():
            # The end of a run cancels its background threads and bare tasks, and awaits the rest.
            is_bare = thread is thread.tree.top and task is not thread.driver.task
            is_awaited = not is_bare and not any(each.background for each in thread.lineage())
            blocking = _held_on(self._outgoing, request.address)
            if is_awaited and _leave_no_permit(blocking, request.address, request.message):
                request.turn_away(_HANDED_OVER)

    # The leases for the next run.

    def hand_over(self, request: LockRequest, *, work_may_be_running: bool) -> asyncio.Future[None]:
        """Park a lease for the next run. The future is done once its lock knows of that."""
        parked = ParkedLease(self._run, request, work_may_be_running=work_may_be_running)
        request.report_to(parked.callbacks)
        if not self._outgoing:
            self._run.part(CarryOver).provide(_SECTION, self._saved)
            self._run.watch_clock(self._review_soon)
        self._outgoing.append(parked)
        self._review_soon()
        return request.announce(Custody.HANDED_OVER)

    def on_withdrawn(self) -> None:
        if not self._run.part(LocalTree).top.scope.closed:
            for parked in self._take_outgoing():
                parked.release_before_run_ends()

    async def run_ends(self, error: BaseException | None) -> None:
        """Release the leases that were meant for a next run, unless ``error`` starts that run.

        A bug fails only the workflow task, and must do so before anything is committed.
        """
        if not self._outgoing or not self._run.alive():
            return
        cancelled = isinstance(error, asyncio.CancelledError)
        if error is None or cancelled or workflow.is_failure_exception(error):
            for released in [parked.release() for parked in self._take_outgoing()]:
                await wait_ignoring_cancel(self._run, released)

    def _take_outgoing(self) -> list[ParkedLease]:
        outgoing, self._outgoing = self._outgoing, []
        if outgoing:
            self._run.unwatch_clock(self._review_soon)
        return outgoing

    def _review_soon(self) -> None:
        self._run.spawn_system_task(self._review())

    async def _review(self) -> None:
        """Make sure that the run still continues as new, and that nothing in it waits in vain."""
        # The run method can be inspected only while it is suspended.
        await compat.loop_idle()
        run_method = self._run.part(LocalTree).top.driver.coroutine
        if run_method and not compat.is_handling(run_method, workflow.ContinueAsNewError):
            # The user's code has caught the request, and carried on.
            self.on_withdrawn()
        self._turn_away_hopeless_waits()

    def _saved(self) -> CarriedLeases | None:
        # A lease that is neither held nor lost was unlocked after its block had ended.
        carried = [each for each in self._outgoing if each.held or each.loss_reason]
        carried.sort(key=lambda each: each.request.number)
        return CarriedLeases(leases=[each.saved() for each in carried]) if carried else None


def _held_on(leases: list[ParkedLease], address: Address) -> list[ParkedLease]:
    """Give the leases on that lock, which may be the mutex of a member that a pool has granted."""
    if not leases:
        return []
    lock_id = address.lock_id
    return [
        each
        for each in leases
        if each.held and lock_id in (each.request.address.lock_id, each.request.grant.mutex_id)
    ]


def _leave_no_permit(leases: list[ParkedLease], address: Address, terms: Request) -> bool:
    """Say whether a request can never be granted beside ``leases``. A pool can gain members."""
    return address.kind != "pool" and len(leases) >= (terms.permits or 1)


def _terms(request: Request) -> tuple[object, ...]:
    labels = dict(request.labels)
    return request.carry, request.timeout_ms, request.grace_ms, request.permits, labels


def _arguments(request: Request) -> str:
    """Write a request's terms as the arguments of its call."""
    timeout = f"{request.timeout_ms / 1000:.12g}" if request.timeout_ms else "None"
    words = [f"unlock_timeout={timeout}", f"grace={request.grace_ms / 1000:.12g}"]
    words += [f"permits={request.permits}"] if request.permits else []
    words += [f"labels={dict(sorted(request.labels.items()))}"] if request.labels else []
    return ", ".join([*words, "carry=True"])

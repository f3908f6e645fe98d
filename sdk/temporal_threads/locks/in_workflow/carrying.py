"""Leases that outlast a continue-as-new.

No code is under such a lease from the end of its block in one run until the same call in the next.
For that time it is *parked* here. The lock keeps its ticket throughout, and is told only which run
has it. A ``@thread`` function that starts again within one run keeps its leases in the same way.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from types import TracebackType

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks.in_workflow.parked import ParkedLease
from temporal_threads.locks.in_workflow.request import AnswerKind, LockAnswer, LockRequest
from temporal_threads.locks.in_workflow.waits import Release, RunWaits
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import HeldPermits, leaves_no_room
from temporal_threads.proto.leases_pb2 import CarriedLeases
from temporal_threads.proto.locks_pb2 import Custody, Request
from temporal_threads.runtime.carry_over import CarryOver, Section
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.awaits import tasks_of
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import AnyThread, LocalTree

_SECTION = Section("leases", CarriedLeases)
_HANDED_OVER = LockAnswer(
    AnswerKind.UNUSABLE,
    "its holder is carrying it over continue-as-new, which waits for this caller to end. Wait for "
    "the caller before taking the lease, or start it with go()",
)


def check_may_carry(thread: AnyThread, address: Address) -> None:
    """Raise unless ``thread`` can continue as new."""
    if not thread.can_continue_as_new:
        raise RuntimeError(
            f"{thread.info} cannot lock {address.resource!r} with carry=True, as it cannot "
            "continue as new: take the lease in the run method or a spawned @thread function, or "
            "leave carry out"
        )


class LeaseCarrier:
    """The parked leases of one run's threads.

    The interceptor enters it as a context around the whole run, because a failure or a cancel can
    take the place of continue-as-new even after the top thread has ended.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._parked: dict[AnyThread, list[ParkedLease]] = {}
        """It has only the threads that have some."""
        self._waits: dict[LockRequest, tuple[AnyThread, asyncio.Task[object] | None]] = {}
        """The requests that wait with no time limit, each with its caller."""

    # The start and the end of a run.

    def load(self) -> None:
        """Have the previous run's leases taken over before any code runs or any notice is read."""
        if (inherited := self._run.part(CarryOver).inherited(_SECTION)) is not None:
            self._run.mark_used()
            # A lease needs a timer, which cannot be set until the first workflow task has begun.
            self._run.spawn_system_task(self._take_over(inherited))

    async def _take_over(self, inherited: CarriedLeases) -> None:
        top = self._tree.top
        for saved in inherited.leases:
            self._park(top, ParkedLease.restore(top, saved))
        await compat.loop_idle()
        # The lock could find this run through the previous one, but the server will delete that.
        for parked in self._unclaimed(top):
            if parked.held:
                parked.request.announce(Custody.UNCLAIMED)

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Release the leases that were meant for a next run, if the workflow ends instead.

        A bug fails only the workflow task, and must do so before anything is committed.
        """
        if error is None or not self._parked or not self._run.alive():
            return
        if isinstance(error, asyncio.CancelledError) or workflow.is_failure_exception(error):
            for released in [each.release() for each in self._take(self._tree.top, lambda _: True)]:
                await wait_ignoring_cancel(self._run, released)

    def _saved(self) -> CarriedLeases | None:
        # A lease that is neither held nor lost was unlocked after its block had ended.
        carried = [each for each in self._outgoing(self._tree.top) if each.held or each.loss_reason]
        return CarriedLeases(leases=[each.saved() for each in carried]) if carried else None

    # Handing a lease over, and claiming it.

    def hand_over(
        self, thread: AnyThread, request: LockRequest, *, work_may_be_running: bool
    ) -> asyncio.Future[None]:
        """Park a lease as ``thread`` continues as new. The future is done once its lock knows."""
        parked = ParkedLease(thread, request, thread.scope, work_may_be_running=work_may_be_running)
        request.report_to(parked.callbacks)
        self._park(thread, parked)
        self._review_soon()
        if thread is not self._tree.top:
            return request.announce(Custody.UNCLAIMED)
        self._run.part(CarryOver).provide(_SECTION, self._saved)
        return request.announce(Custody.HANDED_OVER)

    def claim(
        self, thread: AnyThread, address: Address, parts: Sequence[Request]
    ) -> list[ParkedLease]:
        """Take out the first unclaimed lease that matches each of ``parts``, or none at all.

        Raises, once, if one has been lost. What is left of a group that is not whole is released.
        """
        found: list[ParkedLease] = []
        for terms in parts:
            matching = (each for each in self._unclaimed(thread) if each.matches(address, terms))
            found += islice(matching, 1)
        if not found:
            return []
        self._take(thread, lambda each: each in found)
        self._run.check_clock()
        gone = next((each for each in found if not each.held), None)
        if gone is None and len(found) == len(parts):
            for parked in found:
                parked.request.announce(Custody.CLAIMED)
            return found
        for parked in found:
            if parked.held:
                parked.release_before_thread_ends()
        if gone is None:
            return []
        grant, reason = gone.request.grant, "it was unlocked after its block had ended"
        raise lost(grant.member or address.resource, grant.token, gone.loss_reason or reason)

    def _park(self, thread: AnyThread, parked: ParkedLease) -> None:
        if not self._parked:
            self._run.watch_clock(self._review_soon)
        leases = self._parked.setdefault(thread, [])
        leases.append(parked)
        self._run.part(RunWaits).note_owner(parked.request, partial(_next_use_by, thread))
        # Equal calls get their leases in the order in which they first asked for them.
        leases.sort(key=lambda each: each.request.number)
        thread.scope.on_code_end = partial(self._on_code_end, thread)

    def _take(self, thread: AnyThread, chosen: Callable[[ParkedLease], bool]) -> list[ParkedLease]:
        leases = self._parked.get(thread, [])
        taken = [each for each in leases if chosen(each)]
        leases[:] = [each for each in leases if not chosen(each)]
        if taken and not leases:
            del self._parked[thread]
            if not self._parked:
                self._run.unwatch_clock(self._review_soon)
        return taken

    def _outgoing(self, thread: AnyThread) -> list[ParkedLease]:
        return [each for each in self._parked.get(thread, ()) if each.is_outgoing]

    def _unclaimed(self, thread: AnyThread) -> list[ParkedLease]:
        return [each for each in self._parked.get(thread, ()) if not each.is_outgoing]

    def _on_code_end(self, thread: AnyThread, ending: Ending) -> None:
        """Release what nobody can claim now, as the thread's children may be waiting for it."""
        continues = ending is Ending.CONTINUES_AS_NEW
        for parked in self._take(thread, lambda each: not (continues and each.is_outgoing)):
            parked.release_before_thread_ends()

    # Requests that would wait for a parked lease.

    def check_request(self, thread: AnyThread, address: Address, terms: Request) -> None:
        """Raise if ``thread`` asks for a lock that only its own unclaimed leases keep from it."""
        blocking = [each for each in self._unclaimed(thread) if each.occupies(address)]
        if terms.only_if_free or not blocking:
            return
        problem = (
            f"a lease on {address.resource!r}, taken with {blocking[0].arguments}, was carried "
            "over continue-as-new and has not been asked for. Make that same call, and unlock the "
            "lease if you want other terms"
        )
        if _leave_no_permit(blocking, address, terms):
            raise RuntimeError(f"locking {address.resource!r} would wait for ever: {problem}")
        if terms.carry:
            workflow.logger.warning("Asking for another lease, although %s", problem)

    def note_endless_wait(self, request: LockRequest, thread: AnyThread) -> None:
        """Note that the current task, in ``thread``, is about to wait with no time limit."""
        self._waits[request] = thread, asyncio.current_task()
        self._review_soon()

    def note_wait_ended(self, request: LockRequest) -> None:
        self._waits.pop(request, None)

    def _review_soon(self) -> None:
        if any(map(self._outgoing, self._parked)):
            self._run.spawn_system_task(self._review())

    async def _review(self) -> None:
        """Make sure that each hand-over still goes on, and that nothing waits for it in vain."""
        # A thread's code can be inspected only while it is suspended.
        await compat.loop_idle()
        for thread in [each for each in self._parked if self._outgoing(each)]:
            code = thread.driver.coroutine
            if thread.scope.closed or not code:
                continue
            if compat.is_handling(code, workflow.ContinueAsNewError):
                self._turn_away_hopeless_waits(thread)
            else:
                # The user's code has caught the request, or what replaced it, and has gone on.
                for parked in self._take(thread, lambda each: each.is_outgoing):
                    parked.release_before_thread_ends()

    def _turn_away_hopeless_waits(self, holder: AnyThread) -> None:
        outgoing = self._outgoing(holder)
        for request, (thread, task) in self._waits.items():
            blocking = [each for each in outgoing if each.occupies(request.address)]
            if request.message.shared:
                blocking = [each for each in blocking if not each.request.message.shared]
            is_hopeless = _leave_no_permit(blocking, request.address, request.message)
            if is_hopeless and _end_waits_for(holder, thread, task):
                request.turn_away(_HANDED_OVER)


def _next_use_by(thread: AnyThread) -> Release | None:
    """A parked lease is claimed or released only if its thread goes on."""
    return next(map(Release, tasks_of([thread])), None)


def _end_waits_for(holder: AnyThread, thread: AnyThread, task: asyncio.Task[object] | None) -> bool:
    """Say whether ``holder`` cannot continue as new before ``task``, in ``thread``, has ended.

    It cancels its background threads and its own bare tasks, and waits for the rest.
    """
    if thread is holder:
        return task is holder.driver.task
    for each in thread.lineage():
        if each is holder:
            return True
        if each.background:
            return False
    return False


def _leave_no_permit(leases: list[ParkedLease], address: Address, terms: Request) -> bool:
    """Say whether a request can never be granted beside ``leases``. A pool can gain members."""
    held = (HeldPermits(each.request.message.count, each.request.grant.resized) for each in leases)
    return address.kind != "pool" and leaves_no_room(held, terms)

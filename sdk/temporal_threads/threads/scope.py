"""A stretch of one task's code that owns the threads spawned in it.

Every thread has a scope round its whole body. ``scope()`` blocks and lock blocks nest inside it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.errors import ThreadFailedError, ThreadInfo
from temporal_threads.runtime.continuation import Continuation
from temporal_threads.runtime.driver import NO_CANCELS, TaskDriver, WaitReason, waiting_for
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve, wait_deferring_cancel, wait_ignoring_cancel
from temporal_threads.threads.failures import is_cancel
from temporal_threads.threads.operator_waits import OperatorWaits
from temporal_threads.threads.outcome import Abort, Body, Outcome, ScopeEnd, outcome_of
from temporal_threads.threads.wording import listed, named


class Ending(Enum):
    """Why a scope is ending, as its finalizers are told."""

    RETURNED = auto()
    CONTINUES_AS_NEW = auto()
    CUT_SHORT = auto()
    """It failed, was cancelled or timed out, so work in flight should be cancelled."""


Finalizer = Callable[[Ending], Awaitable[bool]]
"""Clean-up that runs once a scope's threads have ended.

It must finish whatever cancels come, and return whether any came.
"""


class Attachment:
    """Something that a feature attaches to a scope or a thread, such as a lease.

    The threads that are spawned there inherit it.
    """


class ScopeThread(Protocol):
    """What a scope needs of the thread that it is in, and of those it owns. It is a ThreadNode."""

    run: Run
    number: int
    background: bool
    critical: bool
    error: BaseException | None
    spawned_before_cancel: int

    @property
    def parent(self) -> object: ...
    @property
    def info(self) -> ThreadInfo: ...
    @property
    def paused(self) -> bool: ...
    @property
    def attachments(self) -> tuple[Attachment, ...]: ...
    def become_thread(self) -> None: ...
    def note_first_cancel(self) -> None: ...
    def cancel(self) -> None: ...
    def begin_stopping(self) -> None: ...
    def when_ended(self, callback: Callable[[], object]) -> None: ...
    def mark_waited_for(self) -> None: ...


ThreadT = TypeVar("ThreadT", bound=ScopeThread)


class _Drained(NamedTuple):
    """What happened while a scope waited for its threads and ran its finalizers."""

    cancel_came: bool
    threads_cut_short: bool
    """The cancel stopped a thread that the scope would otherwise have waited for."""


class Scope(Generic[ThreadT]):
    """Owns the threads spawned in a stretch of code, and does not end before them.

    Those threads are its *members*. A member in the *background*, started by ``go``, is cancelled
    once the others have ended. The failure of a *critical* member aborts the scope at once. Any
    other failure waits to be collected, and fails the scope at its end if nobody has done so.
    """

    def __init__(
        self, thread: ThreadT, attachments: tuple[Attachment, ...], driver: TaskDriver | None = None
    ) -> None:
        """Make the scope round the whole body of ``thread``. ``open_block`` makes the others."""
        self.thread = thread
        self.driver = driver or TaskDriver(thread.run, self)
        """The driver of the task whose code this is."""
        self.closed = False
        self.on_code_end: Callable[[Ending], None] | None = None
        """This is called before the scope waits for its members. A successor inherits it."""
        self._outer: Scope[ThreadT] | None = None
        self._attachments = attachments
        self._members: dict[ThreadT, None] = {}
        self._foreground_members = 0
        self._uncollected_failures: dict[ThreadT, None] = {}
        self._finalizers: dict[object, Finalizer] = {}
        self._aborted = False
        self._abort_error: BaseException | None = None
        self._cancelling_background = self._cancelling_all = False
        self._members_changed: asyncio.Future[None] | None = None
        self._held_up_by: ThreadInfo | None = None
        """The background thread whose wait for an operator keeps it from continuing as new."""
        self._opened = NO_CANCELS

    def open_block(self) -> Scope[ThreadT]:
        """Make a scope inside this one, for code of the current task."""
        block = Scope(self.thread, self._attachments, TaskDriver.current(self.thread.run))
        block._outer, block._opened = self, block.driver.mark()
        if block.driver is not self.driver:
            self.add_finalizer(block, block._end_from_outside)
        return block

    def nearest_open(self) -> Scope[ThreadT]:
        """Give the scope for new work. A bare task may outlive the block that it was made in."""
        scope = self
        while scope.closed and scope._outer is not None:
            scope = scope._outer
        return scope

    def successor(self) -> Scope[ThreadT]:
        """Make a new scope once this one has closed, for a failure handler or a restart."""
        successor = Scope(self.thread, self._attachments, self.driver)
        successor.on_code_end = self.on_code_end
        return successor

    @property
    def winding_down(self) -> bool:
        """Whether it has been aborted, has begun to cancel its members, or has closed."""
        return self._cancelling_background or self._aborted or self.closed

    @property
    def has_members_or_finalizers(self) -> bool:
        return bool(self._members or self._finalizers)

    # A scope is the runtime's Place.

    @property
    def paused(self) -> bool:
        return self.thread.paused

    def become_thread(self) -> None:
        self.thread.become_thread()

    def note_first_cancel(self) -> None:
        self.thread.note_first_cancel()

    # What features keep on a scope.

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """All that code here runs under, and that a thread spawned here inherits."""
        return self._attachments + self.thread.attachments

    @property
    def block_attachments(self) -> tuple[Attachment, ...]:
        """Those that were inherited, or attached to a block. The thread's own are left out."""
        return self._attachments

    def attach(self, attachment: Attachment) -> None:
        self._attachments += (attachment,)

    def add_finalizer(self, key: object, finalizer: Finalizer) -> None:
        """Run ``finalizer`` when the scope ends, before those that were added earlier."""
        self._finalizers[key] = finalizer

    def add_last_finalizer(self, key: object, finalizer: Finalizer) -> None:
        """Run ``finalizer`` when the scope ends, after all the others."""
        self._finalizers = {key: finalizer, **self._finalizers}

    def remove_finalizer(self, key: object) -> None:
        self._finalizers.pop(key, None)

    def keep_open_until(self, future: asyncio.Future[None]) -> None:
        """Have the scope's end wait for ``future``, whatever cancels come."""
        self.add_finalizer(future, lambda _: wait_ignoring_cancel(self.thread.run, future))
        future.add_done_callback(self.remove_finalizer)

    # Its members.

    def add_member(self, member: ThreadT) -> None:
        self._members[member] = None
        self._foreground_members += not member.background
        if self._cancelling_all or (self._cancelling_background and member.background):
            member.cancel()

    def remove_member(self, member: ThreadT, *, failed: bool) -> None:
        """Note that ``member`` has ended."""
        del self._members[member]
        self._foreground_members -= not member.background
        if failed:
            self._uncollected_failures[member] = None
            if member.critical and not self._cancelling_background:
                self.abort()
        last_in_foreground = not member.background and not self._foreground_members
        if self._members_changed is not None and (last_in_foreground or not self._members):
            resolve(self._members_changed)

    def collect_failure(self, member: ThreadT) -> None:
        """Note that somebody has dealt with the failure of ``member``."""
        self._uncollected_failures.pop(member, None)

    # Its end.

    def abort(self, error: BaseException | None = None, *, urgent: bool = False) -> None:
        """Cancel the scope's code, and end it with ``error``, or else its members' failures."""
        if self.closed:
            return
        self._aborted = True
        self._abort_error = self._abort_error or error
        self.driver.cancel(self, urgent=urgent)
        if self._outer is None:
            self.thread.begin_stopping()

    def time_out(self) -> None:
        """Cancel the scope's code, and end it with ``TimeoutError``."""
        if not self.closed:
            self.driver.cancel(self)

    def abandon(self) -> None:
        """Close the scope without waiting for anything. It takes no more threads."""
        self.closed = True

    async def close(self, error: BaseException | None) -> BaseException | None:
        """End the scope, whose code has raised ``error``, or has returned if that is None.

        There are three steps: wait for the members and run the finalizers, gather the facts, and
        act on what ``outcome_of`` makes of them. Gives the exception to raise, if any.
        """
        driver = self.driver
        if self.on_code_end is not None:
            self.on_code_end(_ending_of(error))
        if error is None and self._has_nothing_to_settle():
            driver.withdraw_cancel(self)
            self.closed = True
            return None
        closing, cancelled_own_code = driver.mark(), driver.has_raised(self)
        ending = _ending_of(error)
        returned = ending is not Ending.CUT_SHORT
        if returned and driver.raised_since(self._opened):
            self._pass_on_caught_cancel()
        with waiting_for(self.thread.run, self._wait_reason):
            drained = await self._drain(Ending.CUT_SHORT if cancelled_own_code else ending)

        cancel_to_keep = drained.cancel_came
        if returned and drained.threads_cut_short:
            # The code's result cannot stand, as threads that it counted on did not finish.
            error, returned, cancel_to_keep = self._cancel_that_met_threads(), False, False
        own_cancel = driver.withdraw_cancel(self)
        outer_cancel = driver.cancelled_since(self._opened)
        if returned:
            # A timeout that came only during the clean-up took nothing from the code.
            body, own_cancel = Body.RETURNED, cancelled_own_code
        elif error is not None and is_cancel(error, requested=own_cancel or outer_cancel):
            body = Body.CANCELLED
        else:
            body = Body.FAILED
        failures = bool(self._uncollected_failures)
        outcome = outcome_of(ScopeEnd(body, self._abort(), own_cancel, outer_cancel, failures))

        # A cancel from outside that does not leave the scope is raised at the next await.
        if outcome is Outcome.THREAD_FAILURES_THEN_CANCEL:
            if self._outer is not None:
                driver.postpone_cancel(self._opened)
        elif outcome is not Outcome.CANCELLED and cancel_to_keep and outer_cancel:
            driver.postpone_cancel(closing)
        leaving = self._exception_for(outcome, error)
        replaced = ending is Ending.CONTINUES_AS_NEW and _ending_of(leaving) is not ending
        # A spawned thread's request was for itself, and the run's own may still stand.
        if replaced and self.thread.parent is None:
            self.thread.run.part(Continuation).withdraw()
        return leaving

    async def close_block(self, error: BaseException | None) -> None:
        """Call ``close`` for an ``__aexit__``, and raise what has to replace ``error``."""
        assert self._outer is not None
        replacement = await self.close(error)
        self._outer.remove_finalizer(self)
        if replacement is not None and replacement is not error:
            raise replacement

    async def close_block_after_bug(self, error: BaseException) -> None:
        """End a block that an exception other than a Temporal failure is leaving.

        If nobody catches that bug, it must fail the very workflow task that raised it. Were a
        clean-up committed first, no corrected code could replay the history. So the clean-up
        gets as far as it can within this task, and the enclosing scope waits for the rest.
        """
        run = self.thread.run
        assert self._outer is not None
        outer = self._outer.nearest_open()
        clean_up = run.spawn_system_task(self._drain(Ending.CUT_SHORT))
        outer.add_finalizer(self, lambda _: wait_ignoring_cancel(run, clean_up))
        clean_up.add_done_callback(lambda _: outer.remove_finalizer(self))
        # A generator that is being dropped cannot wait at all.
        if not isinstance(error, GeneratorExit):
            await wait_deferring_cancel(run, run.spawn_system_task(compat.loop_idle()))
        self.closed = True
        self.driver.withdraw_cancel(self)
        self._log_uncollected_failures()

    def _cancel_that_met_threads(self) -> asyncio.CancelledError:
        """Only round a block is there code that could catch the cancel, and compensate."""
        if self._outer is None:
            return asyncio.CancelledError()
        return self.driver.cancel_error_after_work(None, NO_CANCELS)

    def _has_nothing_to_settle(self) -> bool:
        left = self._members or self._finalizers or self._uncollected_failures
        return not (left or self._aborted or self.driver.has_raised(self))

    def _pass_on_caught_cancel(self) -> None:
        """The code caught a cancel and went on. Cancel the threads that it had at that time."""
        for member in list(self._members):
            if member.number <= self.thread.spawned_before_cancel:
                member.cancel()

    async def _drain(self, ending: Ending) -> _Drained:
        """Wait for the members, and then run the finalizers, the latest first."""
        run = self.thread.run
        cancel_came = threads_cut_short = False
        while self._members or self._finalizers:
            if cancel_came or self._aborted:
                ending = Ending.CUT_SHORT
            if not self._members:
                _, finalize = self._finalizers.popitem()
                cancel_came |= await finalize(ending)
                continue
            self._members_changed = self._wind_down(ending)
            try:
                await self._members_changed
            except asyncio.CancelledError:
                if not run.alive():
                    raise
                cancel_came = True
                threads_cut_short |= self._foreground_members > 0
        self.closed = True
        return _Drained(cancel_came, threads_cut_short)

    def _wind_down(self, ending: Ending) -> asyncio.Future[None]:
        """Cancel the members if it is time to. Gives the future that says when to look again."""
        loop = self.thread.run.loop
        held_up_by, self._held_up_by = self._held_up_by, None
        if ending is not Ending.CUT_SHORT and self._foreground_members:
            return loop.create_future()
        may_wait = ending is Ending.CONTINUES_AS_NEW and not self._cancelling_background
        if may_wait and (look_again := self._wait_for_operator(held_up_by)):
            return look_again
        self._cancelling_background = True
        self._cancelling_all = ending is Ending.CUT_SHORT
        for member in list(self._members):
            member.cancel()
        return loop.create_future()

    def _wait_for_operator(self, before: ThreadInfo | None) -> asyncio.Future[None] | None:
        """Put continue-as-new off while a background thread is paused or awaits rescue.

        The next run would start that thread again, behind the operator's back. ``before`` is the
        thread that held it up at the last look.
        """
        run = self.thread.run
        waits = run.part(OperatorWaits)
        self._held_up_by = waiting = waits.first_under(self._members)
        if waiting is not None:
            if waiting != before:
                workflow.logger.warning("Continue-as-new waits for an operator, for %s", waiting)
            return waits.next_change()
        if before is None:
            return None
        # The thread first gets what it has been kept from, such as the result of a skip.
        idle: asyncio.Future[None] = run.loop.create_future()
        run.spawn_system_task(compat.loop_idle()).add_done_callback(lambda _: resolve(idle))
        return idle

    async def _end_from_outside(self, ending: Ending) -> bool:
        """End a block of a bare task. This is a finalizer of the enclosing scope.

        Nobody waits for a bare task, but the threads and leases of its block must not outlive the
        enclosing scope. So wait for those threads, then cancel the task out of the block.
        """
        run, cancel_came = self.thread.run, False
        while self._foreground_members and ending is not Ending.CUT_SHORT and not cancel_came:
            ended = run.loop.create_future()
            member = next(member for member in self._members if not member.background)
            member.when_ended(partial(resolve, ended))
            cancel_came = await wait_ignoring_cancel(run, ended, partial(resolve, ended))
        if not self.closed:
            closed = run.loop.create_future()

            async def report_closed(_: Ending) -> bool:
                resolve(closed)
                return False

            self.add_last_finalizer(closed, report_closed)
            self.driver.task.add_done_callback(lambda _: resolve(closed))
            self.driver.cancel(closed)
            cancel_came |= await wait_ignoring_cancel(run, closed)
        return cancel_came

    def _abort(self) -> Abort:
        if self._abort_error is not None:
            return Abort.WITH_ERROR
        return Abort.THREAD_FAILED if self._aborted else Abort.NONE

    def _exception_for(self, outcome: Outcome, error: BaseException | None) -> BaseException | None:
        if outcome in (Outcome.THREAD_FAILURES, Outcome.THREAD_FAILURES_THEN_CANCEL):
            return collect_failures(list(self._uncollected_failures))
        self._log_uncollected_failures()
        if outcome is Outcome.ABORT_ERROR:
            return self._abort_error
        if outcome is Outcome.TIMEOUT:
            return TimeoutError("the scope did not end within its timeout")
        if outcome is Outcome.CANCELLED and error and not is_cancel(error, requested=False):
            # The error only reports cancelled work, such as an activity.
            return asyncio.CancelledError()
        return error

    def _log_uncollected_failures(self) -> None:
        for member in self._uncollected_failures:
            workflow.logger.warning(
                "%s failed, but its parent ended for another reason",
                member.info,
                exc_info=member.error,
            )

    def _wait_reason(self) -> WaitReason:
        if not self._members:
            return WaitReason("clean_up", "the end of its clean-up")
        if self._held_up_by is not None:
            what = f"{named(self._held_up_by)}, which needs an operator, to continue as new"
            return WaitReason("children", what)
        # Background threads are waited for only after the others, once they have been cancelled.
        awaited = [m for m in self._members if not m.background] or list(self._members)
        names = listed((named(member.info) for member in awaited), len(awaited))
        return WaitReason("children", f"its children: {names}")


def _ending_of(error: BaseException | None) -> Ending:
    if error is None:
        return Ending.RETURNED
    continues = isinstance(error, workflow.ContinueAsNewError)
    return Ending.CONTINUES_AS_NEW if continues else Ending.CUT_SHORT


def collect_failures(threads: Sequence[ScopeThread]) -> ThreadFailedError:
    """Make the error for whoever waited for ``threads``, whose failures now count as collected."""
    for thread in threads:
        thread.mark_waited_for()
    return ThreadFailedError([t.info for t in threads], [t.error for t in threads if t.error])

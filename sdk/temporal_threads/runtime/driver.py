"""Cancelling and pausing one asyncio task.

``Task.cancel`` is not enough in a workflow: temporalio may absorb the cancel, or turn it into an
``ActivityError``. A ``TaskDriver`` remembers each request until the task's code has seen it as
``CancelledError``. To do so it stands between the task and its coroutine, which also lets it hold
the coroutine still during a pause.

A *bare task* is one that the user made with asyncio. Nothing stands between it and its coroutine,
so its driver can only call ``Task.cancel``.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from temporalio import workflow
from temporalio.exceptions import ActivityError, is_cancelled_exception

from temporal_threads import compat
from temporal_threads.runtime.cancel_errors import as_cancel_and_exception, is_error_of_work
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.pauses import Pauses
from temporal_threads.runtime.place import Place

T = TypeVar("T")


class DrivenRun(Protocol):
    """What a driver needs of its workflow run. ``Run`` implements and explains it."""

    loop: asyncio.AbstractEventLoop
    drivers: Drivers
    pauses: Pauses
    used: bool
    evicted: bool

    @property
    def checks_each_resume(self) -> bool: ...
    def check_clock(self) -> None: ...
    def alive(self) -> bool: ...


class CancelMark(NamedTuple):
    """How many cancels a task had been given at some moment, to compare a later moment with."""

    raised: int
    """Those requested through the driver."""
    foreign: int
    """Those that came straight from ``Task.cancel``, as ``asyncio.timeout``'s do."""


NO_CANCELS = CancelMark(0, 0)
"""The mark of a task that has yet to start."""


class WaitReason(NamedTuple):
    """What a suspended thread is waiting for, as ``temporal-threads tree`` shows it."""

    kind: str
    """One of the kinds that docs/guides/observing.md lists."""
    what: str
    """The words that follow "waits for"."""


class TaskDriver:
    """Delivers cancels to one task, and keeps it from running while its place is paused.

    Each request to cancel has a *source*, which is any object, such as the thread or the scope
    that asks. The request is first *pending*, and then *raised* once the code has been given its
    ``CancelledError``. A source cancels a task at most once, unless it withdraws its request.
    """

    def __init__(self, run: DrivenRun, place: Place | None) -> None:
        """``place`` is None for a bare task."""
        self._run = run
        self._place = place
        self._task: asyncio.Task[Any] | None = None
        self._pausable = True
        self._takes_rests = False
        self._pending: tuple[object, ...] = ()
        self._raised: tuple[object, ...] = ()
        # Each of these sources adds one to Task.cancelling(), which asyncio.timeout relies on.
        self._counted: tuple[object, ...] = ()
        self._awaited: asyncio.Future[Any] | None = None
        self._forwarded = False
        self._urgent = False
        self._raised_before_resume = 0
        self._on_workflow_cancel: Callable[[], None] | None = None
        self._catchable_source: object = None
        self.coroutine: Coroutine[Any, Any, object] | None = None
        """The coroutine that is being driven, for those who read its stack."""
        self.wait_reason: Callable[[], WaitReason] | None = None
        """What ``record_wait`` was given, while that wait lasts."""

    @staticmethod
    def current(run: DrivenRun) -> TaskDriver:
        """Give the driver of the current task. A bare task gets one when it first needs it."""
        drivers = run.drivers
        if drivers.running is not None:
            return drivers.running
        task = asyncio.current_task()
        assert task is not None
        if task not in drivers.of_bare_tasks:
            driver = drivers.of_bare_tasks[task] = TaskDriver(run, None)
            driver._task = task
            task.add_done_callback(drivers.of_bare_tasks.pop)
        return drivers.of_bare_tasks[task]

    @property
    def task(self) -> asyncio.Task[Any]:
        """The task, which a thread's driver has only during ``drive``."""
        assert self._task is not None
        return self._task

    def record_wait(self, reason: Callable[[], WaitReason]) -> bool:
        """Record why the task is about to wait, unless that is part of a wait which has a reason.

        If this returns True, call ``clear_wait`` afterwards. Only a query calls ``reason``, so
        making the words costs a wait nothing, and it must change nothing.
        """
        if self.wait_reason is not None:
            return False
        self.wait_reason = reason
        return True

    def clear_wait(self) -> None:
        self.wait_reason = None

    def set_pausable(self, pausable: bool) -> None:
        """Say whether a pause of the task's place holds the task still."""
        self._pausable = pausable

    def take_part_in_rests(self) -> None:
        """Have the task wait whenever the run has done enough for one workflow task.

        The run method and handlers do not, so that signals keep their order with them.
        """
        self._takes_rests = True

    def adopt_workflow_cancel(self, callback: Callable[[], None], *, catchable: bool) -> None:
        """Treat temporalio's cancel of this task, the workflow's main one, as a request.

        ``callback`` is called when that cancel comes, if the run has used the library by then.
        If it is ``catchable``, see ``cancel_error_after_work``.
        """
        self._on_workflow_cancel = callback
        self._catchable_source = callback if catchable else None

    def cancel_error_after_work(
        self, error: BaseException | None, since: CancelMark
    ) -> asyncio.CancelledError:
        """Give the exception for the cancels raised ``since``, which met an activity or a child.

        The workflow's own cancel is also an ``Exception``, as it is in plain temporalio, unless
        another cancel came with it. ``error`` is what the work ended with.
        """
        only_the_workflows = self._raised[since.raised :] == (self._catchable_source,)
        if only_the_workflows and not self._foreign_cancels() and ReplayGate.CANCELLATION.is_open():
            return as_cancel_and_exception(error)
        return asyncio.CancelledError()

    def cancel(self, source: object, *, urgent: bool = False) -> None:
        """Have ``CancelledError`` raised at the task's current or next await.

        If what the task awaits has its result already, the code gets that result first, unless
        the cancel is ``urgent``.
        """
        self._urgent |= urgent
        if source in self._pending or source in self._raised:
            return
        self._pending += (source,)
        if self._place is None:
            if asyncio.current_task() is self._task:
                # Task.cancel could not be taken back if the source withdrew before the next await.
                self._run.loop.call_soon(self._cancel_bare_task)
            else:
                self._cancel_bare_task()
        elif self._awaited is not None and not self._awaited.done():
            self._forward_pending()

    def withdraw_cancel(self, source: object) -> bool:
        """Forget a request, and say whether it had been raised."""
        was_raised = source in self._raised
        # A block in an async generator can outlive the task that entered it.
        if source in self._counted and self._task is not None:
            self._task.uncancel()
        if was_raised or source in self._pending:
            self._pending, self._raised, self._counted = (
                tuple(other for other in sources if other is not source)
                for sources in (self._pending, self._raised, self._counted)
            )
        self._urgent &= bool(self._pending)
        return was_raised

    @property
    def has_pending_cancel(self) -> bool:
        return bool(self._pending)

    def take_pending_cancels(self) -> asyncio.CancelledError:
        """Count every pending request as raised, and give the exception to raise for them."""
        if self._place is not None and not self._raised:
            self._place.note_first_cancel()
        self._raised += self._pending
        self._pending = ()
        self._urgent = False
        return asyncio.CancelledError()

    def has_raised(self, source: object) -> bool:
        """Whether the code has been given the cancel that ``source`` asked for."""
        return source in self._raised

    def mark(self) -> CancelMark:
        return CancelMark(len(self._raised), self._foreign_cancels())

    def raised_since(self, mark: CancelMark) -> bool:
        """Whether the code has been given a requested cancel since ``mark``."""
        return len(self._raised) > mark.raised

    def cancelled_since(self, mark: CancelMark) -> bool:
        """Whether any cancel has come since ``mark``, by request or from ``Task.cancel``."""
        return self.raised_since(mark) or self._foreign_cancels() > mark.foreign

    def postpone_cancel(self, since: CancelMark | None = None) -> None:
        """Have a cancel that the library has caught be raised again at the task's next await.

        ``since`` is a mark from before the cancel came. It may be left out if the task has not
        awaited anything after that cancel.
        """
        kept = self._raised_before_resume if since is None else since.raised
        if self._place is not None and len(self._raised) > kept:
            self._pending = self._raised[kept:] + self._pending
            self._raised = self._raised[:kept]
        elif self._task is not None:
            self._run.loop.call_soon(_cancel_again, self._task, self._task.cancelling())

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Await ``coroutine`` in the current task, adding no trip round the event loop."""
        run, drivers = self._run, self._run.drivers
        self._task, self.coroutine = asyncio.current_task(), coroutine
        error: BaseException | None = None
        try:
            while True:
                if error or self._pending or self._on_workflow_cancel or run.checks_each_resume:
                    error = yield from self._before_resume(error)
                self._awaited = None
                drivers.running = self
                try:
                    awaited = coroutine.send(None) if error is None else coroutine.throw(error)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                finally:
                    drivers.running = None
                if error is not None and run.used and compat.swallowed_by_wait_for(error):
                    self.postpone_cancel()
                self._awaited = awaited
                if self._pending:
                    self._forward_pending()
                elif run.evicted and run.used:
                    # Nothing would ever end a wait that began during eviction.
                    self.task.cancel()
                try:
                    yield awaited
                    error = None
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    error = thrown
        except GeneratorExit:
            coroutine.close()
            raise
        finally:
            # The task and its context would otherwise last for as long as anyone holds the thread.
            self._task = self.coroutine = None

    def _before_resume(
        self, error: BaseException | None
    ) -> Generator[Any, None, BaseException | None]:
        """Check deadlines and wait out any pause. Give what to throw into the coroutine, if any.

        ``error`` is what the task has just been woken with.
        """
        run = self._run
        if error is not None and not run.alive():
            return error
        self._forwarded |= self._took_workflow_cancel()
        cancelled_while_paused = False
        run.check_clock()
        while self._pausable and (
            run.pauses.holds(self._place) or (run.pauses.resting and self._takes_rests)
        ):
            try:
                yield from run.pauses.next_change()
            except asyncio.CancelledError as eviction:
                if not run.alive():
                    return eviction
                cancelled_while_paused |= not self._took_workflow_cancel()
            run.check_clock()
        self._raised_before_resume = len(self._raised)
        if cancelled_while_paused:
            self.postpone_cancel()
        answered = self._forwarded and error is not None and _answers_cancel(error)
        answered |= self._forwarded and error is None and self._work_outlasted_workflow_cancel()
        self._forwarded = False
        if answered or (self._urgent and self._pending and self._awaited is not None):
            mark, cancel = self.mark(), self.take_pending_cancels()
            met_work = is_error_of_work(error) or self._run.drivers.is_work(self._awaited)
            return self.cancel_error_after_work(error, mark) if met_work else cancel
        return error

    def _work_outlasted_workflow_cancel(self) -> bool:
        """Whether the awaited work has a result only because a lease made the cancel wait for it.

        Without the lease, the code would have been given the cancel, and a saga would compensate.
        """
        return (
            self._catchable_source in self._pending
            and self._awaited in self._run.drivers.work_made_to_wait
            and ReplayGate.CANCELLATION.is_open()
        )

    def _took_workflow_cancel(self) -> bool:
        """If temporalio has just cancelled the main task, make that a pending request."""
        callback = self._on_workflow_cancel
        if callback is None or workflow.cancellation_reason() is None:
            return False
        if self._run.used and self._foreign_cancels() <= 0:
            return False
        self._on_workflow_cancel = None
        if not self._run.used:
            return False
        self._pending += (callback,)
        self._counted += (callback,)
        callback()
        return True

    def _foreign_cancels(self) -> int:
        return self._task.cancelling() - len(self._counted) if self._task else 0

    def _cancel_bare_task(self) -> None:
        self._forward_pending()
        self.take_pending_cancels()

    def _forward_pending(self) -> None:
        """Cancel what the task awaits, while adding only one to its count for each source."""
        self._forwarded = True
        for source in self._pending:
            if source in self._counted:
                self.task.uncancel()
            else:
                self._counted += (source,)
            self.task.cancel()


class Drivers:
    """The drivers of one run."""

    def __init__(self) -> None:
        self.running: TaskDriver | None = None
        """The driver of the thread whose code is running now, or None in any other code."""
        self.of_bare_tasks: dict[asyncio.Task[Any], TaskDriver] = {}
        self.queued_work: WeakSet[asyncio.Future[Any]] = WeakSet()
        """The handles of activities that had to wait their turn, which are plain tasks."""
        self.work_made_to_wait: WeakSet[asyncio.Future[Any]] = WeakSet()
        """The activities whose cancel waits for their end, though the user did not ask for that."""

    def is_work(self, future: asyncio.Future[Any] | None) -> bool:
        """Whether ``future`` is the handle of an activity or of a child workflow."""
        handles = workflow.ActivityHandle, workflow.ChildWorkflowHandle
        return isinstance(future, handles) or future in self.queued_work


def checkpoint(run: DrivenRun) -> None:
    """Raise a pending cancel. A call that need not wait uses this to be a place to stop anyway."""
    driver = run.drivers.running
    if driver is not None and driver._pending:
        raise driver.take_pending_cancels()


@contextmanager
def waiting_for(run: DrivenRun, reason: Callable[[], WaitReason]) -> Iterator[None]:
    """Record why the current thread waits during this block. See ``TaskDriver.record_wait``."""
    driver = run.drivers.running
    recorded = driver is not None and driver.record_wait(reason)
    try:
        yield
    finally:
        if driver is not None and recorded:
            driver.clear_wait()


class WaitForWork:
    """A block that waits for threads or a fan-out, which a cancel meets as it does an activity.

    See ``TaskDriver.cancel_error_after_work``.
    """

    __slots__ = ("_run",)

    def __init__(self, run: DrivenRun) -> None:
        self._run = run

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        driver = self._run.drivers.running
        if kind is asyncio.CancelledError and driver is not None and self._run.alive():
            cancel = driver.cancel_error_after_work(None, NO_CANCELS)
            if isinstance(cancel, Exception):
                raise cancel from None


def _cancel_again(task: asyncio.Task[Any], count: int) -> None:
    # A lower count means that the block which sent the cancel has ended and taken it back.
    if 0 < count <= task.cancelling():
        task.uncancel()
        task.cancel()


def _answers_cancel(error: BaseException) -> bool:
    # An activity that was asked to stop may also time out or fail on its way.
    return isinstance(error, ActivityError) or is_cancelled_exception(error)

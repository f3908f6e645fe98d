"""Cancelling and pausing one asyncio task.

temporalio may absorb a task's cancel or turn it into ``ActivityError``. A strand remembers
each request until the code has seen it as ``CancelledError``. It does so by standing between the
task and its coroutine, which also lets it hold the coroutine still. A bare task has nothing in
between, so its strand can only call ``Task.cancel``.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError, is_cancelled_exception

from temporal_threads import compat
from temporal_threads.runtime.run import Place, Run

T = TypeVar("T")


class TaskDriver:
    """A request to cancel is named by its source, and is first ``owed``, then ``raised``."""

    __slots__ = (
        "_awaited",
        "_counted",
        "_forwarded",
        "_last_mark",
        "_urgent",
        "in_handler",
        "on_workflow_cancel",
        "owed",
        "pausable",
        "place",
        "raised",
        "run",
        "task",
    )

    task: asyncio.Task[Any]

    def __init__(self, run: Run, place: Place | None) -> None:
        self.run = run
        self.place = place
        """None for a bare task."""
        self.in_handler = False
        """It runs a signal or update handler, whose place may not be a thread yet."""
        self.pausable = True
        self.owed: tuple[object, ...] = ()
        self.raised: tuple[object, ...] = ()
        self.on_workflow_cancel: Callable[[], None] | None = None
        """Set on the workflow's main task, the one that temporalio cancels."""
        # The sources that each add one to Task.cancelling(), which asyncio.timeout relies on.
        self._counted: tuple[object, ...] = ()
        self._awaited: asyncio.Future[Any] | None = None
        self._forwarded = False
        self._urgent = False
        self._last_mark = 0

    @staticmethod
    def current(run: Run) -> TaskDriver:
        if run.running is not None:
            return run.running
        task = asyncio.current_task()
        assert task is not None
        if task not in run.strands:
            run.strands[task] = TaskDriver(run, None)
            run.strands[task].task = task
            task.add_done_callback(run.strands.pop)
        return run.strands[task]

    def cancel(self, source: object, *, urgent: bool = False) -> None:
        """Ask once for ``CancelledError``. An urgent one overtakes a result that is ready."""
        self._urgent |= urgent
        if source in self.owed or source in self.raised:
            return
        self.owed += (source,)
        if self.place is None:
            if asyncio.current_task() is self.task:
                # Task.cancel could not be taken back if the source's block ended first.
                self.run.loop.call_soon(self._cancel_bare)
            else:
                self._cancel_bare()
        elif self._awaited is not None and not self._awaited.done():
            self._forward()

    def withdraw(self, source: object) -> bool:
        """Forget a request; says whether it had been raised. Only the task itself may call it."""
        was_raised = source in self.raised
        if source in self._counted:
            self.task.uncancel()
        self.owed, self.raised, self._counted = (
            tuple(other for other in sources if other is not source)
            for sources in (self.owed, self.raised, self._counted)
        )
        self._urgent &= bool(self.owed)
        return was_raised

    def deliver(self) -> asyncio.CancelledError:
        """Settle what is owed, giving the exception to raise."""
        if self.place is not None and not self.raised:
            self.place.cancel_landed()
        self.raised += self.owed
        self.owed = ()
        self._urgent = False
        return asyncio.CancelledError()

    def foreign_cancels(self) -> int:
        """How many cancels came straight from ``Task.cancel``, as ``asyncio.timeout``'s do."""
        return self.task.cancelling() - len(self._counted)

    def postpone(self, mark: int | None = None) -> None:
        """Have a caught cancel land again at the next await.

        ``mark`` is ``len(raised)`` from before it came; the default suits the latest one.
        """
        mark = self._last_mark if mark is None else mark
        if self.place is not None and len(self.raised) > mark:
            self.owed = self.raised[mark:] + self.owed
            self.raised = self.raised[:mark]
        else:
            self.run.loop.call_soon(_cancel_again, self.task, self.task.cancelling())

    def _cancel_bare(self) -> None:
        self._forward()
        self.deliver()

    def _forward(self) -> None:
        self._forwarded = True
        for source in self.owed:
            if source in self._counted:
                self.task.uncancel()
            else:
                self._counted += (source,)
            self.task.cancel()

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Run ``coroutine`` in ``task``, the current one, adding no trips round the event loop."""
        run = self.run
        send = coroutine.send
        error: BaseException | None = None
        try:
            while True:
                if error or self.owed or run.watchers or run.pauses or self.on_workflow_cancel:
                    error = yield from self._before_resume(error)
                self._awaited = None
                run.running = self
                try:
                    awaited = send(None) if error is None else coroutine.throw(error)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                finally:
                    run.running = None
                if error is not None and run.used and compat.swallowed_by_wait_for(error):
                    self.postpone()
                self._awaited = awaited
                if self.owed:
                    self._forward()
                elif run.dead and run.used:
                    # Nothing would ever wake a wait that began during eviction.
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

    def _before_resume(
        self, error: BaseException | None
    ) -> Generator[Any, None, BaseException | None]:
        run = self.run
        if error is not None and not run.alive():
            return error
        self._forwarded |= self._adopt_workflow_cancel()
        cancelled_while_paused = False
        while True:
            if run.watchers:
                run.tick()
            if not (run.pauses and self.pausable and self.place is not None and self.place.paused):
                break
            try:
                yield from run.gate()
            except asyncio.CancelledError as cancel:
                if not run.alive():
                    return cancel
                cancelled_while_paused |= not self._adopt_workflow_cancel()
        self._last_mark = len(self.raised)
        if cancelled_while_paused:
            self.postpone()
        answered = self._forwarded and error is not None and _answers_cancel(error)
        self._forwarded = False
        if not answered and not (self._urgent and self.owed and self._awaited is not None):
            return error
        return self.deliver()

    def _adopt_workflow_cancel(self) -> bool:
        """Take over the cancel that temporalio has sent straight to the main task, if it has."""
        notify = self.on_workflow_cancel
        if notify is None or workflow.cancellation_reason() is None:
            return False
        if self.run.used and self.foreign_cancels() <= 0:
            return False
        self.on_workflow_cancel = None
        if not self.run.used:
            return False
        self.owed += (notify,)
        self._counted += (notify,)
        notify()
        return True


def _cancel_again(task: asyncio.Task[Any], count: int) -> None:
    # A lower count means that the block which sent the cancel has ended and taken it back.
    if 0 < count <= task.cancelling():
        task.uncancel()
        task.cancel()


def _answers_cancel(error: BaseException) -> bool:
    # An activity that was asked to stop may also time out or fail on its way.
    return isinstance(error, ActivityError) or is_cancelled_exception(error)


def checkpoint(run: Run) -> None:
    """Raise a cancel that is owed, so that even a wait which need not block is a place to stop."""
    if run.running is not None and run.running.owed:
        raise run.running.deliver()

"""The activities, child workflows and Nexus operations that were started under a lease."""

from __future__ import annotations

import asyncio
import math
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import exceptions, workflow

from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.skipped_time import time_is_skipped
from temporal_threads.runtime.waiting import resolve, wait_ignoring_cancel
from temporal_threads.threads.tree import AnyThread


class Operation:
    """A child workflow or a Nexus operation, from the call that starts it until its end."""

    def __init__(self, run: Run, thread: AnyThread | None) -> None:
        self.thread = thread
        """The thread that it is the body of, if it is a child-workflow thread."""
        self.ended: asyncio.Future[None] = run.loop.create_future()
        self._handle: asyncio.Future[Any] | None = None
        self._cancelled = False

    @property
    def handle(self) -> asyncio.Future[Any] | None:
        """Its handle, once it has started."""
        return self._handle

    def note_started(self, handle: asyncio.Future[Any]) -> None:
        self._handle = handle
        if self._cancelled and self.thread is None:
            # temporalio sends no cancel for a handle whose task has yet to take its first step.
            handle.get_loop().call_soon(handle.cancel)

    def cancel(self) -> None:
        """Cancel it once, now or as soon as it has started."""
        if self.thread is not None:
            self.thread.cancel(urgent=True)
        elif not self._cancelled and self._handle is not None:
            # The time-skipping server wedges a workflow that cancels the same child twice.
            is_cancelling = isinstance(self._handle, asyncio.Task) and self._handle.cancelling()
            if not (is_cancelling and time_is_skipped()):
                self._handle.get_loop().call_soon(self._handle.cancel)
        self._cancelled = True


class WorkTracker:
    """Tracks the work under one lease, so that the next holder does not overlap with it.

    A release first waits for the work. But the server can report an activity or a child workflow
    as ended while a worker still runs its code, as after a timeout. If that may have happened,
    ``work_may_be_running`` stays true for good, and the release has the lock wait out the grace
    period.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._activities: dict[asyncio.Future[Any], None] = {}
        self._operations: dict[Operation, None] = {}
        self._work_may_be_running = False

    @property
    def is_pending(self) -> bool:
        """Whether some work has yet to be reported as ended."""
        return bool(self._activities or self._operations)

    @property
    def work_may_be_running(self) -> bool:
        return self._work_may_be_running or self.is_pending

    @property
    def child_threads(self) -> list[AnyThread]:
        """The threads whose child workflows run under the lease."""
        return [each.thread for each in self._operations if each.thread is not None]

    @property
    def handles(self) -> list[asyncio.Future[Any]]:
        """The handles of the work that has started and not ended."""
        started = (each.handle for each in self._operations)
        return [*self._activities, *(handle for handle in started if handle is not None)]

    def note_work_may_be_running(self) -> None:
        self._work_may_be_running = True

    def track_activity(
        self, activity: asyncio.Future[Any], attempt_timeout: timedelta | None
    ) -> None:
        """Track an activity that has just been started.

        ``attempt_timeout`` is the shortest time after which an attempt can time out and be retried,
        or None if that cannot happen.
        """
        self._activities[activity] = None
        earliest_timeout = (
            workflow.time() + attempt_timeout.total_seconds() if attempt_timeout else math.inf
        )
        activity.add_done_callback(partial(self._on_activity_ended, earliest_timeout))

    def track_operation(self, operation: Operation) -> None:
        self._operations[operation] = None

    def end_operation(self, operation: Operation, *, may_have_left_work: bool) -> None:
        del self._operations[operation]
        self._work_may_be_running |= may_have_left_work
        resolve(operation.ended)

    def cancel_activities(self) -> None:
        for activity in self._activities:
            activity.cancel()

    def cancel_operations(self) -> None:
        for operation in list(self._operations):
            operation.cancel()

    async def until_none_is_pending(self) -> None:
        while self.is_pending:
            await asyncio.wait([*self._activities, *(each.ended for each in self._operations)])

    async def wait(self, *, cancel: bool) -> bool:
        """Wait until the work has ended, and with ``cancel``, cancel it first.

        If the caller is cancelled meanwhile, the work is cancelled and the wait goes on. The result
        says whether that happened. Child-workflow threads are left to whoever waits for threads.
        """
        operations = [each for each in self._operations if each.thread is None]
        if operations and not ReplayGate.LEASES.is_open():
            operations = []

        def cancel_all() -> None:
            self.cancel_activities()
            for operation in operations:
                operation.cancel()

        cancel_came = False
        while pending := [*self._activities, *(o.ended for o in operations if not o.ended.done())]:
            if cancel or cancel_came:
                cancel_all()
            ended = self._run.spawn_system_task(asyncio.wait(pending))
            cancel_came |= await wait_ignoring_cancel(self._run, ended, cancel_all)
        return cancel_came

    def _on_activity_ended(self, earliest_timeout: float, activity: asyncio.Future[Any]) -> None:
        del self._activities[activity]
        error = None if activity.cancelled() else activity.exception()
        if not isinstance(error, exceptions.ActivityError) or not self._run.alive():
            return
        if isinstance(error.cause, exceptions.TimeoutError):
            during_attempt = error.cause.type != exceptions.TimeoutType.SCHEDULE_TO_START
            # The server has given up on the attempt, but its worker may not have.
            self._work_may_be_running |= during_attempt
        else:
            during_attempt = bool(error.started_event_id)
        # If the activity ended between attempts, nothing says how the previous attempt ended. It
        # may have timed out, if enough time has passed for that.
        self._work_may_be_running |= not during_attempt and workflow.time() >= earliest_timeout

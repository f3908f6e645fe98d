"""The activities and child workflows that were started under a lease."""

from __future__ import annotations

import asyncio
import math
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import exceptions, workflow

from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel


class WorkTracker:
    """Tracks the work under one lease, so that the next holder does not overlap with it.

    A release first waits for the activities. But the server can report an activity or a child
    workflow as ended while a worker still runs its code, as after a timeout. If that may have
    happened, ``work_may_be_running`` turns true for good, and the release has the lock wait out the
    grace period.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._activities: dict[asyncio.Future[Any], None] = {}
        self._work_may_be_running = False

    @property
    def work_may_be_running(self) -> bool:
        """Whether some work may still be running even after all of it is reported as ended."""
        return self._work_may_be_running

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

    def track_child(self, child: asyncio.Future[Any]) -> None:
        """Watch how a child-workflow thread ends. It is the thread's scope that waits for it."""
        child.add_done_callback(self._on_child_ended)

    def cancel_activities(self) -> None:
        for activity in self._activities:
            activity.cancel()

    async def wait_for_activities(self, *, cancel: bool) -> bool:
        """Wait until every activity has ended, and with ``cancel``, cancel them first.

        If the caller is cancelled meanwhile, the activities are cancelled and the wait goes on.
        The result says whether that happened.
        """
        cancel_came = False
        while self._activities:
            if cancel or cancel_came:
                self.cancel_activities()
            ended = self._run.spawn_system_task(asyncio.wait(list(self._activities)))
            cancel_came |= await wait_ignoring_cancel(self._run, ended, self.cancel_activities)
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

    def _on_child_ended(self, child: asyncio.Future[Any]) -> None:
        # If the child is terminated or times out, its activities may still be running.
        cause = None if child.cancelled() else getattr(child.exception(), "cause", None)
        if isinstance(cause, exceptions.TimeoutError | exceptions.TerminatedError):
            self._work_may_be_running = True

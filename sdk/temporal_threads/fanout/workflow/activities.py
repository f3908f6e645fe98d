"""Starting and stopping the activities of a fan-out's workflow."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.fanout.workflow.reservations import ResultReservations
from temporal_threads.fanout.workflow.start_options import StartOptions
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.skipped_time import time_is_skipped
from temporal_threads.runtime.waiting import wait_ignoring_cancel

_LULL_SECONDS = 0.25


class RunningActivities:
    """Activities that this run has started, and that have not ended. Their IDs have ``prefix``."""

    def __init__(
        self, run: Run, events: EventQueue, reservations: ResultReservations, prefix: str = "call"
    ) -> None:
        self._run = run
        self._prefix = prefix
        self._events = events
        self._reservations = reservations
        # This is a dict and not a set, so that activities are cancelled in a deterministic order.
        self._handles: dict[asyncio.Future[RawValue], None] = {}
        self._started = 0

    @property
    def any_started(self) -> bool:
        """Whether this run has ever started an activity."""
        return self._started > 0

    @property
    def any_running(self) -> bool:
        return bool(self._handles)

    def start(
        self,
        activity_type: str,
        args: Sequence[object],
        options: StartOptions,
        on_end: Callable[[asyncio.Future[RawValue]], None],
    ) -> str:
        """Start an activity, and give its ID. The coordinator's loop will call ``on_end``."""
        self._started += 1
        activity_id = f"{self._prefix}-{self._started}"

        def ended(handle: asyncio.Future[RawValue]) -> None:
            del self._handles[handle]
            self._reservations.close(activity_id)
            if not handle.cancelled():
                # If the fan-out has already failed, ``on_end`` never runs. Reading the exception
                # here stops asyncio from logging that it was never retrieved.
                handle.exception()
            self._events.post(partial(on_end, handle))

        handle = workflow.start_activity(
            activity_type, args=args, result_type=RawValue, activity_id=activity_id, **options
        )
        handle.add_done_callback(ended)
        self._handles[handle] = None
        return activity_id

    async def cancel_and_wait(self) -> None:
        """Cancel every activity, and wait for all to end even if this task is cancelled again."""
        if self._handles and time_is_skipped():
            lull = self._run.spawn_system_task(self._wait_for_lull())
            await wait_ignoring_cancel(self._run, lull)
        for handle in self._handles:
            handle.cancel()
        await self.wait()

    async def wait(self) -> None:
        """Wait for every activity to end, even if this task is cancelled."""
        while self._handles:
            await wait_ignoring_cancel(self._run, next(iter(self._handles)))
            # Let the activity's done callback run, which removes its handle.
            await asyncio.sleep(0)

    async def _wait_for_lull(self) -> None:
        """The time-skipping server wedges a workflow that cancels an activity just as it ends."""
        running = 0
        while running != len(self._handles):
            running = len(self._handles)
            await workflow.sleep(_LULL_SECONDS)

"""Running one attempt of an activity under its leases, from its first check to its last report.

The checks and the reports run on the background loop, so that they go on while an async activity
blocks its worker's event loop, and after that loop has ended.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ClassVar

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import ExecuteActivityInput

from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.locks.background import in_background
from temporal_threads.locks.in_activity.attempt import AttemptWork
from temporal_threads.locks.in_activity.guard import Guard, Occasion
from temporal_threads.locks.in_activity.reporter import WorkReporter
from temporal_threads.locks.in_activity.running import note_worker_client
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.runtime import wire

# A sync activity that waited longer than this for its thread is checked again.
_QUEUED_SECONDS = 0.05
_POLL_SECONDS = 0.02
_HOLDER_CANCELS_SECONDS = 0.5

Execute = Callable[[ExecuteActivityInput], Awaitable[Any]]


async def run_under_leases(
    input: ExecuteActivityInput,
    execute: Execute,
    client: Callable[[], Client],
    cancel: Callable[[], None],
) -> Any:
    """Run an activity by calling ``execute``, under the leases that its headers name, if any.

    Such an activity starts only if all its leases are valid. When one of them ends, ``cancel`` is
    called to stop it, and it then fails with the guard's error. Its locks are told for as long as
    any of its work still runs.
    """
    note_worker_client(client)
    header = wire.header(input.headers, LEASES_HEADER, Leases)
    if header is None:
        return await execute(input)
    return await _Supervisor(client, header.leases, cancel).run(input, execute)


class _Supervisor:
    """Stops one attempt when its guard says so, and has its work reported until that has ended."""

    _local_attempts: ClassVar[dict[tuple[str | None, str], _Supervisor]] = {}
    """The latest attempt of each local activity that is running in this process."""

    def __init__(
        self,
        client: Callable[[], Client],
        leases: Sequence[Leases.LeaseRef],
        cancel: Callable[[], None],
    ) -> None:
        self._client = client
        self._leases = leases
        self._cancel = cancel
        self._info = activity.info()
        self._key = (self._info.workflow_run_id, self._info.activity_id)
        self._activity_loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._guard = Guard(client, leases)
        self._work = AttemptWork()
        self._error: ApplicationError | None = None
        """Why the attempt was refused or stopped."""
        self._reporters: list[WorkReporter] = []
        self._watching: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None
        self._began_at = self._admitted_at = time.monotonic()

    # On the activity's event loop.

    async def run(self, input: ExecuteActivityInput, execute: Execute) -> Any:
        returned_normally = False
        try:
            await in_background(self._in_context(self._admit()))
            if self._error:
                raise self._error
            self._work.follow_current_task()
            result = await execute(self._with_last_check(input))
            # An activity can answer a cancel by returning, as a batch with finished items does.
            returned_normally = not self._error and not activity.is_cancelled()
            return result
        except (asyncio.CancelledError, CancelledError):
            # If the guard cancelled the activity, report a failure. The server did not ask for that
            # cancellation, and would not accept it as an outcome.
            if self._error:
                raise self._error from None
            raise
        finally:
            self._work.note_returned(normally=returned_normally)
            finished = in_background(self._in_context(self._finish()))
            if self._error or self._reporting or self._work.is_running:
                while not finished.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.shield(finished)

    def _with_last_check(self, input: ExecuteActivityInput) -> ExecuteActivityInput:
        """Have a sync activity checked once it has its thread or process, which can take long.

        temporalio does not raise a cancel that came while the activity was waiting for one.
        """
        if input.executor is None:
            return input
        if not isinstance(input.executor, ThreadPoolExecutor):
            return replace(input, fn=partial(_call_unless_cancelled, input.fn))

        @wraps(input.fn)
        def checked(*args: object) -> object:
            if time.monotonic() - self._admitted_at > _QUEUED_SECONDS:
                check = self._check(self._guard.verdict(Occasion.END_OF_QUEUE))
                asyncio.run_coroutine_threadsafe(check, self._background_loop).result()
            if self._error:
                raise self._error
            return _call_unless_cancelled(input.fn, *args)

        return replace(input, fn=checked)

    def _cancel_work(self) -> None:
        if not self._work.has_returned:
            self._work.cancel_queued_calls()
            self._cancel()

    # On the background loop.

    async def _in_context(self, work: Coroutine[Any, Any, None]) -> None:
        """Run ``work`` where the functions of ``temporalio.activity`` refer to this attempt."""
        await asyncio.create_task(work, context=self._context.copy())

    async def _admit(self) -> None:
        self._background_loop = asyncio.get_running_loop()
        self._guard.open()
        if self._info.is_local:
            # Nothing tells a workflow that an attempt of its local activity timed out and was
            # retried. So the lock has to know of that attempt before this one can end.
            earlier = self._local_attempts.get(self._key)
            self._local_attempts[self._key] = self
            if earlier:
                await earlier._wait_until_reported()
        await self._check(self._guard.verdict(Occasion.ARRIVAL))
        self._admitted_at = time.monotonic()
        if not self._error and not self._work.has_returned:
            self._watching = asyncio.create_task(self._watch())

    async def _check(self, verdict: Awaitable[ApplicationError | None]) -> None:
        try:
            error = await verdict
        except Exception as cause:
            activity.logger.exception("Could not check the activity's leases")
            error = self._guard.unconfirmed(f": {cause!r}")
        self._error = self._error or error

    async def _watch(self) -> None:
        """Check until the attempt may no longer run, and then stop it."""
        while not self._error:
            await asyncio.sleep(self._guard.seconds_until_check())
            if self._info.is_local and activity.is_cancelled():
                # The server has no record of a local attempt, so this is the only sign that the
                # workflow may have stopped waiting for it.
                self._start_reporting()
            await self._check(self._guard.verdict())
        self._start_reporting()
        self._activity_loop.call_soon_threadsafe(self._cancel_work)
        activity.logger.warning("Cancelling the activity: %s", self._error.message)

    def _start_reporting(self) -> None:
        if self._reporting is None:
            name = self._info.activity_type
            self._reporters = [WorkReporter.join(self._client, each, name) for each in self._leases]
            self._reporting = asyncio.create_task(self._report_until_stopped())
            _reporting_tasks.add(self._reporting)
            self._reporting.add_done_callback(_reporting_tasks.discard)

    async def _report_until_stopped(self) -> None:
        has_logged = False
        while self._work.is_running:
            reported = any(each.has_reported for each in self._reporters)
            if reported and not has_logged and (pids := self._work.living_pids()):
                has_logged = True
                activity.logger.warning(
                    "The activity has ended, but keeps its locks until these processes exit: %s",
                    ", ".join(map(str, pids)),
                )
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.gather(*(each.leave(self._info.activity_type) for each in self._reporters))

    async def _wait_until_reported(self) -> None:
        """Wait until the locks know that the work runs, or until it has stopped."""
        self._start_reporting()
        while self._work.is_running and not all(each.has_reported for each in self._reporters):
            await asyncio.sleep(_POLL_SECONDS)

    async def _finish(self) -> None:
        """Hold the attempt's outcome back until it is safe to send, and can arrive."""
        if self._watching:
            self._watching.cancel()
        self._guard.close()
        if self._local_attempts.get(self._key) is self:
            del self._local_attempts[self._key]
        if self._work.is_running:
            # The holder may release as soon as it has the outcome.
            await self._wait_until_reported()
        if self._reporting and not self._work.is_running:
            await asyncio.shield(self._reporting)
        if self._error and not self._info.is_local:
            # A guard that is broken must not replace the error which says so.
            with suppress(Exception):
                if await is_time_skipping_server(self._client()):
                    # The holder cancels this activity as it hears of the loss, and that server
                    # wedges a workflow which cancels an activity just as it ends.
                    await asyncio.sleep(_HOLDER_CANCELS_SECONDS)
                await self._wait_for_server()

    async def _wait_for_server(self) -> None:
        """Wait out an outage, in which temporalio would give up on sending the outcome.

        The server would then count the attempt as running until its timeout.
        """
        timeout = self._info.start_to_close_timeout
        give_up_at = self._began_at + timeout.total_seconds() if timeout else math.inf
        while time.monotonic() < give_up_at and not activity.is_worker_shutdown():
            if await self._guard.server_answers():
                return


# A report can outlive its activity, and an event loop keeps only weak references to its tasks.
_reporting_tasks: set[asyncio.Task[None]] = set()


def _call_unless_cancelled(fn: Callable[..., Any], *args: object) -> object:
    if activity.is_cancelled():
        raise CancelledError("the activity was cancelled before it started")
    return fn(*args)

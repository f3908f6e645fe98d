"""Moving the clock of the time-skipping server.

That server counts *holds* on its clock, and jumps to its next timer whenever there is none. It
starts with one, which a client may lift. Each open workflow task, activity or message is another.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from google.protobuf.empty_pb2 import Empty
from temporalio.api.testservice.v1 import (
    LockTimeSkippingRequest,
    SleepRequest,
    UnlockTimeSkippingRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.server.deadlocks import DeadlockSearcher
from temporal_threads.testing.open_work import OpenWork, read_open_work

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_STEP = timedelta(seconds=1)
# While a result is awaited, each step is this share of the time that has been skipped for it.
_STEP_SHARE = 1 / 8
_SETTLE_POLL_SECONDS = 0.01
_STALL_POLL_SECONDS = 0.1
_WARN_AFTER_SECONDS = 5.0
# temporalio would give up on a step after 30 s, and an activity may hold the clock for longer.
_STEP_TIMEOUT = timedelta(days=1)


class SkippingClock:
    """The clock of a time-skipping server that one test has to itself.

    It moves in bounded steps. If the first hold were simply lifted, the clock would run on after
    the awaited workflow had closed, to the ten-year timeout of every other workflow.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._service = client.test_service
        self._stepping = asyncio.Lock()
        """There is only one hold to lift, so steps take turns."""
        self._abandoned_steps: set[asyncio.Task[None]] = set()
        self._patient_proxies: set[str] = set()
        self._stall = _Stall()

    async def now(self) -> datetime:
        return (await self._service.get_current_time(Empty())).time.ToDatetime(UTC)

    async def skip(self, duration: timedelta) -> None:
        """Move on by ``duration``. Before and after, wait until no work is under way."""
        await self._settle()
        until = await self.now() + duration
        async with self._stepping:
            await self._step(until - await self.now())
        await self._settle()

    async def skip_until_closed(self, workflow_id: str, result: Callable[[], Awaitable[T]]) -> T:
        """Await ``result()``, and skip time meanwhile for as long as the workflow runs."""

        async def wait() -> T:
            # temporalio raises this when that server ends a long poll, after 20 s of real time.
            while not skipping.done():
                with suppress(RuntimeError):
                    return await result()
            return await result()

        skipping = asyncio.create_task(self._skip_while_running(workflow_id))
        waiting = asyncio.create_task(wait())
        try:
            await asyncio.wait([waiting, skipping], return_when=asyncio.FIRST_COMPLETED)
            if not waiting.done():
                skipping.result()
            return await waiting
        finally:
            waiting.cancel()
            skipping.cancel()
            await asyncio.gather(skipping, return_exceptions=True)

    @asynccontextmanager
    async def skipping_past(self, proxy_id: str) -> AsyncIterator[None]:
        """Lift the hold of a lock proxy's activity, whose heartbeats must be unable to time out."""
        await self._lift_hold()
        self._patient_proxies.add(proxy_id)
        try:
            yield
        finally:
            self._patient_proxies.remove(proxy_id)
            await self._add_hold()

    def close(self) -> None:
        for step in self._abandoned_steps:
            step.cancel()

    async def _skip_while_running(self, workflow_id: str) -> None:
        skipped = timedelta()
        while True:
            async with self._stepping:
                if not is_running(await describe(self._client, workflow_id)):
                    return
                step = max(skipped * _STEP_SHARE, _FIRST_STEP)
                await self._step(step)
            skipped += step

    async def _settle(self) -> None:
        """Wait until every workflow waits for a timer or for the test."""
        earlier = None
        # The runs are read one by one, so it takes two equal readings to show that none is moving.
        while (work := await self._open_work()).is_busy or work != earlier:
            if work.scripts and not work.tasks and work == earlier:
                raise RuntimeError(
                    "time cannot be skipped while code outside a workflow holds or awaits a lock, "
                    "because it lives in real time: take the lock with temporal.hold(), or in a "
                    "workflow"
                )
            earlier = work
            if work.is_busy:
                await asyncio.sleep(_SETTLE_POLL_SECONDS)

    async def _step(self, length: timedelta) -> None:
        """Lift the first hold. The server puts it back by itself, exactly ``length`` later."""
        if length <= timedelta():
            return
        request = SleepRequest()
        request.duration.FromTimedelta(length)
        step = asyncio.create_task(
            self._service.unlock_time_skipping_with_sleep(request, timeout=_STEP_TIMEOUT)
        )
        try:
            await self._lift_forgotten_holds(step)
        except BaseException:
            # The server cannot cancel a step, so a hold of ours stands in until the step ends.
            await self._add_hold()
            ending = asyncio.create_task(self._lift_hold_after(step))
            self._abandoned_steps.add(ending)
            ending.add_done_callback(self._abandoned_steps.discard)
            raise
        step.result()

    async def _lift_forgotten_holds(self, step: asyncio.Task[Any]) -> None:
        """Wait for ``step``. If the clock stands still though no work is open, lift a hold.

        The server never lifts the hold of an activity that is cancelled before it starts, nor of
        any work that is still pending when its workflow closes.
        """
        earlier, earlier_time = None, None
        while not (await asyncio.wait([step], timeout=_STALL_POLL_SECONDS))[0]:
            if DeadlockSearcher.clock_holds:
                # A search for deadlocks lifts its own hold.
                earlier = None
                continue
            work, asked_at = await self._open_work(), time.monotonic()
            now = (await self.now()).timestamp()
            if work == earlier and earlier_time is not None and not work.is_busy:
                real_seconds = time.monotonic() - earlier_time[0]
                stood_still = now - earlier_time[1] <= real_seconds + _STALL_POLL_SECONDS
                is_idle = stood_still and work == await self._open_work()
                if is_idle and not step.done() and not DeadlockSearcher.clock_holds:
                    await self._lift_hold()
            earlier, earlier_time = work, (asked_at, now)

    async def _lift_hold_after(self, step: Awaitable[object]) -> None:
        with suppress(RPCError):
            await step
            await self._lift_hold()

    async def _open_work(self) -> OpenWork:
        work = await read_open_work(self._client, self._patient_proxies, await self.now())
        self._stall.note(work)
        return work

    async def _add_hold(self) -> None:
        await asyncio.shield(self._service.lock_time_skipping(LockTimeSkippingRequest()))

    async def _lift_hold(self) -> None:
        await asyncio.shield(self._service.unlock_time_skipping(UnlockTimeSkippingRequest()))


class _Stall:
    """Says in the log what holds the clock, once the same work has held it for some seconds."""

    def __init__(self) -> None:
        self._work: OpenWork | None = None
        self._warn_at = 0.0

    def note(self, work: OpenWork) -> None:
        if work != self._work:
            self._work, self._warn_at = work, time.monotonic() + _WARN_AFTER_SECONDS
        elif work.is_busy and time.monotonic() > self._warn_at:
            self._warn_at = float("inf")
            logger.warning(
                "No time is skipped until this has ended: %s. If it needs a worker that has taken "
                "another's place, give the earlier one max_cached_workflows=0, because this server "
                "never moves a cached workflow",
                work,
            )

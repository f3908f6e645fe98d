"""Waiting for a rate limit's tokens on the activity worker, and telling the workflow of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, exceptions
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.errors import FanOutError, LimitError, LockError
from temporal_threads.fanout.names import TOKEN_WAIT_SIGNAL
from temporal_threads.locks.api.rate_limit import rate_limit_from
from temporal_threads.locks.tokens import seconds_held_back
from temporal_threads.proto.fanout_pb2 import Pacing, TokenWait

# A sync activity has no cancel that the event loop could wait for.
_POLL_SECONDS = 0.2
_FULL_QUEUE_SECONDS = 2.0
# An attempt that succeeds this soon after its grant tells the workflow by its result alone.
_QUICK_SECONDS = 0.4
# A retry that has waited this long counts as a waiter again.
_LONG_WAIT_SECONDS = 1.0
# An item that is retried for ever must not fill the workflow's history with signals.
_ATTEMPTS_THAT_REPORT_WAITS = 3
_ATTEMPTS_THAT_REPORT_GRANTS = 6
_SIGNAL_TIMEOUT = timedelta(seconds=10)


class WorkerStopping(Exception):
    """The worker began to shut down before the tokens came."""


class TokenWaiter:
    """One attempt's wait for its tokens. ``client`` gives a client with the worker's plugin."""

    def __init__(self, pacing: Pacing, client: Callable[[], Client], seats: asyncio.Semaphore):
        self._pacing = pacing
        self._client = client
        self._seats = seats
        self._info = activity.info()
        self._began = time.monotonic()
        self._has_seat = False
        self._timer: asyncio.TimerHandle | None = None
        self._sending: asyncio.Task[None] | None = None
        self._workflow_knows = False
        self.seconds = 0.0
        """How long it has waited in all."""
        self.held_back = 0.0
        """How much of that was for want of a seat or of tokens, and not for a slow server."""
        self.granted_at: float | None = None
        """The ``time.monotonic()`` of the latest grant."""

    async def wait(self) -> None:
        """Wait for one of ``seats``, and then for new tokens.

        Raises ``WorkerStopping``, the activity's cancel, or ``FanOutError`` if the limit refuses.
        """
        is_retry = 1 < self._info.attempt <= _ATTEMPTS_THAT_REPORT_WAITS
        self._tell_after(_LONG_WAIT_SECONDS if is_retry else None, waiting=True)
        taking = asyncio.create_task(self._take())
        try:
            while not taking.done():
                if activity.is_worker_shutdown():
                    raise WorkerStopping
                if activity.is_cancelled():
                    raise exceptions.CancelledError
                await asyncio.wait([taking], timeout=_POLL_SECONDS)
            taking.result()
        except asyncio.CancelledError:
            if activity.is_worker_shutdown():
                raise WorkerStopping from None
            raise
        finally:
            taking.cancel()
            await _outlast(taking)
        self.granted_at = time.monotonic()
        self.seconds = self.granted_at - self._began
        reports = self._info.attempt <= _ATTEMPTS_THAT_REPORT_GRANTS
        self._tell_after(_QUICK_SECONDS if reports else None, waiting=False)

    async def close(self, *, may_be_retried: bool) -> None:
        """Give up the seat. The workflow must not take a retry's back-off for a wait for tokens."""
        if self._has_seat:
            self._seats.release()
        self._tell_after(None, waiting=False)
        reports = self._info.attempt <= _ATTEMPTS_THAT_REPORT_GRANTS
        if may_be_retried and reports and not self._workflow_knows:
            self._tell(waiting=False)
        if self._sending:
            if not may_be_retried:
                self._sending.cancel()
            await _outlast(self._sending)

    async def _take(self) -> None:
        if not self._has_seat:
            self._has_seat = await self._seats.acquire()
            self.held_back += time.monotonic() - self._began
        limit = rate_limit_from(self._pacing.rate, self._client())
        while True:
            try:
                self.held_back += seconds_held_back(await limit.take(self._pacing.tokens))
                return
            except LimitError:
                self.held_back += _FULL_QUEUE_SECONDS
                await asyncio.sleep(_FULL_QUEUE_SECONDS)
            except (LockError, RPCError) as error:
                raise FanOutError(
                    f"{self._info.activity_type}() cannot be paced: {error.message}",
                    non_retryable=True,
                ) from error

    def _tell_after(self, seconds: float | None, *, waiting: bool) -> None:
        """Replace the signal that has yet to be sent. With None, send none."""
        if self._timer:
            self._timer.cancel()
        if seconds is not None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(seconds, lambda: self._tell(waiting=waiting))

    def _tell(self, *, waiting: bool) -> None:
        self._workflow_knows = not waiting
        news = TokenWait(
            activity_id=self._info.activity_id, waiting=waiting, seconds=self.held_back
        )
        self._sending = asyncio.create_task(self._send(news, self._sending))

    async def _send(self, news: TokenWait, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        info, envelope = self._info, TOKEN_WAIT_SIGNAL.of(news)
        assert info.workflow_id is not None
        handle = self._client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
        # Without the signal, the workflow only starts fewer activities until this one has ended.
        with suppress(RPCError):
            await handle.signal(envelope.name, args=envelope.args, rpc_timeout=_SIGNAL_TIMEOUT)


async def _outlast(task: asyncio.Task[None]) -> None:
    """Wait for a task that ends soon. A cancel could only spoil an outcome that is decided."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():
        task.exception()

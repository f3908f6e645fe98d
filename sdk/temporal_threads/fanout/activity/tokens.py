"""Waiting for a rate limit's tokens on the activity worker, and telling the workflow of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity, exceptions
from temporalio.client import Client, WorkflowHandle, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.errors import FanOutError, LimitError, LockError
from temporal_threads.fanout.names import GRANT_SIGNAL, PAUSED_QUERY
from temporal_threads.locks.api.rate_limit import rate_limit_from
from temporal_threads.locks.in_process.refusals import despite_refusals
from temporal_threads.locks.tokens import seconds_held_back
from temporal_threads.proto.fanout_pb2 import Pacing, TokensGranted

# A sync activity has no cancel that the event loop could wait for.
_POLL_SECONDS = 0.2
_FULL_QUEUE_SECONDS = 2.0
_LONG_WAIT_SECONDS = 2.0
# A whole job should not end because the worker's credentials are being renewed.
_RENEWAL_SECONDS = 300.0
# The tokens age while the workflow is asked whether it is paused.
_QUERY_SECONDS = 0.5
# An attempt that succeeds this soon after its grant tells the workflow by its result alone.
_QUICK_SECONDS = 0.4
# A later attempt signals in case the first has died. Endless retries must not fill the history.
_ATTEMPTS_THAT_SIGNAL = 3
_SIGNAL_TIMEOUT = timedelta(seconds=10)


class HandBack(Exception):
    """The attempt will not run its items, and the workflow should start them again."""


class TokenWaiter:
    """One attempt's wait for its tokens. ``client`` gives a client with the worker's plugin.

    The items are handed back if the worker shuts down. If they ``can_move`` to another activity at
    no loss, two more cases follow a long wait. One is a fan-out that has been paused meanwhile. The
    other is a retry by the server, which the workflow cannot count among its few waiters.
    """

    def __init__(
        self,
        pacing: Pacing,
        client: Callable[[], Client],
        seats: asyncio.Semaphore,
        *,
        can_move: bool,
    ) -> None:
        self._pacing = pacing
        self._client = client
        self._seats = seats
        self._can_move = can_move
        self._info = activity.info()
        self._began = time.monotonic()
        self._has_seat = False
        self._timer: asyncio.TimerHandle | None = None
        self._signalling: asyncio.Task[None] | None = None
        self.seconds = 0.0
        """How long it has waited in all."""
        self.held_back = 0.0
        """How much of that was for want of a seat or of tokens, and not for a slow server."""
        self.granted_at: float | None = None
        """The ``time.monotonic()`` of the latest grant."""

    async def wait(self) -> None:
        """Wait for one of ``seats``, and then for new tokens.

        Raises ``HandBack``, the activity's cancel, or ``FanOutError`` if the limit refuses.
        """
        taking = asyncio.create_task(self._take())
        try:
            while not taking.done():
                if activity.is_worker_shutdown() or (self._info.attempt > 1 and self._is_long()):
                    raise HandBack
                if activity.is_cancelled():
                    raise exceptions.CancelledError
                await asyncio.wait([taking], timeout=_POLL_SECONDS)
            taking.result()
            if self._is_long() and await self._is_paused():
                raise HandBack
        except asyncio.CancelledError:
            if activity.is_worker_shutdown():
                raise HandBack from None
            raise
        finally:
            taking.cancel()
            await _outlast(taking)
        self.granted_at = time.monotonic()
        self.seconds = self.granted_at - self._began
        self._timer = self._timer or asyncio.get_running_loop().call_later(
            _QUICK_SECONDS, self._signal
        )

    async def close(self, *, may_be_retried: bool) -> None:
        """Give up the seat. The workflow must not take a retry's back-off for a wait for tokens."""
        if self._has_seat:
            self._seats.release()
        if self._timer:
            self._timer.cancel()
        if may_be_retried:
            self._signal()
        elif self._signalling:
            self._signalling.cancel()
        if self._signalling:
            await _outlast(self._signalling)

    async def _take(self) -> None:
        if not self._has_seat:
            self._has_seat = await self._seats.acquire()
            self.held_back += time.monotonic() - self._began
        limit = rate_limit_from(self._pacing.rate, self._client())
        while True:
            try:
                take = partial(limit.take, self._pacing.tokens)
                self.held_back += seconds_held_back(await despite_refusals(take, _RENEWAL_SECONDS))
                return
            except LimitError as error:
                if error.limit != "lock_waiters":
                    raise
                self.held_back += _FULL_QUEUE_SECONDS
                await asyncio.sleep(_FULL_QUEUE_SECONDS)
            except (LockError, RPCError) as error:
                raise FanOutError(
                    f"{self._info.activity_type}() cannot be paced: {error.message}",
                    non_retryable=True,
                ) from error

    def _is_long(self) -> bool:
        """Whether this is a long first wait, of items that may be handed back for that."""
        is_long = time.monotonic() - self._began > _LONG_WAIT_SECONDS
        return is_long and self._can_move and self.granted_at is None

    async def _is_paused(self) -> bool:
        with suppress(RPCError, TimeoutError, WorkflowQueryFailedError):
            async with asyncio.timeout(_QUERY_SECONDS):
                return bool(await self._workflow().query(PAUSED_QUERY))
        return False

    def _signal(self) -> None:
        if self._signalling is None and self._info.attempt <= _ATTEMPTS_THAT_SIGNAL:
            self._signalling = asyncio.create_task(self._send_signal())

    async def _send_signal(self) -> None:
        grant = TokensGranted(activity_id=self._info.activity_id, seconds=self.held_back)
        signal = GRANT_SIGNAL.of(grant)
        # temporalio retries the call until its timeout. Without the signal, the workflow only
        # starts fewer activities until this one has ended.
        with suppress(RPCError):
            await self._workflow().signal(
                signal.name, args=signal.args, rpc_timeout=_SIGNAL_TIMEOUT
            )

    def _workflow(self) -> WorkflowHandle[Any, Any]:
        info = self._info
        assert info.workflow_id is not None
        return self._client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)


async def _outlast(task: asyncio.Task[None]) -> None:
    """Wait for a task that ends soon. A cancel could only spoil an outcome that is decided."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():
        task.exception()

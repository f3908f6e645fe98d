"""The start-to-close timeout of a paced activity, which counts from the grant of its tokens."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from temporalio import activity, exceptions

from temporal_threads.fanout.activity.failures import timeout_error
from temporal_threads.fanout.activity.heartbeat import AutoHeartbeat
from temporal_threads.fanout.names import TIMEOUT_ERROR_TYPE
from temporal_threads.fanout.retries import SERVER_TIMEOUT_TYPE

# A cancel does not reach a sync function that is blocked. It is left behind after this long, as it
# is when the server times an activity out.
_SYNC_GRACE_SECONDS = 1.0


class ItemTimeout:
    """A timer that stops the running activity in the server's stead, by calling ``cancel``.

    It also stops the heartbeats, so that the server ends an async activity that ignores the cancel.
    """

    def __init__(
        self, heartbeat: AutoHeartbeat, cancel: Callable[[], None], *, is_sync: bool
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._heartbeat = heartbeat
        self._cancel = cancel
        self._is_sync = is_sync
        self._timer: asyncio.TimerHandle | None = None
        self.has_passed = False

    def start(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def error(self) -> exceptions.ApplicationError:
        """Make the failure to report. The server takes a timeout only as the cause of another."""
        self._task.uncancel()
        cause = timeout_error(self._heartbeat.details)
        policy = activity.info().retry_policy
        is_final = SERVER_TIMEOUT_TYPE in ((policy and policy.non_retryable_error_types) or ())
        error = exceptions.ApplicationError(
            cause.message, type=TIMEOUT_ERROR_TYPE, non_retryable=is_final
        )
        error.__cause__ = cause
        return error

    def _expire(self) -> None:
        self.has_passed = True
        self._heartbeat.fall_silent()
        self._cancel()
        if self._is_sync:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_SYNC_GRACE_SECONDS, self._task.cancel)

"""Heartbeats that the plugin sends on behalf of a fan-out's activities."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from temporalio import activity
from temporalio.worker import ActivityOutboundInterceptor

_MAX_INTERVAL_SECONDS = 1.0


class AutoHeartbeat(ActivityOutboundInterceptor):
    """An interceptor that can heartbeat for an activity, repeating the activity's latest details.

    It heartbeats from the event loop, so it also works while a sync function blocks its thread.
    """

    _details: Sequence[object] | None = None
    _is_silent = False
    shown_info: activity.Info | None = None
    """What ``activity.info()`` gives in place of the server's description, if anything."""

    @property
    def details(self) -> Sequence[object]:
        """The details of the latest heartbeat, which may be from an earlier attempt."""
        return super().info().heartbeat_details if self._details is None else self._details

    def info(self) -> activity.Info:
        return self.shown_info or super().info()

    def heartbeat(self, *details: object) -> None:
        if not self._is_silent:
            self._details = details
            super().heartbeat(*details)

    def beat(self) -> None:
        # A heartbeat without details would erase the checkpoint that the user's code resumes from
        # on its next attempt.
        self.heartbeat(*self.details)

    def fall_silent(self) -> None:
        """Drop all further heartbeats, including the activity's own."""
        self._is_silent = True

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Heartbeat regularly during this block, if the activity has a heartbeat timeout."""
        task = asyncio.create_task(self._beat_regularly())
        try:
            yield
        finally:
            task.cancel()

    async def _beat_regularly(self) -> None:
        info = super().info()
        if info.heartbeat_timeout is None:
            return
        interval = min(info.heartbeat_timeout.total_seconds() / 4, _MAX_INTERVAL_SECONDS)
        while True:
            await asyncio.sleep(interval)
            self.beat()

"""What runs under a lease, in the holder's workflow or in a child-workflow thread of it."""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import exceptions

from temporal_threads.errors import LockLostError
from temporal_threads.locks.lease import lost
from temporal_threads.proto.locks_pb2 import Leases
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import outlast
from temporal_threads.threads.scope import Scope

LEASES_HEADER = "temporal-threads-leases"


class Hold:
    def __init__(self, run: Run, ref: Leases.Lease, *, in_block: bool) -> None:
        self._run = run
        self.ref = ref
        self.in_block = in_block
        self.over = False
        """Its holder has let go, and code that follows is not under it."""
        self.lost: str | None = None
        """Why it ended before its holder let go."""
        self.unquiet = False
        self._activities: dict[asyncio.Future[Any], None] = {}

    def loss(self) -> LockLostError:
        return lost(self.ref.resource, self.ref.token, self.lost or "")

    def track(self, activity: asyncio.Future[Any]) -> None:
        self._activities[activity] = None
        activity.add_done_callback(self._ended)

    def _ended(self, activity: asyncio.Future[Any]) -> None:
        del self._activities[activity]
        cause = None if activity.cancelled() else getattr(activity.exception(), "cause", None)
        # The server gave up on it, which does not mean that its worker has.
        self.unquiet |= (
            isinstance(cause, exceptions.TimeoutError)
            and cause.type != exceptions.TimeoutType.SCHEDULE_TO_START
        )

    def cancel_activities(self) -> None:
        for activity in self._activities:
            activity.cancel()

    async def quiet(self, cancel: bool) -> bool:
        """Wait until none of its activities runs. A cancel goes to them; says whether one came."""
        cancel_came = False
        while self._activities:
            if cancel or cancel_came:
                self.cancel_activities()
            ended = self._run.chore(asyncio.wait(list(self._activities)))
            cancel_came |= await outlast(self._run, ended, self.cancel_activities)
        return cancel_came


def holds_at(scope: Scope) -> list[Hold]:
    """The leases that code in ``scope`` runs under."""
    return [hold for hold in dict.fromkeys(scope.holds + scope.thread.holds) if not hold.over]

"""What runs under a lease, in the holder's workflow or in a child-workflow thread of it."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RawValue

from temporal_threads.errors import LockLostError
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL, VERSION, encode
from temporal_threads.proto.locks_pb2 import Leases, Notice
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.scope import Attachment, Ending
from temporal_threads.threads.tree import ThreadScope

LEASES_HEADER = "temporal-threads-leases"


class Hold(Attachment):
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

    @property
    def locked_id(self) -> str:
        """The lock that it keeps others from: for a pool's lease, its member's mutex."""
        return self.ref.mutex_id or self.ref.lock_id

    def loss(self) -> LockLostError:
        return lost(self.ref.resource, self.ref.token, self.lost or "")

    def track(self, activity: asyncio.Future[Any], attempt_timeout: timedelta | None) -> None:
        """``attempt_timeout`` is the soonest that one attempt can time out and be retried."""
        self._activities[activity] = None
        retried_from = workflow.time() + attempt_timeout.total_seconds() if attempt_timeout else inf
        activity.add_done_callback(partial(self._ended, retried_from))

    def _ended(self, retried_from: float, activity: asyncio.Future[Any]) -> None:
        del self._activities[activity]
        error = None if activity.cancelled() else activity.exception()
        if not isinstance(error, exceptions.ActivityError) or not self._run.alive():
            return
        # That the server gave up on an attempt does not mean that its worker has.
        cause = error.cause
        if isinstance(cause, exceptions.TimeoutError):
            no_attempt_running = cause.type == exceptions.TimeoutType.SCHEDULE_TO_START
            self.unquiet |= not no_attempt_running
        else:
            no_attempt_running = not error.started_event_id
        # Between attempts nothing tells how the last one ended.
        self.unquiet |= no_attempt_running and workflow.time() >= retried_from

    def track_child(self, child: asyncio.Future[Any]) -> None:
        """One that the server ends has not waited for its activities."""

        def ended(_: object) -> None:
            cause = None if child.cancelled() else getattr(child.exception(), "cause", None)
            self.unquiet |= isinstance(cause, exceptions.TimeoutError | exceptions.TerminatedError)

        child.add_done_callback(ended)

    async def end_in_child(self, ending: Ending) -> bool:
        """What a child-workflow thread owes an inherited lease at its end."""
        cancel_came = await self.quiet(ending is Ending.CUT_SHORT)
        if self.unquiet:
            warning = signals.try_send(
                self.ref.workflow_id, signals.Envelope(NOTICE_SIGNAL, [unquiet_notice(self.ref)])
            )
            cancel_came |= await wait_ignoring_cancel(
                self._run, self._run.spawn_system_task(warning)
            )
        return cancel_came

    def cancel_activities(self) -> None:
        for activity in self._activities:
            activity.cancel()

    async def quiet(self, cancel: bool) -> bool:
        """Wait until none of its activities runs. A cancel goes to them; says whether one came."""
        cancel_came = False
        while self._activities:
            if cancel or cancel_came:
                self.cancel_activities()
            ended = self._run.spawn_system_task(asyncio.wait(list(self._activities)))
            cancel_came |= await wait_ignoring_cancel(self._run, ended, self.cancel_activities)
        return cancel_came


def unquiet_notice(lease: Leases.Lease) -> RawValue:
    """Tells the holder that work under ``lease`` may outlast its release."""
    return encode(Notice(version=VERSION, kind=Notice.UNQUIET, lock_id=lease.lock_id, id=lease.id))


def holds_at(scope: ThreadScope) -> list[Hold]:
    """The leases that code in ``scope`` runs under."""
    return [
        each
        for each in dict.fromkeys(scope.attachments)
        if isinstance(each, Hold) and not each.over
    ]

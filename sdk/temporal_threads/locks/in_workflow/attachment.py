"""A lease as the code under it sees it, in the holder's workflow or in a child-workflow thread."""

from __future__ import annotations

from collections.abc import Iterable

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads.errors import LockLostError
from temporal_threads.locks.in_workflow.work import WorkTracker
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import NOTICE_SIGNAL, VERSION, encode
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Notice
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.scope import Attachment, Ending
from temporal_threads.threads.tree import ThreadScope

LEASES_HEADER = "temporal-threads-leases"
"""On an activity or a child-workflow thread, this names the leases that it runs under."""


class LeaseAttachment(Attachment):
    """Marks the code of a thread or a block as running under a lease.

    Threads that are spawned there inherit it, and the activities that any of them start are tracked
    by its ``work``. A child-workflow thread makes its own from ``LEASES_HEADER``. It never talks to
    the lock: whoever owns the lease tells it of each change.
    """

    def __init__(self, run: Run, description: Leases.LeaseRef, *, in_block: bool) -> None:
        self.work = WorkTracker(run)
        self._run = run
        self._description = description
        self._in_block = in_block
        self._released = False
        self._loss_reason = ""

    @property
    def resource(self) -> str:
        """The resource's name, shortened if it is too long for a workflow ID."""
        return self._description.resource

    @property
    def token(self) -> int:
        return self._description.token

    @property
    def locked_id(self) -> str:
        """The ID of the lock that it keeps others from. For a pool, that is the member's mutex."""
        return self._description.mutex_id or self._description.lock_id

    @property
    def in_block(self) -> bool:
        """Whether an ``async with`` block owns the lease. Otherwise its thread does."""
        return self._in_block

    @property
    def released(self) -> bool:
        """Whether the release has begun. Work that is started after that is not under the lease."""
        return self._released

    @property
    def loss_reason(self) -> str:
        """Why the lease ended before its release was sent, or "" if it did not."""
        return self._loss_reason

    @property
    def held(self) -> bool:
        return not self._released and not self._loss_reason

    def note_block_entered(self) -> None:
        self._in_block = True

    def note_extended(self, deadline_ms: int) -> None:
        self._description.deadline_ms = deadline_ms

    def note_released(self) -> None:
        self._released = True

    def note_lost(self, reason: str) -> None:
        self._loss_reason = reason

    def loss_error(self) -> LockLostError:
        return lost(self.resource, self.token, self._loss_reason)

    def raise_if_lost(self) -> None:
        if self._loss_reason:
            raise self.loss_error()

    async def finalize_inherited(self, ending: Ending) -> bool:
        """The finalizer of a lease that a child-workflow thread has inherited.

        It waits for the child's own activities, and tells the holder if they may still be running.
        """
        cancel_came = await self.work.wait_for_activities(cancel=ending is Ending.CUT_SHORT)
        if self.work.work_may_be_running:
            notice = signals.Envelope(NOTICE_SIGNAL, [running_work_notice(self._description)])
            sending = signals.try_send(self._description.workflow_id, notice)
            cancel_came |= await wait_ignoring_cancel(
                self._run, self._run.spawn_system_task(sending)
            )
        return cancel_came

    @staticmethod
    def header_for(leases: Iterable[LeaseAttachment]) -> Payload:
        """Make the value of ``LEASES_HEADER`` for work that runs under ``leases``."""
        return encode(Leases(leases=[lease._description for lease in leases])).payload


def running_work_notice(lease: Leases.LeaseRef) -> RawValue:
    """Make the notice which tells the holder that work under ``lease`` may outlast its release."""
    return encode(Notice(version=VERSION, kind=Notice.UNQUIET, lock_id=lease.lock_id, id=lease.id))


def leases_over(scope: ThreadScope) -> list[LeaseAttachment]:
    """Give the leases that code in ``scope`` runs under, including any that are lost."""
    return [
        each
        for each in dict.fromkeys(scope.attachments)
        if isinstance(each, LeaseAttachment) and not each.released
    ]

"""A lease as the code under it sees it, in the holder's workflow or in a child workflow."""

from __future__ import annotations

from collections.abc import Iterable

from temporalio.api.common.v1 import Payload

from temporal_threads.errors import LockLostError
from temporal_threads.locks.in_workflow.tenure import Tenure
from temporal_threads.locks.in_workflow.work import WorkTracker
from temporal_threads.locks.lease import lost
from temporal_threads.locks.protocol import encode
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.runtime.run import Run
from temporal_threads.threads.scope import Attachment
from temporal_threads.threads.tree import ThreadScope

LEASES_HEADER = "temporal-threads-leases"
"""On an activity or a child workflow, this names the leases that it runs under."""


class LeaseAttachment(Attachment):
    """Marks the code of a thread or a block as running under a lease.

    Threads that are spawned there inherit it, and what any of them starts is tracked by its
    ``work``. A child workflow makes its own from ``LEASES_HEADER``. It never talks to the lock:
    whoever owns the lease tells it of each change.
    """

    def __init__(
        self, run: Run, description: Leases.LeaseRef, *, in_block: bool, passive: bool = False
    ) -> None:
        self.work = WorkTracker(run)
        self.description = description
        self.passive = passive
        """Whether it may only add headers to commands, and must change nothing else of them."""
        self.tenure: Tenure | None = None
        """This is set in the holder's own run."""
        self._run = run
        self._in_block = in_block
        self._released = False
        self._loss_reason = ""

    @property
    def resource(self) -> str:
        """The resource's name, shortened if it is too long for a workflow ID."""
        return self.description.resource

    @property
    def token(self) -> int:
        return self.description.token

    @property
    def locked_id(self) -> str:
        """The ID of the lock that it keeps others from. For a pool, that is the member's mutex."""
        return self.description.mutex_id or self.description.lock_id

    @property
    def in_block(self) -> bool:
        """Whether an ``async with`` block owns the lease. Otherwise a thread or the run does."""
        return self._in_block

    @property
    def released(self) -> bool:
        """Whether the release has begun, so that no more work can be started under the lease."""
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
        self.description.deadline_ms = deadline_ms

    def note_released(self) -> None:
        self._released = True
        if self.tenure is not None:
            self.tenure.end()

    def note_lost(self, reason: str) -> None:
        self._loss_reason = reason

    def loss_error(self) -> LockLostError:
        return lost(self.resource, self.token, self._loss_reason)

    def raise_if_lost(self) -> None:
        if self._loss_reason:
            raise self.loss_error()

    def covers_caller(self) -> bool:
        """Whether the current task may be using it, and is not merely in the same thread."""
        return self._in_block or self.tenure is None or self.tenure.covers_caller()

    @staticmethod
    def header_for(leases: Iterable[LeaseAttachment]) -> Payload:
        """Make the value of ``LEASES_HEADER`` for work that runs under ``leases``."""
        return encode(Leases(leases=[lease.description for lease in leases])).payload


class RunLeases:
    """The leases that all of one run's code is under: those that the run owns, or has inherited."""

    def __init__(self, run: Run) -> None:
        self.leases: dict[LeaseAttachment, None] = {}

    def add(self, lease: LeaseAttachment) -> None:
        self.leases[lease] = None

    def discard(self, lease: LeaseAttachment) -> None:
        self.leases.pop(lease, None)


def leases_over(scope: ThreadScope) -> list[LeaseAttachment]:
    """Give the leases that code in ``scope`` runs under, including any that are lost."""
    leases = [
        each for each in dict.fromkeys(scope.attachments) if isinstance(each, LeaseAttachment)
    ]
    if of_run := scope.thread.run.part(RunLeases).leases:
        ids = {each.description.id for each in leases}
        leases += [each for each in of_run if each.description.id not in ids]
    return [each for each in leases if not each.released]

"""The hooks through which ``observe`` learns of a workflow's use of locks."""

from __future__ import annotations

from collections.abc import Callable

from temporal_threads.locks.in_workflow.attachment import LeaseAttachment
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.tokens import Tokens
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread

WaitResult = LeaseAttachment | Tokens | BaseException | None
"""How a wait for a lock ended: with a lease, tokens or an error, or with None if it was busy."""


class LeaseObserver:
    """Is told when waits and leases begin and end. This one does nothing; ``observe`` replaces it.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def __init__(self, run: Run) -> None:
        pass

    def wait_began(self, thread: AnyThread, address: Address) -> Callable[[WaitResult], None]:
        """``thread`` has asked for a lock. Give the function to call when its wait ends."""
        return lambda _: None

    def lease_ended(self, lease: LeaseAttachment, *, carried: bool = False) -> None:
        """The lease has been released, lost or handed to the next run. This may be called again."""

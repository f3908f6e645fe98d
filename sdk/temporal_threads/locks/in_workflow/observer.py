"""What a workflow's use of locks tells whoever watches the run."""

from __future__ import annotations

from collections.abc import Callable

from temporal_threads.locks.in_workflow.holds import Hold
from temporal_threads.locks.protocol import Address
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread


class LeaseObserver:
    """Is told of lock waits and holds. This one does nothing; ``observe`` replaces it.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def __init__(self, run: Run) -> None:
        pass

    def lock_asked(
        self, thread: AnyThread, address: Address
    ) -> Callable[[Hold | BaseException | None], None]:
        """Give what to call when the wait ends: with the lease, the error, or None if busy."""
        return lambda _: None

    def lease_ended(self, hold: Hold) -> None:
        """The lease has been released or lost. This may be called again for the same lease."""

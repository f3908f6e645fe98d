"""What the library tells whoever watches a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Observer:
    """Does nothing; ``observe`` has the real one. Its arguments belong to the layers between.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def first_use(self) -> None:
        """The run has begun to use the library."""

    def thread_began(self, thread: Any) -> None:
        """Called in the thread's own task."""

    def thread_ended(self, thread: Any) -> None:
        pass

    def lock_asked(self, thread: Any, address: Any) -> Callable[[Any], None]:
        """Gives what to call with the lease, with None for a busy lock, or with the error."""
        return lambda _: None

    def lease_ended(self, lease: Any) -> None:
        """It was released or lost. It may be called again for the same lease."""

    def items_ended(self, activity: str, succeeded: int, failed: int) -> None:
        """In a fan-out's workflow, with how many more items have ended."""

"""Which thread the running code belongs to.

The place is a context variable, so a bare asyncio task has the place of the code that created it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Place(Protocol):
    """A position in the thread tree, as far as the runtime needs to know it. It is a ``Scope``."""

    @property
    def paused(self) -> bool:
        """Whether an interrupt keeps the code here from running."""

    def become_thread(self) -> None:
        """Make this a thread of the tree, if it is a handler that has not used the library yet."""

    def note_first_cancel(self) -> None:
        """Record that the code here is being given a cancel, and has no earlier one."""


_PLACE: ContextVar[Place | None] = ContextVar("temporal_threads_place", default=None)


def current_place() -> Place | None:
    """Give the caller's place, or None if the caller is in no thread.

    Code in no thread cannot be paused and runs under no lease. Such are the library's system
    tasks, a workflow's ``__init__``, its queries, and interceptors that wrap ours.
    """
    return _PLACE.get()


def set_place(place: Place | None) -> None:
    """Move the current task to ``place``, along with every task that it creates from now on."""
    _PLACE.set(place)


@contextmanager
def outside_threads() -> Iterator[None]:
    """Have the tasks and timers that this block creates belong to the run, and to no thread."""
    token = _PLACE.set(None)
    try:
        yield
    finally:
        _PLACE.reset(token)

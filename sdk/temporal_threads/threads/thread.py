"""A thread as its user holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from enum import StrEnum
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ThreadStatus(StrEnum):
    """Where a thread is in its life. ``COMPLETED``, ``FAILED`` and ``CANCELLED`` are final."""

    PENDING = "pending"
    """Waiting for its turn under ``spawn_each(limit=...)``."""
    RUNNING = "running"
    """Running its code or its failure handler, or waiting for its children to end."""
    PAUSED = "paused"
    """Held still by an interrupt or by an operator."""
    AWAITING_RESCUE = "awaiting_rescue"
    """Failed under ``on_failure=rescue``, and waiting for an operator's decision."""
    COMPLETED = "completed"
    """Ended with a result."""
    FAILED = "failed"
    """Ended with an error."""
    CANCELLED = "cancelled"
    """Ended by a cancel."""


class Thread(ABC, Generic[T_co]):
    """The handle of a thread, as ``spawn``, ``go`` and ``spawn_each`` return it.

    Awaiting the handle is the same as awaiting ``join()``.
    """

    number: int
    """Its position in its parent's spawn order, counted from 1."""
    name: str
    """The ``name`` that it was spawned with, or else the name of its function."""

    @property
    @abstractmethod
    def path(self) -> str:
        """The thread numbers from the entrypoint down to this thread, as in ``"0.2.1"``."""

    @property
    @abstractmethod
    def workflow_id(self) -> str:
        """The ID of the workflow that the thread runs in. Send the thread's signals there."""

    @property
    @abstractmethod
    def status(self) -> ThreadStatus:
        """Whether it is pending, running, paused or awaiting rescue, or how it has ended."""

    @abstractmethod
    def done(self) -> bool:
        """Whether the thread has ended, and with it all its descendants."""

    @abstractmethod
    def cancel(self) -> None:
        """Raise ``asyncio.CancelledError`` in the thread, once, at its current or next await.

        This returns at once; await the thread to wait for its clean-up. It does nothing if the
        thread has ended.

        If the thread's current wait already has a result, the thread gets that result first. A
        thread that is cancelled right after its spawn still runs to its first await, so its
        ``finally`` blocks run. The thread's children are cancelled once its own code has ended.
        """

    @abstractmethod
    async def join(self) -> T_co:
        """Wait for the thread to end, and return its result.

        Cancelling this wait does not cancel the thread.

        Raises:
            ThreadFailedError: The thread failed or was cancelled.
            RuntimeError: The wait could never end, because the thread is the caller, is an ancestor
                of the caller, or is paused until the calling interrupt handler ends.
        """

    def __await__(self) -> Generator[Any, None, T_co]:
        return self.join().__await__()

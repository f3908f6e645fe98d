"""A thread as its user holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from enum import StrEnum
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ThreadStatus(StrEnum):
    """Where a thread is in its life. The last three are final."""

    PENDING = "pending"
    """Waiting for its turn under ``spawn_each(limit=...)``."""
    RUNNING = "running"
    """A thread is also running while it waits for its children at exit."""
    PAUSED = "paused"
    """Held still by an interrupt or by an operator."""
    AWAITING_RESCUE = "awaiting_rescue"
    """Failed under ``on_failure=rescue``, and waiting for an operator's decision."""
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Thread(ABC, Generic[T_co]):
    """What ``spawn`` returns. ``await thread`` is ``await thread.join()``."""

    number: int
    """Its position in its parent's spawn order, counted from 1."""
    name: str

    @property
    @abstractmethod
    def path(self) -> str:
        """The numbers from the entrypoint down, as in ``"0.2.1"``."""

    @property
    @abstractmethod
    def workflow_id(self) -> str:
        """The workflow that the thread runs in, and so the address for its signals."""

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

        Returns at once; await the thread to wait for its clean-up. Harmless if it has ended.
        """

    @abstractmethod
    async def join(self) -> T_co:
        """Wait for the thread to end and give its result.

        Raises ``ThreadFailedError`` if it failed or was cancelled. Cancelling this wait does not
        cancel the thread.
        """

    def __await__(self) -> Generator[Any, None, T_co]:
        return self.join().__await__()

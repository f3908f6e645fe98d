"""A lease as its holder sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from datetime import datetime
from types import TracebackType
from typing import Any, Self

from temporal_threads.errors import LockLostError, LockTimeoutError
from temporal_threads.runtime.durations import Duration


class Lease(ABC):
    """The right to use a resource. ``async with lease:`` makes the rest of it a lock block."""

    resource: str
    token: int
    """The fencing token, which rises with every grant of this resource."""

    @property
    @abstractmethod
    def held(self) -> bool:
        """False once it has been released or lost."""

    @property
    @abstractmethod
    def deadline(self) -> datetime | None:
        """When it expires, on the server's clock."""

    @abstractmethod
    async def extend(self, duration: Duration) -> None:
        """Move the deadline ``duration`` later. It counts once the lock has confirmed it.

        Raises ``LockLostError`` if the lease ends first.
        """

    @abstractmethod
    async def unlock(self) -> None:
        """Release it, once the activities started under it have ended. Twice is harmless."""

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

    def __repr__(self) -> str:
        return f"<Lease on {self.resource!r}, token {self.token}{'' if self.held else ', ended'}>"


def timed_out(resource: str) -> LockTimeoutError:
    return LockTimeoutError(
        f"the lock on {resource!r} was not granted in time: it is held, or no worker serves the "
        "lock task queue",
        resource=resource,
    )


def lost(resource: str, token: int, reason: str, *, non_retryable: bool = False) -> LockLostError:
    return LockLostError(
        f"the lease on {resource!r} (token {token}) is lost: {reason}",
        resource=resource,
        token=token,
        non_retryable=non_retryable,
    )


def already_held(resource: str) -> RuntimeError:
    return RuntimeError(
        f"locking {resource!r} would wait for ever: this task, or a block round it, already "
        "holds it. Locks are not reentrant; pass the lease down instead"
    )


class Acquisition:
    """A request for a lock, which is made by ``await`` or by ``async with``."""

    def __init__(self, acquire: Callable[[], Coroutine[Any, Any, Lease]]) -> None:
        self._acquire = acquire
        self._lease: Lease | None = None

    def __await__(self) -> Generator[Any, None, Lease]:
        return self._once().__await__()

    async def __aenter__(self) -> Lease:
        self._lease = await self._once()
        return await self._lease.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._lease is not None
        await self._lease.__aexit__(kind, error, traceback)

    def _once(self) -> Coroutine[Any, Any, Lease]:
        acquire, self._acquire = self._acquire, _already_used
        return acquire()


def _already_used() -> Coroutine[Any, Any, Lease]:
    raise RuntimeError("this request for a lock has been made already: ask for the lock again")

"""The interface of a lease and its errors, shared by holders in workflows and in processes."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from types import TracebackType
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar

from temporalio import workflow

from temporal_threads.compat.bytecode import caller_discards_result
from temporal_threads.errors import LockLostError, LockTimeoutError
from temporal_threads.proto.locks_pb2 import Notice
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.gates import ReplayGate

MAX_STALE_GRANTS = 3
"""How often in a row a grant may expire before its caller sees it, as when that process is paused.

The caller asks again each time. If that keeps happening, the lease is too short to be of any use.
"""


LeaseOutcome = Literal["released", "lost"]
OUTCOMES: dict[int, LeaseOutcome] = {Notice.RELEASED: "released", Notice.LOST: "lost"}

Held = TypeVar("Held", bound=AbstractAsyncContextManager[Any, Any])


class Lease(ABC):
    """The right to use a resource, until that right is released or lost.

    A lease that was taken with ``await`` can still be used as ``async with lease:``. That block
    behaves like the block of ``async with mutex.lock(...)``, and releases the lease at its end.
    """

    resource: str
    """The name of the resource. For a pool's lease, it is the member that was granted."""
    token: int
    """The fencing token, which rises with every grant of this resource."""
    previous_outcome: LeaseOutcome | None = None
    """How the lease before this one ended, or None if the lock does not know.

    After ``"lost"``, its holder may have left the resource in any state.
    """

    @property
    @abstractmethod
    def held(self) -> bool:
        """Whether the lease is still valid. It is false once the lease is released or lost."""

    @property
    @abstractmethod
    def deadline(self) -> datetime | None:
        """When the lease expires, on the server's clock. None if it has no ``unlock_timeout``."""

    @abstractmethod
    async def extend(self, duration: Duration) -> None:
        """Move the deadline ``duration`` later, and wait until the lock has confirmed that.

        Raises ``LockLostError`` if the lease ends first.
        """

    @abstractmethod
    async def unlock(self) -> None:
        """Release the lease, once the work that was started under it has ended.

        Calling this again does nothing. Raises ``LockLostError`` if the lease was released behind
        the caller's back, because the thread that owned it has ended.
        """

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

    @abstractmethod
    def _note_unused(self) -> None:
        """Note that the user never got this lease, so it leaves ``previous_outcome`` as it was."""

    def __repr__(self) -> str:
        return f"<Lease on {self.resource!r}, token {self.token}{'' if self.held else ', ended'}>"


def timed_out(resource: str) -> LockTimeoutError:
    """Make the error for a request that was not granted within its ``wait_timeout``."""
    return LockTimeoutError(
        f"the lock on {resource!r} was not granted in time: it is held, or no worker serves the "
        "lock task queue",
        resource=resource,
    )


def lost(resource: str, token: int, reason: str, *, non_retryable: bool = False) -> LockLostError:
    """Make the error for a lease that ended before its holder released it."""
    return LockLostError(
        f"the lease on {resource!r} (token {token}) is lost: {reason}",
        resource=resource,
        token=token,
        non_retryable=non_retryable,
    )


def already_held(resource: str) -> RuntimeError:
    """Make the error for a caller that asks for a lock which it already holds."""
    return RuntimeError(
        f"locking {resource!r} would wait for ever: this task, or the code that started it, "
        "already holds it. Locks are not reentrant; pass the lease down instead"
    )


_NOT_AWAITED = (
    "this request for a lock is never awaited, so it locks nothing: write "
    "`async with mutex.lock(...):` or `lease = await mutex.lock(...)`"
)


class Acquisition(Generic[Held]):
    """A request for a lock that has not been sent yet.

    Either ``await`` or ``async with`` sends it and gives the lease. It can be used only once.

    A call that drops it on the spot is refused. One that is kept and never used gives a warning, as
    a coroutine does: a request may rightly be made long before it is awaited, or be cancelled.
    """

    def __init__(self, acquire: Callable[[], Coroutine[Any, Any, Held]]) -> None:
        self._acquire: Callable[[], Coroutine[Any, Any, Held]] = _already_used
        self._block: AbstractAsyncContextManager[Any, Any] | None = None
        if caller_discards_result() and (not workflow.in_workflow() or ReplayGate.LEASES.is_open()):
            raise TypeError(_NOT_AWAITED)
        self._acquire = acquire

    def __del__(self) -> None:
        if self._acquire is not _already_used:
            warnings.warn(_NOT_AWAITED, RuntimeWarning, stacklevel=2)

    def __await__(self) -> Generator[Any, None, Held]:
        return self.take_over()().__await__()

    async def __aenter__(self) -> Held:
        self._block = held = await self.take_over()()
        await held.__aenter__()
        return held

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._block is not None
        await self._block.__aexit__(kind, error, traceback)

    def take_over(self) -> Callable[[], Coroutine[Any, Any, Held]]:
        """Use the request up, and give the function that sends it."""
        acquire, self._acquire = self._acquire, _already_used
        return _already_used() if acquire is _already_used else acquire


def _already_used() -> NoReturn:
    raise RuntimeError("this request for a lock has been made already: ask for the lock again")

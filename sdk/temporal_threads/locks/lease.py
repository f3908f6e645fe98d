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

    **Its owner.** A block owns its lease. The owner of a lease without a block depends on who took
    it:

    - A thread from ``spawn`` or ``go``, or an asyncio task in such a thread: that thread.
    - The run method, a signal or update handler, or an asyncio task in either: the run.
    - A script or an activity: the calling asyncio task. Once that task has returned, the owner is
      the script's event loop, or the activity.

    The lease is released when its owner ends, or when the handler or task that took it fails or is
    cancelled, whether or not anything still refers to it. After such a release, ``unlock``,
    ``extend`` and ``async with`` raise ``LockLostError``. In a workflow, a loss cancels the owner
    and fails it with ``LockLostError``.

    **Work under it, in a workflow.** A release waits for the activities, threads, child workflows
    and Nexus operations that were started under the lease. If the holder has failed or been
    cancelled, it cancels them first.

    - Once a handler has returned with a lease, all the work that the run starts is under it. So are
      the tasks and threads that the run method or any handler has begun since the grant. The run
      method, the handlers and older tasks go on freely after the release.
    - A child workflow inherits the lease only if its worker has the plugin. It keeps the lease when
      it continues as new, and sends the same commands as it would without the lease. Its code
      learns of a loss when the holder's cancel reaches it. So a child that no worker runs keeps a
      lost lock until it ends, or until ``lock release --force``.
    - The handler of a Nexus operation is told nothing of the lease, so only the holder can cancel
      the operation.
    - An activity's worker cancels an attempt that the workflow has stopped waiting for. It sees a
      timeout by its next check of the lease. To find an attempt that was completed from outside, by
      its ID, it asks one workflow at each check, in turn.

    **The grace period after a release.** If work may still be running unseen, the lock waits for
    ``grace`` even after a release. That is so if an attempt of an activity has timed out, or a
    child-workflow thread was terminated or timed out. It is also so if an ordinary child workflow
    or a Nexus operation has ended in any way but success, or a child has left work running.
    """

    resource: str
    """The name of the resource. For a pool's lease, it is the member that was granted."""
    token: int
    """The fencing token, which rises with every grant of this resource.

    It keeps up with the server's clock in microseconds, so store it as a 64-bit integer.
    """
    previous_outcome: LeaseOutcome | None = None
    """How the lease before this one ended. Clean the resource up unless it is ``"released"``.

    - ``"released"``: its holder unlocked it or left its block, even by an exception or a cancel.
    - ``"lost"``: its holder was terminated, killed or reset, outstayed its deadline, or had the
      lease revoked. Or the holder lost track of work under the lease, as when an attempt timed out
      because its worker died.
    - None: the lock does not know. It is new, was last used before the Temporal namespace's
      retention period, or has just recovered from a terminate or a reset. Or the previous holder
      ran the library's first release.

    A pool and its members' mutexes tell each other the outcome. Readers pass a loss on until a
    writer has had the lock, and a reader's own loss counts too. A semaphore's permits have no
    identity, so it tells each loss to the next caller that it grants.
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
        """Add ``duration`` to the deadline, and wait until the lock has confirmed that.

        The extension counts only once it is confirmed, so ask well before the deadline. A lease
        that has no ``unlock_timeout`` stays without a deadline.

        Raises:
            LockLostError: The lease was lost first, or was released because its owner ended.
            RuntimeError: The lease has been unlocked.
            LimitError: A script or an activity has extended this lease 1,000 times.
        """

    @abstractmethod
    async def unlock(self) -> None:
        """Release the lease, once the work that was started under it has ended.

        Calling this again does nothing. If the caller is a thread or a task that was started under
        the lease, the other threads and tasks of its parent go on. So a loop can take a lease for
        each thread that it starts, and leave that thread to unlock it.

        Raises:
            LockLostError: The lease was already released because its owner ended. In a script or an
                activity, the first call also raises this if the lease was lost.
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

    Either ``await`` or ``async with`` sends it and gives the lease. It can be used only once, and a
    second use raises ``RuntimeError``.

    A call such as ``mutex.lock(...)`` that stands as a statement of its own would lock nothing, so
    it raises ``TypeError``. A request that is kept and never used gives a ``RuntimeWarning``, as a
    coroutine does.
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

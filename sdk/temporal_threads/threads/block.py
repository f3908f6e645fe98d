"""``async with scope():``"""

from __future__ import annotations

import asyncio
from contextlib import AbstractAsyncContextManager
from types import TracebackType

from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.place import current_place, set_place
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS
from temporal_threads.threads.failures import find_bug
from temporal_threads.threads.tree import ThreadScope, owning_scope


class Block:
    """A scope inside the caller's, which is the current task's place from ``enter`` to ``exit``.

    ``scope()`` and lock blocks are built on it.
    """

    def __init__(self, action: str) -> None:
        """``action`` says what the caller is doing, for the error if its thread has ended."""
        self.scope: ThreadScope = owning_scope(action).open_block()
        self._outside = current_place()

    def enter(self) -> None:
        set_place(self.scope)

    def step_out(self) -> None:
        """Undo ``enter``, and leave the scope open: it keeps its threads until ``exit``."""
        set_place(self._outside)

    async def exit(self, error: BaseException | None) -> None:
        """Close the scope, which ``error`` is leaving. Raises if another exception replaces it."""
        thread = self.scope.thread
        if not thread.run.alive():
            return
        # An abandoned async generator is closed by whichever task drops it, so this may be another.
        if current_place() is self.scope:
            set_place(self._outside)
        if error is not None and find_bug(error, thread.tree.failure_types):
            await self.scope.close_block_after_bug(error)
        else:
            await self.scope.close_block(error)


class _TimedBlock:
    """The context manager that ``scope()`` gives: a block, and the timer for its timeout."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._block: Block | None = None

    async def __aenter__(self) -> None:
        if self._block is not None:
            raise RuntimeError("a scope() can be entered only once: call scope() again")
        run = owning_scope("open a scope").thread.run
        if self._timeout is not None:
            # The timer is started first, as it may be refused.
            delay = max(self._timeout, SHORTEST_TIMER_SECONDS)
            self._timer = run.loop.call_later(delay, self._time_out)
        self._block = Block("open a scope")
        self._block.enter()

    def _time_out(self) -> None:
        assert self._block is not None
        self._block.scope.time_out()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._block is not None
        try:
            await self._block.exit(error)
        finally:
            if self._timer is not None and self._block.scope.thread.run.alive():
                self._timer.cancel()


def scope(*, timeout: Duration | None = None) -> AbstractAsyncContextManager[None, None]:
    """Return an ``async with`` block that ends only after the threads spawned inside it.

    At its end, the block waits for those threads, and then cancels its background threads and waits
    for their clean-up. If the block's code raises, all its threads are cancelled first.

    If that exception is a bug, such as ``KeyError``, the block waits only for clean-up that needs
    no server, so that the bug fails the same workflow task. If you catch the exception, the rest of
    the clean-up goes on beside your code, and the enclosing scope waits for it.

    A cancelled activity is waited for only as its ``cancellation_type`` says. Do not ``yield``
    inside the block, except in an ``@asynccontextmanager``.

    Args:
        timeout: A ``timedelta`` or seconds, after which the block and its threads are cancelled.

    Raises:
        ThreadFailedError: A thread failed and nobody waited for it, or a background thread failed.
        TimeoutError: The timeout passed. This is raised once the threads have cleaned up.
    """
    return _TimedBlock(None if timeout is None else seconds(timeout, "timeout"))

"""``async with scope():``"""

from __future__ import annotations

import asyncio
from contextlib import AbstractAsyncContextManager
from types import TracebackType

from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.run import PLACE
from temporal_threads.threads.scope import Scope
from temporal_threads.threads.tree import open_scope


class Block:
    """Makes a new scope the current task's place, from ``enter`` to ``exit``."""

    def __init__(self, action: str) -> None:
        self.scope: Scope = open_scope(action).open_block()
        self._outside = PLACE.get()

    def enter(self) -> None:
        PLACE.set(self.scope)

    async def exit(self, error: BaseException | None) -> None:
        if not self.scope.thread.run.alive():
            return
        # An abandoned async generator is closed by whichever task drops it.
        if PLACE.get() is self.scope:
            PLACE.set(self._outside)
        await self.scope.close_block(error)


class _TimedBlock:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._block: Block | None = None

    async def __aenter__(self) -> None:
        if self._block is not None:
            raise RuntimeError("a scope() can be entered only once: call scope() again")
        block = self._block = Block("open a scope")
        block.enter()
        if self._timeout is not None:
            self._timer = block.scope.thread.run.loop.call_later(
                max(self._timeout, 0.001), block.scope.time_out
            )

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
    """A block that ends only after the threads spawned inside it.

    It exits as a thread does: it waits for them, cancels those started by ``go``, and raises
    ``ThreadFailedError`` for failures that nobody waited for. If the block raises, they are all
    cancelled first. After ``timeout`` the block and its threads are cancelled, and
    ``TimeoutError`` is raised once they have cleaned up.
    """
    return _TimedBlock(None if timeout is None else seconds(timeout, "timeout"))

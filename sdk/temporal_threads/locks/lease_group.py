"""Several leases that were taken together, by ``lock_all`` or ``acquire_all``."""

from __future__ import annotations

from contextlib import AsyncExitStack
from types import TracebackType
from typing import Self

from temporal_threads.locks.lease import Lease


class LeaseGroup(tuple[Lease, ...]):
    """A tuple of leases that were taken together, in the order in which they were asked for.

    Each has its own token, and can be extended, unlocked or lost by itself. ``async with`` makes
    one block of them all, which the loss of any one cancels. Without a block, call ``unlock``.
    """

    _blocks: AsyncExitStack | None = None

    async def unlock(self) -> None:
        """Unlock every lease, even if unlocking one of them raises."""
        async with AsyncExitStack() as unlocks:
            for lease in self:
                unlocks.push_async_callback(lease.unlock)

    async def __aenter__(self) -> Self:
        if self._blocks is not None:
            raise RuntimeError("these leases have had their block: lock again")
        entered = 0
        try:
            async with AsyncExitStack() as blocks:
                for lease in self:
                    await blocks.enter_async_context(lease)
                    entered += 1
                self._blocks = blocks.pop_all()
        except Exception:
            await LeaseGroup(self[entered + 1 :]).unlock()
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._blocks is not None
        await self._blocks.__aexit__(kind, error, traceback)

"""The workflows that hold, extend, fail to get and lose a lock for a process."""

import asyncio

from temporal_threads import LockLostError, LockTimeoutError, Mutex, thread


@thread
async def unused() -> None:
    """A worker hosts locks only if it has a workflow."""


async def raises(error, awaitable):
    try:
        await asyncio.ensure_future(awaitable)
    except error:
        return True
    return False


async def play(stage):
    mutex, other = Mutex("ns", client=stage.client), Mutex("ns", client=stage.client)

    async def wait():
        await other.lock("r", 60, wait_timeout=1)

    async def overstay():
        async with mutex.lock("r", 3, grace=1):
            await asyncio.Future()

    lease = await mutex.lock("r", 60)
    await lease.extend(60)
    assert await other.try_lock("r", 60) is None
    assert await raises(LockTimeoutError, wait())
    await lease.unlock()
    assert await raises(LockLostError, overstay())
    await stage.queued("mutex:ns:r", 0, 0)

"""A member's mutex recalls its loan: for a caller that only tries, and for one that waits."""

from temporal_threads import Mutex, ResourcePool, spawn, thread
from tests.histories.programs import step

POOL, MUTEX = ResourcePool("ns", "bots"), Mutex("ns")


async def directly() -> int:
    await step("gate-asks")
    async with MUTEX.lock("penguin", 60) as lease:
        return lease.token


@thread
async def main() -> list[bool]:
    await POOL.add("penguin")
    waiter = spawn(directly)
    async with POOL.acquire(60) as lease:
        refused = await MUTEX.try_lock("penguin", 60) is None
        await step("gate-holds")
    return [refused, await waiter > lease.token]


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-holds")
    stage.open("gate-asks")
    await stage.queued("mutex:ns:penguin", 1, 1)
    stage.open("gate-holds")
    assert await handle.result() == [True, True]

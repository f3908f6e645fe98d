"""A member that is drained while it is held, and restored to two waiters of different priority."""

from temporal_threads import ResourcePool, spawn, thread, wait_all
from tests.histories.programs import step

POOL = ResourcePool("ns", "bots")
LOCK_ID = "pool:ns:bots"


async def use(priority: int) -> int:
    async with POOL.acquire(60, priority=priority) as lease:
        await step(f"priority-{priority}-after-{lease.previous_outcome}")
    return lease.token


@thread
async def main() -> list[int]:
    await POOL.add("bot")
    async with POOL.acquire(60):
        await POOL.drain("bot", reason="battery")
    return await wait_all(spawn(use, 5), spawn(use, 1))


async def play(stage):
    handle = await stage.start(main)
    await stage.queued(LOCK_ID, 0, 2)
    await ResourcePool("ns", "bots", client=stage.client).restore("bot")
    last, first = await handle.result()
    assert first < last
    await stage.reached("priority-1-after-released")
    await stage.queued(LOCK_ID, 0, 0)

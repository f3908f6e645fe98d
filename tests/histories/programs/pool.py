"""A pool's members, labels, and the mutex that each lease also holds."""

from temporal_threads import Mutex, ResourcePool, spawn, thread
from tests.histories.programs import step

POOL = ResourcePool("ns", "bots")


async def use(system: str) -> str:
    async with POOL.acquire(60, labels={"os": system}) as lease:
        await lease.extend(60)
        return await step(lease.resource)


async def use_later(system: str) -> str:
    await step("gate-asks")
    return await use(system)


@thread
async def main() -> list[str]:
    await POOL.add("penguin", labels={"os": "linux"})
    early = spawn(use, "mac")
    blocked = spawn(use_later, "linux")
    async with Mutex("ns").lock("penguin", 60):
        await step("gate-holds")
    used = [await blocked]
    await POOL.add("apple", labels={"os": "mac"})
    used.append(await early)
    await POOL.remove("penguin")
    return [*used, await step(f"tried-{await POOL.try_acquire(60, labels={'os': 'linux'})}")]


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-holds")
    stage.open("gate-asks")
    await stage.queued("mutex:ns:penguin", 1, 1)
    stage.open("gate-holds")
    assert await handle.result() == ["penguin", "apple", "tried-None"]

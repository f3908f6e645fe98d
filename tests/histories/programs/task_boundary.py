"""Requests and a recall that start no timer, whose tasks get a marker instead."""

from temporal_threads import Mutex, ResourcePool, spawn, thread
from tests.histories.programs import step

POOL, MUTEX = ResourcePool("ns", "bots"), Mutex("ns")


async def directly() -> None:
    await step("gate-asks")
    async with MUTEX.lock("penguin", 600):
        await step("holds-directly")


@thread
async def main() -> None:
    for name in ("first", "second", "third"):
        async with MUTEX.lock("r", 600):
            await step(name)
        if name == "second":
            # The second request follows a release at once, and so needs no marker. The third does.
            await step("between")
    await POOL.add("penguin")
    waiter = spawn(directly)
    async with POOL.acquire(600):
        await step("gate-holds")
    await waiter


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-holds")
    stage.open("gate-asks")
    await stage.queued("mutex:ns:penguin", 1, 1)
    stage.open("gate-holds")
    await handle.result()

"""A pool that continues as new with members, loans, a holder and a waiter, and then uses each."""

from temporal_threads import Limits, Mutex, ResourcePool, thread
from tests.histories.programs import step

LIMITS = Limits(signals=30)
POOL_ID = "pool:ns:bots"
POOL = ResourcePool("ns", "bots")


@thread
async def fill() -> None:
    await POOL.add("penguin", labels={"os": "linux"})
    await POOL.add("apple", labels={"os": "mac"})


@thread
async def holder(name: str, os: str) -> int:
    async with POOL.acquire(60, labels={"os": os}) as lease:
        await step(f"{name}-{lease.resource}")
    return lease.token


@thread
async def directly() -> int:
    async with Mutex("ns").lock("apple", 60) as lease:
        return lease.token


async def play(stage):
    await stage.run(fill, id="fill")
    earlier = await stage.run(holder, "earlier", "mac", id="earlier")
    first = await stage.start(holder, "gate-holds", "linux", id="first")
    await stage.reached("gate-holds-penguin")
    second = await stage.start(holder, "waited", "linux", id="second")
    await stage.queued(POOL_ID, 1, 1)
    pool = stage.lock(POOL_ID)
    run_id = (await pool.describe()).run_id
    while (await pool.describe()).run_id == run_id:
        await pool.signal("temporal-threads.wake")
        await stage.queued(POOL_ID, 1, 1)
    stage.open("gate-holds-penguin")
    assert await first.result() < await second.result()
    # The new run uses a loan that the old one took, and then gives it back.
    later = await stage.run(holder, "later", "mac", id="later")
    assert earlier < later < await stage.run(directly, id="directly")

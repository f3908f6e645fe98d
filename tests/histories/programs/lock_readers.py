"""Readers in a workflow and a process, a writer that they do not pass, and an urgent writer."""

import asyncio

from temporal_threads import Mutex, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def caller(name: str, shared: bool, priority: int) -> int:
    async with Mutex("ns").lock("r", 60, shared=shared, priority=priority) as lease:
        await step(f"{name}-after-{lease.previous_outcome}")
    return lease.token


async def play(stage):
    async def read_late():
        async with Mutex("ns", client=stage.client).lock("r", 60, shared=True, priority=4) as lease:
            return lease.token

    first = await stage.start(caller, "gate-reads", True, 3, id="first")
    await stage.reached("gate-reads-after-None")
    beside = await stage.run(caller, "reads", True, 3, id="beside")
    writer = await stage.start(caller, "writes", False, 3, id="writer")
    await stage.queued(LOCK_ID, 1, 1)
    late = asyncio.ensure_future(read_late())
    await stage.queued(LOCK_ID, 1, 2)
    urgent = await stage.start(caller, "hurries", False, 1, id="urgent")
    await stage.queued(LOCK_ID, 1, 3)
    stage.open("gate-reads-after-None")
    assert (
        await first.result() < beside < await urgent.result() < await writer.result() < await late
    )
    await stage.queued(LOCK_ID, 0, 0)

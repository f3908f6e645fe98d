"""A lock workflow that is reset with a holder and a waiter, and takes back no grant."""

from temporal_threads import Mutex, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str) -> int:
    async with Mutex("ns").lock("r", 60) as lease:
        await step(name)
    return lease.token


async def play(stage):
    earlier = await stage.run(holder, "earlier", id="earlier")
    first = await stage.start(holder, "gate-holds", id="first")
    await stage.reached("gate-holds")
    second = await stage.start(holder, "waited", id="second")
    await stage.queued(LOCK_ID, 1, 1)
    rewound = await stage.reset(stage.lock(LOCK_ID), "external_workflow_execution_signaled")
    await stage.happened(rewound, "workflow_execution_continued_as_new")
    await stage.queued(LOCK_ID, 1, 1)
    stage.open("gate-holds")
    assert earlier < await first.result() < await second.result()
    await stage.queued(LOCK_ID, 0, 0)

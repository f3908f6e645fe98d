"""Three threads and two permits."""

from temporal_threads import Semaphore, spawn_each, thread, wait_all
from tests.histories.programs import step


async def holder(number: int) -> int:
    async with Semaphore("ns").acquire("s", 60, permits=2) as lease:
        await step("gate-holds")
    return lease.token


@thread
async def main() -> list[int]:
    return await wait_all(*spawn_each(holder, range(3)))


async def play(stage):
    handle = await stage.start(main)
    await stage.queued("semaphore:ns:s", 2, 1)
    stage.open("gate-holds")
    assert len(set(await handle.result())) == 3
    await stage.queued("semaphore:ns:s", 0, 0)

"""Two threads take two locks in opposite orders, and the later request gives up."""

from temporal_threads import DeadlockError, Mutex, spawn, thread, wait_all
from tests.histories.programs import step

MUTEX = Mutex("ns")


async def both(first: str, second: str) -> int:
    try:
        async with MUTEX.lock(first, 600):
            await step(f"gate-{first}")
            async with MUTEX.lock(second, 600):
                return 0
    except DeadlockError as error:
        return len(error.cycle)


@thread
async def main() -> list[int]:
    return await wait_all(spawn(both, "a", "b"), spawn(both, "b", "a"))


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-a", "gate-b")
    stage.open("gate-a")
    await stage.queued("mutex:ns:b", 1, 1)
    stage.open("gate-b")
    assert await handle.result() == [0, 2]

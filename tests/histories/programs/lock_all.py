"""A mutex and a semaphore together: a process that gives up on them, and a workflow that waits."""

from temporal_threads import LockTimeoutError, Mutex, Semaphore, lock_all, thread
from tests.histories.programs import step


def both(client=None, **options):
    return lock_all(
        Semaphore("ns", client=client).acquire("s", 60, permits=1),
        Mutex("ns", client=client).lock("r", 60),
        **options,
    )


@thread
async def holder() -> None:
    async with Semaphore("ns").acquire("s", 60, permits=1):
        await step("gate-holds")


@thread
async def main() -> list[str]:
    async with both() as leases:
        return [await step(lease.resource) for lease in leases]


async def play(stage):
    await stage.start(holder, id="holder")
    await stage.reached("gate-holds")
    try:
        await both(stage.client, wait_timeout=0)
    except LockTimeoutError:
        await stage.queued("mutex:ns:r", 0, 0)
    else:
        raise AssertionError("the process got a semaphore that was held")
    handle = await stage.start(main)
    await stage.queued("semaphore:ns:s", 1, 1)
    await stage.queued("mutex:ns:r", 1, 0)
    stage.open("gate-holds")
    assert await handle.result() == ["s", "r"]
    await stage.queued("mutex:ns:r", 0, 0)
    await stage.queued("semaphore:ns:s", 0, 0)

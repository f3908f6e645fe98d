"""A lock whose host reports a closed holder, and whose next token is taken from the clock."""

from temporal_threads import Mutex, thread
from tests.histories.programs import step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str) -> int:
    async with Mutex("ns").lock("r", None, grace=1.5) as lease:
        await step(name)
    return lease.token


async def play(stage):
    first = await stage.start(holder, "gate-holds", id="first")
    await stage.reached("gate-holds")
    second = await stage.start(holder, "waited", id="second")
    [ticket] = (await stage.queued(LOCK_ID, 1, 1)).holders
    await first.terminate()
    assert await second.result() > ticket.token + 1_000_000
    await stage.queued(LOCK_ID, 0, 0)

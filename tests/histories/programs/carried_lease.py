"""A lease that crosses continue-as-new twice while another caller waits. One run claims it late."""

from temporalio import workflow

from temporal_threads import Mutex, thread
from tests.histories.programs import step

MUTEX = Mutex("ns")


@thread
async def main(tokens: list[int]) -> list[int]:
    if len(tokens) == 2:
        await step("unclaimed")
    async with MUTEX.lock("r", 600, carry=True) as lease:
        tokens = [*tokens, lease.token]
        await step(f"gate-run-{len(tokens)}")
        if len(tokens) < 3:
            workflow.continue_as_new(tokens)
        await lease.extend(60)
    return tokens


@thread
async def waiter() -> int:
    async with MUTEX.lock("r", 600) as lease:
        return lease.token


async def play(stage):
    handle = await stage.start(main, [])
    await stage.reached("gate-run-1")
    waiting = await stage.start(waiter, id="waiter")
    await stage.queued("mutex:ns:r", 1, 1)
    for number in (1, 2, 3):
        stage.open(f"gate-run-{number}")
    first, *later = await handle.result()
    assert later == [first, first]
    assert await waiting.result() > first

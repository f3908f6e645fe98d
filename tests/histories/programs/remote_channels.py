"""Channels in the arguments of child workflows: credit, a large value, a select, and a new run."""

from contextlib import suppress

from temporalio import workflow

from temporal_threads import Channel, ChildWorkflow, select, spawn, thread
from tests.histories.programs import step


@thread
async def grandchild(words: Channel[str], jobs: Channel[int]) -> None:
    await words.send(f"job{await jobs.receive()}")


@thread
async def child(again: bool, words: Channel[str], jobs: Channel[int]) -> None:
    if not again:
        for number in range(12):
            await words.send(str(number))
        await words.send("x" * 5000)
        workflow.continue_as_new(args=[True, words, jobs])
    below = spawn(grandchild, words, jobs, placement=ChildWorkflow())
    await below
    with suppress(TimeoutError):
        await jobs.receive(timeout=0.01)
    await step(f"picked-{(await select(jobs, below)).index}")
    words.close()


@thread
async def main() -> int:
    words, jobs = Channel[str](20), Channel[int](1)
    jobs.send_nowait(7)
    spawn(child, False, words, jobs, placement=ChildWorkflow())
    heard = [word[:4] async for word in words]
    await step("-".join(heard))
    return len(heard)


async def play(stage):
    assert await stage.run(main) == 14

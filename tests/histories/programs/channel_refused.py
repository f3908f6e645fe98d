"""The first release refuses a channel as a child's argument, and this code does without."""

from temporal_threads import Channel, ChildWorkflow, spawn, thread
from tests.histories.programs import step


@thread
async def report(progress: Channel[int]) -> None:
    await progress.send(1)


@thread
async def main() -> int:
    progress = Channel[int](1)
    try:
        await spawn(report, progress, placement=ChildWorkflow())
    except TypeError:
        await spawn(report, progress)
    await step("reported")
    return await progress.receive()


async def play(stage):
    assert await stage.run(main) == 1

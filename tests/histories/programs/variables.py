"""Each operation on a variable: by a task, a child workflow and a grandchild."""

from temporal_threads import ChildWorkflow, Variable, spawn, thread
from tests.histories.programs import PLACEMENTS, step

TOTAL = Variable("total", int)


@thread
async def changes() -> None:
    await TOTAL.set(await TOTAL.get() + 1)
    await TOTAL.update(lambda total: total * 2)
    await step(f"saw-{await TOTAL.add(1)}")


@thread
async def grandchild() -> None:
    await TOTAL.add(100)


@thread
async def watches() -> int:
    await TOTAL.wait_until(lambda total: total >= 9)
    await spawn(grandchild, placement=ChildWorkflow())
    return await TOTAL.get()


@thread
async def main() -> int:
    TOTAL.declare(0)
    watcher = spawn(watches, placement=ChildWorkflow())
    for placement in PLACEMENTS:
        await spawn(changes, placement=placement)
    return await watcher


async def play(stage):
    assert await stage.run(main) == 109

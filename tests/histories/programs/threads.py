"""Spawning in both placements, and the wait at a thread's exit."""

from temporalio import workflow

from temporal_threads import current_thread, go, spawn, spawn_each, thread, wait_all
from tests.histories.programs import PLACEMENTS, forever, step


@thread
async def leaf(name: str) -> str:
    await step(name)
    return current_thread().path


@thread
async def parent() -> None:
    spawn(step, "outlives-its-parent")


@thread
async def background() -> None:
    try:
        await forever()
    finally:
        await step("background-cleans-up")


@thread
async def main() -> list[str]:
    paths = []
    for placement in PLACEMENTS:
        go(background, placement=placement)
        await spawn(parent, name="parent", placement=placement)
        paths += await wait_all(*spawn_each(leaf, "abc", limit=2, placement=placement))
    spawn(workflow.sleep, 0.01)
    return paths


async def play(stage):
    assert await stage.run(main) == ["0.3", "0.4", "0.5", "0.8", "0.9", "0.10"]

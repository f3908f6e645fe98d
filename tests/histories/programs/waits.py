"""Waiting for all, the first, any, and until all have settled."""

import asyncio

from temporalio.exceptions import ApplicationError

from temporal_threads import all_settled, spawn, thread, wait_all, wait_any, wait_first
from tests.histories.programs import PLACEMENTS, forever, step


@thread
async def quick(name: str) -> str:
    return await step(name)


@thread
async def loser() -> None:
    try:
        await forever()
    finally:
        await step("loser-cleans-up")


@thread
async def failing() -> None:
    raise ApplicationError("planned")


@thread
async def main() -> list[str]:
    results = await wait_all(spawn(quick, "a"), spawn(quick, "b"))
    for at in PLACEMENTS:
        results.append(await wait_first(spawn(loser, placement=at), spawn(quick, "first")))
        results.append(await wait_any(spawn(failing, placement=at), spawn(quick, "any")))
    await all_settled(spawn(quick, "thread"), None, asyncio.create_task(step("task")))
    return results


async def play(stage):
    assert await stage.run(main) == ["a", "b", "first", "any", "first", "any"]

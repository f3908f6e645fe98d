"""A workflow with two fan-outs that never end, one of which has a hostile name."""

import asyncio

from temporalio import activity, workflow

from temporal_threads import for_each


@activity.defn
async def load(row: int) -> None:
    if row:
        await asyncio.Event().wait()


@activity.defn(name="[bold]x\x1b[2J\nerror: forged")
async def hostile(row: int) -> None:
    await asyncio.Event().wait()


@workflow.defn
class Importing:
    @workflow.run
    async def run(self) -> None:
        await asyncio.gather(
            for_each(load, range(1200), concurrency=2, start_to_close_timeout=600),
            for_each(hostile, range(1), start_to_close_timeout=600),
        )

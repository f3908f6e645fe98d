"""The 500th command of a workflow task goes at once, and the 501st waits for the next task."""

import asyncio

from temporalio import workflow

from temporal_threads import thread
from tests.histories.programs import MINUTE


def start(name: str) -> workflow.ActivityHandle[str]:
    return workflow.start_activity(name, start_to_close_timeout=MINUTE)


@thread
async def main() -> list[str]:
    # An activity that is cancelled in the task that starts it counts, but leaves no event. That
    # keeps the recording small.
    fillers = [start("filler") for _ in range(499)]
    kept = [start("fits"), start("waits")]
    await asyncio.sleep(0)
    for filler in fillers:
        filler.cancel()
    await asyncio.gather(*fillers, return_exceptions=True)
    return await asyncio.gather(*kept)


async def play(stage):
    handle = await stage.start(main)
    assert await handle.result() == ["fits", "waits"]
    await stage.happened(handle, "timer_fired")

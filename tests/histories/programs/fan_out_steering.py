"""A fan-out that an operator pauses, widens and resumes."""

import asyncio
from contextlib import suppress

from temporal_threads import FanOutControl, ThreadCommandError, for_each, thread
from tests.histories.programs import MINUTE


@thread
async def main() -> int:
    report = await for_each("gate-item", range(5), concurrency=1, start_to_close_timeout=MINUTE)
    return report.succeeded


async def play(stage):
    handle = await stage.start(main)
    control = FanOutControl(stage.client, handle.id)
    await stage.reached("gate-item")
    await control.pause()
    stage.open("gate-item")
    while (await control.status())[0].running:
        await asyncio.sleep(0.02)
    (progress,) = await control.set_concurrency(3)
    assert (progress.paused, progress.succeeded) == (True, 1)
    with suppress(ThreadCommandError):
        # The fan-out may end before it has confirmed this.
        await control.resume()
    assert await handle.result() == 5

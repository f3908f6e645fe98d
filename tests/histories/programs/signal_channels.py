"""Signals that come before their channel opens, and unread ones carried to the next runs."""

from temporalio import workflow

from temporal_threads import signal_channel
from tests.histories.programs import step


@workflow.defn
class Main:
    @workflow.run
    async def run(self, seen: list[str]) -> list[str]:
        if not seen:
            await step("gate-open")
        seen.append(await step(await signal_channel("order", str).receive()))
        if len(seen) < 3:
            workflow.continue_as_new(seen)
        return seen


async def play(stage):
    handle = await stage.start(Main, [])
    for order in "abc":
        await handle.signal("order", order)
    stage.open("gate-open")
    assert await handle.result() == ["a", "b", "c"]

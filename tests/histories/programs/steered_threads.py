"""Threads that continue as new, and an operator who pauses, rescues and cancels them."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    ThreadControl,
    all_settled,
    continue_as_new,
    go,
    rescue,
    signal_channel,
    spawn,
    thread,
)
from tests.histories.programs import step


@thread
async def bill(month: int) -> int:
    await step(f"month-{month}")
    if month == 1:
        await continue_as_new(lambda: [2])
    raise ApplicationError("declined")


@thread
async def watch() -> None:
    await spawn(step, "gate-watch")


@workflow.defn
class Main:
    @workflow.run
    async def run(self, total: int) -> int:
        if total:
            return total
        here = spawn(bill, 1, on_failure=rescue)
        away = spawn(bill, 1, placement=ChildWorkflow(), on_failure=rescue)
        go(watch, placement=ChildWorkflow())
        await all_settled(spawn(signal_channel("never").receive))
        total = await here + await away
        await continue_as_new(lambda: [total])


async def play(stage) -> None:
    handle = await stage.start(Main, 0)
    control = ThreadControl(stage.client, "main", timeout=60)

    async def both_await_rescue() -> None:
        while len(await control.awaiting_rescue()) < 2:
            await asyncio.sleep(0.02)

    await stage.reached("gate-watch")
    await both_await_rescue()
    await control.retry("0.1")
    await control.retry("0.2")
    await both_await_rescue()
    await control.pause("0.3.1")
    await control.cancel("0.4")
    await control.skip("0.1", 1)
    await control.skip("0.2", 2)
    await control.resume("0.3.1")
    assert await handle.result() == 3

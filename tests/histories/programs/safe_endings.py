"""The open side of the gates for cancellation, continue-as-new, threads and limits."""

import asyncio

from temporalio import workflow

from temporal_threads import LimitError, Limits, Variable, continue_as_new, signal_channel, spawn
from tests.histories.programs import step

LIMITS = Limits(payload_bytes=4_000)
TOTAL = Variable("total", int)


@workflow.defn
class Main:
    def __init__(self) -> None:
        self.held: list[str] = []

    @workflow.run
    async def run(self, run: int) -> str:
        TOTAL.declare(0)
        words = signal_channel("word", str)
        if run == 1:
            await TOTAL.wait_until(bool)
            spawn(step, "gate-ending")
            workflow.continue_as_new(2)
        if run == 2:
            for _ in range(3):
                await step(f"read-{(await words.receive()).strip()}")
            await step(f"held-{'-'.join(self.held)}")
            await continue_as_new(lambda: [3])
        try:
            await step("gate-saga")
        except Exception as error:
            await step(f"refund-{isinstance(error, asyncio.CancelledError)}")
        return "x" * 5_000

    @workflow.signal
    async def early(self) -> None:
        await TOTAL.add(1)

    @workflow.signal
    def hold(self, text: str) -> None:
        self.held.append(text)


async def play(stage) -> None:
    handle = await stage.harness.start(Main.run, 1, id="main", start_signal="early")
    await stage.reached("gate-ending")
    for text in "abc":
        await handle.signal("hold", text)
        await handle.signal("word", text.ljust(1_000))
    stage.open("gate-ending")
    await stage.reached("read-c", "held-a-b-c", "gate-saga")
    await stage.client.get_workflow_handle("main").cancel()
    await stage.reached("refund-True")
    assert (await stage.failure(handle)).type == LimitError.__name__

"""Signal and update handlers as threads, and a continue-as-new that waits for threads."""

from temporalio import workflow

from temporal_threads import spawn
from tests.histories.programs import step


@workflow.defn
class Main:
    def __init__(self):
        self.told = False

    @workflow.run
    async def run(self, first: bool) -> str:
        if not first:
            return await spawn(step, "second-run")
        await workflow.wait_condition(lambda: self.told)
        spawn(step, "before-continuing")
        workflow.continue_as_new(False)

    @workflow.update
    async def ask(self) -> str:
        return await spawn(step, "in-update")

    @workflow.signal
    async def tell(self) -> None:
        self.told = True
        await spawn(step, "in-signal")


async def play(stage):
    main = await stage.start(Main, True)
    assert await main.execute_update(Main.ask) == "in-update"
    await main.signal(Main.tell)
    assert await main.result() == "second-run"

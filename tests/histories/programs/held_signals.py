"""A run that begins with a held signal, and whose first task gets a marker for that reason."""

from temporalio import workflow

from temporal_threads import spawn
from tests.histories.programs import step


@workflow.defn
class Main:
    def __init__(self) -> None:
        self.told: list[str] = []

    @workflow.run
    async def run(self, first: bool) -> list[str]:
        if first:
            spawn(step, "gate-ends")
            workflow.continue_as_new(False)
        await workflow.wait_condition(lambda: bool(self.told))
        return self.told

    @workflow.signal
    def tell(self, text: str) -> None:
        self.told.append(text)


async def play(stage):
    handle = await stage.start(Main, True)
    await stage.reached("gate-ends")
    await handle.signal(Main.tell, "held")
    stage.open("gate-ends")
    assert await handle.result() == ["held"]

"""A run that takes updates, and whose run method declares a variable, which writes a marker."""

from temporalio import workflow

from temporal_threads import Variable

TOTAL = Variable("total", int)


@workflow.defn
class Main:
    @workflow.run
    async def run(self) -> int:
        TOTAL.declare(0)
        return await TOTAL.wait_until(bool)

    @workflow.update
    async def add(self, amount: int) -> None:
        await TOTAL.add(amount)


async def play(stage):
    handle = await stage.start(Main)
    await stage.happened(handle, "workflow_task_completed")
    await handle.execute_update(Main.add, 2)
    assert await handle.result() == 2

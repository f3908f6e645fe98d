"""The tasks and threads that a run begins while it owns a lease, which a handler then ends."""

import asyncio

import pytest
from temporalio import workflow

from temporal_threads import LockLostError, go, spawn
from tests.locks.support import Terms
from tests.support import LIGHT_RUNNER, forever, note


@workflow.defn
class Keeper:
    """Begins work from each kind of place under a lease. The work goes on after the release."""

    def __init__(self):
        self.lease = None
        self.held = self.released = False
        self.tasks = []
        self.outcomes = {}

    async def work_after_release(self, name):
        await workflow.wait_condition(lambda: self.released)
        try:
            await note(name)
            self.outcomes[name] = "ran"
        except LockLostError:
            self.outcomes[name] = "refused"

    async def begin(self, name):
        async def nested():
            await asyncio.gather(self.work_after_release(f"nested task of {name}"))

        await workflow.wait_condition(lambda: self.held)
        self.tasks += [
            asyncio.create_task(self.work_after_release(f"task of {name}")),
            asyncio.create_task(nested()),
        ]
        await self.work_after_release(name)
        await asyncio.gather(self.work_after_release(f"later task of {name}"))

    @workflow.run
    async def run(self, taker: str) -> dict[str, str]:
        older = [] if taker == "task" else [asyncio.create_task(self.begin("older task"))]
        if taker == "task":
            [self.lease] = await asyncio.gather(Terms().take())
        await self.begin("run method")
        await asyncio.gather(*older, *self.tasks)
        await workflow.wait_condition(workflow.all_handlers_finished)
        return self.outcomes

    @workflow.update
    async def take(self) -> None:
        self.lease = await Terms().take()

    @workflow.signal
    async def third(self) -> None:
        await self.begin("handler")

    @workflow.update
    async def give_back(self, how: str) -> None:
        await workflow.wait_condition(lambda: self.lease is not None)
        self.held = True
        await note("the tasks have begun")
        if how == "block":
            async with self.lease:
                pass
        elif how == "in a task":
            await asyncio.create_task(self.unlock())
        else:
            await self.unlock()
        self.released = True

    async def unlock(self):
        await self.lease.unlock()


@pytest.mark.parametrize("how", ["unlock", "in a task", "block"])
@pytest.mark.parametrize("taker", ["handler", "task"])
async def test_only_tasks_begun_under_the_lease_are_refused_work_after_it(runner, taker, how):
    creators = ["run method"]
    async with runner.running(Keeper, taker, workflow_runner=LIGHT_RUNNER) as handle:
        if taker == "handler":
            creators += ["older task", "handler"]
            await handle.execute_update(Keeper.take)
            await handle.signal(Keeper.third)
        await handle.execute_update(Keeper.give_back, how)
        outcomes = await runner.result(handle)
    kinds = {
        "": "ran",
        "later task of ": "ran",
        "task of ": "refused",
        "nested task of ": "refused",
    }
    assert outcomes == {kind + name: kinds[kind] for kind in kinds for name in creators}


@workflow.defn
class Desk:
    """Has handlers that start threads, or ask again, while the run owns the lease."""

    @workflow.run
    async def run(self) -> None:
        self.lease, self.unlocking = None, False
        await workflow.wait_condition(lambda: self.lease and workflow.all_handlers_finished())
        spawn(self.finish, "run method's thread")
        go(forever)
        await forever()

    async def finish(self, name):
        with pytest.raises(RuntimeError, match="already holds it"):
            await Terms().take()
        await note("waiting")
        await workflow.wait_condition(lambda: self.unlocking)
        await note("one step")
        await note(name)

    @workflow.update
    async def take(self) -> None:
        [self.lease] = await asyncio.gather(Terms().take())

    @workflow.signal
    async def third(self) -> None:
        await spawn(self.finish, "handler's thread")

    @workflow.update
    async def give_back(self) -> None:
        self.unlocking = True
        await self.lease.unlock()
        await note("released")


async def test_the_release_waits_for_threads_and_not_for_a_task_that_asks_again(runner, mutex):
    async with runner.running(Desk, workflow_runner=LIGHT_RUNNER) as handle:
        await handle.execute_update(Desk.take)
        await runner.seen("waiting")
        await handle.signal(Desk.third)
        second = asyncio.ensure_future(handle.execute_update(Desk.take))
        await mutex.until(1, 1)
        await handle.execute_update(Desk.give_back)
        await second
    assert {"run method's thread", "handler's thread"} < set(runner.trace)
    assert runner.trace[-1] == "released"

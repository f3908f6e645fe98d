"""A worker without a run in its cache merges an empty first task with a later update's task.

The update then starts before the run method, which it does not do on replay.
"""

import asyncio
from functools import partial

import pytest
from temporalio import workflow

from temporal_threads import Variable, compat, thread
from tests.support import events, until

TOTAL = Variable("total", int)


@workflow.defn
class Counter:
    def __init__(self) -> None:
        self.closed = False

    @workflow.run
    async def run(self) -> int:
        TOTAL.declare(10)
        await workflow.wait_condition(lambda: self.closed)
        return TOTAL.peek()

    @workflow.update
    async def add(self) -> int:
        return await TOTAL.add(1)

    @workflow.update
    async def add_and_sleep(self) -> None:
        await TOTAL.add(1)
        await workflow.sleep(0.01)

    @workflow.update
    def note(self) -> None:
        workflow.upsert_memo({"noted": True})

    @workflow.update
    def peek(self) -> int:
        return TOTAL.peek()

    @workflow.signal
    def close(self) -> None:
        self.closed = True


async def begin(runner):
    async with runner.running(Counter) as handle:
        await until(partial(events, handle, "workflow_task_completed"))
    return handle


async def update_on_a_new_worker(runner, handle, names):
    """Give the updates' results and then the workflow's, and check that its history replays."""
    updates = [await runner.queue_update(handle, name) for name in names]
    async with runner.worker(Counter):
        results = await runner.temporal.unless_task_fails(asyncio.gather(*updates))
        await handle.signal(Counter.close)
        results.append(await runner.result(handle))
    await runner.temporal.replay()
    return results


@pytest.mark.parametrize(
    ("names", "results"),
    [(["add"], [11, 11]), (["peek"], [10, 10]), (["add_and_sleep", "note"], [None, None, 11])],
)
async def test_updates_see_the_run_methods_variable_and_replay(runner, names, results):
    assert await update_on_a_new_worker(runner, await begin(runner), names) == results


@pytest.fixture
async def old_run(runner, monkeypatch):
    """Give a run that began as in the first release, which wrote no marker."""
    with monkeypatch.context() as release:
        release.setattr(compat, "takes_updates", lambda: False)
        handle = await begin(runner)
    assert not await events(handle, "marker_recorded")
    return handle


@pytest.mark.parametrize(("name", "result"), [("add", 11), ("add_and_sleep", None)])
async def test_so_does_one_update_of_an_old_run(runner, old_run, name, result):
    assert await update_on_a_new_worker(runner, old_run, [name]) == [result, 11]


async def test_several_updates_of_an_old_run_do_after_any_signal(runner, old_run):
    await old_run.signal("anything")
    async with runner.worker(Counter):
        await old_run.query("__temporal_workflow_metadata")
    assert sorted(await update_on_a_new_worker(runner, old_run, ["add", "add"])) == [11, 12, 12]


@thread
async def takes_no_updates() -> None:
    TOTAL.declare(0)


async def test_a_workflow_without_updates_gets_no_marker(runner):
    async with runner.running(takes_no_updates) as handle:
        await runner.result(handle)
    assert not await events(handle, "marker_recorded")

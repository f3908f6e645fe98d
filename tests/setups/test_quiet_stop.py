"""A busy worker cancels its polls only when no workflow task is on its way to it."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.bridge.worker import Worker as Bridge

from temporal_threads import signal_channel, thread
from temporal_threads.runtime import traffic
from temporal_threads.worker import quiet_stop
from tests.support import LIGHT_RUNNER, events, until


@thread
async def reads_signals() -> None:
    async for _ in signal_channel("value"):
        pass


@workflow.defn
class NeverCallsTheLibrary:
    @workflow.run
    async def run(self) -> None:
        await asyncio.Future()

    @workflow.signal
    def value(self) -> None:
        pass


@pytest.fixture
def cancelled_polls(monkeypatch, runner):
    """A list that gets an entry when a worker cancels its polls. Signals never age."""
    cancelled, cancel = [], Bridge.initiate_shutdown
    monkeypatch.setattr(Bridge, "initiate_shutdown", lambda b: cancelled.append(cancel(b)))
    monkeypatch.setattr(traffic, "_HEAVY_SECONDS", 600)
    monkeypatch.setattr(quiet_stop, "_LULL_SECONDS", 600)
    monkeypatch.setattr(quiet_stop, "_MAX_WAIT_SECONDS", 600)
    runner.temporal.plugin.host_locks = False
    return cancelled


async def make_busy(runner, root):
    handle = await runner.start(root)
    for _ in range(10):
        await handle.signal("value")

    async def all_handled():
        return not (await handle.describe()).raw_description.HasField("pending_workflow_task")

    await until(all_handled)
    return handle


@pytest.mark.parametrize("how", ["shutdown", "cancel"])
async def test_it_keeps_tasks_open_until_its_polls_are_gone(
    runner, cancelled_polls, monkeypatch, how
):
    stops, begin = asyncio.Queue(), quiet_stop.QuietStop._begin
    monkeypatch.setattr(quiet_stop.QuietStop, "_begin", lambda s: (begin(s), stops.put_nowait(s)))
    worker = runner.worker(reads_signals, workflow_runner=LIGHT_RUNNER)
    running = asyncio.create_task(worker.run())
    handle = await make_busy(runner, reads_signals)
    completed = len(await events(handle, "workflow_task_completed"))
    if how == "cancel":
        running.cancel()
    stopping = running if how == "cancel" else asyncio.create_task(worker.shutdown())
    stop = await stops.get()
    began = stop._last_task_at
    await handle.signal("value")

    async def is_held():
        return stop._last_task_at > began

    await until(is_held)
    assert not cancelled_polls
    assert len(await events(handle, "workflow_task_completed")) == completed
    monkeypatch.setattr(quiet_stop, "_LULL_SECONDS", 0)
    stop._cancel_in_a_lull()
    await asyncio.wait([running, stopping])
    assert len(cancelled_polls) == 1
    assert len(await events(handle, "workflow_task_completed")) == completed + 1


async def test_it_gives_up_waiting_for_a_lull(runner, cancelled_polls, monkeypatch):
    monkeypatch.setattr(quiet_stop, "_MAX_WAIT_SECONDS", 0.01)
    async with runner.worker(reads_signals, workflow_runner=LIGHT_RUNNER):
        await make_busy(runner, reads_signals)
    assert cancelled_polls


async def test_a_worker_whose_workflows_do_not_use_the_library_stops_at_once(
    runner, cancelled_polls
):
    async with runner.worker(NeverCallsTheLibrary, workflow_runner=LIGHT_RUNNER):
        await make_busy(runner, NeverCallsTheLibrary)
    assert cancelled_polls

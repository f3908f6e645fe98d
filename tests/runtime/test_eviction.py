"""A run that leaves the worker's memory does no clean-up, as it is not over."""

import asyncio
import gc

from temporalio import workflow

from temporal_threads import Channel, go, scope, thread
from tests.locks.support import Lock
from tests.support import LIGHT_RUNNER, MINUTE, events, forever, mutex, note, where


@thread
async def pump() -> None:
    try:
        await forever()
    finally:
        workflow.start_activity("note", "a thread's finally", start_to_close_timeout=MINUTE)


@workflow.defn
class Inside:
    def __init__(self):
        self.done = asyncio.Event()

    @workflow.run
    async def run(self, placement: str) -> None:
        lease = await mutex().lock("other", 600)
        try:
            async with scope(timeout=600), mutex().lock("r", 600):
                go(pump, placement=where(placement))
                bare = asyncio.create_task(self.blocks_while_unwinding())
                await note("inside")
                await self.done.wait()
                await bare
        finally:
            await lease.unlock()
            await note("the entrypoint's finally")

    async def blocks_while_unwinding(self):
        channel = Channel()
        try:
            await self.done.wait()
        except asyncio.CancelledError:
            await channel.receive()

    @workflow.signal
    def finish(self) -> None:
        self.done.set()

    @workflow.update
    def poke(self) -> None:
        pass


@thread
async def collects_garbage() -> None:
    gc.collect()


async def nothing_was_sent(runner, handle):
    assert runner.trace == ["inside"]
    assert not await events(handle, "signal_external_workflow_execution_initiated")
    assert not await events(handle, "timer_canceled")
    async with runner.worker(Inside):
        await Lock(runner).until(1, 0)
        await handle.signal(Inside.finish)
        await runner.result(handle)
        await Lock(runner).until(0, 0)


async def test_eviction_inside_a_scope_and_a_lock_sends_nothing(runner, placement):
    async with runner.running(Inside, placement, max_cached_workflows=0) as handle:
        await runner.seen("inside")
        await handle.execute_update(Inside.poke)
    await nothing_was_sent(runner, handle)


async def test_a_stopped_workers_runs_send_nothing_from_inside_another_workflow(runner, placement):
    gc.disable()
    try:
        async with runner.running(Inside, placement) as handle:
            await runner.seen("inside")
            await handle.execute_update(Inside.poke)
        queue = f"{runner.temporal.task_queue}-other"
        async with runner.worker(collects_garbage, task_queue=queue, workflow_runner=LIGHT_RUNNER):
            bystander = await runner.start(collects_garbage, task_queue=queue)
            await runner.result(bystander)
    finally:
        gc.enable()
    assert len((await bystander.fetch_history()).events) == 5
    await nothing_was_sent(runner, handle)

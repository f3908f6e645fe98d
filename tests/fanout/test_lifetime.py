"""A fan-out is a thread: cancels, pauses and leases reach all of it, and a crash loses nothing."""

import asyncio
import sys
import time
from asyncio.subprocess import PIPE
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.exceptions import CancelledError

from temporal_threads import (
    LockLostError,
    Shard,
    fan_out_progress,
    for_each,
    on_interrupt,
    paged,
    per_item,
    run_sharded,
    thread,
)
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from tests.fanout import victim
from tests.fanout.support import (
    CALLS,
    COMMON,
    QUICKLY,
    double_one,
    fan_out_runs,
    numbers,
    scheduled,
)
from tests.support import gate, mutex, note, until, where


async def wait_for(condition):
    async def check():
        return condition()

    await until(check)


@per_item
async def stick(n: int) -> None:
    if n >= 500:
        CALLS.append("running")
        try:
            await asyncio.Future()
        finally:
            # A lost lease cancels the item twice: through its guard, and through its workflow.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.1)
            CALLS.remove("running")


@per_item
def stick_sync(n: int) -> None:
    if n >= 500:
        try:
            CALLS.append("running")
            while True:
                time.sleep(0.01)
        finally:
            CALLS.remove("running")


@thread
async def endless(shard: Shard, sync: bool) -> None:
    source = paged(numbers, 10**9, page_size=100)
    await for_each(stick_sync if sync else stick, source, concurrency=2, **QUICKLY)


@thread
async def two_endless(placement: str, sync: bool) -> None:
    await run_sharded(endless, sync, nb_threads=2, placement=where(placement))


@pytest.mark.slow
@pytest.mark.parametrize("sync", [False, True])
async def test_a_cancel_leaves_nothing_running(runner, calls, placement, sync):
    with ThreadPoolExecutor(100) as pool:
        activities = [*COMMON, stick.activity, stick_sync.activity]
        options = {"activities": activities, "activity_executor": pool}
        async with runner.running(two_endless, placement, sync, **options) as handle:
            await wait_for(lambda: len(calls) == 4)
            await handle.cancel()
            assert isinstance(await runner.error(handle), CancelledError)
            assert calls == []
    for history in await runner.temporal.histories():
        run = await runner.client.get_workflow_handle(history.workflow_id).describe()
        assert run.status == Status.CANCELED
        assert not run.raw_description.pending_activities


@thread
async def locked(count: int) -> None:
    async with mutex().lock("table", 600):
        await for_each(double_one, paged(numbers, count), concurrency=5, **QUICKLY)


async def test_every_activity_is_under_the_lease_through_continue_as_new(low_limits_runner):
    await low_limits_runner.run(locked, 50, activities=COMMON)
    assert len(await fan_out_runs(low_limits_runner)) > 1
    assert all(LEASES_HEADER in each.header.fields for each in await scheduled(low_limits_runner))


@thread
async def outlive_the_lease() -> None:
    with pytest.raises(LockLostError):
        async with mutex().lock("table", 2, grace=1):
            await for_each(stick, [500, 501], tolerated_failures=None, **QUICKLY)
    await note("lost")


async def test_a_lost_lease_stops_the_items_however_many_may_fail(runner, calls):
    async with runner.running(outlive_the_lease, activities=[stick.activity]) as handle:
        await runner.result(handle)
        assert (runner.trace, calls) == (["lost"], [])


@thread
async def interruptible() -> int:
    async def hold(_: None) -> None:
        await gate("handler")

    on_interrupt("hold", hold)
    return (await for_each("gate", ["a", "b"], concurrency=1, **QUICKLY)).succeeded


async def test_an_interrupt_pauses_it(runner):
    async def has(kind):
        return any(e.HasField(kind) for run in await fan_out_runs(runner) for e in run.events)

    async def idle():
        (run,) = await fan_out_runs(runner)
        return run.events[-1].HasField("workflow_task_completed_event_attributes")

    async with runner.running(interruptible) as handle:
        await runner.seen("a")
        await handle.signal("hold")
        await until(lambda: has("workflow_execution_signaled_event_attributes"))
        runner.open("a", "b")
        await until(lambda: has("activity_task_completed_event_attributes"))
        await until(idle)
        assert len(await scheduled(runner)) == 1
        runner.open("handler")
        assert await runner.result(handle) == 2


@per_item
async def until_shutdown(n: int) -> None:
    if n == 3 and "stopped" not in CALLS:
        CALLS.append("stopped")
        await asyncio.Future()
    CALLS.append(n)


@thread
async def one_batch() -> int:
    # The interrupted item runs again alone, and would otherwise race the rest of its batch.
    report = await for_each(until_shutdown, range(6), batch_size=6, concurrency=1, **QUICKLY)
    return report.succeeded


async def test_a_worker_that_shuts_down_hands_in_the_part_of_its_batch_that_is_done(runner, calls):
    async with runner.worker(one_batch, activities=None):
        async with runner.temporal.worker(activities=[until_shutdown.activity]):
            handle = await runner.start(one_batch)
            await wait_for(lambda: "stopped" in calls)
        async with runner.temporal.worker(activities=[until_shutdown.activity]):
            assert await runner.result(handle) == 6
    assert calls == [0, 1, 2, "stopped", 3, 4, 5]


async def test_a_killed_worker_loses_no_item(runner, temporal_server, tmp_path):
    log = tmp_path / "log"
    program = ("-m", victim.__name__, temporal_server.address, runner.temporal.task_queue)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *program, stdin=PIPE, stdout=PIPE
    )
    try:
        handle = await runner.start(victim.logged, str(log), task_timeout=victim.PATIENCE)
        assert await process.stdout.readline() == b"stuck\n"
    finally:
        process.kill()
        await process.wait()
    async with runner.worker(victim.logged, activities=[numbers, victim.append.activity]):
        assert await runner.result(handle) == [*range(victim.COUNT)]
        assert await fan_out_progress(runner.client, handle.id) == []
    runs = Counter(map(int, log.read_text().split()))
    assert runs.keys() == set(range(victim.COUNT))
    assert runs[victim.STUCK_AT - 1] == 2
    assert runs[0] == 1

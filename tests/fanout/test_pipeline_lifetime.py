"""Cancels, terminates, leases and pauses reach every kind of fan-out, and all its workflows.

Each kind runs until two of its items are held, and so fill both slots. One item has failed by then.
"""

import asyncio
import operator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import (
    ChildWorkflow,
    FailedItem,
    ItemFailedError,
    LockLostError,
    fan_out_progress,
    for_each,
    map_reduce,
    on_interrupt,
    parallel_stream,
    per_batch,
    per_item,
    thread,
)
from temporal_threads.locks.protocol import REVOKE_SIGNAL, Address, encode
from temporal_threads.proto.locks_pb2 import Revoke
from tests.fanout.support import QUICKLY, fan_out_runs
from tests.support import LIGHT_RUNNER, MINUTE, ONCE, gate, mutex, until

BAD = 1
HELD = {
    "per_batch": [2, 4],
    "stream": [2, 4],
    "threads": [2, 3],
    # In these, so many items come between the two that another workflow runs the second.
    "map_reduce that hands over": [2, 24],
    "threads that hand over": [2, 10],
}
every_kind = pytest.mark.parametrize("kind", HELD)


@dataclass
class World:
    """What the activities have done, and what the test lets them do."""

    begun: list[int] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    stored: list[int] = field(default_factory=list)
    items_may_end: asyncio.Event = field(default_factory=asyncio.Event)
    store_may_end: asyncio.Event = field(default_factory=asyncio.Event)


WORLDS: list[World] = []


@pytest.fixture
def world():
    WORLDS[:] = [World()]
    WORLDS[0].store_may_end.set()
    return WORLDS[0]


@pytest.fixture
def runner(low_limits_runner):
    return low_limits_runner


async def wait_for(runner, condition):
    async def check():
        return condition()

    await runner.temporal.unless_task_fails(until(check))


@activity.defn
async def work(n: int, held: list[int], bad: list[int]) -> int:
    (world,) = WORLDS
    world.begun.append(n)
    if n in bad:
        raise ApplicationError("bad", non_retryable=True)
    if n in held:
        world.running.add(n)
        try:
            while not world.items_may_end.is_set():
                activity.heartbeat()
                await asyncio.sleep(0.02)
        finally:
            # Stopping takes time, so that whoever does not wait for it finds the item running.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.1)
            world.running.remove(n)
    return n


@per_item(combine=operator.add)
async def item(n: int, held: list[int], bad: list[int]) -> list[int]:
    return [await work(n, held, bad)]


@per_batch
async def rows(numbers: list[int], held: list[int], bad: list[int]) -> list[int]:
    return [await work(n, held, bad) for n in numbers]


@thread
async def document(n: int, held: list[int], bad: list[int]) -> int:
    return await workflow.execute_activity(
        work,
        args=[n, held, bad],
        start_to_close_timeout=MINUTE,
        retry_policy=ONCE,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


@activity.defn
async def store(failures: list[FailedItem[int]]) -> None:
    (world,) = WORLDS
    await world.store_may_end.wait()
    world.stored += [each.item for each in failures]


@activity.defn
async def still_running() -> list[int]:
    return sorted(WORLDS[0].running)


WORKER = {
    "activities": [work, item.activity, rows.activity, store, still_running],
    "workflow_runner": LIGHT_RUNNER,
}


def items_of(kind):
    return range(HELD[kind][-1] + 4)


@thread
async def fan_out_of(kind: str) -> int:
    """Run that kind of fan-out, and give the number of items that have succeeded."""
    items, args = items_of(kind), (HELD[kind], [BAD])
    options = {"concurrency": 2, "on_failed": store}
    if kind.startswith("threads"):
        placement = ChildWorkflow()
        report = await for_each(
            document, items, *args, placement=placement, retry_policy=ONCE, **options
        )
        return report.succeeded
    if kind == "per_batch":
        return (await for_each(rows, items, *args, batch_size=2, **options, **QUICKLY)).succeeded
    if kind == "stream":
        async with parallel_stream(item, items, *args, batch_size=1, **options, **QUICKLY) as each:
            found = [result.value[0] async for result in each]
    else:
        found = await map_reduce(item, items, *args, batch_size=1, **options, **QUICKLY)
    assert sorted(found) == [n for n in items if n != BAD]
    return len(found)


@asynccontextmanager
async def held(runner, world, root, kind):
    """Run ``root``, and enter the block once its fan-out is held."""
    async with runner.running(root, kind, **WORKER) as handle:
        await wait_for(runner, lambda: world.running == {*HELD[kind]} and world.stored)
        workflows = {run.workflow_id for run in await fan_out_runs(runner)}
        assert len(workflows) > 1 or "over" not in kind
        yield handle


async def descriptions(runner):
    """Describe the latest run of each of the test's workflows, other than its lock."""
    ids = {history.workflow_id for history in await runner.temporal.histories()}
    ours = [each for each in ids if each.startswith(runner.temporal.task_queue)]
    return [await runner.client.get_workflow_handle(each).describe() for each in ours]


async def assert_all_have_closed(runner):
    for run in await descriptions(runner):
        assert run.status not in (Status.RUNNING, Status.TERMINATED), run.id
        assert not run.raw_description.pending_activities, run.id


@pytest.mark.slow
@every_kind
async def test_a_cancel_leaves_nothing_running(runner, world, kind):
    async with held(runner, world, fan_out_of, kind) as handle:
        begun = [*world.begun]
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
        assert not world.running
        await assert_all_have_closed(runner)
    # The items that were cut short have not failed.
    assert (world.begun, world.stored) == (begun, [BAD])


@pytest.mark.slow
@every_kind
async def test_terminating_the_caller_stops_everything(runner, world, kind):
    async def all_have_closed():
        return all(run.status != Status.RUNNING for run in await descriptions(runner))

    async with held(runner, world, fan_out_of, kind) as handle:
        await handle.terminate()
        await until(all_have_closed)
        await wait_for(runner, lambda: not world.running)


@thread
async def holder(kind: str) -> None:
    with pytest.raises(LockLostError):
        async with mutex().lock("table", 600, grace=1):
            await fan_out_of(kind)


@thread
async def next_holder() -> list[int]:
    async with mutex().lock("table", 600):
        return await workflow.execute_activity(still_running, start_to_close_timeout=MINUTE)


@thread
async def holder_and_next(kind: str) -> None:
    """Make both workflows known to the worker."""
    await (holder(kind) if kind else next_holder())


@pytest.mark.slow
@every_kind
async def test_no_item_overlaps_the_next_holder_of_a_lost_lease(runner, world, kind):
    lock_id = Address("mutex", runner.temporal.task_queue, "table").lock_id
    async with held(runner, world, holder_and_next, kind) as handle:
        begun, rival = [*world.begun], await runner.start(next_holder)
        await runner.client.get_workflow_handle(lock_id).signal(REVOKE_SIGNAL, encode(Revoke()))
        assert await runner.result(rival) == []
        await runner.result(handle)
        await assert_all_have_closed(runner)
    assert (world.begun, world.stored) == (begun, [BAD])


@thread
async def interruptible(kind: str) -> int:
    async def hold() -> None:
        await gate("handler")

    on_interrupt("hold", hold)
    return await fan_out_of(kind)


@pytest.mark.slow
@every_kind
async def test_an_interrupt_pauses_it(runner, world, kind):
    async def is_paused():
        return any(each.paused for each in await fan_out_progress(runner.client, handle.id))

    async def is_idle():
        runs = [run.raw_description for run in await descriptions(runner) if run.id != handle.id]
        return not any(r.pending_activities or r.HasField("pending_workflow_task") for r in runs)

    async with held(runner, world, interruptible, kind) as handle:
        await handle.signal("hold")
        await until(is_paused)
        begun = [*world.begun]
        world.items_may_end.set()
        await until(is_idle)
        # A batch that has begun goes on to its last item.
        rest_of_batches = {n + 1 for n in HELD[kind] if kind == "per_batch"}
        assert {*world.begun} == {*begun, *rest_of_batches}
        runner.open("handler")
        assert await runner.result(handle) == len(items_of(kind)) - 1
    assert world.stored == [BAD]


@pytest.mark.slow
@every_kind
async def test_it_can_be_replayed_before_every_workflow_task(runner, world, kind):
    runner.cache = False
    async with held(runner, world, fan_out_of, kind) as handle:
        world.items_may_end.set()
        assert await runner.result(handle) == len(items_of(kind)) - 1
        await assert_all_have_closed(runner)
    assert world.stored == [BAD]


@thread
async def failing(bad: list[int], tolerated: int | None) -> int:
    options = {"concurrency": 2, "batch_size": 1, "tolerated_failures": tolerated, **QUICKLY}
    with pytest.raises(ItemFailedError) as caught:
        # The lease has to last for the calls of ``on_failed`` that begin after the stop.
        async with mutex().lock("table", 600):
            await for_each(item, range(bad[-1] + 1), [0], bad, on_failed=store, **options)
    return caught.value.index


@pytest.mark.slow
@pytest.mark.parametrize("bad", [[1, 2, 3], [1, 22, 23]], ids=["one workflow", "handed over"])
@pytest.mark.parametrize("end", ["cancel", "too many"])
async def test_on_failed_gets_what_was_waiting_for_it_when_the_fan_out_stopped(
    runner, world, end, bad
):
    async def all_have_failed():
        return [each.failed for each in await fan_out_progress(runner.client, handle.id)] == [3]

    world.store_may_end.clear()
    tolerated = None if end == "cancel" else 2
    async with runner.running(failing, bad, tolerated, **WORKER) as handle:
        await until(all_have_failed)
        if end == "cancel":
            await wait_for(runner, lambda: world.running)
            await handle.cancel()
            await wait_for(runner, lambda: not world.running)
        assert (await handle.describe()).status == Status.RUNNING
        world.store_may_end.set()
        if end == "cancel":
            assert isinstance(await runner.error(handle), CancelledError)
        else:
            assert await runner.result(handle) == bad[-1]
        assert (sorted(world.stored), world.running) == (bad, set())
        await assert_all_have_closed(runner)


@thread
async def one_batch() -> None:
    options = {"batch_size": 4, "on_failed": store, **QUICKLY}
    await for_each(item, range(4), [2], [0, 1], **options)


async def test_on_failed_gets_the_failures_of_a_batch_that_a_cancel_cuts_short(runner, world):
    async with runner.running(one_batch, **WORKER) as handle:
        await wait_for(runner, lambda: world.running)
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
    assert world.stored == [0, 1]

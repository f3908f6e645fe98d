"""``parallel_stream`` gives results as they come, holds the work back, and ends with its block."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import (
    FailedItem,
    ItemFailedError,
    ItemResult,
    LockLostError,
    Report,
    ThreadFailedError,
    ThreadsError,
    all_settled,
    continue_as_new,
    paged,
    parallel_map,
    parallel_stream,
    per_item,
    scope,
    spawn,
    thread,
    wait_all,
)
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from tests.fanout.support import (
    CALLS,
    COMMON,
    QUICKLY,
    double,
    double_one,
    fan_out_runs,
    numbers,
    scheduled,
)
from tests.support import events, gate, mutex, note, until


@dataclass
class Square:
    area: int


@per_item
async def square(n: int) -> Square:
    if n < 0:
        raise ApplicationError("negative", non_retryable=True)
    return Square(n * n)


@per_item
async def stick_if_odd(n: int) -> int:
    if n % 2:
        CALLS.append("running")
        try:
            await asyncio.Future()
        finally:
            CALLS.remove("running")
    while "running" not in CALLS:
        await asyncio.sleep(0.01)
    return n


@activity.defn
async def count_running() -> int:
    return CALLS.count("running")


STICKING = [stick_if_odd.activity, count_running]


def one_ends_and_one_sticks():
    return parallel_stream(stick_if_odd, [0, 1], batch_size=1, **QUICKLY)


async def running() -> int:
    return await workflow.execute_activity(count_running, **QUICKLY)


@thread
async def in_order_of_ending() -> list[int]:
    indexes = []
    async with parallel_stream("gate", ["a", "b", "c"], **QUICKLY) as results:
        async for result in results:
            indexes.append(result.index)
            await note(f"got {result.index}")
    assert results.report == Report(3, 0, ())
    return indexes


async def test_each_result_comes_as_its_item_ends(replaying_runner):
    runner = replaying_runner
    async with runner.running(in_order_of_ending) as handle:
        for name, index in (("c", 2), ("a", 0), ("b", 1)):
            runner.open(name)
            await runner.seen(f"got {index}")
        assert await runner.result(handle) == [2, 0, 1]


@thread
async def slow_to_start(count: int) -> list[int]:
    source = paged(numbers, count, page_size=50)
    async with parallel_stream(double, source, concurrency=2, batch_size=10, **QUICKLY) as results:
        await gate("consumer")
        return sorted([result.value async for result in results])


async def test_the_work_waits_for_the_consumer(runner, calls):
    async def length_if_idle(workflow_id, pending_activities):
        run = (await runner.client.get_workflow_handle(workflow_id).describe()).raw_description
        busy = len(run.pending_activities) > pending_activities
        return (
            not (busy or run.HasField("pending_workflow_task"))
            and run.workflow_execution_info.history_length
        )

    async def stalled():
        # The caller's one activity is the consumer's gate.
        lengths = [await length_if_idle(*each) for each in [(handle.id, 1), (child_id, 0)] * 2]
        return all(lengths) and lengths[:2] == lengths[2:]

    async with runner.running(slow_to_start, 200, activities=COMMON) as handle:
        (started,) = await until(lambda: events(handle, "child_workflow_execution_started"))
        child_id = started.workflow_execution.workflow_id
        await until(stalled)
        assert 0 < len(calls) < 150
        runner.open("consumer")
        assert await runner.result(handle) == [*range(0, 400, 2)]


@thread
async def leave_early() -> int:
    async with one_ends_and_one_sticks() as results:
        assert await anext(results) == ItemResult(0, 0)
    with pytest.raises(RuntimeError, match="only once it has been read to its end"):
        _ = results.report
    return await running()


async def test_leaving_the_block_cancels_the_items_and_waits_for_them(runner):
    assert await runner.run(leave_early, activities=STICKING) == 0


@thread
async def cancelled() -> None:
    async with one_ends_and_one_sticks() as results:
        async for _ in results:
            await note("got one")


async def test_a_cancel_of_the_caller_leaves_nothing_running(runner, calls):
    async with runner.running(cancelled, activities=STICKING) as handle:
        await runner.seen("got one")
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
        assert calls == []


@thread
async def buggy() -> None:
    async with one_ends_and_one_sticks() as results:
        await anext(results)
        raise KeyError("a bug")


async def test_a_bug_in_the_block_fails_its_own_task_and_cancels_nothing(runner):
    assert isinstance(await runner.bug(buggy, activities=STICKING), KeyError)
    (run,) = await fan_out_runs(runner)
    kind = "workflow_execution_cancel_requested_event_attributes"
    assert not any(event.HasField(kind) for event in run.events)


@thread
async def failing() -> None:
    async with parallel_stream(square, [-1], **QUICKLY) as results:
        # The failure waits for the iteration, and does not cancel the block.
        await gate("failed")
        for _ in range(2):
            with pytest.raises(ItemFailedError, match="failed for item 0"):
                await anext(results)


async def test_a_failure_is_raised_from_the_iteration(runner):
    async with runner.running(failing, activities=[square.activity]) as handle:
        await until(lambda: events(handle, "child_workflow_execution_failed"))
        runner.open("failed")
        await runner.result(handle)


@thread
async def unread_failure() -> None:
    async with parallel_stream(square, [-1], **QUICKLY):
        await gate("failed")


async def test_a_failure_that_nobody_read_is_logged(runner, caplog):
    async def failure_has_reached_the_stream():
        kinds = [event.WhichOneof("attributes") for event in (await handle.fetch_history()).events]
        failed = "child_workflow_execution_failed_event_attributes"
        return (
            failed in kinds
            and "workflow_task_started_event_attributes" in kinds[kinds.index(failed) :]
        )

    async with runner.running(unread_failure, activities=[square.activity]) as handle:
        await until(failure_has_reached_the_stream)
        runner.open("failed")
        await runner.result(handle)
    assert "square() failed, but its stream was left first" in caplog.text


@activity.defn
async def keep_failed(failures: list[FailedItem[int]]) -> None:
    CALLS.extend(failure.item for failure in failures)


@thread
async def tolerant() -> None:
    async with parallel_stream(square, [2, -1, 3, -4], on_failed=keep_failed, **QUICKLY) as results:
        assert {r.index: r.value async for r in results} == {0: Square(4), 2: Square(9)}
    report = results.report
    assert (report.succeeded, [failure.index for failure in report.failures]) == (2, [1, 3])
    async with parallel_stream(square, [], **QUICKLY) as results:
        assert [result async for result in results] == []
    assert results.report == Report(0, 0, ())


async def test_failed_items_go_to_on_failed_and_to_the_report(runner, calls):
    await runner.run(tolerant, activities=[square.activity, keep_failed])
    assert sorted(calls) == [-4, -1]


@thread
async def impatient() -> list[int]:
    async with parallel_stream("gate", ["a"], **QUICKLY) as results:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.01)
        with pytest.raises(TimeoutError):
            async with scope(timeout=0.01):
                await anext(results)
        await note("timed out")
        return [result.index async for result in results]


async def test_a_wait_that_times_out_loses_nothing(runner):
    async with runner.running(impatient) as handle:
        await runner.seen("timed out")
        runner.open("a")
        assert await runner.result(handle) == [0]


@thread
async def cancelled_once_woken() -> list[int]:
    async def take_and_cancel_the_others() -> int:
        result = await anext(results)
        other_thread.cancel()
        other_task.cancel()
        return result.index

    async with parallel_stream(double, range(3), batch_size=3, **QUICKLY) as results:
        # One delivery wakes all three, in this order.
        first, other_thread = spawn(take_and_cancel_the_others), spawn(results.__anext__)
        other_task = asyncio.create_task(results.__anext__())
        await all_settled(first, other_thread, other_task)
        return [await first, *[result.index async for result in results]]


async def test_a_consumer_that_is_cancelled_as_a_result_comes_leaves_it_to_others(runner):
    assert await runner.run(cancelled_once_woken, activities=COMMON) == [0, 1, 2]


@thread
async def shared(count: int) -> list[list[int]]:
    async def consume() -> list[int]:
        indexes = []
        async for result in results:
            indexes.append(result.index)
            await asyncio.sleep(0)
        return indexes

    async with parallel_stream(double, range(count), **QUICKLY) as results:
        return await wait_all(*[spawn(consume) for _ in range(3)])


async def test_threads_share_the_results(runner):
    shares = await runner.run(shared, 3000, activities=COMMON)
    assert all(shares)
    assert sorted(index for share in shares for index in share) == [*range(3000)]


@thread
async def outlasting() -> None:
    stream = one_ends_and_one_sticks()
    async with stream as results:
        await anext(results)
        bystander, consumer = spawn(gate, "bystander"), spawn(results.__anext__)
    await note("left")
    await bystander
    with pytest.raises(ThreadFailedError, match="left before all its results had been taken"):
        await consumer
    with pytest.raises(ThreadsError, match="left before all its results"):
        await anext(results)
    with pytest.raises(RuntimeError, match="entered only once"):
        await stream.__aenter__()


async def test_threads_that_are_spawned_in_the_block_outlast_it(runner):
    async with runner.running(outlasting, activities=STICKING) as handle:
        await runner.seen("left")
        runner.open("bystander")
        await runner.result(handle)


@thread
async def continuing(runs_left: int) -> int:
    if not runs_left:
        return await running()
    async with mutex().lock("table", 600), one_ends_and_one_sticks() as results:
        await anext(results)
        if runs_left == 2:
            workflow.continue_as_new(1)
        await continue_as_new(lambda: [0])


async def test_it_can_continue_as_new_from_inside_the_block_and_a_lock(runner):
    assert await runner.run(continuing, 2, activities=STICKING) == 0
    activities = await scheduled(runner)
    assert len(activities) == 4
    assert all(LEASES_HEADER in each.header.fields for each in activities)


@thread
async def outlive_the_lease() -> int:
    with pytest.raises(LockLostError):
        async with mutex().lock("table", 2, grace=1), one_ends_and_one_sticks() as results:
            async for _ in results:
                pass
    return await running()


async def test_a_lost_lease_stops_it(runner):
    assert await runner.run(outlive_the_lease, activities=STICKING) == 0


@thread
async def nested() -> list[int]:
    async with parallel_stream(double, range(8), concurrency=1, batch_size=1, **QUICKLY) as results:
        # From here on, the history has room to reserve for only one fan-out's results at a time.
        while workflow.info().get_current_history_size() < 880_000:
            await note("x" * 80_000)
        return [(await parallel_map(double, [r.value], **QUICKLY))[0] async for r in results]


async def test_a_consumer_may_run_a_fan_out_of_its_own_in_a_full_history(low_limits_runner):
    assert await low_limits_runner.run(nested, activities=COMMON) == [*range(0, 32, 4)]


@thread
async def trickle(count: int) -> list[int]:
    async with parallel_stream(double_one, range(count), concurrency=1, **QUICKLY) as results:
        return [result.index async for result in results]


async def test_results_that_come_one_by_one_do_not_fill_the_callers_history(low_limits_runner):
    assert await low_limits_runner.run(trickle, 80, activities=COMMON) == [*range(80)]


@thread
async def without_a_block() -> None:
    with pytest.raises(TypeError, match="use async with"):
        await parallel_stream(double, [1], **QUICKLY)
    with pytest.raises(TypeError, match="use async with"):
        aiter(parallel_stream(double, [1], **QUICKLY))


async def test_a_stream_without_its_block_says_how_to_use_it(runner):
    await runner.run(without_a_block)

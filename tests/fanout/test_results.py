"""How a fan-out runs its items, and which results it gives."""

import asyncio
import base64
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import Priority
from temporalio.worker import SharedStateManager

from temporal_threads import (
    Page,
    Report,
    Shard,
    current_thread,
    for_each,
    paged,
    parallel_map,
    per_item,
    run_sharded,
    thread,
)
from tests.fanout.support import CALLS, COMMON, QUICKLY, double, double_one, numbers, scheduled
from tests.support import MINUTE, where


@dataclass
class Point:
    x: int
    y: int = 0


@per_item
async def shift(point: Point, by: Point = Point(1, 1)) -> Point:  # noqa: B008
    return Point(point.x + by.x, point.y + by.y)


@activity.defn
async def shift_one(point: Point, by: Point = Point(1, 1)) -> Point:  # noqa: B008
    return await shift(point, by)


@per_item(name="b64")
async def encode(data: bytes) -> bytes | None:
    return base64.b64encode(data) or None


@activity.defn
async def points(cursor: Point | None, limit: int, y: int = 7) -> Page[Point, Point]:
    """The first page and the last are empty."""
    if cursor is None:
        return Page([], Point(0))
    if cursor.x >= 4:
        return Page([])
    return Page([Point(cursor.x + n, y) for n in range(limit)], Point(cursor.x + limit))


@activity.defn
async def from_zero(cursor: int | None, limit: int) -> Page[int, int]:
    return Page([1], 0) if cursor is None else Page([2], None)


@thread
async def typed() -> None:
    line = [Point(n) for n in range(30)]
    for fn in (shift, shift_one):
        assert await parallel_map(fn, line, **QUICKLY) == [Point(n + 1, 1) for n in range(30)]
        assert await parallel_map(fn, line[:1], Point(5, 5), **QUICKLY) == [Point(5, 5)]
        loaded = await parallel_map(fn, paged(points, page_size=2), **QUICKLY)
        assert loaded == [Point(n + 1, 8) for n in range(4)]
    by_name = await parallel_map("shift_one", line[:1], Point(2), result_type=Point, **QUICKLY)
    assert by_name == [Point(2)]
    assert await parallel_map(encode, (b"\xff", b""), batch_size=2, **QUICKLY) == [b"/w==", None]
    assert await parallel_map(double, paged(from_zero), **QUICKLY) == [2, 4]
    assert await parallel_map(double, [], **QUICKLY) == []
    assert await for_each(double, paged(numbers, 0), **QUICKLY) == Report(0, 0, ())


async def test_items_arguments_cursors_and_results_keep_their_types(runner):
    activities = [*COMMON, shift.activity, shift_one, encode.activity, points, from_zero]
    await runner.run(typed, activities=activities)
    assert "b64" in {each.activity_type.name for each in await scheduled(runner)}


@thread
async def many(count: int, batch_size: int | None) -> bool:
    doubled = await parallel_map(double, range(count), batch_size=batch_size, **QUICKLY)
    return doubled == [*range(0, 2 * count, 2)]


async def test_quick_items_are_batched_run_once_and_come_back_in_order(runner, calls):
    assert await runner.run(many, 12_000, None, activities=COMMON)
    assert sorted(calls) == [*range(12_000)]
    assert len(await scheduled(runner)) < 1_200


async def test_batch_size_fixes_the_size(runner):
    assert await runner.run(many, 95, 10, activities=COMMON)
    assert len(await scheduled(runner)) == 10


MEETING: list[asyncio.Barrier] = []


@per_item
async def meet(n: int) -> int:
    await MEETING[0].wait()
    await asyncio.sleep(0.5)
    return n


@thread
async def slow(count: int, concurrency: int) -> list[int]:
    return await parallel_map(meet, range(count), concurrency=concurrency, **QUICKLY)


@pytest.mark.parametrize("count", [20, 60])
async def test_slow_items_all_run_at_once_and_are_not_batched(runner, count):
    """No item ends until twenty are running."""
    MEETING[:] = [asyncio.Barrier(20)]
    assert await runner.run(slow, count, 20, activities=[meet.activity]) == [*range(count)]
    assert len(await scheduled(runner)) == count


@activity.defn
async def count_others(n: int) -> int:
    CALLS.append(n)
    running = len(CALLS)
    await MEETING[0].wait()
    CALLS.remove(n)
    return running


@thread
async def three_at_a_time() -> int:
    return max(await parallel_map(count_others, range(30), concurrency=3, **QUICKLY))


async def test_concurrency_is_reached_and_never_passed(runner):
    MEETING[:] = [asyncio.Barrier(3)]
    assert await runner.run(three_at_a_time, activities=[count_others]) == 3


@per_item
def whereabouts(n: int) -> tuple[int, int, str, str]:
    return n, os.getpid(), threading.current_thread().name, str(current_thread())


@thread
async def locate() -> list[tuple[int, int, str, str]]:
    return await parallel_map(whereabouts, range(6), batch_size=3, **QUICKLY)


async def test_a_sync_function_runs_on_the_thread_pool(runner):
    with ThreadPoolExecutor(100, "mine") as pool:
        found = await runner.run(locate, activities=[whereabouts.activity], activity_executor=pool)
    assert [(n, name[:4]) for n, _, name, _ in found] == [(n, "mine") for n in range(6)]


async def test_a_sync_function_runs_on_a_process_pool(runner):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        found = await runner.run(
            locate,
            activities=[whereabouts.activity],
            activity_executor=pool,
            max_concurrent_activities=1,
            shared_state_manager=SharedStateManager.create_from_multiprocessing(manager),
        )
    assert [n for n, *_ in found] == [*range(6)]
    assert {(pid == os.getpid(), who) for _, pid, _, who in found} == {
        (False, "thread 0 (entrypoint)")
    }


@per_item
async def sign(n: int) -> str:
    return f"{n} by {current_thread().path}"


@activity.defn
async def own_lines(cursor: None, limit: int, shard: Shard) -> Page[int, None]:
    return Page(shard.take(range(1, 5)))


@thread
async def one_shard(shard: Shard) -> list[str]:
    return await parallel_map(sign, paged(own_lines, shard), **QUICKLY)


@thread
async def sharded(placement: str) -> list[list[str]]:
    return await run_sharded(one_shard, nb_threads=2, placement=where(placement))


async def test_shards_read_in_parallel_and_items_know_their_thread(runner, placement):
    signed = await runner.run(sharded, placement, activities=[sign.activity, own_lines])
    assert signed == [["2 by 0.1", "4 by 0.1"], ["1 by 0.2", "3 by 0.2"]]


@thread
async def with_options(queue: str) -> int:
    report = await for_each(
        double_one,
        paged(numbers, 1, start_to_close_timeout=7),
        task_queue=queue,
        schedule_to_close_timeout=MINUTE,
        heartbeat_timeout=30,
        priority=Priority(2),
    )
    return report.succeeded


async def test_activity_options_reach_the_server(runner):
    queue = f"{runner.temporal.task_queue}-other"
    async with runner.temporal.worker(activities=COMMON, task_queue=queue):
        assert await runner.run(with_options, queue) == 1
    loader, item = await scheduled(runner)
    assert loader.start_to_close_timeout.ToSeconds() == 7
    assert item.schedule_to_close_timeout.ToTimedelta() == MINUTE
    assert item.heartbeat_timeout.ToTimedelta() == timedelta(seconds=30)
    for each in (loader, item):
        assert each.task_queue.name == queue
        assert (each.priority.priority_key, each.retry_policy.maximum_attempts) == (2, 3)


@pytest.mark.tuning(fan_out_starts_per_task=5)
async def test_slots_fill_over_several_workflow_tasks_though_no_item_ends(runner):
    MEETING[:] = [asyncio.Barrier(20)]
    assert await runner.run(slow, 20, 20, activities=[meet.activity]) == [*range(20)]
    assert len({each.workflow_task_completed_event_id for each in await scheduled(runner)}) == 4

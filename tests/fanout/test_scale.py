"""A fan-out stays under the server's limits, or raises an error that names the limit."""

import asyncio

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    LimitError,
    Page,
    for_each,
    paged,
    parallel_map,
    per_item,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.fanout.scaled import LOW_LIMITS
from tests.fanout.support import CALLS, COMMON, QUICKLY, double, double_one, fan_out_runs, numbers
from tests.support import LIGHT_RUNNER, note

pytestmark = pytest.mark.slow


@thread
async def identity(n: int) -> int:
    return n


@thread
async def children(count: int, groups: int) -> bool:
    async def group() -> list[int]:
        return await wait_all(*spawn_each(identity, range(count), placement=ChildWorkflow()))

    return await wait_all(*[spawn(group) for _ in range(groups)]) == [[*range(count)]] * groups


@pytest.mark.parametrize(("count", "groups"), [(2500, 1), (1500, 2)])
async def test_more_child_workflows_than_may_be_pending(scalable_runner, count, groups):
    assert await scalable_runner.run(
        children, count // scalable_runner.scale, groups, workflow_runner=LIGHT_RUNNER
    )


@thread
async def ordinary(count: int, concurrency: int, side_by_side: int) -> bool:
    maps = [
        parallel_map(double_one, range(count), concurrency=concurrency, **QUICKLY)
        for _ in range(side_by_side)
    ]
    return await asyncio.gather(*maps) == [[*range(0, 2 * count, 2)]] * side_by_side


async def test_two_wide_fan_outs_side_by_side(scalable_runner):
    count = 1500 // scalable_runner.scale
    assert await scalable_runner.run(ordinary, count, count, 2, activities=COMMON)


async def test_more_maps_than_the_history_can_keep_room_for_take_turns(low_limits_runner):
    assert await low_limits_runner.run(
        ordinary, 1, 1, 18, activities=COMMON, workflow_runner=LIGHT_RUNNER
    )


async def test_concurrency_past_the_pending_limit_is_held_to_it(low_limits_runner):
    assert await low_limits_runner.run(
        ordinary, 2 * LOW_LIMITS.pending, 10**6, 1, activities=COMMON
    )


async def test_more_ordinary_activities_than_a_history_holds(scalable_runner, calls):
    count = 20_000 // scalable_runner.scale
    assert await scalable_runner.run(
        ordinary, count, 100 // scalable_runner.scale, 1, activities=COMMON
    )
    assert sorted(calls) == [*range(count)]
    lengths = [len(history.events) for history in await fan_out_runs(scalable_runner)]
    assert max(lengths) < 10_000 // scalable_runner.scale


@per_item
async def repeat(text: str, times: int) -> str:
    return text * times


@activity.defn
async def repeat_one(text: str, times: int) -> str:
    return text * times


def pick(batched):
    return repeat if batched else repeat_one


REPEATS = [*COMMON, repeat.activity, repeat_one]


@thread
async def bulky(batched: bool) -> bool:
    texts = [f"{n:05}" * 20_000 for n in range(45)]
    return await parallel_map(pick(batched), texts, 1, **QUICKLY) == texts


@pytest.mark.parametrize("batched", [True, False])
async def test_items_of_100_kb_and_results_of_over_4_mb(runner, batched):
    assert await runner.run(bulky, batched, activities=REPEATS)


@per_item
async def rough(n: int) -> int:
    CALLS.append(n)
    if n % 250 == 0 or (n % 50 == 0 and CALLS.count(n) == 1):
        raise ApplicationError("bad")
    return n


@thread
async def long_paged(count: int) -> list[int]:
    source = paged(numbers, count, page_size=20)
    report = await for_each(rough, source, concurrency=5, tolerated_failures=None, **QUICKLY)
    return [report.succeeded, *(each.index for each in report.failures)]


async def test_items_retries_and_failures_survive_continue_as_new(low_limits_runner, calls):
    succeeded, *failed = await low_limits_runner.run(
        long_paged, 550, activities=[*COMMON, rough.activity]
    )
    assert (succeeded, failed) == (547, [0, 250, 500])
    attempts = [[n] * (3 if n % 250 == 0 else 2 if n % 50 == 0 else 1) for n in range(550)]
    assert sorted(calls) == [n for each in attempts for n in each]
    assert len(await fan_out_runs(low_limits_runner)) > 1


@activity.defn
async def texts(cursor: int | None, limit: int, size: int, count: int) -> Page[str, int]:
    end = min((cursor or 0) + limit, count)
    return Page([f"{n}".ljust(size) for n in range(cursor or 0, end)], end if end < count else None)


@thread
async def heavy_paged(batched: bool) -> int:
    source = paged(texts, 35_000, 40, page_size=1)
    return (await for_each(pick(batched), source, 10, **QUICKLY)).succeeded


@pytest.mark.parametrize("batched", [True, False])
async def test_for_each_over_pages_has_no_size_limit_and_drops_results(low_limits_runner, batched):
    """The items are more than a history holds, and each result is larger than a payload."""
    assert await low_limits_runner.run(heavy_paged, batched, activities=[*REPEATS, texts]) == 40


@thread
async def overflow(case: str, batched: bool) -> list[str]:
    fn, large = pick(batched), LOW_LIMITS.payload_bytes
    with pytest.raises(LimitError) as caught:
        match case:
            case "item":
                await for_each(fn, ["a", "b" * large], 1, **QUICKLY)
            case "result":
                await parallel_map(fn, ["", "", "c"], large, **QUICKLY)
            case "page":
                await for_each(fn, paged(texts, 1000, 999), 1, tolerated_failures=None, **QUICKLY)
            case "shared":
                await for_each(fn, ["a"], "d" * large, **QUICKLY)
            case "results":
                await parallel_map(fn, ["e"] * 1000, 40_000, **QUICKLY)
            case "items":
                await for_each(fn, [f"{n}".ljust(40_000) for n in range(100)], 1, **QUICKLY)
    await note("the caller lives")
    return [caught.value.limit, caught.value.message]


@pytest.mark.parametrize(
    ("case", "batched", "limit", "words"),
    [
        ("item", True, "payload_bytes", ["item 1 takes", "pass its key"]),
        ("result", True, "payload_bytes", ["item 2", "the result of repeat"]),
        ("result", False, "payload_bytes", ["item 2", "the result of repeat_one"]),
        ("page", True, "payload_bytes", ["the page from item 0", "texts()", "lower page_size"]),
        ("shared", True, "payload_bytes", ["every call of repeat"]),
        ("results", False, "history_bytes", ["for_each()"]),
        ("items", True, "history_bytes", ["paged()"]),
    ],
)
async def test_what_cannot_fit_is_named(low_limits_runner, case, limit, words, batched):
    name, message = await low_limits_runner.run(
        overflow, case, batched, activities=[*REPEATS, texts]
    )
    assert name == limit
    assert [word for word in words if word not in message] == [], message


@thread
async def many_callers() -> bool:
    maps = [parallel_map(double, range(10_000), **QUICKLY) for _ in range(2)]
    return await asyncio.gather(*maps) == [[*range(0, 20_000, 2)]] * 2


async def test_fan_outs_of_one_run_convert_their_items_in_turn(runner):
    async with runner.running(many_callers, activities=COMMON) as handle:
        assert await runner.result(handle)
    starts = [
        event.start_child_workflow_execution_initiated_event_attributes
        for event in (await handle.fetch_history()).events
        if event.HasField("start_child_workflow_execution_initiated_event_attributes")
    ]
    assert len({start.workflow_task_completed_event_id for start in starts}) == 2


MEETING: list[asyncio.Barrier] = []


@per_item
async def burst(text: str, size: int) -> str:
    await MEETING[0].wait()
    return text.ljust(size)


@activity.defn
async def burst_one(text: str, size: int) -> str:
    return await burst(text, size)


@thread
async def bursting(batched: bool, count: int, size: int) -> str:
    fn, items = burst if batched else burst_one, [f"{n}".ljust(1000) for n in range(count)]
    try:
        found = await parallel_map(fn, items, size, concurrency=count, **QUICKLY)
    except LimitError as error:
        return f"{error.limit}: {error.message}"
    assert found == [f"{n}".ljust(size) for n in range(count)]
    return "fits"


BURSTS = {"activities": [burst.activity, burst_one], "workflow_runner": LIGHT_RUNNER}


@pytest.mark.parametrize("batched", [True, False])
async def test_a_burst_of_results_that_no_history_holds_is_refused_in_time(
    low_limits_runner, batched
):
    """All the results arrive at once, with no warning, and each has the largest size allowed."""
    MEETING[:] = [asyncio.Barrier(LOW_LIMITS.pending)]
    message = await low_limits_runner.run(bursting, batched, LOW_LIMITS.pending, 47_000, **BURSTS)
    assert message.startswith("history_bytes") and "for_each()" in message
    (history,) = await fan_out_runs(low_limits_runner)
    assert history.events[-1].HasField("workflow_execution_failed_event_attributes")


async def test_results_past_their_allowance_are_let_in_where_there_is_room(low_limits_runner):
    MEETING[:] = [asyncio.Barrier(12)]
    assert await low_limits_runner.run(bursting, True, 12, 26_000, **BURSTS) == "fits"
    (history,) = await fan_out_runs(low_limits_runner)
    signals = [e.workflow_execution_signaled_event_attributes.signal_name for e in history.events]
    assert signals.count("temporal-threads.claim") == 12

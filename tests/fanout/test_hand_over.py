"""A slow item holds up no others, because a long run hands over and finishes that item itself."""

import asyncio
import operator

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    FailedItem,
    FanOutError,
    ItemFailedError,
    fan_out_progress,
    for_each,
    map_reduce,
    paged,
    parallel_map,
    per_item,
    thread,
)
from tests.fanout.support import CALLS, COMMON, QUICKLY, fan_out_runs, numbers
from tests.support import until

pytestmark = pytest.mark.slow

COUNT = 120
SLOW = {}
"""For each slow item, an event that lets it go on."""
RUNNING = []
PEAK = []
DEAD = []


@pytest.fixture(autouse=True)
def _forget():
    for record in (SLOW, RUNNING, PEAK, DEAD):
        record.clear()


@per_item(combine=operator.add)
async def work(n: int, ending: str) -> list[int]:
    CALLS.append(n)
    if ending == "it dies" and n in SLOW and activity.info().attempt <= 3:
        raise ApplicationError("a process died", type="BrokenProcessPool")
    RUNNING.append(n)
    PEAK.append(len(RUNNING))
    try:
        await (SLOW[n].wait() if n in SLOW else asyncio.sleep(0.01))
    finally:
        RUNNING.remove(n)
    if ending == "fails" and (n in SLOW or n % 7 == 0):
        raise ApplicationError(f"bad {n}", non_retryable=True)
    if ending == "only it fails" and n in SLOW:
        raise ApplicationError(f"bad {n}", non_retryable=True)
    return [n]


@activity.defn
async def keep(failures: list[FailedItem[int]]) -> None:
    DEAD.extend(failure.item for failure in failures)


@per_item
async def heavy(text: str) -> int:
    n = int(text)
    CALLS.append(n)
    if n in SLOW:
        await SLOW[n].wait()
    return n


ACTIVITIES = [*COMMON, work.activity, heavy.activity, keep]
SINGLY = {"batch_size": 1, "concurrency": 4, **QUICKLY}


async def others_end_first(runner, root, *args, slow=(1, 50), count=COUNT):
    """Run ``root``, let the slow items end once all others have, and give its result."""
    SLOW.update({n: asyncio.Event() for n in slow})
    async with runner.running(root, *args, activities=ACTIVITIES) as handle:

        async def all_others_ended():
            found = await fan_out_progress(runner.client, handle.id)
            assert not found or found[0].running <= SINGLY["concurrency"]
            return found and found[0].done == count - len(slow) and found[0]

        progress = await runner.temporal.unless_task_fails(until(all_others_ended))
        assert progress.running == len(slow)
        for event in SLOW.values():
            event.set()
        return await runner.result(handle)


async def parents(runner):
    """The parent of each of the fan-out's workflows."""
    return {
        history.workflow_id: history.events[
            0
        ].workflow_execution_started_event_attributes.parent_workflow_execution.workflow_id
        for history in await fan_out_runs(runner)
    }


@thread
async def mapped() -> list[list[int]]:
    return await parallel_map(work, paged(numbers, COUNT, page_size=10), "", **SINGLY)


async def test_slow_items_stop_no_others_and_lose_no_result(low_limits_runner, calls):
    assert await others_end_first(low_limits_runner, mapped) == [[n] for n in range(COUNT)]
    assert sorted(calls) == [*range(COUNT)]
    assert len(await parents(low_limits_runner)) >= 3
    assert max(PEAK) <= 4, "the items of former leaders keep their slots"


@thread
async def after_a_death(count: int) -> int:
    return (await for_each(work, range(count), "it dies", **SINGLY)).succeeded


async def test_a_slow_item_whose_worker_has_died_stops_no_others(low_limits_runner):
    assert await others_end_first(low_limits_runner, after_a_death, 40, slow=[1], count=40) == 40


@thread
async def reduced() -> list[int]:
    return await map_reduce(work, paged(numbers, COUNT, page_size=10), "", initial=[-1], **SINGLY)


async def test_a_total_has_the_items_of_every_leader_once(low_limits_runner):
    assert sorted(await others_end_first(low_limits_runner, reduced)) == [*range(-1, COUNT)]


@thread
async def reported() -> tuple[int, int, list[int]]:
    report = await for_each(work, range(COUNT), "fails", on_failed=keep, **SINGLY)
    return report.succeeded, report.failed, [failure.index for failure in report.failures]


async def test_every_leaders_failures_are_counted_listed_and_stored_once(low_limits_runner):
    bad = sorted({1, 50, *range(0, COUNT, 7)})
    result = await others_end_first(low_limits_runner, reported)
    assert result == (COUNT - len(bad), len(bad), bad)
    assert sorted(DEAD) == bad


@thread
async def intolerant(tolerated: int) -> tuple[int, int]:
    try:
        await for_each(work, range(COUNT), "only it fails", tolerated_failures=tolerated, **SINGLY)
    except ItemFailedError as error:
        assert str(error.cause) == f"bad {error.index}"
        return error.index, error.failed
    raise ApplicationError("it did not fail")


@pytest.mark.parametrize("tolerated", [0, 1])
async def test_failures_in_former_leaders_add_up_to_the_limit(low_limits_runner, tolerated):
    index, failed = await others_end_first(low_limits_runner, intolerant, tolerated)
    assert index in (1, 50)
    assert failed == tolerated + 1


@thread
async def terminated() -> str:
    try:
        await for_each(work, range(COUNT), "", **SINGLY)
    except FanOutError as error:
        return str(error)
    return "no error"


async def test_a_later_leader_that_is_terminated_fails_the_fan_out(low_limits_runner):
    runner = low_limits_runner
    SLOW.update({1: asyncio.Event(), COUNT - 1: asyncio.Event()})
    async with runner.running(terminated, activities=ACTIVITIES) as handle:

        async def only_slow_ones_left():
            return len(CALLS) == COUNT and sorted(RUNNING) == [1, COUNT - 1]

        await until(only_slow_ones_left)
        family = await parents(runner)
        for workflow_id in (each for each, parent in family.items() if parent != handle.id):
            later = runner.client.get_workflow_handle(workflow_id)
            if (await later.describe()).raw_description.pending_activities:
                await later.terminate()
        assert "ran some items of work() has ended before them" in await runner.result(handle)
    assert RUNNING == []


@thread
async def many_pages() -> list[int]:
    items = [f"{n:02000}" for n in range(COUNT)]
    return await parallel_map(heavy, items, **SINGLY)


async def test_later_leaders_get_the_rest_of_a_list_from_the_caller(low_limits_runner):
    assert await others_end_first(low_limits_runner, many_pages, slow=[1]) == [*range(COUNT)]


@activity.defn
async def keep_slowly(failures: list[FailedItem[int]]) -> None:
    await SLOW["on_failed"].wait()
    await keep(failures)


@thread
async def held_back() -> int:
    return (await for_each(work, range(60), "fails", on_failed=keep_slowly, **SINGLY)).failed


async def test_a_run_does_not_hand_over_to_get_past_a_stuck_on_failed(low_limits_runner):
    runner = low_limits_runner
    SLOW["on_failed"] = asyncio.Event()
    async with runner.running(held_back, activities=[*ACTIVITIES, keep_slowly]) as handle:

        async def after_the_wind_down():
            for history in await fan_out_runs(runner):
                kinds = [event.WhichOneof("attributes") for event in history.events]
                if (fired := "timer_fired_event_attributes") in kinds:
                    later = kinds[kinds.index(fired) :]
                    return "workflow_task_completed_event_attributes" in later and later

        later = await until(after_the_wind_down)
        assert "start_child_workflow_execution_initiated_event_attributes" not in later
        SLOW["on_failed"].set()
        assert await runner.result(handle) == len(DEAD) == len(range(0, 60, 7))

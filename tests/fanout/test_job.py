"""What the caller tells a fan-out's workflow, and what it makes of a ``map_reduce``'s total."""

import operator
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import Priority, RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    FailedItem,
    ThreadsError,
    for_each,
    map_reduce,
    paged,
    parallel_map,
    per_item,
    thread,
)
from tests.fanout.support import CALLS, QUICKLY, numbers, scheduled


@dataclass
class Tally:
    count: int
    text: str = ""


def add(a: Tally, b: Tally) -> Tally:
    return Tally(a.count + b.count, a.text + b.text)


@per_item(combine=add)
async def tally(text: str) -> Tally:
    if not text:
        raise ApplicationError("empty", non_retryable=True)
    return Tally(len(text))


@per_item(combine=operator.or_)
async def flag(n: int) -> bool:
    return False


@thread
async def totals() -> None:
    assert await map_reduce(tally, ["a", "bc"], **QUICKLY) == Tally(3)
    assert await map_reduce(tally, ["a", "bc"], initial=Tally(10), **QUICKLY) == Tally(13)
    assert await map_reduce(tally, [], initial=Tally(10), **QUICKLY) == Tally(10)
    assert await map_reduce(flag, paged(numbers, 0), initial=False, **QUICKLY) is False
    for items in ([], [""]):
        with pytest.raises(ThreadsError, match="no item has succeeded: pass initial="):
            await map_reduce(tally, items, tolerated_failures=None, **QUICKLY)


async def test_a_total_keeps_its_type_and_counts_initial_once(runner):
    await runner.run(totals, activities=[tally.activity, flag.activity, numbers])


@thread
async def large_initial() -> None:
    initial = Tally(0, "i" * 20_000)
    total = await map_reduce(tally, ["x" * 1000] * 60, initial=initial, **QUICKLY)
    assert total == Tally(60_000, initial.text)


async def test_a_large_initial_and_a_full_first_page_do_not_share_a_payload(low_limits_runner):
    await low_limits_runner.run(large_initial, activities=[tally.activity])


@per_item
async def refuse(n: int, table: str, mode: str = "work's default") -> None:
    raise ApplicationError("no", non_retryable=True)


@activity.defn
async def only_failures(failures: list[FailedItem[int]]) -> None:
    CALLS.append([failures[0].item])


@activity.defn
async def with_own_default(failures: list[FailedItem[int]], table: str, mode: str = "own") -> None:
    CALLS.append([failures[0].item, table, mode])


@activity.defn
async def with_all(failures: list[FailedItem[int]], table: str, mode: str) -> None:
    CALLS.append([failures[0].item, table, mode])


@thread
async def failing() -> None:
    for n, handler in enumerate([only_failures, "only_failures", with_own_default, with_all]):
        report = await for_each(
            refuse, [n], "t", on_failed=handler, priority=Priority(2), **QUICKLY
        )
        assert report.failed == 1
    with pytest.raises(ThreadsError, match="failed for item 0"):
        await parallel_map(
            refuse, [4], "t", on_failed=only_failures, priority=Priority(2), **QUICKLY
        )


async def test_on_failed_gets_the_extra_arguments_that_it_has_parameters_for(runner, calls):
    await runner.run(
        failing, activities=[refuse.activity, only_failures, with_own_default, with_all]
    )
    assert calls == [[0], [1], [2, "t", "own"], [3, "t", "work's default"], [4]]
    handlers = [each for each in await scheduled(runner) if each.activity_type.name != "refuse"]
    assert {
        (
            each.retry_policy.maximum_attempts,
            each.start_to_close_timeout.seconds,
            each.priority.priority_key,
        )
        for each in handlers
    } == {(5, 300, 2)}


@thread(name="renamed")
async def describe(item: Tally, extra: Tally = Tally(7)) -> Tally:  # noqa: B008
    info = workflow.info()
    assert (info.workflow_type, info.priority.priority_key) == ("renamed", 2)
    assert (info.run_timeout, info.retry_policy.maximum_attempts) == (timedelta(minutes=5), 4)
    assert workflow.memo_value("owner", type_hint=Tally) == Tally(1)
    return Tally(item.count + extra.count, info.workflow_id)


@thread
async def placed(prefix: str) -> None:
    placement = ChildWorkflow(
        id=prefix + "-{item.text}",
        run_timeout=300,
        retry_policy=RetryPolicy(maximum_attempts=4),
        id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        memo={"owner": Tally(1)},
        priority=Priority(2),
    )
    results = await parallel_map(describe, [Tally(1, "a"), Tally(2, "b")], placement=placement)
    assert results == [Tally(8, f"{prefix}-a"), Tally(9, f"{prefix}-b")]


async def test_the_placement_and_the_defaults_reach_each_thread(runner):
    await runner.run(placed, runner.temporal.task_queue)

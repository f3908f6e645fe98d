"""A ``@per_batch`` function gets lists of items, and a list for which it raises is split."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    FanOutError,
    LimitError,
    ThreadsError,
    for_each,
    paged,
    parallel_map,
    per_batch,
    thread,
)
from tests.fanout.executors import in_a_process, in_threads
from tests.fanout.support import CALLS, QUICKLY, fan_out_runs, numbers, scheduled
from tests.support import LIGHT_RUNNER, MINUTE, ONCE, until


@dataclass
class Row:
    id: int
    name: str | None


@per_batch
async def rename(rows: list[Row], seen: list[int]) -> list[Row]:
    CALLS.append(len(rows))
    assert not seen
    seen.append(1)
    return [Row(row.id, f"row {row.id}") for row in rows]


@thread
async def renamed(count: int) -> bool:
    found = await parallel_map(rename, [Row(n, None) for n in range(count)], [], **QUICKLY)
    return found == [Row(n, f"row {n}") for n in range(count)]


async def test_typed_rows_come_in_long_lists_and_results_in_order(replaying_runner, calls):
    assert await replaying_runner.run(renamed, 2500, activities=[rename.activity])
    # A few single rows go first, to measure the results.
    assert (sum(calls), max(calls)) == (2500, 1000)
    assert len(calls) <= 8


@per_batch
async def as_tuple(rows: list[Row]) -> tuple[Row, ...]:
    return tuple(rows)


@thread
async def rows_from_tuples() -> bool:
    rows = [Row(n, None) for n in range(10)]
    return await parallel_map(as_tuple, rows, **QUICKLY) == rows


async def test_results_in_a_tuple_have_its_hinted_type(runner):
    assert await runner.run(rows_from_tuples, activities=[as_tuple.activity])


@per_batch
def insert(rows: list[Row], path: str) -> None:
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        database.executemany("INSERT INTO rows VALUES (?, ?)", [(r.id, r.name) for r in rows])


BAD_ROWS = [17, 18, 150]


@thread
async def inserted(path: str) -> list:
    rows = [Row(n, None if n in BAD_ROWS else "name") for n in range(200)]
    report = await for_each(insert, rows, path, tolerated_failures=3, **QUICKLY)
    return [report.succeeded, [[each.index, each.error.type] for each in report.failures]]


@pytest.mark.parametrize("executor", [in_threads, in_a_process])
async def test_a_bulk_insert_loses_only_its_bad_rows(runner, tmp_path, executor):
    with closing(sqlite3.connect(path := str(tmp_path / "rows.db"))) as database:
        database.execute("CREATE TABLE rows (id INTEGER, name TEXT NOT NULL)")
        with executor(insert.activity) as options:
            report = await runner.run(inserted, path, **options)
        stored = [n for (n,) in database.execute("SELECT id FROM rows ORDER BY id")]
    assert report == [197, [[n, "IntegrityError"] for n in BAD_ROWS]]
    assert stored == [n for n in range(200) if n not in BAD_ROWS]


@per_batch
async def judged(rows: list[int]) -> list[int | Exception]:
    CALLS.append(rows)
    again = activity.info().attempt > 1
    return [KeyError(n) if n % 4 == 3 or (n % 4 == 1 and not again) else n for n in rows]


@thread
async def judge(count: int) -> list:
    report = await for_each(judged, range(count), tolerated_failures=None, **QUICKLY)
    return [report.succeeded, [[each.index, each.error.message] for each in report.failures]]


async def test_a_returned_exception_is_an_attempt_at_its_row_only(runner, calls):
    assert await runner.run(judge, 8, activities=[judged.activity]) == [6, [[3, "3"], [7, "7"]]]
    assert calls == [[*range(8)], [1, 3, 5, 7], [3, 7]]


async def test_a_row_that_is_left_alone_is_retried_for_a_returned_exception(runner, calls):
    assert await runner.run(judge, 4, activities=[judged.activity]) == [3, [[3, "3"]]]
    assert calls == [[0, 1, 2, 3], [1, 3], [3]]


@per_batch
async def stuck(rows: list[int]) -> None:
    if 5 in rows:
        await asyncio.Future()
    CALLS.extend(rows)


@per_batch
def stuck_sync(rows: list[int]) -> None:
    while 5 in rows:
        time.sleep(0.01)
    CALLS.extend(rows)


@thread
async def one_is_stuck(is_sync: bool, seconds: float) -> list:
    options = {"start_to_close_timeout": seconds, "retry_policy": ONCE, "tolerated_failures": 1}
    report = await for_each(stuck_sync if is_sync else stuck, range(8), **options)
    return [[each.index, type(each.error).__name__] for each in report.failures]


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_call_that_never_ends_costs_only_its_culprit_an_attempt(runner, calls, is_sync):
    with in_threads(stuck.activity, stuck_sync.activity) as options:
        assert await runner.run(one_is_stuck, is_sync, 1, **options) == [[5, "TimeoutError"]]
    assert sorted(calls) == [0, 1, 2, 3, 4, 6, 7]


@per_batch
async def interrupted(rows: list[int]) -> list[int]:
    if len(rows) == 8:
        raise ValueError
    if rows == [4, 5, 6, 7] and "waiting" not in CALLS:
        CALLS.append("waiting")
        await asyncio.Future()
    CALLS.extend(rows)
    return rows


@thread
async def eight() -> list[int]:
    return await parallel_map(interrupted, range(8), start_to_close_timeout=MINUTE)


async def test_a_shutdown_during_a_bisection_keeps_the_rows_that_are_done(runner, calls):
    async def waiting():
        return "waiting" in calls

    async with runner.worker(eight, activities=None):
        async with runner.worker(activities=[interrupted.activity]):
            handle = await runner.start(eight)
            await until(waiting)
        async with runner.worker(activities=[interrupted.activity]):
            assert await runner.result(handle) == [*range(8)]
    assert calls == [0, 1, 2, 3, "waiting", 4, 5, 6, 7]


@per_batch
def misshapen(rows: list[int], way: str) -> list[str]:
    shapes = {"short": ["a"], "dict": dict.fromkeys(rows), "none": None}
    return shapes.get(way, [f"{n}" * 500_000 for n in rows])


@thread
async def misshapen_results() -> dict[str, list[str]]:
    errors = {}
    for way in ("short", "dict", "none", "large"):
        with pytest.raises(ThreadsError) as caught:
            await parallel_map(misshapen, range(3), way, **QUICKLY)
        assert type(caught.value) is (LimitError if way == "large" else FanOutError)
        errors[way] = caught.value.message.split(": ")
    return errors


@pytest.mark.parametrize("executor", [in_threads, in_a_process])
async def test_a_result_of_the_wrong_shape_ends_the_fan_out_and_says_why(runner, executor):
    with executor(misshapen.activity) as options:
        errors = await runner.run(misshapen_results, **options)
    given = "misshapen() was given a list of 3 and returned"
    assert errors["short"][0] == f"{given} a list of 1"
    assert errors["dict"][0] == f"{given} a value of type dict"
    assert errors["none"][0] == f"{given} None"
    assert errors["large"][1] == "pass a batch_size below 2"
    assert len(await scheduled(runner)) == 4


@per_batch
async def raises_a_fatal_kind(rows: list[int]) -> None:
    if 1 in rows:
        raise FanOutError("the item's own", non_retryable=True)


@thread
async def own_fatal_kind() -> list[int]:
    found = []
    for size in (1, 3):
        options = {"batch_size": size, "tolerated_failures": 1, **QUICKLY}
        report = await for_each(raises_a_fatal_kind, range(3), **options)
        found += [each.index for each in report.failures]
    return found


async def test_an_error_of_the_plugins_kind_fails_only_its_row(runner):
    assert await runner.run(own_fatal_kind, activities=[raises_a_fatal_kind.activity]) == [1, 1]


@per_batch
async def sevens_fail(rows: list[int]) -> None:
    if any(n % 7 == 0 for n in rows):
        raise ApplicationError("x" * 500, non_retryable=True)
    CALLS.extend(rows)


@thread
async def many_pages() -> list[int]:
    source = paged(numbers, 700, page_size=7)
    report = await for_each(sevens_fail, source, tolerated_failures=None, **QUICKLY)
    return [report.succeeded, report.failed]


@pytest.mark.slow
async def test_each_row_is_stored_once_through_continue_as_new(low_limits_runner, calls):
    options = {"activities": [numbers, sevens_fail.activity], "workflow_runner": LIGHT_RUNNER}
    assert await low_limits_runner.run(many_pages, **options) == [600, 100]
    assert Counter(calls) == {n: 1 for n in range(700) if n % 7}
    assert len(await fan_out_runs(low_limits_runner)) > 1


@per_batch
async def store(rows: list[int], down_until: int, bad_below: int) -> None:
    CALLS.append(rows)
    if activity.info().attempt < down_until or min(rows) < bad_below:
        raise ConnectionError("refused")


@thread
async def stored(down_until: int, bad_below: int) -> tuple[int, list[int]]:
    report = await for_each(
        store, range(1000), down_until, bad_below, tolerated_failures=None, **QUICKLY
    )
    return report.succeeded, [failure.index for failure in report.failures]


async def test_an_outage_is_not_split_row_by_row(runner, calls):
    assert await runner.run(stored, 3, 0, activities=[store.activity]) == (1000, [])
    assert len(calls) < 100


async def test_bad_rows_that_look_like_an_outage_fail_no_other(runner):
    assert await runner.run(stored, 0, 60, activities=[store.activity]) == (940, [*range(60)])

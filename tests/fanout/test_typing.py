"""A type checker knows a fan-out's items, arguments and results, and ``help`` its options."""

import inspect
import pydoc
from typing import get_args, get_overloads, get_type_hints

import pytest

from temporal_threads import for_each, map_reduce, paged, parallel_map, parallel_stream
from tests.type_checking import check_with_mypy

PROGRAM = """
import operator
from dataclasses import dataclass
from typing import Any, assert_type

from temporalio import activity

from temporal_threads import ChildWorkflow, FailedItem, Page, RateLimit, Report, for_each, paged
from temporal_threads import map_reduce, parallel_map, parallel_stream, per_batch, per_item, thread


@dataclass
class Row:
    key: str


@per_item(combine=operator.add)
async def size(row: Row, table: str, scale: int = 1) -> int:
    return 1


@per_item(combine=operator.add)
def size_sync(row: Row, table: str, scale: int = 1) -> int:
    return 1


@per_batch(combine=operator.add)
async def sizes(rows: list[Row], table: str, scale: int = 1) -> list[int | Exception]:
    return []


@per_batch(combine=operator.add)
def sizes_sync(rows: list[Row], table: str, scale: int = 1) -> list[int]:
    return []


@activity.defn
async def ordinary(row: Row, table: str, scale: int = 1) -> int:
    return 1


@activity.defn
def ordinary_sync(row: Row, table: str, scale: int = 1) -> int:
    return 1


@thread
async def steps(row: Row, table: str, scale: int = 1) -> int:
    return 1


@per_batch
async def insert(rows: list[Row]) -> None: ...


@per_batch
def insert_sync(rows: list[Row]) -> None: ...


@per_batch
async def refuse_some(rows: list[Row]) -> list[Exception | None]:
    return []


@per_item
async def split(rows: list[Row]) -> list[str]:
    return []


@activity.defn
async def load_rows(cursor: int | None, limit: int) -> Page[Row, int]:
    return Page([])


@activity.defn
def load_numbers(cursor: int | None, limit: int, count: int) -> Page[int, int]:
    return Page([])


@activity.defn
async def dead_rows(failures: list[FailedItem[Row]]) -> None: ...


@activity.defn
def dead_rows_in(failures: list[FailedItem[Row]], table: str) -> None: ...


@activity.defn
async def dead_rows_at(failures: list[FailedItem[Row]], line: float) -> None: ...


@activity.defn
async def dead_numbers(failures: list[FailedItem[int]]) -> None: ...


@activity.defn
async def dead_row(failure: FailedItem[Row]) -> None: ...


class Store:
    @activity.defn
    async def save(self, row: Row, table: str) -> int:
        return 1

    @activity.defn
    def save_sync(self, row: Row) -> int:
        return 1

    @activity.defn
    async def read(self, cursor: int | None, limit: int) -> Page[Row, int]:
        return Page([])

    @activity.defn
    async def reject(self, failures: list[FailedItem[Row]]) -> None: ...


async def use(rows: list[Row], store: Store) -> None:
    assert_type(await parallel_map(Store.save, rows, "t"), list[int])
    assert_type(await parallel_map(Store.save_sync, rows), list[int])
    assert_type(await parallel_map(store.save, rows, "t"), list[int])
    await for_each(Store.save, paged(Store.read), "t", on_failed=Store.reject)
    await for_each(size, paged(Store.read), "t", on_failed=Store.reject)
    await for_each(split, paged(Store.read))  # wrong
    await for_each(store.save, [1], "t")  # wrong
    assert_type(await parallel_map(insert, rows), list[None])
    assert_type(await parallel_map(insert_sync, rows), list[None])
    assert_type(await parallel_map(refuse_some, rows), list[None])
    assert_type(await parallel_map(split, [rows]), list[list[str]])
    assert_type(await parallel_map("named", rows, 1, result_type=int), list[Any])
    assert_type(await for_each("named", rows, 1, on_failed="other"), Report)
    await for_each(insert, paged("named"), rate=RateLimit("a", "b", rate=1), concurrency=2)
    await for_each(steps, rows, "t", placement=ChildWorkflow(id="{item.key}"))
    await for_each(split, rows)  # wrong
    await for_each(insert, rows, timeout=1)  # wrong
    await for_each(insert, rows, concurrency="many")  # wrong
    await for_each(insert, rows, rate=50)  # wrong
    await parallel_map(insert, rows, tolerated_failures=1)  # wrong
    await map_reduce(size, rows, "t", placement=ChildWorkflow())  # wrong
    await map_reduce("named", rows)  # wrong
    await map_reduce(size, rows, "t", initial="none")  # wrong
    paged(load_numbers, "many")  # wrong
    paged(load_numbers)  # wrong
"""

KINDS_OF_WORK = ["size", "size_sync", "sizes", "sizes_sync", "ordinary", "ordinary_sync", "steps"]
CALLS = ["await for_each", "await parallel_map", "await map_reduce", "parallel_stream"]

RESULTS = """
    assert_type(await parallel_map({fn}, rows, "t"), list[int])
    assert_type(await map_reduce({fn}, paged(load_rows), "t", 2, initial=0), int)
    async with parallel_stream({fn}, rows, "t") as stream_of_{fn}:
        assert_type((await anext(stream_of_{fn})).value, int)
"""
ARGUMENTS = """
    {call}({fn}, rows, "t")
    {call}({fn}, paged(load_rows), "t", 2)
    {call}({fn}, rows, "t", on_failed=dead_rows)
    {call}({fn}, rows, "t", on_failed=dead_rows_in)
    {call}({fn}, [1], "t")  # wrong
    {call}({fn}, paged(load_numbers, 5), "t")  # wrong
    {call}({fn}, rows)  # wrong
    {call}({fn}, rows, 1)  # wrong
    {call}({fn}, rows, "t", 2, 3)  # wrong
    {call}({fn}, rows, "t", on_failed=dead_numbers)  # wrong
    {call}({fn}, rows, "t", on_failed=dead_rows_at)  # wrong
    {call}({fn}, rows, "t", on_failed=dead_row)  # wrong
"""


def test_mypy_catches_wrong_items_and_arguments_and_infers_results(tmp_path):
    results = [RESULTS.format(fn=fn) for fn in KINDS_OF_WORK]
    arguments = [ARGUMENTS.format(call=call, fn=fn) for call in CALLS for fn in KINDS_OF_WORK]
    check_with_mypy("".join([PROGRAM, *results, *arguments]), tmp_path)


@pytest.mark.parametrize("fn", [for_each, parallel_map, map_reduce, parallel_stream, paged])
def test_help_names_exactly_the_options_that_a_type_checker_allows(fn):
    allowed = set()
    for overload in get_overloads(fn):
        (options,) = get_args(get_type_hints(overload)["options"])
        allowed |= keywords_of(overload) | options.__annotations__.keys()
    assert keywords_of(fn) == allowed
    assert "start_to_close_timeout" in allowed
    shown = pydoc.render_doc(fn)
    assert all(f"{name}: " in shown for name in allowed)


def keywords_of(fn):
    parameters = inspect.signature(fn).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}

"""A mistake in calling a fan-out ends in a message that names the cause."""

import logging
import operator
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.common import Priority, RetryPolicy
from temporalio.worker import Worker

from temporal_threads import (
    Channel,
    ChildWorkflow,
    FailedItem,
    LimitError,
    RateLimit,
    for_each,
    map_reduce,
    paged,
    parallel_map,
    parallel_stream,
    per_batch,
    per_item,
    thread,
)
from tests.fanout.support import COMMON, QUICKLY, double, double_one, fan_out_runs, numbers
from tests.support import until


async def unmarked(n: int) -> None: ...


@per_batch(combine=operator.add)
async def in_bulk(rows: list[int]) -> None: ...


@thread
async def mistakes() -> None:
    async def refused(kind, words, fn=double, items=(1,), *args, **options):
        for call in (for_each, parallel_map):
            with pytest.raises(kind, match=words):
                await call(fn, items, *args, **(QUICKLY | options))

    await refused(ValueError, "concurrency must be 1 or more, not 0", concurrency=0)
    await refused(TypeError, "concurrency must be an integer", concurrency=1.5)
    await refused(ValueError, "batch_size must be 1 or more", batch_size=0)
    await refused(ValueError, "ordinary activity.*@per_item", double_one, batch_size=2)
    await refused(ValueError, "needs a timeout: pass start_to_close", start_to_close_timeout=None)
    await refused(ValueError, "heartbeat_timeout must be more than zero", heartbeat_timeout=0)
    await refused(TypeError, "no option 'timeout'", timeout=1)
    await refused(TypeError, "must be a RetryPolicy", retry_policy=3)
    await refused(ValueError, "(?i)interval", retry_policy=RetryPolicy(timedelta(seconds=-1)))
    await refused(TypeError, "'unmarked' is not an activity: mark it with @per_item", unmarked)
    await refused(TypeError, r"leave out \.activity", double.activity)
    await refused(TypeError, r"double\(\) cannot be called as double\(item, ...\)", double, [1], 2)
    await refused(TypeError, r"not a set: pass sorted\(items\)", double, {1})
    await refused(TypeError, "not a generator: pass a list or paged", double, (n for n in [1]))
    await refused(TypeError, "not a str", double, "abc")
    await refused(TypeError, "mark a loader with @activity.defn", double, paged(unmarked))
    await refused(TypeError, r"numbers\(cursor, limit\): missing .*count", double, paged(numbers))
    with pytest.raises(ValueError, match="tolerated_failures must be 0 or more"):
        await for_each(double, [1], tolerated_failures=-1, **QUICKLY)
    with pytest.raises(ValueError, match="page_size must be 1 or more"):
        paged(numbers, page_size=0)


async def test_bad_arguments_are_refused_before_anything_starts(runner):
    await runner.run(mistakes)
    assert await fan_out_runs(runner) == []


@thread
async def steps(n: int, extra=None) -> None: ...


@thread
async def untyped(point) -> None: ...


@thread
async def reports(n: int, progress: Channel[int]) -> None: ...


@per_item(combine=operator.add)
async def one(n: int) -> int:
    return 1


@activity.defn
async def needs_a_table(failures: list[FailedItem[int]], table: str) -> None: ...


@dataclass
class Point:
    x: int


async def stream(*args, **options):
    parallel_stream(*args, **options)


@thread
async def mistakes_in_pipelines() -> None:
    async def refused(kind, words, fn=one, items=(1,), *args, **options):
        for call in (for_each, parallel_map, map_reduce, stream):
            with pytest.raises(kind, match=words):
                await call(fn, items, *args, **(QUICKLY | options))

    await refused(TypeError, "no option 'timeout': its options are .*on_failed, rate", timeout=1)
    await refused(TypeError, "mark on_failed with @activity.defn", on_failed=unmarked)
    await refused(TypeError, "@activity.defn in place of @per_item", on_failed=double)
    await refused(TypeError, r"needs_a_table\(\) cannot be on_failed", on_failed=needs_a_table)
    await refused(ValueError, "both the work and on_failed", on_failed="one")
    await refused(ValueError, "both the loader and on_failed", one, paged("a"), on_failed="a")
    await refused(TypeError, "rate must be a RateLimit", rate=50)
    await refused(ValueError, "has a colon", rate=RateLimit("a:b", "c", rate=1))
    slow = RateLimit("api", "crm", rate=5)
    await refused(
        ValueError, "lower batch_size, or raise the burst", in_bulk, rate=slow, batch_size=6
    )
    for fn in (double, double_one, "named", steps):
        with pytest.raises(TypeError, match=r"mark that function with @per_item\(combine="):
            await map_reduce(fn, [1], **QUICKLY)
    with pytest.raises(TypeError, match="no option 'placement'"):
        await map_reduce(one, [1], placement=ChildWorkflow(), **QUICKLY)
    with pytest.raises(TypeError, match="no option 'tolerated_failures'"):
        await parallel_map(one, [1], tolerated_failures=1, **QUICKLY)
    with pytest.raises(LimitError, match="initial takes"):
        await map_reduce(one, [1], initial="x" * 600_000, **QUICKLY)
    with pytest.raises(LimitError, match="with on_failed's arguments"):
        await for_each("a", [1], "x" * 20_000, on_failed=needs_a_table, **QUICKLY)


@thread
async def mistakes_with_threads() -> None:
    async def refused(kind, words, fn=steps, items=(1,), *args, **options):
        for call in (for_each, parallel_map, stream):
            with pytest.raises(kind, match=words):
                await call(fn, items, *args, **({"placement": ChildWorkflow()} | options))

    await refused(TypeError, r"pass placement=ChildWorkflow\(\)", placement=None, **QUICKLY)
    await refused(TypeError, "placement must be ChildWorkflow", placement="child")
    for fn in (double, double_one, "named", unmarked):
        await refused(TypeError, "placement is for a @thread function", fn)
    await refused(TypeError, r"ChildWorkflow\(run_timeout=", start_to_close_timeout=1)
    await refused(TypeError, r"ChildWorkflow\(task_queue=", task_queue="other")
    await refused(TypeError, r"ChildWorkflow\(priority=", priority=Priority(1))
    await refused(TypeError, "batch_size is for activities", batch_size=1)
    await refused(TypeError, "too many positional arguments", steps, [1], 2, 3)
    await refused(TypeError, "'progress' cannot be a channel", reports, [1], Channel[int]())
    await refused(TypeError, "'extra' cannot be a channel", steps, [1], Channel[int]())
    await refused(TypeError, "'extra' must be a value that can be copied", steps, [1], object())
    await refused(TypeError, "annotate its parameter 'extra'", steps, [1], Point(1))
    await refused(TypeError, "annotate its parameter 'point'", untyped, [Point(1)])
    named = ChildWorkflow(id="doc-{key}")
    await refused(ValueError, r"has the field \{key\}", steps, paged("a"), placement=named)
    await refused(ValueError, "item has no 'key'", placement=ChildWorkflow(id="doc-{item.key}"))
    await refused(
        LimitError, "with the placement", placement=ChildWorkflow(memo={"a": "x" * 10**5})
    )
    await refused(
        ValueError,
        "pass retry_policy to the fan-out",
        placement=ChildWorkflow(retry_policy=RetryPolicy()),
        rate=RateLimit("api", "crm", rate=5),
    )
    with pytest.raises(TypeError, match=r'id="doc-\{item\}"'):
        ChildWorkflow(id=lambda item: f"doc-{item}")


@pytest.mark.parametrize("program", [mistakes_in_pipelines, mistakes_with_threads])
async def test_bad_combinations_are_refused_before_anything_starts(runner, program):
    await runner.run(program)
    assert await fan_out_runs(runner) == []


@thread
async def unserved() -> None:
    # Looking the function up hides it from the runner, which would register it.
    await for_each(globals()["steps"], [1], placement=ChildWorkflow())


async def test_a_thread_that_the_worker_does_not_serve_is_named(runner):
    assert "add steps.workflow to the worker's workflows" in str(await runner.bug(unserved))


def generator(n):
    yield n


class Service:
    def method(self, n): ...


@pytest.mark.parametrize("fn", [generator, Service.method, print, lambda: 1, lambda n, *more: 1])
def test_per_item_refuses_what_it_could_not_call(fn):
    with pytest.raises(TypeError, match="@per_item"):
        per_item(fn)


async def test_outside_a_workflow_the_function_is_itself_and_a_fan_out_is_refused():
    assert await double(4) == 8
    with pytest.raises(RuntimeError, match="only in workflow code"):
        await parallel_map(double, [1], **QUICKLY)


@thread
async def call(which: str) -> None:
    fn = double_one if which == "double_one" else double
    items = (
        paged(numbers, 5, retry_policy=QUICKLY["retry_policy"]) if which == "numbers" else [1, 2]
    )
    await for_each(fn, items, tolerated_failures=None, **QUICKLY)


@pytest.mark.parametrize("which", ["double.activity", "double_one", "numbers"])
async def test_an_unregistered_function_ends_the_job_whatever_is_tolerated(runner, which):
    error = await runner.failure(call, which)
    assert f"is not registered on the worker that took it: add {which} to" in error.message


@pytest.mark.tuning(fan_out_silence_seconds=0.05)
async def test_with_no_activity_worker_at_all_the_log_says_what_is_missing(runner, caplog):
    async def hinted():
        return "add double.activity to the worker's activities" in caplog.text

    with caplog.at_level(logging.WARNING):
        async with runner.running(call, "double", activities=None) as handle:
            await until(hinted)
            async with runner.temporal.worker(activities=COMMON):
                assert await runner.result(handle) is None


async def test_a_loader_on_a_worker_without_the_plugin_is_named(runner):
    plain = Client(runner.client.service_client)
    async with Worker(plain, task_queue=runner.temporal.task_queue, activities=COMMON):
        error = await runner.failure(call, "numbers", activities=None)
    assert "the worker that ran numbers() needs the plugin too" in error.message

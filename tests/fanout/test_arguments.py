"""A mistake in calling a fan-out ends in a message that names the cause."""

import logging
from datetime import timedelta

import pytest
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

from temporal_threads import for_each, paged, parallel_map, per_item, thread
from tests.fanout.support import COMMON, QUICKLY, double, double_one, fan_out_runs, numbers
from tests.support import until


async def unmarked(n: int) -> None: ...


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

"""Fan-outs with ``rate=``: tokens against attempts, and what waiting for them must not cost."""

import asyncio
import itertools
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.exceptions import CancelledError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from temporal_threads import (
    FailedItem,
    FanOutControl,
    RateLimit,
    ThreadsPlugin,
    for_each,
    map_reduce,
    paged,
    parallel_map,
    per_item,
    thread,
)
from temporal_threads.fanout import token_life
from temporal_threads.fanout.activity import fresh_start, tokens
from temporal_threads.fanout.token_life import LIFE_SECONDS
from temporal_threads.fanout.workflow import thread_pace
from temporal_threads.locks.in_process import take as in_process
from temporal_threads.testing import Harness
from tests.fanout.executors import in_a_process
from tests.fanout.paced import ACTIVITIES, AMPLE, HOURLY, RELEASE, paced, stamp
from tests.fanout.support import (
    CALLS,
    QUICKLY,
    double,
    double_one,
    fan_out_runs,
    numbers,
    scheduled,
)
from tests.fanout.test_fleets import Cipher
from tests.locks.rate_windows import worst_excess
from tests.support import LIGHT_RUNNER, ProgramRunner, own_name, until

pytestmark = pytest.mark.tuning(rate_linger_seconds=0)


@pytest.fixture
def grants(monkeypatch):
    """The tokens that this process is granted, each with its ``time.monotonic()``."""
    found, take = [], in_process.take

    async def noting(*args):
        taken = await take(*args)
        found.append((taken, time.monotonic()))
        return taken

    monkeypatch.setattr(in_process, "take", noting)
    return found


@pytest.fixture
def lasting_tokens(monkeypatch):
    """Keep tokens from expiring on a busy machine, so that they can be counted exactly."""
    monkeypatch.setattr(fresh_start, "START_SECONDS", 60)
    monkeypatch.setattr(token_life, "SLICE_SECONDS", 60)
    monkeypatch.setattr(tokens, "_LONG_WAIT_SECONDS", 60)
    monkeypatch.setattr(thread_pace, "_LATE_SECONDS", 60)


exact = pytest.mark.usefixtures("lasting_tokens")


@pytest.fixture
def work():
    """The options of a worker that serves every item."""
    RELEASE.clear()
    with ThreadPoolExecutor(100) as pool:
        yield {"activities": ACTIVITIES, "activity_executor": pool}
        RELEASE.set()


def limit_of(runner, terms=HOURLY):
    return RateLimit(runner.temporal.task_queue, "r", **terms, client=runner.client)


async def used(runner, terms=HOURLY):
    rate = (await limit_of(runner, terms).status()).rate
    return terms["burst"] - rate.available if rate else 0


async def waiting(runner, count):
    """Wait until the limit has ``count`` waiters."""

    async def has_them():
        return len((await limit_of(runner).status()).waiters) == count

    await runner.temporal.unless_task_fails(until(has_them))


async def called(count):
    async def has_them():
        return len(CALLS) >= count

    await until(has_them)


def total(grants):
    return sum(each.count for each, _ in grants)


@pytest.mark.parametrize("name", ["flaky", "flaky_sync", "flaky_one"])
@exact
async def test_each_attempt_at_a_single_item_takes_one_token(runner, work, calls, name):
    async with runner.running(paced, name, 6, HOURLY, {}, **work) as handle:
        assert await runner.result(handle) == []
        assert await used(runner) == len(calls) == 8


@pytest.mark.parametrize("name", ["flaky", "flaky_sync"])
@exact
async def test_batches_take_their_tokens_in_bulk(runner, work, calls, grants, name):
    terms = {"rate": 200, "burst": 30}
    assert await runner.run(paced, name, 150, terms, {}, **work) == []
    assert total(grants) == len(calls) == 200 > len(grants)
    times = [(round(each.granted_at.timestamp() * 1000), each.count) for each, _ in grants]
    assert worst_excess(times, **terms) <= 0


@exact
async def test_each_row_of_each_call_of_a_split_batch_takes_a_token(runner, work, calls):
    async with runner.running(paced, "rejects_five", 20, HOURLY, {}, **work) as handle:
        assert await runner.result(handle) == ["5: ApplicationError: five"]
        assert await used(runner) == len(calls) > 40


@pytest.mark.slow
@exact
async def test_each_attempt_at_a_thread_takes_one_token(replaying_runner):
    runner = replaying_runner
    async with runner.running(paced, "odd_fails", 4, HOURLY, {}) as handle:
        assert len(await runner.result(handle)) == 2
        assert await used(runner) == 6


@per_item(combine=operator.add)
async def not_two(n: int) -> int:
    CALLS.append(n)
    if n == 2:
        raise ValueError("two")
    return n


@activity.defn
async def keep(failures: list[FailedItem[int]]) -> None:
    pass


@thread
async def summed() -> int:
    rate = RateLimit(own_name(), "r", **HOURLY)
    items = paged(numbers, 5, page_size=2)
    return await map_reduce(not_two, items, on_failed=keep, rate=rate, **QUICKLY)


@exact
async def test_merges_loaders_and_on_failed_take_no_tokens(runner, calls):
    async with runner.running(summed, activities=[not_two.activity, numbers, keep]) as handle:
        assert await runner.result(handle) == 8
        assert await used(runner) == len(calls) == 7


async def test_tokens_behind_a_slow_item_expire(runner, work, calls, grants):
    options = {"batch_size": 30, "concurrency": 1}
    assert await runner.run(paced, "slow_tenth", 30, AMPLE, options, **work) == []
    began = dict(calls)
    assert any(began[10] + LIFE_SECONDS < at < began[11] for _, at in grants)
    assert total(grants) > len(calls) == 30


async def test_tokens_that_go_stale_in_the_queue_for_a_thread_are_replaced(runner, calls, grants):
    RELEASE.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(RELEASE.wait)
        work = {"activities": ACTIVITIES, "activity_executor": pool}
        async with runner.running(paced, "stamp", 3, HOURLY, {}, **work) as handle:
            try:
                await until(lambda: asyncio.sleep(0, grants))
                await asyncio.sleep(LIFE_SECONDS)
                # The second activity takes no token while the first has no thread.
                assert len(grants) == 1
            finally:
                RELEASE.set()
            assert await runner.result(handle) == []
    assert len(grants) > len(calls) == 3
    assert grants[1][1] < calls[0]


async def test_a_process_of_a_pool_has_its_stale_token_replaced(runner, grants):
    with in_a_process(stamp.activity) as options:
        free = options["shared_state_manager"].new_event()
        options["activity_executor"].submit(free.wait)
        async with runner.running(paced, "stamp", 1, HOURLY, {}, **options) as handle:
            try:
                await until(lambda: asyncio.sleep(0, grants))
                await asyncio.sleep(LIFE_SECONDS)
            finally:
                free.set()
            assert await runner.result(handle) == []
    assert total(grants) == 2


async def test_few_activities_wait_and_a_cancel_withdraws_them(runner, work, calls):
    terms = HOURLY | {"burst": 10}
    async with runner.running(paced, "double_one", 200, terms, {}, **work) as handle:
        await called(10)
        await waiting(runner, 2)
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
        await waiting(runner, 0)
    assert len(await scheduled(runner)) == len(calls) + 2 == 12


async def test_slow_items_reach_the_concurrency(runner, work, calls):
    async with runner.running(paced, "held", 25, AMPLE, {"concurrency": 20}, **work) as handle:
        await called(20)
        assert len(await scheduled(runner)) == 20
        RELEASE.set()
        assert await runner.result(handle) == []


async def test_items_that_wait_for_a_retry_hold_up_no_others(runner, work):
    async with runner.running(paced, "always_fails", 8, HOURLY, {"delay": 3600}, **work):
        await called(8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stamp", "double_one"])
async def test_a_wait_costs_no_timeout_and_a_shutdown_no_attempt(runner, work, calls, name):
    terms = {"rate": 1, "per": 3600, "burst": 1}
    options = {"attempts": 1, "start_to_close_timeout": 1, "heartbeat_timeout": 3}
    async with runner.worker(paced, activities=None):
        await limit_of(runner, terms).take()
        handle = await runner.start(paced, name, 1, terms, options)
        async with runner.temporal.worker(**work):
            await waiting(runner, 1)
            await asyncio.sleep(options["heartbeat_timeout"] + 0.5)
        await waiting(runner, 0)
        assert not calls
        async with runner.temporal.worker(**work):
            await waiting(runner, 1)
            assert len(await scheduled(runner)) == 2
            await handle.cancel()
            assert isinstance(await runner.error(handle), CancelledError)


@pytest.fixture
def second_take(monkeypatch):
    """Hold up this process's second take. It sets ``began``, and goes on once ``go`` is set."""
    take, numbers = in_process.take, itertools.count(1)
    second = SimpleNamespace(began=asyncio.Event(), go=asyncio.Event())

    async def held_up(*args):
        if next(numbers) == 2:
            second.began.set()
            await second.go.wait()
        return await take(*args)

    monkeypatch.setattr(in_process, "take", held_up)
    return second


async def test_a_retry_that_waits_long_is_handed_back_with_its_count_of_attempts(
    runner, work, calls, second_take
):
    failures = await runner.run(paced, "always_fails", 1, HOURLY, {}, **work)
    assert failures == ["0: ApplicationError: always"]
    assert calls == [1, 2]
    assert [each.retry_policy.maximum_attempts for each in await scheduled(runner)] == [2, 1]


async def test_an_item_whose_token_comes_in_a_pause_does_not_start(
    runner, work, calls, second_take, monkeypatch
):
    monkeypatch.setattr(tokens, "_LONG_WAIT_SECONDS", 0)
    monkeypatch.setattr(tokens, "_QUERY_SECONDS", 60)
    options = {"concurrency": 1}
    async with runner.running(paced, "double_one", 2, HOURLY, options, **work) as handle:
        await second_take.began.wait()
        control = FanOutControl(runner.client, handle.id)
        await control.pause()
        second_take.go.set()

        async def none_runs():
            return not (await control.status())[0].running

        await until(none_runs)
        assert calls == [0]
        await control.resume()
        assert await runner.result(handle) == []
        assert await used(runner) == 3


@pytest.mark.parametrize("name", ["hangs", "blocks"])
async def test_an_item_has_its_own_timeout(runner, work, calls, name):
    options = {"start_to_close_timeout": 1}
    [failure] = await runner.run(paced, name, 1, HOURLY, options, **work)
    assert failure == "0: TimeoutError: activity StartToClose timeout"
    seen = [(info.attempt, info.start_to_close_timeout.total_seconds()) for info in calls]
    assert seen == [(1, 1), (2, 1)]


@exact
async def test_a_pause_withdraws_the_take_for_threads(runner):
    terms = HOURLY | {"burst": 2}
    async with runner.running(paced, "gated", 5, terms, {}) as handle:
        await runner.seen("item 0", "item 1")
        await waiting(runner, 1)
        control = FanOutControl(runner.client, handle.id)
        await control.pause()
        await waiting(runner, 0)
        await control.resume()
        await waiting(runner, 1)
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
        await waiting(runner, 0)
    assert len(runner.trace) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("odd_fails", 12), ("flaky_one", 30)])
@exact
async def test_pacing_goes_on_in_later_runs(low_limits_runner, work, name, count):
    runner = low_limits_runner
    async with runner.running(paced, name, count, HOURLY, {}, **work) as handle:
        failures = await runner.result(handle)
        attempts = len(CALLS) or count + len(failures)
        # A run that winds down lets the token that it has just been granted expire.
        runs = len(await fan_out_runs(runner))
        assert runs > 1
        assert attempts <= await used(runner) < attempts + runs


@pytest.mark.parametrize("name", ["double", "double_one", "odd_fails"])
async def test_conflicting_terms_end_the_fan_out(runner, work, calls, name):
    async with runner.worker(paced, **work):
        await limit_of(runner).take()
        error = await runner.error(await runner.start(paced, name, 3, AMPLE, {}))
    assert error.type == "FanOutError"
    assert f"{name}() cannot be paced" in error.message
    assert "it is in use with rate=1, per=3600, burst=100" in error.message
    assert not calls


@pytest.mark.parametrize(("name", "most_calls"), [("double", 0), ("double_one", 2)])
async def test_a_worker_without_the_plugin_ends_the_fan_out(runner, work, calls, name, most_calls):
    plain = Client(runner.client.service_client, namespace=runner.client.namespace)
    async with Worker(plain, task_queue=runner.temporal.task_queue, **work):
        error = await runner.failure(paced, name, 50, AMPLE, {}, activities=None)
    assert error.type == "FanOutError"
    assert "has no ThreadsPlugin" in error.message
    assert len(calls) <= most_calls


async def test_an_activity_that_completes_asynchronously_is_refused(runner, work):
    error = await runner.failure(paced, "completes_later", 1, AMPLE, {}, **work)
    assert error.type == "FanOutError"
    assert "cannot complete asynchronously" in error.message


async def test_the_plugin_may_be_on_the_worker_alone_and_host_no_locks(runner, work):
    plain = Client(runner.client.service_client, namespace=runner.client.namespace)
    queue = runner.temporal.plugin.lock_task_queue
    plugins = [ThreadsPlugin(lock_task_queue=queue, host_locks=False)]
    async with (
        Worker(plain, task_queue=runner.temporal.task_queue, plugins=plugins, **work),
        runner.running(paced, "double_one", 3, HOURLY, {}, activities=None) as handle,
    ):
        assert await runner.result(handle) == []
        assert await used(runner) == 3
    limit = plain.get_workflow_handle(f"rate:{runner.temporal.task_queue}:r")
    assert (await limit.describe()).task_queue == queue


@thread
async def doubled_twice() -> list[int]:
    rate = RateLimit(own_name(), "r", **HOURLY)
    once = await parallel_map(double, [1, 2, 3], rate=rate, **QUICKLY)
    return await parallel_map(double_one, once, rate=rate, **QUICKLY)


async def test_results_come_back_through_a_codec(temporal_server, work):
    converter = replace(DataConverter.default, payload_codec=Cipher())
    async with Harness.connect(temporal_server.address, data_converter=converter) as harness:
        found = await ProgramRunner(harness).run(
            doubled_twice, workflow_runner=LIGHT_RUNNER, **work
        )
    assert found == [4, 8, 12]


@pytest.mark.slow
@pytest.mark.temporal(time_skipping=True)
@pytest.mark.parametrize("name", ["flaky_one", "odd_fails"])
async def test_pacing_works_on_the_time_skipping_server(runner, work, name):
    terms = {"rate": 10, "burst": 1} if name == "flaky_one" else HOURLY | {"burst": 1}
    failures = await runner.run(paced, name, 3, terms, {}, **work)
    assert len(failures) == (name == "odd_fails")


@activity.defn(name="wrapped")
class Wrapped:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, n: int) -> int:
        return self.fn(n) + 100


@thread
async def through_a_class() -> list[int]:
    return await parallel_map("wrapped", [1], rate=RateLimit(own_name(), "r", **AMPLE), **QUICKLY)


async def test_an_activity_that_is_a_callable_object_keeps_its_attributes(runner, work):
    work["activities"] = [Wrapped(abs)]
    assert await runner.run(through_a_class, **work) == [101]


@activity.defn
async def never_ends(n: int) -> None:
    CALLS.append(n)
    await asyncio.Future()


@thread
async def timed_out_for_good() -> int:
    policy = replace(
        QUICKLY["retry_policy"], non_retryable_error_types=["TemporalTimeout:StartToClose"]
    )
    report = await for_each(
        never_ends,
        [1],
        rate=RateLimit(own_name(), "r", **AMPLE),
        tolerated_failures=1,
        start_to_close_timeout=0.2,
        retry_policy=policy,
    )
    return report.failed


async def test_a_timeout_that_the_policy_calls_final_is_not_retried(runner, calls):
    assert await runner.run(timed_out_for_good, activities=[never_ends]) == 1
    assert calls == [1]


@thread
async def one_paced() -> list[int]:
    return await parallel_map(double, [1], rate=RateLimit(own_name(), "r", **AMPLE), **QUICKLY)


async def test_a_job_outlasts_the_renewal_of_its_workers_credentials(runner, monkeypatch):
    take, refusals = in_process.take, iter(range(3))

    async def refused_at_first(*args):
        if next(refusals, None) is not None:
            raise RPCError("expired", RPCStatusCode.UNAUTHENTICATED, b"")
        return await take(*args)

    monkeypatch.setattr(in_process, "take", refused_at_first)
    assert await runner.run(one_paced, activities=[double.activity]) == [2]

"""When an item kills its worker, the items beside it are retried apart, and only it fails."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import for_each, per_item, thread
from tests.fanout import poisoned
from tests.fanout.support import CALLS, fan_out_runs
from tests.support import LIGHT_RUNNER, MINUTE

pytestmark = pytest.mark.slow


def attempts(count):
    return RetryPolicy(timedelta(milliseconds=10), maximum_attempts=count)


@asynccontextmanager
async def supervised(address, task_queue):
    """Run the poisoned worker, and start it again whenever it dies."""

    async def supervise():
        while True:
            program = ("-m", poisoned.__name__, address, task_queue)
            process = await asyncio.create_subprocess_exec(sys.executable, *program, stdin=PIPE)
            try:
                await process.wait()
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()

    supervisor = asyncio.create_task(supervise())
    try:
        yield
    finally:
        supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await supervisor


@thread
async def poison(log: str, timeouts: dict[str, int]) -> list[int]:
    options = {"tolerated_failures": None, "retry_policy": attempts(2), **timeouts}
    report = await for_each(poisoned.handle, range(3), log, **options)
    return [each.index for each in report.failures]


@pytest.mark.parametrize(
    "timeouts",
    [{"start_to_close_timeout": 60, "heartbeat_timeout": 2}, {"start_to_close_timeout": 2}],
    ids=["missed heartbeats", "short timeout"],
)
async def test_only_the_item_that_kills_its_worker_fails(
    runner, temporal_server, tmp_path, timeouts
):
    log = tmp_path / "log"
    async with supervised(temporal_server.address, runner.temporal.task_queue):
        failed = await runner.run(poison, str(log), timeouts, activities=None)
    assert failed == [poisoned.CULPRIT]
    runs = defaultdict(list)
    for n, attempt, activity_id in map(str.split, log.read_text().splitlines()):
        runs[int(n), activity_id].append(int(attempt))
    assert sorted(n for n, _ in runs) == [0, 1, 2]
    assert all(each == sorted(set(each)) for each in runs.values())


POOL: set[asyncio.Future[None]] = set()


@per_item
async def in_pool(n: int) -> None:
    """Stand in for an item on a process pool, whose last attempt item 3 breaks for everyone."""
    CALLS.append(n)
    if activity.info().attempt == 1:
        raise ValueError
    POOL.add(broken := asyncio.get_running_loop().create_future())
    try:
        if n == 3:
            await asyncio.sleep(0.1)
            for each in POOL:
                each.cancel()
        await asyncio.wait([broken], timeout=0.3)
    finally:
        POOL.remove(broken)
    if broken.done():
        raise ApplicationError("a process died", type="BrokenProcessPool")


@thread
async def break_pool() -> list[int]:
    options = {"start_to_close_timeout": MINUTE, "retry_policy": attempts(2)}
    report = await for_each(in_pool, range(8), tolerated_failures=None, **options)
    return [each.index for each in report.failures]


async def test_a_death_in_the_last_attempt_fails_only_its_cause(replaying_runner):
    options = {"activities": [in_pool.activity], "workflow_runner": LIGHT_RUNNER}
    assert await replaying_runner.run(break_pool, **options) == [3]


@per_item
async def unlucky(n: int) -> None:
    CALLS.append(n)
    if activity.info().attempt < 4:
        raise ApplicationError("a process died", type="BrokenProcessPool")


@thread
async def many_suspects() -> int:
    options = {"start_to_close_timeout": MINUTE, "retry_policy": attempts(2), "batch_size": 1}
    return (await for_each(unlucky, range(20), **options)).succeeded


async def test_suspects_keep_their_attempts_through_continue_as_new(low_limits_runner, calls):
    options = {"activities": [unlucky.activity], "workflow_runner": LIGHT_RUNNER}
    assert await low_limits_runner.run(many_suspects, **options) == 20
    assert Counter(calls) == dict.fromkeys(range(20), 4)
    assert len(await fan_out_runs(low_limits_runner)) > 1


@per_item
async def dies(n: int) -> None:
    CALLS.append(n)
    raise ApplicationError("a process died", type="BrokenProcessPool")


@thread
async def at_most_once() -> int:
    options = {"start_to_close_timeout": MINUTE, "retry_policy": attempts(1), "batch_size": 1}
    return (await for_each(dies, range(4), tolerated_failures=None, **options)).failed


async def test_an_item_with_one_attempt_is_not_repeated_after_a_death(runner, calls):
    assert await runner.run(at_most_once, activities=[dies.activity]) == 4
    assert Counter(calls) == dict.fromkeys(range(4), 1)

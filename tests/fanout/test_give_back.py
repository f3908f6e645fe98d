"""The items behind a slow one in its batch do not wait for it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy

from temporal_threads import parallel_map, per_item, thread
from temporal_threads.fanout.workflow import dispatcher
from tests.fanout.support import CALLS, QUICKLY
from tests.support import LIGHT_RUNNER, until

COUNT = 100
RELEASE = threading.Event()


@pytest.fixture(autouse=True)
def _one_batch(monkeypatch):
    """Put all the items after the four single ones in one batch, however busy the machine is."""
    monkeypatch.setattr(dispatcher, "batch_size", lambda *_: COUNT)
    RELEASE.clear()
    yield
    RELEASE.set()


@per_item
async def waits(n: int, slow: int) -> int:
    CALLS.append(n)
    if n == slow:
        await asyncio.to_thread(RELEASE.wait)
    return n


@per_item
def blocks(n: int, slow: int) -> int:
    CALLS.append(n)
    if n == slow:
        RELEASE.wait()
    return n


@thread
async def mapped(sync: bool, slow: int) -> list[int]:
    return await parallel_map(blocks if sync else waits, range(COUNT), slow, **QUICKLY)


@pytest.mark.parametrize(("sync", "slow"), [(False, 4), (False, 50), (True, 50)])
async def test_they_all_run_once_while_it_is_still_running(runner, calls, sync, slow):
    async def all_began():
        return len(calls) == COUNT

    with ThreadPoolExecutor(100) as pool:
        options = {"activities": [waits.activity, blocks.activity], "activity_executor": pool}
        async with runner.running(mapped, sync, slow, **options) as handle:
            await until(all_began)
            RELEASE.set()
            assert await runner.result(handle) == [*range(COUNT)]
    assert sorted(calls) == [*range(COUNT)]


@per_item
def hangs_at_first(n: int) -> int:
    if n == 4 and activity.info().attempt == 1:
        RELEASE.wait()
    return n


@thread
async def timed_out() -> list[int]:
    twice = RetryPolicy(maximum_attempts=2)
    return await parallel_map(
        hangs_at_first, range(COUNT), start_to_close_timeout=1, retry_policy=twice
    )


async def test_the_one_item_that_a_lost_batch_has_kept_runs_again(runner):
    with ThreadPoolExecutor(100) as pool:
        options = {"activities": [hangs_at_first.activity], "activity_executor": pool}
        async with runner.running(timed_out, workflow_runner=LIGHT_RUNNER, **options) as handle:
            try:
                assert await runner.result(handle) == [*range(COUNT)]
            finally:
                RELEASE.set()

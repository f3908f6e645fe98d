"""Fan-outs with ``rate=``: tokens against attempts, and what waiting for them must not cost."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from temporal_threads import RateLimit
from temporal_threads.locks.in_process import take as in_process
from tests.fanout.paced import ACTIVITIES, HOURLY, RELEASE, paced
from tests.locks.rate_windows import worst_excess

pytestmark = pytest.mark.tuning(rate_linger_seconds=0)


@pytest.fixture
def grants(monkeypatch):
    """The tokens that this process is granted, each with its ``time.monotonic()``."""
    found, take = [], in_process.take

    async def noting(*args):
        tokens = await take(*args)
        found.append((tokens, time.monotonic()))
        return tokens

    monkeypatch.setattr(in_process, "take", noting)
    return found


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


def total(grants):
    return sum(tokens.count for tokens, _ in grants)


@pytest.mark.parametrize("name", ["flaky", "flaky_sync", "flaky_one"])
async def test_each_attempt_at_a_single_item_takes_one_token(runner, work, calls, name):
    async with runner.running(paced, name, 6, HOURLY, {}, **work) as handle:
        assert await runner.result(handle) == []
        assert await used(runner) == len(calls) == 8


@pytest.mark.parametrize("name", ["flaky", "flaky_sync"])
async def test_batches_take_their_tokens_in_bulk(runner, work, calls, grants, name):
    terms = {"rate": 200, "burst": 30}
    assert await runner.run(paced, name, 150, terms, {}, **work) == []
    # A batch that a busy machine holds up may leave some of its tokens to expire.
    assert len(calls) == 200 <= total(grants) <= 260
    assert len(grants) < 100
    times = [(round(each.granted_at.timestamp() * 1000), each.count) for each, _ in grants]
    assert worst_excess(times, **terms) <= 0


async def test_each_row_of_each_call_of_a_split_batch_takes_a_token(runner, work, calls):
    async with runner.running(paced, "rejects_five", 20, HOURLY, {}, **work) as handle:
        assert await runner.result(handle) == ["5: ApplicationError: five"]
        assert await used(runner) == len(calls) > 40


async def test_each_attempt_at_a_thread_takes_one_token(replaying_runner):
    runner = replaying_runner
    async with runner.running(paced, "odd_fails", 4, HOURLY, {}) as handle:
        assert len(await runner.result(handle)) == 2
        assert await used(runner) == 6

"""What an operator sets: a semaphore's size, and which of a pool's members are drained."""

import pytest

from temporal_threads import LockError, ResourcePool, Semaphore, thread
from tests.locks.lab import asks, queue
from tests.locks.support import Lock, signals, take
from tests.support import own_name


@pytest.fixture
def semaphore(runner):
    return Lock(runner, "semaphore")


async def test_growing_admits_waiters_whatever_permits_they_pass(runner, lab, semaphore):
    async with runner.worker(asks):
        for name in "ab":
            await queue(semaphore, asks, name, "", {"permits": 1})
        await lab.semaphore.resize("r", permits=3)
        await queue(semaphore, asks, "c", "", {"permits": 3})
        await runner.seen(*"abc")
        await queue(semaphore, asks, "d", "", {"permits": 1})
        await semaphore.handle.terminate()
        assert await lab.semaphore.try_acquire("r", 60, permits=9) is None
        assert (await semaphore.until(3, 1)).permits == 3
        runner.open(*"abcd")


async def test_shrinking_evicts_nobody_and_refuses_counts_that_no_longer_fit(
    runner, lab, semaphore
):
    async with runner.worker(asks):
        holders = [await queue(semaphore, asks, n, "", {"permits": 4, "count": 2}) for n in "ab"]
        large = await queue(semaphore, asks, "large", "", {"permits": 4, "count": 3})
        await queue(semaphore, asks, "small", "", {"permits": 4})
        await lab.semaphore.resize("r", permits=2)
        assert "count=3 is more than its size of 2" in await runner.result(large)
        with pytest.raises(LockError, match="count=4 is more than its size of 2"):
            await lab.semaphore.acquire("r", 60, permits=4, count=4)
        runner.open("a")
        await semaphore.until(1, 1)
        runner.open("b", "small")
        await runner.seen("small")
        assert [await runner.result(each) for each in holders] == [None, None]


@thread
async def resizes(permits: int | None) -> None:
    await Semaphore(own_name()).resize("r", permits=permits)


@pytest.mark.tuning(lock_idle_seconds=0.2)
async def test_a_size_outlasts_idling_until_it_is_dropped(runner, lab, semaphore):
    await runner.run(resizes, 1)
    # Another lock that has been idle for less time closes.
    await (await lab.mutex.lock("r", 60)).unlock()
    await Lock(runner).handle.result()
    async with lab.semaphore.acquire("r", 60, permits=5):
        assert await lab.semaphore.try_acquire("r", 60, permits=5) is None
        await runner.run(resizes, None)
        await (await lab.semaphore.try_acquire("r", 60, permits=5)).unlock()
    await semaphore.handle.result()


async def test_a_drained_member_is_granted_to_nobody_until_it_is_restored(runner, lab):
    pool = Lock(runner, "pool")
    await lab.pool.add("r", labels={"os": "mac"})
    async with runner.worker(asks):
        first = await queue(pool, asks, "a", "pool", {})
        await runner.seen("a")
        await queue(pool, asks, "b", "pool", {})
        await lab.pool.drain("r", reason="battery")
        runner.open("a", "b")
        assert await runner.result(first) is None
        (drained,) = (await pool.until(0, 1)).members
        assert (drained.drain.by, drained.drain.reason) == (runner.client.identity, "battery")
        assert drained.drain.at_ms and drained.labels == {"os": "mac"}

        await pool.handle.terminate()
        await lab.pool.add("r", labels={"os": "mac", "version": "2"})
        await lab.pool.drain("r", by="somebody else")
        await (await lab.mutex.lock("r", 60)).unlock()
        (added_again,) = (await pool.until(0, 1)).members
        assert added_again.drain == drained.drain and added_again.labels["version"] == "2"
        await lab.pool.restore("r")
        await runner.seen("b")


@thread
async def drains(name: str) -> str:
    try:
        await ResourcePool(own_name(), "r").drain(name)
    except LockError as error:
        return error.message
    return "drained"


async def test_only_a_member_can_be_drained_or_restored(runner, lab):
    await lab.pool.add("r")
    assert await runner.run(drains, "x") == "cannot drain 'x' in pool 'r': it has no such member"
    with pytest.raises(LockError, match="cannot restore 'x' in pool 'r': it has no such member"):
        await lab.pool.restore("x")
    assert await runner.run(drains, "r") == "drained"
    (member,) = (await Lock(runner, "pool").state()).members
    assert member.drain.by.startswith(runner.temporal.task_queue)
    assert await lab.pool.try_acquire(60) is None
    await lab.pool.remove("r")
    await lab.pool.add("r")
    await (await lab.pool.try_acquire(60)).unlock()


async def test_a_caller_may_hold_more_of_a_grown_semaphore_than_it_states(runner, lab):
    await lab.semaphore.resize("r", permits=2)
    async with lab.semaphore.acquire("r", 60, permits=1), lab.semaphore.acquire("r", 60, permits=1):
        await Lock(runner, "semaphore").until(2, 0)
    assert await runner.run(nests) == 2


@thread
async def nests() -> int:
    async with take("semaphore") as first, take("semaphore") as second:
        return first.held + second.held


@pytest.mark.tuning(try_answer_seconds=1)
async def test_a_workflows_setting_is_sent_once_and_outlasts_an_outage_of_hosts(
    runner, semaphore, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(runner.temporal.plugin, "host_locks", False)
        await runner.run(resizes, 4)
    assert "has not confirmed it" in caplog.text
    assert len(await signals(semaphore.handle, "request-lock-event")) == 1
    async with runner.temporal.plugin.serve_locks(runner.client):
        assert (await semaphore.until(0, 0)).permits == 4

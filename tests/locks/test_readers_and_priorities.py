"""Shared mutexes, counts and priorities: who goes next, on a real server."""

import asyncio

import pytest

from temporal_threads import Mutex, ResourcePool, Semaphore, thread
from tests.locks.lab import asks, queue
from tests.locks.support import Lock
from tests.support import own_name, until

READER = {"shared": True}


async def test_readers_hold_together_and_do_not_pass_a_waiting_writer(runner, mutex, lab):
    async with runner.worker(asks):
        for name in ("r1", "r2"):
            await queue(mutex, asks, name, "mutex", READER)
        await runner.seen("r1", "r2")
        assert await lab.mutex.try_lock("r", 60) is None
        await (await lab.mutex.try_lock("r", 60, shared=True)).unlock()
        await queue(mutex, asks, "w", "mutex", {})
        assert await lab.mutex.try_lock("r", 60, shared=True) is None
        for name in ("r3", "r4"):
            await queue(mutex, asks, name, "mutex", READER)
        runner.open("r1")
        await mutex.until(1, 3)
        runner.open("r2")
        await runner.seen("w")
        await mutex.until(1, 2)
        runner.open("w")
        await runner.seen("r3", "r4")
        await mutex.until(2, 0)
        runner.open("r3", "r4")


@pytest.mark.parametrize("ending", ["cancel", "terminate"])
async def test_a_writer_that_is_gone_keeps_no_reader_out(runner, mutex, ending):
    async with runner.worker(asks):
        await queue(mutex, asks, "r1", "mutex", READER)
        writer = await queue(mutex, asks, "w", "mutex", {})
        await queue(mutex, asks, "r2", "mutex", READER)
        await getattr(writer, ending)()
        await runner.seen("r1", "r2")
        await mutex.until(2, 0)
        runner.open("r1", "r2")


async def test_a_reader_and_a_pool_exclude_each_other(runner, mutex, lab):
    await lab.pool.add("r")
    async with lab.mutex.lock("r", 60, shared=True):
        assert await lab.pool.try_acquire(60) is None
    async with lab.pool.acquire(60):
        assert await lab.mutex.try_lock("r", 60, shared=True) is None


@thread
async def reads_then_asks(shared: bool) -> None:
    async with Mutex(own_name()).lock("r", 60, shared=True):
        await Mutex(own_name()).lock("r", 60, shared=shared)


@pytest.mark.parametrize("shared", [False, True])
async def test_a_reader_cannot_ask_again(runner, shared):
    assert "already holds it" in str(await runner.bug(reads_then_asks, shared))


async def test_a_small_count_does_not_pass_a_large_one(runner, lab):
    semaphore = Lock(runner, "semaphore")
    async with runner.worker(asks):
        for name, count in (("two", 2), ("three", 3), ("one", 1)):
            await queue(semaphore, asks, name, "", {"permits": 4, "count": count})
        await semaphore.until(1, 2)
        assert await lab.semaphore.try_acquire("r", 60, permits=4) is None
        runner.open("two")
        await runner.seen("three", "one")
        runner.open("three", "one")


@thread
async def takes_too_many() -> None:
    async with Semaphore(own_name()).acquire("r", 60, permits=4, count=3):
        await Semaphore(own_name()).acquire("r", 60, permits=4, count=2)


async def test_counts_add_up_when_a_caller_would_wait_for_itself(runner, lab):
    async with lab.semaphore.acquire("r", 60, permits=4, count=3):
        with pytest.raises(RuntimeError, match="already holds it"):
            await lab.semaphore.acquire("r", 60, permits=4, count=2)
        await (await lab.semaphore.acquire("r", 60, permits=4)).unlock()
    assert "already holds it" in str(await runner.bug(takes_too_many))


@pytest.mark.slow
@pytest.mark.parametrize("terminated", [False, True])
async def test_callers_go_by_priority_and_then_by_arrival(runner, lock, terminated):
    priorities = {"holder": 5, "e": 5, "c": 3, "a": 1, "d": 3, "b": 1}
    async with runner.worker(asks):
        handles = [
            await queue(lock, asks, name, lock.kind, {"priority": priority})
            for name, priority in priorities.items()
        ]
        await lock.until(1, 5)
        await runner.seen("holder")
        if terminated:
            await lock.handle.terminate()
        runner.open(*priorities)
        await asyncio.gather(*map(runner.result, handles))
    assert runner.trace == ["holder", *"abcde"]


@pytest.mark.tuning(priority_ageing_seconds=1)
async def test_a_waiter_that_rises_past_a_writer_is_granted_without_any_message(runner, mutex):
    async with runner.worker(asks):
        await queue(mutex, asks, "r1", "mutex", READER)
        first = await queue(mutex, asks, "w1", "mutex", {"priority": 1})
        await queue(mutex, asks, "r2", "mutex", {**READER, "priority": 5})
        await queue(mutex, asks, "w2", "mutex", {"priority": 1})
        await first.cancel()
        await runner.seen("r2")
        assert "w2" not in runner.trace
        runner.open("r1", "r2", "w2")


async def test_a_pool_queues_for_a_member_with_its_most_urgent_waiters_priority(runner, mutex, lab):
    await lab.pool.add("r")
    pool = Lock(runner, "pool")

    async def pool_is_urgent():
        return any(ticket.request.priority == 1 for ticket in (await mutex.state()).waiters)

    async with runner.worker(asks):
        handles = [await queue(mutex, asks, name, "mutex", {}) for name in ("holder", "direct")]
        handles.append(await queue(pool, asks, "later", "pool", {}))
        await mutex.until(1, 2)
        handles.append(await queue(pool, asks, "urgent", "pool", {"priority": 1}))
        await until(pool_is_urgent)
        runner.open("holder", "direct", "later", "urgent")
        await asyncio.gather(*map(runner.result, handles))
    assert runner.trace == ["holder", "urgent", "direct", "later"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Mutex("n").lock("r", 1, priority=0), ValueError, "from 1 to 5, not 0"),
        (lambda: ResourcePool("n", "p").acquire(1, priority=6), ValueError, "from 1 to 5, not 6"),
        (lambda: Mutex("n").lock("r", 1, priority=True), ValueError, "priority must be an integer"),
        (lambda: Mutex("n").lock("r", 1, shared="yes"), TypeError, "shared must be True or False"),
        (lambda: Semaphore("n").acquire("r", 1, permits=2, count=3), ValueError, "more than perm"),
        (lambda: Semaphore("n").acquire("r", 1, permits=2, count=0), ValueError, "count must be"),
    ],
)
def test_terms_that_make_no_sense_are_refused_by_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()

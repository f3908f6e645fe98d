"""What is particular to semaphores and pools."""

import pytest

from temporal_threads import (
    LimitError,
    LockError,
    Mutex,
    ResourcePool,
    Semaphore,
    spawn_each,
    thread,
)
from tests.locks.support import Lock, holder
from tests.support import gate, note, own_name


@thread
async def shares(name: str, permits: int) -> str:
    try:
        async with Semaphore(own_name()).acquire("r", 60, permits=permits):
            await gate(name)
    except LockError as error:
        return error.message
    return "held"


async def test_a_semaphore_admits_its_permits_and_callers_must_agree_on_them(runner):
    semaphore = Lock(runner, "semaphore")
    async with runner.worker(shares):
        handles = [await runner.start(shares, name, 2) for name in "ab"]
        await runner.seen("a", "b")
        handles.append(await runner.start(shares, "c", 2))
        await semaphore.until(2, 1)
        refusal = await runner.result(await runner.start(shares, "d", 3))
        assert refusal == "cannot take 'r' with permits=3: it is in use with permits=2"
        runner.open("b")
        await runner.seen("c")
        runner.open(*"acd")
        assert [await runner.result(handle) for handle in handles] == ["held"] * 3
        assert await runner.result(await runner.start(shares, "d", 3)) == "held"


@thread
async def nests() -> None:
    semaphore = Semaphore(own_name())
    async with semaphore.acquire("r", 60, permits=2), semaphore.acquire("r", 60, permits=2):
        assert await semaphore.try_acquire("r", 60, permits=2) is None
        await note("holds both")
        await semaphore.acquire("r", 60, permits=2)


async def test_a_task_may_hold_several_permits_but_not_wait_behind_them_all(runner):
    assert "already holds it" in str(await runner.bug(nests))
    assert runner.trace == ["holds both"]


@thread
async def borrows(name: str, labels: dict[str, str]) -> str:
    async with ResourcePool(own_name(), "r").acquire(60, labels=labels) as lease:
        await gate(name)
        return lease.resource


@pytest.fixture
async def pool(runner):
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield ResourcePool(runner.temporal.task_queue, "r", client=runner.client)


async def test_a_member_goes_to_the_earliest_request_that_it_matches(runner, pool):
    await pool.add("linux-1", labels={"os": "linux", "gpu": "no"})
    async with runner.worker(borrows):
        unmatched = await runner.start(borrows, "mac", {"os": "mac"})
        await Lock(runner, "pool").until(0, 1)
        runner.open("linux", "mac")
        assert (
            await runner.result(await runner.start(borrows, "linux", {"os": "linux"})) == "linux-1"
        )
        assert runner.trace == ["linux"]
        await pool.add("mac-1", labels={"os": "mac"})
        assert await runner.result(unmatched) == "mac-1"


async def test_a_removed_members_holder_finishes_and_nobody_gets_it_after(runner, pool):
    await pool.add("one")
    async with runner.worker(borrows):
        first = await runner.start(borrows, "a", {})
        await runner.seen("a")
        second = await runner.start(borrows, "b", {})
        await pool.remove("one")
        await pool.remove("never a member")
        runner.open("a", "b")
        assert await runner.result(first) == "one"
        await Lock(runner, "pool").until(0, 1)
        await pool.add("two")
        assert await runner.result(second) == "two"


async def test_pool_and_mutex_callers_exclude_each_other(runner, pool):
    mutex = Lock(runner)
    await pool.add("r")
    async with runner.worker(borrows, holder):
        direct = await mutex.held_by(holder, "direct")
        assert await pool.try_acquire(60) is None
        await runner.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        last = await mutex.awaited_by(holder, "last")
        runner.open("direct")
        await runner.seen("pooled")
        await mutex.until(1, 1)
        runner.open("pooled", "last")
        assert await runner.result(last) > await runner.result(direct) + 1
        assert runner.trace == ["direct", "direct leaves", "pooled", "last", "last leaves"]
        await Lock(runner, "pool").until(0, 0)


async def test_a_waiter_on_a_busy_member_takes_another_that_comes_first(runner, pool):
    mutex = Lock(runner)
    await pool.add("r")
    async with runner.worker(borrows, holder):
        await mutex.held_by(holder, "direct")
        waiter = await runner.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        runner.open("pooled")
        await pool.add("other")
        assert await runner.result(waiter) == "other"
        await mutex.until(1, 0)
        await Lock(runner, "pool").until(0, 0)


async def test_a_busy_member_that_is_removed_meanwhile_is_not_granted(runner, pool):
    mutex = Lock(runner)
    await pool.add("r")
    async with runner.worker(borrows, holder):
        await mutex.held_by(holder, "direct")
        waiter = await runner.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        await pool.remove("r")
        runner.open("direct", "pooled")
        await mutex.until(0, 0)
        await pool.add("other")
        assert await runner.result(waiter) == "other"


@thread
async def manages() -> list[str]:
    pool = ResourcePool(own_name(), "r")
    for name in "abc":
        await pool.add(name)
    await pool.remove("b")

    async def use(_):
        async with pool.acquire(60) as lease:
            await note(lease.resource)
            assert await Mutex(own_name()).try_lock(lease.resource, 60) is None
            return lease.resource

    return [await t for t in spawn_each(use, range(6))]


async def test_a_workflow_can_manage_a_pool_whose_members_outlast_termination(runner):
    assert set(await runner.run(manages)) == {"a", "c"}
    await Lock(runner, "pool").handle.terminate()
    pool = ResourcePool(runner.temporal.task_queue, "r", client=runner.client)
    async with pool.acquire(60) as first, pool.acquire(60) as second:
        assert {first.resource, second.resource} == {"a", "c"}


@pytest.mark.tuning(max_table_bytes=1_200)
async def test_a_full_pool_refuses_a_member(pool):
    await pool.add("one")
    await pool.add("two")
    with pytest.raises(LimitError, match="cannot take 'three': it is full"):
        await pool.add("three")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Mutex(1), TypeError, "namespace must be a string"),
        (lambda: Mutex("n", client="localhost"), TypeError, "connected temporalio Client"),
        (lambda: Mutex("n").lock(None, 1), TypeError, "resource must be a string"),
        (lambda: Mutex("n").lock("r", 0), ValueError, "unlock_timeout must be more than zero"),
        (lambda: Mutex("n").lock("r", "10m"), TypeError, "unlock_timeout must be a timedelta"),
        (lambda: Mutex("n").lock("r", float("inf")), ValueError, "at most 100 years"),
        (lambda: Mutex("n").lock("r", 1, grace=-1), ValueError, "grace must be zero or more"),
        (lambda: Mutex("n").lock("r", 1, wait_timeout=float("nan")), ValueError, "wait_timeout"),
        (lambda: Mutex("n").lock("r", 1), RuntimeError, "needs a client"),
        (lambda: Semaphore("n").acquire("r", 1, permits=0), ValueError, "permits must be"),
        (lambda: ResourcePool("n", "p").acquire(1, labels={"n": 1}), TypeError, "labels must map"),
        (lambda: ResourcePool("n", "p").add("m", labels={"n": "x" * 2000}), ValueError, "labels"),
        (lambda: ResourcePool("n", "p").add(""), ValueError, "needs a name"),
    ],
)
async def test_misuse_names_its_cause(call, error, text):
    with pytest.raises(error, match=text):
        await call()

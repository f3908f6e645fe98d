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
from temporal_threads.locks import sizes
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


async def test_a_semaphore_admits_its_permits_and_callers_must_agree_on_them(lab):
    semaphore = Lock(lab, "semaphore")
    async with lab.worker(shares):
        handles = [await lab.start(shares, name, 2) for name in "ab"]
        await lab.seen("a", "b")
        handles.append(await lab.start(shares, "c", 2))
        await semaphore.until(2, 1)
        refusal = await lab.result(await lab.start(shares, "d", 3))
        assert refusal == "cannot take 'r' with permits=3: it is in use with permits=2"
        lab.open("b")
        await lab.seen("c")
        lab.open(*"acd")
        assert [await lab.result(handle) for handle in handles] == ["held"] * 3
        assert await lab.result(await lab.start(shares, "d", 3)) == "held"


@thread
async def nests() -> None:
    semaphore = Semaphore(own_name())
    async with semaphore.acquire("r", 60, permits=2), semaphore.acquire("r", 60, permits=2):
        assert await semaphore.try_acquire("r", 60, permits=2) is None
        await note("holds both")
        await semaphore.acquire("r", 60, permits=2)


async def test_a_task_may_hold_several_permits_but_not_wait_behind_them_all(lab):
    assert "already holds it" in str(await lab.bug(nests))
    assert lab.trace == ["holds both"]


@thread
async def borrows(name: str, labels: dict[str, str]) -> str:
    async with ResourcePool(own_name(), "r").acquire(60, labels=labels) as lease:
        await gate(name)
        return lease.resource


@pytest.fixture
async def pool(lab):
    async with lab.temporal.plugin.serve_locks(lab.client):
        yield ResourcePool(lab.temporal.task_queue, "r", client=lab.client)


async def test_a_member_goes_to_the_earliest_request_that_it_matches(lab, pool):
    await pool.add("linux-1", labels={"os": "linux", "gpu": "no"})
    async with lab.worker(borrows):
        unmatched = await lab.start(borrows, "mac", {"os": "mac"})
        await Lock(lab, "pool").until(0, 1)
        lab.open("linux", "mac")
        assert await lab.result(await lab.start(borrows, "linux", {"os": "linux"})) == "linux-1"
        assert lab.trace == ["linux"]
        await pool.add("mac-1", labels={"os": "mac"})
        assert await lab.result(unmatched) == "mac-1"


async def test_a_removed_members_holder_finishes_and_nobody_gets_it_after(lab, pool):
    await pool.add("one")
    async with lab.worker(borrows):
        first = await lab.start(borrows, "a", {})
        await lab.seen("a")
        second = await lab.start(borrows, "b", {})
        await pool.remove("one")
        await pool.remove("never a member")
        lab.open("a", "b")
        assert await lab.result(first) == "one"
        await Lock(lab, "pool").until(0, 1)
        await pool.add("two")
        assert await lab.result(second) == "two"


async def test_pool_and_mutex_callers_exclude_each_other(lab, pool):
    mutex = Lock(lab)
    await pool.add("r")
    async with lab.worker(borrows, holder):
        direct = await mutex.held_by(holder, "direct")
        assert await pool.try_acquire(60) is None
        await lab.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        last = await mutex.awaited_by(holder, "last")
        lab.open("direct")
        await lab.seen("pooled")
        await mutex.until(1, 1)
        lab.open("pooled", "last")
        assert await lab.result(last) > await lab.result(direct) + 1
        assert lab.trace == ["direct", "direct leaves", "pooled", "last", "last leaves"]
        await Lock(lab, "pool").until(0, 0)


async def test_a_waiter_on_a_busy_member_takes_another_that_comes_first(lab, pool):
    mutex = Lock(lab)
    await pool.add("r")
    async with lab.worker(borrows, holder):
        await mutex.held_by(holder, "direct")
        waiter = await lab.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        lab.open("pooled")
        await pool.add("other")
        assert await lab.result(waiter) == "other"
        await mutex.until(1, 0)
        await Lock(lab, "pool").until(0, 0)


async def test_a_busy_member_that_is_removed_meanwhile_is_not_granted(lab, pool):
    mutex = Lock(lab)
    await pool.add("r")
    async with lab.worker(borrows, holder):
        await mutex.held_by(holder, "direct")
        waiter = await lab.start(borrows, "pooled", {})
        await mutex.until(1, 1)
        await pool.remove("r")
        lab.open("direct", "pooled")
        await mutex.until(0, 0)
        await pool.add("other")
        assert await lab.result(waiter) == "other"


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


async def test_a_workflow_can_manage_a_pool_whose_members_outlast_termination(lab):
    assert set(await lab.run(manages)) == {"a", "c"}
    await Lock(lab, "pool").handle.terminate()
    pool = ResourcePool(lab.temporal.task_queue, "r", client=lab.client)
    async with pool.acquire(60) as first, pool.acquire(60) as second:
        assert {first.resource, second.resource} == {"a", "c"}


async def test_a_full_pool_refuses_a_member(pool, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_LOAD", 1_200)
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

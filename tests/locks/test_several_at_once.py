"""``lock_all`` and ``acquire_all``, from workflows and from scripts."""

import asyncio

import pytest
from temporalio import workflow

from temporal_threads import (
    LockLostError,
    LockTimeoutError,
    Mutex,
    ResourcePool,
    Semaphore,
    continue_as_new,
    lock_all,
    thread,
)
from tests.locks.lab import asks, queue
from tests.locks.support import Lock, revoke
from tests.support import gate, note, own_name, until

PHONE, HOST = {"kind": "phone"}, {"kind": "host"}


@thread
async def locks(name: str, resources: list[str], wait_timeout: float | None = None) -> str | list:
    """Give each lease's resource, and the seconds that it had left when the block began."""
    requests = [Mutex(own_name()).lock(each, 600, grace=0) for each in resources]
    try:
        async with lock_all(*requests, wait_timeout=wait_timeout) as leases:
            left = [[x.resource, (x.deadline - workflow.now()).total_seconds()] for x in leases]
            await gate(name)
            return left
    except (LockTimeoutError, LockLostError) as error:
        return type(error).__name__


async def test_callers_that_name_locks_in_any_order_never_deadlock(runner, lab):
    orders = ["abc", "cba", "bca", "ca", "ba", "cb"]
    runner.open(*orders)

    async def script(order):
        async with lock_all(*(lab.mutex.lock(each, 60) for each in order)) as leases:
            assert all(lease.deadline for lease in leases)
            return "".join(lease.resource for lease in leases)

    async with runner.worker(locks):
        handles = [await runner.start(locks, order, list(order)) for order in orders]
        assert await asyncio.gather(script("ac"), script("ca")) == ["ac", "ca"]
        results = await asyncio.gather(*map(runner.result, handles))
    assert ["".join(resource for resource, _ in each) for each in results] == orders


async def test_deadlines_count_from_when_all_are_held(runner, lab):
    first, last = Lock(runner, resource="a"), Lock(runner, resource="b")
    async with runner.worker(locks):
        async with lab.mutex.lock("b", 60):
            handle = await queue(last, locks, "both", ["b", "a"])
            assert (await first.state()).holders[0].deadline_ms == 0
        await runner.seen("both")
        (a,), (b,) = (await first.state()).holders, (await last.state()).holders
        assert a.deadline_ms >= b.deadline_ms == b.granted_ms + 600_000
        runner.open("both")
        assert all(0 < left <= 600 for _, left in await runner.result(handle))


@thread
async def outstays() -> str:
    mutex = Mutex(own_name())
    with pytest.raises(LockLostError) as loss:
        async with lock_all(mutex.lock("a", 2), mutex.lock("b", 600)):
            await asyncio.Future()
    return loss.value.resource


async def test_a_deferred_deadline_ends_the_block(runner, lab):
    assert await runner.run(outstays) == "a"
    with pytest.raises(LockLostError, match=r"'a'.*unlock_timeout"):
        async with lock_all(lab.mutex.lock("a", 2), lab.mutex.lock("b", 600)):
            await asyncio.Future()
    await Lock(runner, resource="b").until(0, 0)


@pytest.mark.parametrize("ending", ["timeout", "cancel", "loss"])
async def test_lock_all_that_fails_leaves_nothing_held(runner, lab, ending):
    first, last = Lock(runner, resource="a"), Lock(runner, resource="b")
    async with runner.worker(locks), lab.mutex.lock("b", 60):
        handle = await queue(last, locks, "both", ["a", "b"], 3 if ending == "timeout" else None)
        if ending == "cancel":
            await handle.cancel()
            await runner.error(handle)
        elif ending == "loss":
            await revoke(first)
            assert await runner.result(handle) == "LockLostError"
        else:
            assert await runner.result(handle) == "LockTimeoutError"
        await first.until(0, 0)
        await last.until(1, 0)


async def test_awaited_lock_all_gives_leases_that_unlock_together(runner, lab):
    licences = lab.semaphore.acquire("r", 60, permits=3, count=2)
    leases = await lock_all(licences, lab.mutex.lock("data", None, shared=True))
    assert [(x.resource, x.held) for x in leases] == [("r", True), ("data", True)]
    await leases.unlock()
    assert not any(lease.held for lease in leases)
    await Lock(runner, "semaphore").until(0, 0)


async def test_lock_all_refuses_what_it_could_never_grant(lab):
    mutex = lab.mutex
    with pytest.raises(ValueError, match="names the mutex 'a' twice"):
        await lock_all(mutex.lock("a", 1), mutex.lock("b", 1), mutex.lock("a", 2, shared=True))
    with pytest.raises(TypeError, match="cannot take the pool 'r'"):
        await lock_all(mutex.lock("a", 1), lab.pool.acquire(1))
    with pytest.raises(TypeError, match="pass wait_timeout=0"):
        await lock_all(mutex.lock("a", 1), mutex.try_lock("b", 1))
    with pytest.raises(ValueError, match="no members can have the same 'kind'"):
        await lab.pool.acquire_all([PHONE, HOST], 1, same=["kind"])
    with pytest.raises(TypeError, match="same must be a list"):
        await lab.pool.acquire_all([PHONE, HOST], 1, same="rack")
    with pytest.raises(TypeError, match="takes a list"):
        await lab.pool.acquire_all(PHONE, 1)
    with pytest.raises(ValueError, match="1 to 50 members"):
        await lab.pool.acquire_all([PHONE] * 51, 1)


@thread
async def flashes(name: str, options: dict) -> list[str]:
    pool = ResourcePool(own_name(), "r")
    async with pool.acquire_all([PHONE, HOST], 600, **options) as (phone, host):
        await gate(name)
        return [phone.resource, host.resource]


@pytest.fixture
async def pool(runner, lab):
    await lab.pool.add("a-phone", labels={**PHONE, "rack": "1"})
    await lab.pool.add("host", labels={**HOST, "rack": "1"})
    return Lock(runner, "pool")


async def has_borrowed(pool, name):
    async def borrowed():
        return any(loan.member == name and loan.ends_ms for loan in (await pool.state()).loans)

    await until(borrowed)


async def test_a_group_gets_members_that_agree_on_a_label(runner, lab, pool):
    await lab.pool.add("a-phone", labels={**PHONE, "rack": "2"})
    await lab.pool.add("no-rack", labels=PHONE)
    with pytest.raises(LockTimeoutError):
        await lab.pool.acquire_all([PHONE, HOST], 60, same=["rack"], wait_timeout=0)
    async with runner.worker(flashes):
        handle = await queue(pool, flashes, "t", {"same": ["rack"]}, requests=2)
        await lab.pool.add("b-phone", labels={**PHONE, "rack": "1"})
        runner.open("t")
        assert await runner.result(handle) == ["b-phone", "host"]
    async with lab.pool.acquire_all([{}, HOST], 60, same=["rack"], wait_timeout=0) as leases:
        assert [lease.resource for lease in leases] == ["b-phone", "host"]


@pytest.mark.parametrize("terminated", [False, True])
async def test_later_single_requests_do_not_starve_a_group(runner, lab, pool, terminated):
    async with runner.worker(flashes, asks):
        handles = [await queue(pool, asks, "host", "pool", {"labels": HOST})]
        await runner.seen("host")
        handles.append(await queue(pool, flashes, "group", {}, requests=2))
        handles.append(await queue(pool, asks, "phone", "pool", {"labels": PHONE}))
        await has_borrowed(pool, "a-phone")
        if terminated:
            await pool.handle.terminate()
        runner.open("host", "group", "phone")
        await asyncio.gather(*map(runner.result, handles))
    assert runner.trace == ["host", "group", "phone"]


async def test_a_waiting_group_gives_a_recalled_loan_back(runner, lab, pool):
    async with runner.worker(flashes):
        async with lab.mutex.lock("host", 60):
            handle = await queue(pool, flashes, "group", {}, requests=2)
            await has_borrowed(pool, "a-phone")
            await (await lab.mutex.lock("a-phone", 60)).unlock()
            await pool.until(0, 2)
        runner.open("group")
        assert await runner.result(handle) == ["a-phone", "host"]


async def test_a_terminated_group_keeps_no_member_reserved(runner, lab, pool):
    async with runner.worker(flashes), lab.pool.acquire(60, labels=HOST):
        handle = await queue(pool, flashes, "group", {}, requests=2)
        assert await lab.pool.try_acquire(60, labels=PHONE) is None
        await handle.terminate()
        await (await lab.pool.acquire(60, labels=PHONE)).unlock()


async def test_a_scripts_group_that_gives_up_leaves_no_request(lab, pool):
    async with lab.pool.acquire(60, labels=HOST):
        with pytest.raises(LockTimeoutError):
            await lab.pool.acquire_all([PHONE, HOST], 60, wait_timeout=1)
        await pool.until(1, 0)
        waiting = asyncio.ensure_future(lab.pool.acquire_all([PHONE, HOST], 60))
        await pool.until(1, 2)
        waiting.cancel()
        await pool.until(1, 0)


@thread
async def carries_all(tokens: list[list[int]]) -> list[list[int]]:
    name = own_name()
    mutex, semaphore = Mutex(name), Semaphore(name)
    async with (
        ResourcePool(name, "r").acquire_all([PHONE, HOST], 600, carry=True) as members,
        lock_all(
            mutex.lock("data", 600, shared=True, carry=True),
            semaphore.acquire("r", 600, permits=2, count=2, carry=True),
        ) as others,
    ):
        await note("holds")
        tokens = [*tokens, [lease.token for lease in (*members, *others)]]
        if len(tokens) < 3:
            await continue_as_new(lambda: [tokens])
    return tokens


async def test_leases_that_were_taken_together_are_carried_together(runner, pool):
    first, *later = await runner.run(carries_all, [])
    assert later == [first, first]
    await pool.until(0, 0)


@thread
async def carries_some() -> None:
    mutex = Mutex(own_name())
    await lock_all(mutex.lock("a", 60), mutex.lock("b", 60, carry=True))


async def test_lock_all_carries_all_of_its_locks_or_none(runner):
    assert "to all the locks of a lock_all, or to none" in str(await runner.bug(carries_some))

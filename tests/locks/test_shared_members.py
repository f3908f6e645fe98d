"""A pool and its members' mutexes, which it borrows, on the real server."""

import pytest

from temporal_threads import Mutex, ResourcePool, thread
from temporal_threads.locks.protocol import RECALL_SIGNAL, REQUEST_LOCK_SIGNAL_NAME
from tests.locks.support import Lock, holder, reset, revoke, signals, sleeper
from tests.support import events, note, own_name, until


@pytest.fixture
async def pool(runner, mutex):
    """A pool whose one member is the resource that ``mutex`` locks."""
    return await Lock(runner, "pool").prepare()


async def recalled(pool, times=1):
    async def reached():
        return len(await signals(pool.handle, RECALL_SIGNAL)) >= times

    await until(reached)


async def test_hand_offs_in_a_pool_do_not_pass_through_the_mutex(runner, pool, mutex):
    async with runner.worker(holder):
        handles = [await pool.held_by(holder, "a")]
        handles += [await pool.awaited_by(holder, name) for name in "bc"]
        runner.open(*"abc")
        tokens = [await runner.result(handle) for handle in handles]
    assert tokens == sorted(set(tokens))
    assert len(await signals(mutex.handle, REQUEST_LOCK_SIGNAL_NAME)) == 1


@thread
async def alternates() -> list[int]:
    pool, mutex, tokens = ResourcePool(own_name(), "r"), Mutex(own_name()), []
    for _ in range(3):
        async with await pool.try_acquire(60) as lease:
            assert await mutex.try_lock("r", 60) is None
            tokens.append(lease.token)
        async with await mutex.try_lock("r", 60) as lease:
            assert await pool.try_acquire(60) is None
            tokens.append(lease.token)
    return tokens


async def test_what_one_kind_of_caller_has_released_is_free_for_the_other_at_once(runner, pool):
    tokens = await runner.run(alternates)
    assert tokens == sorted(set(tokens))


async def test_a_direct_caller_waits_for_the_pools_holder_and_not_for_its_queue(
    runner, pool, mutex
):
    async with runner.worker(holder):
        first = await pool.held_by(holder, "a")
        last = await pool.awaited_by(holder, "c")
        direct = await mutex.awaited_by(holder, "b")
        await recalled(pool)
        runner.open(*"abc")
        assert await runner.result(first) < await runner.result(direct) < await runner.result(last)
    assert runner.trace == ["a", "a leaves", "b", "b leaves", "c", "c leaves"]


@pytest.mark.parametrize("victims", ["pool", "mutex", "pool mutex"])
async def test_a_pools_lease_outlasts_termination(runner, pool, mutex, victims):
    async with runner.worker(holder):
        first = await pool.held_by(holder, "a")
        for victim in victims.split():
            await Lock(runner, victim).handle.terminate()
        direct = await runner.start(holder, "b", mutex.terms())
        await recalled(pool)
        await mutex.until(1, 1)
        assert [ticket.workflow_id for ticket in (await pool.state()).holders] == [first.id]
        runner.open(*"ab")
        assert await runner.result(first) < await runner.result(direct)
    assert runner.trace == ["a", "a leaves", "b", "b leaves"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["pool", "mutex"])
async def test_a_pools_lease_outlasts_a_reset_to_before_the_loan(runner, pool, mutex, victim):
    async with runner.worker(holder):
        runner.open("before")
        await runner.result(await runner.start(holder, "before", mutex.terms()))
        first = await pool.held_by(holder, "a")
        rewound = await reset(runner, Lock(runner, victim).handle, "workflow_task_completed")
        direct = await runner.start(holder, "b", mutex.terms())
        await until(lambda: events(rewound, "workflow_execution_continued_as_new"))
        await recalled(pool)
        await mutex.until(1, 1)
        runner.open(*"ab")
        assert await runner.result(first) < await runner.result(direct)
    assert runner.trace[2:] == ["a", "a leaves", "b", "b leaves"]


async def test_a_direct_caller_gets_the_member_of_a_pools_dead_holder(runner, pool, mutex):
    async with runner.worker(holder, sleeper):
        dead = await pool.held_by(sleeper, "a", unlock_timeout=None, grace=0)
        direct = await mutex.awaited_by(holder, "b")
        await dead.terminate()
        await runner.seen("b")
        assert [ticket.workflow_id for ticket in (await mutex.state()).holders] == [direct.id]
        assert not (await pool.state()).holders


async def test_an_operators_release_of_the_mutex_reaches_the_pools_holder(runner, pool, mutex):
    async with runner.worker(sleeper):
        revoked = await pool.held_by(sleeper, "a")
        await revoke(mutex)
        assert "the operator said so" in (await runner.error(revoked)).message


@pytest.mark.tuning(loan_term_seconds=0.001)
async def test_a_mutex_is_given_back_when_the_pool_has_no_use_for_it(runner, pool, mutex):
    async with pool.take():
        assert (await mutex.until(1, 0)).holders[0].workflow_id == pool.id
    await mutex.until(0, 0)
    assert not (await pool.state()).loans


@thread
async def takes_turns(namespace: str, name: str) -> None:
    pool = ResourcePool(namespace, name)
    await pool.add("r")
    for _ in range(4):
        async with pool.acquire(60) if name != "r" else Mutex(namespace).lock("r", 60) as lease:
            await note(f"{lease.token} in")
            await note(f"{lease.token} out")


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["", "n" * 300], ids=["short namespace", "long namespace"])
async def test_two_pools_and_a_direct_caller_share_a_member(runner, padding):
    namespace = runner.temporal.task_queue + padding
    async with runner.worker(takes_turns):
        for handle in [await runner.start(takes_turns, namespace, name) for name in "ppqqr"]:
            await runner.result(handle)
    tokens = sorted({int(line.split()[0]) for line in runner.trace})
    assert runner.trace == [f"{token} {step}" for token in tokens for step in ("in", "out")]
    assert len(tokens) == 20


@thread
async def locks_its_own_member() -> None:
    async with ResourcePool(own_name(), "r").acquire(60) as lease:
        await Mutex(own_name()).lock(lease.resource, 60)


async def test_locking_ones_own_member_is_an_error_and_not_a_hang(runner, pool):
    assert "already holds it" in str(await runner.bug(locks_its_own_member))

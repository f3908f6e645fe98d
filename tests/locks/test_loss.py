"""Loud on loss, quiet on release, and no ghosts.

The default grace of these callers outlasts any test, so a lock that moves on has seen its holder
stop, and a test of the grace period sets a short one.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import workflow

from temporal_threads import (
    ThreadFailedError,
    spawn,
    thread,
)
from tests.locks.support import Terms, holder, revoke, sleeper
from tests.support import forever, note


async def test_at_its_deadline_a_block_is_cancelled_and_the_lock_moves_on(runner, lock):
    async with runner.worker(holder, sleeper):
        expiring = await runner.start(sleeper, "a", lock.terms(unlock_timeout=1.5))
        await runner.seen("a")
        waiter = await runner.start(holder, "b", lock.terms())
        runner.open("b")
        error = await runner.error(expiring)
        assert error.type == "LockLostError"
        assert "unlock_timeout" in error.message
        assert await runner.result(waiter) > error.details[0]["temporal_threads"]["token"]


async def test_an_operators_release_is_a_loss_with_its_reason(runner, lock):
    async with runner.worker(holder, sleeper):
        revoked = await lock.held_by(sleeper, "a")
        await lock.awaited_by(holder, "b")
        await revoke(lock)
        assert "the operator said so" in (await runner.error(revoked)).message
        await runner.seen("b")


@thread
async def releases_late(name: str, terms: Terms) -> None:
    lease = await terms.take()
    await note(name)
    with suppress(asyncio.CancelledError):
        await forever()
    await workflow.wait_condition(lambda: workflow.instance().late)
    await lease.unlock()
    terms.unlock_timeout = 60
    async with terms.take():
        await note(f"{name} again")


@workflow.defn
class Late:
    late = False

    @workflow.run
    async def run(self, name: str, terms: Terms) -> str:
        with pytest.raises(ThreadFailedError) as failure:
            await spawn(releases_late, name, terms)
        return type(failure.value.cause).__name__

    @workflow.signal
    def release(self) -> None:
        self.late = True


async def test_a_late_release_frees_nothing(runner, mutex):
    async with runner.worker(holder, Late):
        late = await mutex.held_by(Late, "a", unlock_timeout=1.5, grace=0.1)
        second = await mutex.held_by(holder, "b")
        await late.signal(Late.release)
        state = await mutex.until(1, 1)
        assert state.holders[0].workflow_id == second.id
        runner.open("b")
        assert await runner.result(late) == "LockLostError"
    assert runner.trace == ["a", "b", "b leaves", "a again"]


@pytest.mark.parametrize("death", ["terminated", "timed out"])
async def test_a_dead_holder_and_a_dead_waiter_cost_the_grace_period(runner, mutex, death):
    terms = {"unlock_timeout": 3600, "grace": 0.5}
    limit = timedelta(seconds=3) if death == "timed out" else None
    async with runner.worker(holder, sleeper):
        first = await runner.start(sleeper, "a", mutex.terms(**terms), run_timeout=limit)
        await runner.seen("a")
        await (await mutex.awaited_by(holder, "dead", unlock_timeout=3600)).terminate()
        await runner.start(holder, "live", mutex.terms(**terms))
        if death == "terminated":
            await first.terminate()
        await runner.seen("live")
        [granted] = (await mutex.state()).holders
    assert runner.trace == ["a", "live"]
    assert granted.granted_ms >= (await first.describe()).close_time.timestamp() * 1000 + 500


@pytest.mark.parametrize("lock", ["semaphore", "pool"], indirect=True)
async def test_the_other_kinds_outlive_a_dead_holder_too(runner, lock):
    async with runner.worker(holder, sleeper):
        await (await lock.held_by(sleeper, "a", unlock_timeout=3600, grace=0.1)).terminate()
        await lock.held_by(holder, "b")

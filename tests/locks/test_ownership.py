"""A lock has one holder, grants in arrival order, and is released when its owner ends."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    LockTimeoutError,
    Mutex,
    ThreadFailedError,
    go,
    spawn,
    thread,
    wait_all,
)
from tests import support
from tests.locks.support import Lock, Terms, holder, sleeper
from tests.locks.variants import also_for
from tests.support import forever, gate, note, own_name, where


@pytest.mark.slow
@also_for("reader", "urgent", "count", "lock_all", "acquire_all")
async def test_grants_go_one_at_a_time_in_arrival_order_with_rising_tokens(runner, lock):
    async with runner.worker(holder):
        handles = [await lock.held_by(holder, "a")]
        handles += [await lock.awaited_by(holder, name) for name in "bcd"]
        runner.open(*"abcd")
        tokens = [await runner.result(handle) for handle in handles]
        await lock.until(0, 0)
    assert runner.trace == [text for name in "abcd" for text in (name, f"{name} leaves")]
    assert tokens == sorted(set(tokens))
    assert tokens[0] >= (await handles[0].describe()).start_time.timestamp() * 1e6


@thread
async def comes_back(name: str, terms: Terms) -> None:
    lease = await terms.take()
    await gate(name)
    assert lease.held
    await lease.unlock()
    await lease.unlock()
    assert not lease.held
    async with terms.take():
        await note(f"{name} again")


@pytest.mark.slow
@also_for("reader", "lock_all", "acquire_all")
async def test_whoever_releases_and_asks_again_goes_to_the_back(runner, lock):
    async with runner.worker(holder, comes_back):
        first = await lock.held_by(comes_back, "a")
        await lock.awaited_by(holder, "b")
        runner.open("a", "b")
        await runner.result(first)
    assert runner.trace == ["a", "b", "b leaves", "a again"]


@thread
async def locks_two() -> None:
    async def use(resource):
        async with support.mutex().lock(resource, 60):
            await note(f"in {resource}")

    await asyncio.gather(use("r"), use("r2"))


async def test_two_locks_at_once_are_not_confused(replaying_runner):
    lock = Lock(replaying_runner)
    async with replaying_runner.worker(holder, locks_two):
        await lock.held_by(holder, "other")
        both = await replaying_runner.start(locks_two)
        await replaying_runner.seen("in r2")
        await lock.until(1, 1)
        replaying_runner.open("other")
        await replaying_runner.result(both)
    assert replaying_runner.trace == ["other", "in r2", "other leaves", "in r"]


@thread
async def takes_turns(name: str) -> None:
    async with support.mutex().lock("r", timedelta(minutes=1)):
        await note(f"{name} in")
        await note(f"{name} out")


@thread
async def rivals(placement: str) -> None:
    await wait_all(*(spawn(takes_turns, name, placement=where(placement)) for name in "abc"))


@pytest.mark.slow
async def test_threads_of_one_workflow_exclude_each_other(replaying_runner, placement):
    await replaying_runner.run(rivals, placement)
    names = [text.split()[0] for text in replaying_runner.trace[::2]]
    assert replaying_runner.trace == [f"{name} {way}" for name in names for way in ("in", "out")]
    assert sorted(names) == ["a", "b", "c"]


@thread
async def ends(how: str) -> None:
    await support.mutex().lock("r", 60, grace=60)
    await note(f"holds, then {how}")
    if how == "fails":
        raise ApplicationError("failed")
    if how == "is cancelled":
        await forever()


@workflow.defn
class Endings:
    """Ends a thread that holds the lock in each way, and gives those after which it was free."""

    @workflow.run
    async def run(self, placement: str) -> list[str]:
        freed_by = []
        for how in ("returns", "fails", "is cancelled"):
            self.thread = spawn(ends, how, placement=where(placement))
            if how == "returns":
                await self.thread
            else:
                with pytest.raises(ThreadFailedError):
                    await self.thread
            if lease := await support.mutex().try_lock("r", 60):
                freed_by.append(how)
                await lease.unlock()
        return freed_by

    @workflow.signal
    def cancel(self) -> None:
        self.thread.cancel()


@pytest.mark.slow
async def test_a_lease_is_released_however_its_thread_ends(replaying_runner, placement):
    async with replaying_runner.running(Endings, placement) as handle:
        await replaying_runner.seen("holds, then is cancelled")
        await handle.signal(Endings.cancel)
        assert await replaying_runner.result(handle) == ["returns", "fails", "is cancelled"]


@thread
async def continues(again: bool) -> bool:
    lease = await support.mutex().try_lock("r", 60)
    if again:
        workflow.continue_as_new(False)
    return lease is not None


async def test_a_lease_ends_with_its_run(runner):
    assert await runner.run(continues, True)


@thread
async def leaves_a_thread(name: str, terms: Terms) -> None:
    async with terms.take():
        spawn(gate, name)
    await note("block ended")


async def test_a_lock_block_is_a_scope(runner, mutex):
    async with runner.worker(holder, leaves_a_thread):
        await mutex.held_by(leaves_a_thread, "thread")
        waiter = await mutex.awaited_by(holder, "b")
        assert runner.trace == ["thread"]
        runner.open("thread", "b")
        await runner.result(waiter)


@pytest.mark.slow
@also_for("reader", "count", "lock_all", "acquire_all")
async def test_a_waiter_that_times_out_withdraws(runner, lock):
    async with runner.worker(holder):
        await lock.held_by(holder, "a")
        for wait_timeout in (0, 0.1):
            waiter = await runner.start(holder, "b", lock.rivals_terms(wait_timeout=wait_timeout))
            assert await runner.result(waiter) == LockTimeoutError.__name__
        assert not (await lock.state()).waiters


@thread
async def cleans_up_slowly(name: str, terms: Terms) -> None:
    try:
        await terms.take()
    finally:
        await gate(f"{name} cleans up")


@pytest.mark.slow
@also_for("reader", "count", "lock_all", "acquire_all")
async def test_a_cancelled_waiter_blocks_nobody_while_it_cleans_up(runner, lock):
    async with runner.worker(holder, cleans_up_slowly):
        await lock.held_by(holder, "a")
        cancelled = await lock.awaited_by(cleans_up_slowly, "b")
        last = await lock.awaited_by(holder, "c")
        await cancelled.cancel()
        await runner.seen("b cleans up")
        runner.open("a", "c")
        await runner.result(last)
    assert runner.trace == ["a", "b cleans up", "a leaves", "c", "c leaves"]


async def test_waiting_occupies_no_worker_slot(runner, mutex):
    names = [str(n) for n in range(10)]
    async with runner.worker(
        holder, max_concurrent_activities=2, max_concurrent_local_activities=2
    ):
        await mutex.held_by(holder, "first")
        handles = [await runner.start(holder, name, Terms()) for name in names]
        await mutex.until(1, 10)
        runner.open("first", *names)
        assert len({await runner.result(handle) for handle in handles}) == 10


ODD_NAMES = ["x" * 5000, "x" * 5000 + "y", 'it\'s \\ "ünï" %', "nul\0", "nul", "", "\ud800"]


@thread
async def odd_resources() -> list[bool]:
    lock = Mutex(own_name())
    leases = [await lock.try_lock(name, 60) for name in ODD_NAMES]
    assert [lease.resource for lease in leases] == ODD_NAMES
    await note("under all of them")
    return [await lock.try_lock(name, 60) is None for name in ODD_NAMES]


async def test_a_resource_is_any_string(runner):
    assert await runner.run(odd_resources) == [True] * len(ODD_NAMES)


async def test_a_lease_without_a_timeout_has_no_deadline(runner, mutex):
    async with runner.worker(sleeper):
        await mutex.held_by(sleeper, "a", unlock_timeout=None)
        assert (await mutex.state()).holders[0].deadline_ms == 0


@thread
async def unlocks_beside_a_poller() -> None:
    async def poll():
        while True:
            await note("poll")

    lease = await support.mutex().lock("r", None)
    go(poll)
    await note("unlocking")
    await lease.unlock()


async def test_unlock_cancels_a_background_thread_that_was_started_under_the_lease(runner, mutex):
    await runner.run(unlocks_beside_a_poller)
    assert "poll" in runner.trace
    assert not (await mutex.state()).holders


async def rows(acquisition):
    async with acquisition:
        yield 1
        yield 2


async def first_row(acquisition):
    async with aclosing(rows(acquisition)) as each:
        return await anext(each)


@thread
async def leaves_generators() -> None:
    await first_row(support.mutex().lock("r", None))
    async for _ in rows(support.mutex().lock("r", None)):
        break
    await takes_turns("afterwards")


async def test_a_block_in_a_generator_releases_when_the_generator_is_closed(runner, mutex):
    await runner.run(leaves_generators)
    await first_row(mutex.take(None))
    async with mutex.take():
        assert runner.trace == ["afterwards in", "afterwards out"]


@pytest.mark.tuning(try_answer_seconds=0.2)
async def test_a_caller_that_will_not_queue_does_not_wait_for_ever_for_a_host(runner, monkeypatch):
    monkeypatch.setattr(runner.temporal.plugin, "host_locks", False)
    assert await runner.run(holder, "a", Terms(wait_timeout=0)) == "LockTimeoutError"

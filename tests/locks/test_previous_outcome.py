"""What a holder is told of how the lease before its own ended."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.exceptions import ActivityError

from temporal_threads import LockLostError, LockTimeoutError, lock_all, thread
from tests.locks.lab import asks
from tests.locks.support import Lock, revoke, take
from tests.locks.test_failed_tasks import failing_tasks
from tests.support import ONCE, events, forever, note, until


async def told(request):
    async with request as lease:
        return lease.previous_outcome


async def lose(lock, **options):
    with pytest.raises(LockLostError):
        async with lock.take(grace=0, **options):
            await revoke(lock)
            await asyncio.Future()


@pytest.mark.slow
async def test_each_holder_hears_of_the_one_before(runner, lock):
    assert await told(lock.take()) is None
    assert await told(lock.take()) == "released"
    await lose(lock)
    runner.open("a")
    assert await runner.run(asks, "a", lock.kind, {}) == "lost"
    assert await told(lock.take()) == "released"


@thread
async def stays(kind: str, unlock_timeout: float | None) -> None:
    async with take(kind, unlock_timeout, grace=0):
        await note("holds")
        await forever()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "outcome"), [("terminate", "lost"), ("expiry", "lost"), ("cancel", "released")]
)
async def test_a_lease_is_lost_unless_its_holder_gave_it_up(runner, lock, ending, outcome):
    async with runner.running(stays, lock.kind, 2 if ending == "expiry" else None) as handle:
        await runner.seen("holds")
        if ending != "expiry":
            await getattr(handle, ending)()
        assert await told(lock.take()) == outcome


@pytest.mark.tuning(lock_idle_seconds=0.2)
async def test_a_loss_is_remembered_after_the_lock_has_closed(mutex):
    await lose(mutex)
    await mutex.handle.result()
    assert await told(mutex.take()) == "lost"


async def test_a_pool_and_its_members_mutex_tell_each_other(runner, mutex, lab):
    pool = await Lock(runner, "pool").prepare()
    await lose(pool)
    assert await told(mutex.take()) == "lost"
    assert await told(pool.take()) == "released"
    await lose(mutex)
    assert await told(pool.take()) == "lost"


async def test_readers_leave_a_loss_for_a_writer_to_clean_up(mutex):
    await lose(mutex)
    modes = [True, True, False, True, False]
    outcomes = [await told(mutex.take(shared=shared)) for shared in modes]
    assert outcomes == ["lost", "lost", "lost", "released", "released"]


async def test_a_semaphore_tells_each_loss_to_one_holder(runner, lab):
    with pytest.raises(LockLostError):
        async with lab.semaphore.acquire("r", 60, permits=2, grace=0):
            await revoke(Lock(runner, "semaphore"))
            await asyncio.Future()
    await Lock(runner, "semaphore").until(0, 0)
    async with lab.semaphore.acquire("r", 60, permits=2) as first:
        second = await told(lab.semaphore.acquire("r", 60, permits=2))
    assert (first.previous_outcome, second) == ("lost", None)


@thread
async def gives_up() -> None:
    with pytest.raises(LockTimeoutError):
        await lock_all(take("mutex"), take("mutex", resource="s"), wait_timeout=0)


async def test_a_lease_that_no_code_had_hides_no_loss(runner, mutex, lab):
    await lose(mutex)
    await mutex.until(0, 0)
    async with lab.mutex.lock("s", 60):
        await runner.run(gives_up)
    await mutex.until(0, 0)
    assert await told(mutex.take()) == "lost"


@thread
async def reports_outcome() -> str | None:
    async with take("mutex", 600) as lease:
        return lease.previous_outcome


async def test_a_declined_grant_hides_no_loss(runner, mutex):
    await lose(mutex)
    await mutex.until(0, 0)
    handle, failed = None, False

    async def should_fail(workflow_id, kinds):
        nonlocal failed
        if failed or handle is None or workflow_id != handle.id or "resolve_activity" not in kinds:
            return False
        failed = True

        async def delivered():
            sent = await events(mutex.handle, "external_workflow_execution_signaled")
            return any(e.workflow_execution.workflow_id == handle.id for e in sent)

        await until(delivered)
        return True

    with failing_tasks(should_fail):
        handle = await runner.start(reports_outcome)
        async with runner.worker(reports_outcome):
            outcome = await runner.result(handle)
    assert failed
    assert outcome == "lost"


@thread
async def loses_track() -> None:
    async with take("mutex", grace=0):
        with pytest.raises(ActivityError):
            await workflow.execute_activity(
                "gate", "stuck", start_to_close_timeout=timedelta(seconds=1), retry_policy=ONCE
            )


async def test_a_holder_whose_work_timed_out_has_lost_its_lease(runner, mutex):
    async with runner.running(loses_track) as handle:
        await runner.result(handle)
        runner.open("stuck")
        assert await told(mutex.take()) == "lost"

"""An operator resets a holder, or the lock itself."""

import asyncio
from contextlib import suppress

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import ResetReapplyExcludeType

from temporal_threads import (
    LockLostError,
    Mutex,
    ResourcePool,
    thread,
)
from tests.locks.support import Lock, Terms, holder, reset, revoke, sleeper
from tests.support import events, forever, gate, note, own_name, until


@pytest.mark.parametrize("after", ["workflow_execution_signaled", "activity_task_completed"])
async def test_a_finished_holder_that_is_reset_into_its_block_has_lost_the_lock(
    runner, mutex, after
):
    async with runner.worker(holder):
        runner.open("a")
        first = await mutex.held_by(holder, "a")
        await runner.result(first)
        present = await mutex.held_by(holder, "b")
        assert await runner.result(await reset(runner, first, after)) == "LockLostError"
        [ticket] = (await mutex.state()).holders
        assert (ticket.workflow_id, ticket.free_at_ms) == (present.id, 0)
    assert runner.trace == ["a", "a leaves", "b"]


@workflow.defn
class WaitsInItsBlock:
    def __init__(self):
        self.told = False

    @workflow.run
    async def run(self) -> str:
        steps = []
        with suppress(LockLostError):
            async with Terms().take():
                steps.append("entered")
                timer = asyncio.create_task(workflow.sleep(0.01))
                await workflow.wait_condition(lambda: self.told)
                timer.cancel()
                steps.append("went on")
        return ", ".join(steps)

    @workflow.signal
    def go_on(self) -> None:
        self.told = True


@pytest.mark.parametrize(
    ("after", "steps"), [("workflow_execution_signaled", ""), ("timer_fired", "entered")]
)
async def test_no_signal_that_a_reset_brings_along_runs_code_under_the_lost_lease(
    runner, mutex, after, steps
):
    async with runner.running(WaitsInItsBlock) as first:
        await until(lambda: events(first, "timer_fired"))
        await first.signal("go_on")
        assert await runner.result(first) == "entered, went on"
        assert await runner.result(await reset(runner, first, after)) == steps


async def test_a_holder_that_is_reset_to_before_its_grant_queues_again(runner, mutex):
    async with runner.worker(holder):
        runner.open("a")
        first = await mutex.held_by(holder, "a")
        old_token = await runner.result(first)
        await mutex.held_by(holder, "b")
        again = await reset(runner, first, "workflow_execution_started")
        await mutex.until(1, 1)
        runner.open("b")
        assert await runner.result(again) > old_token
    assert runner.trace == ["a", "a leaves", "b", "b leaves", "a", "a leaves"]


@thread
async def tries(name: str, _: Terms) -> None:
    async with await Mutex(own_name()).try_lock("r", 600):
        await gate(name)


async def test_a_lock_that_is_reset_and_then_terminated_takes_back_no_grant(runner):
    mutex, plugin = Lock(runner), runner.temporal.plugin
    plugin.host_locks = False
    async with runner.worker(holder):
        async with plugin.serve_locks(runner.client):
            runner.open("a")
            await runner.result(await runner.start(holder, "a", Terms()))
            present = await mutex.held_by(holder, "b")
            [before] = (await mutex.state()).holders
        await (
            await reset(runner, mutex.handle, "external_workflow_execution_signaled")
        ).terminate()
        async with plugin.serve_locks(runner.client):
            await mutex.awaited_by(holder, "c")
            [ticket] = (await mutex.state()).holders
            assert (ticket.workflow_id, ticket.token) == (present.id, before.token)


async def test_a_reset_of_the_lock_workflow_takes_back_no_grant(runner, mutex):
    async with runner.worker(sleeper, tries, holder):
        await (await mutex.held_by(sleeper, "a", unlock_timeout=2, grace=0)).terminate()
        await mutex.until(0, 0)
        present = await mutex.held_by(tries, "b")
        [before] = (await mutex.state()).holders
        rewound = await reset(runner, mutex.handle, "external_workflow_execution_signaled")
        waiter = await runner.start(holder, "c", Terms())
        await until(lambda: events(rewound, "workflow_execution_continued_as_new"))
        # The requests that the reset copied were not answered from the outdated table.
        assert len(await events(rewound, "signal_external_workflow_execution_initiated")) == 1
        assert [t.workflow_id for t in (await mutex.state()).holders] == [present.id]
        runner.open("b", "c")
        assert await runner.result(waiter) > before.token


async def rolled_over(run):
    await until(lambda: events(run, "workflow_execution_continued_as_new"))


@pytest.mark.slow
async def test_a_reset_to_the_first_task_of_a_continued_run_takes_back_no_grant(runner, lock):
    no_signals = [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL]
    async with runner.worker(holder):
        runner.open("before")
        await runner.result(await lock.held_by(holder, "before"))
        await rolled_over(await reset(runner, lock.handle, "workflow_task_completed"))
        await until(lambda: events(lock.handle, "workflow_task_completed"))
        present = await lock.held_by(holder, "a")
        await rolled_over(
            await reset(
                runner,
                lock.handle,
                "workflow_execution_started",
                reset_reapply_exclude_types=no_signals,
            )
        )
        await lock.awaited_by(holder, "b")
        assert [ticket.workflow_id for ticket in (await lock.state()).holders] == [present.id]


async def test_old_signals_that_a_reset_brings_along_are_not_acted_on_again(runner, mutex):
    lock = await Lock(runner, "pool").prepare()
    pool = ResourcePool(lock.namespace, "r", client=runner.client)
    async with runner.worker(sleeper, holder):
        await pool.add("other", labels={"os": "linux"})
        await pool.remove("other")
        revoked = await lock.held_by(sleeper, "a")
        await revoke(lock)
        await runner.error(revoked)
        await lock.held_by(holder, "b")
        await lock.awaited_by(holder, "c")
        before = await lock.state()
        await rolled_over(await reset(runner, lock.handle, "workflow_task_completed"))
        after = await lock.state()
    assert [(t.token, t.free_at_ms) for t in after.holders] == [(before.holders[0].token, 0)]
    assert (len(after.waiters), [loan.member for loan in after.loans]) == (1, ["r"])


@thread
async def outlives_its_lease(name: str, terms: Terms) -> None:
    async with terms.take():
        await gate(name)
    await note("released")
    await forever()


@pytest.mark.parametrize("how", ["reset", "terminated"])
async def test_a_release_counts_though_its_run_is_terminated_before_it_has_recovered(runner, how):
    mutex, plugin = Lock(runner), runner.temporal.plugin
    plugin.host_locks = False
    async with runner.worker(outlives_its_lease, holder):
        async with plugin.serve_locks(runner.client):
            await mutex.held_by(outlives_its_lease, "a", unlock_timeout=None)
            await mutex.until(1, 0)
        if how == "reset":
            await reset(runner, mutex.handle, "workflow_task_completed")
        else:
            await mutex.handle.terminate()
        runner.open("a")
        await runner.seen("released")
        await mutex.handle.terminate()
        async with plugin.serve_locks(runner.client):
            successor = await mutex.held_by(holder, "b")
            assert [t.workflow_id for t in (await mutex.state()).holders] == [successor.id]


@thread
async def extends() -> str:
    try:
        async with Terms().take() as lease:
            await lease.extend(10)
    except LockLostError as error:
        return str(error)
    return "held"


async def test_a_holder_that_extended_and_is_reset_to_its_grant_has_lost_the_lock(runner, mutex):
    async with runner.running(extends) as first:
        assert await runner.result(first) == "held"
        again = await reset(runner, first, "workflow_execution_signaled")
        assert "its workflow was reset" in await runner.result(again)

"""An operator resets a holder, or the lock itself."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    Mutex,
    ResourcePool,
    ThreadFailedError,
    scope,
    spawn,
    thread,
)
from tests.locks.support import Lock, Terms, holder, reset, revoke, sleeper
from tests.support import MINUTE, ONCE, events, fail, forever, gate, note, own_name, until, where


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
async def tries_until_free(terms: Terms) -> int:
    for tries in range(1, 1000):
        if await holder("b", terms) != "LockTimeoutError":
            return tries
        await workflow.sleep(0.5)


async def test_trying_is_enough_to_notice_a_dead_holder(runner, mutex):
    runner.open("b")
    async with runner.worker(tries_until_free, sleeper):
        await (await mutex.held_by(sleeper, "a", unlock_timeout=3600, grace=0.1)).terminate()
        assert await runner.result(await runner.start(tries_until_free, Terms(wait_timeout=0))) > 1


class Bench:
    """Activities that take a while to stop."""

    def __init__(self, runner):
        self.runner = runner
        self.loop = asyncio.get_running_loop()
        self.may_stop = asyncio.Event()
        self.all = [self.heartbeating, self.silent, self.threaded]

    @activity.defn
    async def heartbeating(self, name: str) -> None:
        await self.runner.add(name)
        try:
            while True:
                activity.heartbeat()
                await asyncio.sleep(0.02)
        finally:
            await self.runner.add(f"{name} is stopping")
            await self.may_stop.wait()
            await self.runner.add(f"{name} stopped")

    @activity.defn
    async def silent(self, name: str) -> None:
        await self.runner.add(name)
        try:
            await asyncio.Future()
        finally:
            await self.runner.add(f"{name} stopped")

    @activity.defn
    def threaded(self, name: str) -> None:
        def add(text):
            asyncio.run_coroutine_threadsafe(self.runner.add(text), self.loop).result()

        try:
            add(name)
            while True:
                time.sleep(0.02)
        except CancelledError:
            add(f"{name} stopped" if activity.is_cancelled() else "is_cancelled() is false")
            raise


@thread
async def calls(kind: str, name: str, task_queue: str | None) -> None:
    await workflow.execute_activity(
        kind, name, start_to_close_timeout=MINUTE, task_queue=task_queue
    )


@thread
async def benchmarks(terms: Terms, kind: str, placement: str, task_queue: str | None) -> None:
    async with terms.take():
        await spawn(calls, kind, "bench", task_queue, placement=where(placement))


async def test_a_cancelled_holder_releases_only_once_its_activity_has_stopped(
    runner, mutex, placement
):
    bench = Bench(runner)
    async with runner.worker(holder, benchmarks, activities=[bench.heartbeating]):
        first = await runner.start(benchmarks, Terms(), "heartbeating", placement, None)
        await runner.seen("bench")
        await mutex.awaited_by(holder, "b")
        await first.cancel()
        await runner.seen("bench is stopping")
        await mutex.until(1, 1)
        bench.may_stop.set()
        await runner.seen("b")
    assert runner.trace == ["bench", "bench is stopping", "bench stopped", "b"]


@thread
async def does_not_await(name: str, terms: Terms) -> None:
    lease = await terms.take()
    workflow.start_activity("gate", name, start_to_close_timeout=MINUTE)
    await lease.unlock()
    await note("unlocked")


async def test_unlock_waits_for_an_activity_that_nobody_awaits(runner, mutex):
    async with runner.worker(holder, does_not_await):
        first = await mutex.held_by(does_not_await, "a")
        await mutex.awaited_by(holder, "b")
        assert runner.trace == ["a"]
        runner.open("a")
        await runner.result(first)
        await runner.seen("b")


@pytest.mark.parametrize(
    ("kind", "placement"), [("silent", "task"), ("threaded", "task"), ("silent", "child")]
)
async def test_a_terminated_holders_activity_stops_before_the_next_grant(
    runner, mutex, kind, placement
):
    with ThreadPoolExecutor(100) as executor:
        options = {"activities": Bench(runner).all, "activity_executor": executor}
        async with runner.worker(holder, benchmarks, **options):
            first = await runner.start(benchmarks, Terms(grace=2), kind, placement, None)
            await runner.seen("bench")
            await mutex.awaited_by(holder, "b")
            await first.terminate()
            await runner.seen("b")
    assert runner.trace == ["bench", "bench stopped", "b"]


async def test_an_activity_that_never_heartbeats_is_stopped_when_its_lease_is_revoked(
    runner, mutex
):
    async with runner.worker(holder, benchmarks, activities=[Bench(runner).silent]):
        first = await runner.start(benchmarks, Terms(grace=4), "silent", "task", None)
        await runner.seen("bench")
        await mutex.awaited_by(holder, "b")
        await revoke(mutex)
        assert (await runner.error(first)).type == "LockLostError"
        await runner.seen("b")
    assert runner.trace == ["bench", "bench stopped", "b"]


async def test_a_bot_that_returns_late_does_not_run_inside_the_next_hold(runner, mutex):
    bot, others = f"{runner.temporal.task_queue}-bot", f"{runner.temporal.task_queue}-others"
    async with runner.worker(benchmarks):
        terms = Terms(unlock_timeout=2, grace=0.1)
        first = await runner.start(benchmarks, terms, "silent", "task", bot)
        await until(lambda: events(first, "activity_task_scheduled"))
    async with runner.worker(holder, task_queue=others):
        await runner.start(holder, "b", Terms(), task_queue=others)
        await runner.seen("b")
        async with runner.worker(activities=[Bench(runner).silent], task_queue=bot):
            [refused] = await until(lambda: events(first, "activity_task_failed"))
    assert refused.failure.application_failure_info.type == "LockLostError"
    assert runner.trace == ["b"]


@thread
async def retries_for_ever(name: str, terms: Terms, swallowed: str) -> None:
    caught = (ActivityError, asyncio.CancelledError) if swallowed == "both" else ActivityError
    async with terms.take():
        while True:
            with suppress(caught):
                await fail(name)


@pytest.mark.parametrize("swallowed", ["ActivityError", "both"])
async def test_a_block_that_swallows_errors_starts_nothing_after_its_deadline(
    runner, mutex, swallowed
):
    async with runner.running(retries_for_ever, "a", Terms(unlock_timeout=1), swallowed) as handle:
        deadline_ms = (await mutex.until(1, 0)).holders[0].deadline_ms
        assert (await runner.error(handle)).type == "LockLostError"
    task_began, scheduled = 0, []
    for event in (await handle.fetch_history()).events:
        if event.HasField("workflow_task_started_event_attributes"):
            task_began = event.event_time.ToMilliseconds()
        elif event.HasField("activity_task_scheduled_event_attributes"):
            scheduled.append(task_began)
    assert scheduled
    assert max(scheduled) < deadline_ms


@workflow.defn
class Signalled:
    def __init__(self):
        self.go = asyncio.Event()
        self.ran = []

    @workflow.run
    async def run(self, name: str, terms: Terms) -> list:
        async def more(who):
            await self.go.wait()
            self.ran.append(who)

        with pytest.raises(LockLostError) as loss:
            async with terms.take():
                spawn(more, "its thread")
                await note(name)
                await more("the block")
        return [loss.value.token, *self.ran]

    @workflow.signal
    def proceed(self) -> None:
        self.go.set()


async def test_a_holder_whose_worker_was_down_runs_no_more_of_its_block(runner, lock):
    others = f"{runner.temporal.task_queue}-others"
    async with runner.worker(Signalled):
        first = await lock.held_by(Signalled, "a", unlock_timeout=3, grace=0.1)
    await first.signal(Signalled.proceed)
    runner.open("b")
    async with runner.worker(holder, task_queue=others):
        token = await runner.result(
            await runner.start(holder, "b", lock.terms(), task_queue=others)
        )
    async with runner.worker(Signalled):
        old_token, *ran = await runner.result(first)
    assert ran == []
    assert old_token < token


async def test_a_waiter_whose_grant_expired_during_an_outage_asks_again(runner, mutex):
    others = f"{runner.temporal.task_queue}-others"
    async with runner.worker(holder, task_queue=others):
        await runner.start(holder, "a", Terms(), task_queue=others)
        await runner.seen("a")
        async with runner.worker(holder):
            waiter = await mutex.awaited_by(holder, "b", unlock_timeout=2, grace=0)
        runner.open("a", "b")
        await mutex.until(0, 0)
    async with runner.worker(holder):
        assert isinstance(await runner.result(waiter), int)


@thread
async def extends(name: str, terms: Terms) -> float:
    async with terms.take() as lease:
        first = lease.deadline
        await asyncio.gather(lease.extend(20), lease.extend(timedelta(seconds=40)))
        await workflow.sleep(first - workflow.now() + timedelta(seconds=0.1))
        await gate(name)
        return (lease.deadline - first).total_seconds()


async def test_extend_moves_the_deadline_for_the_holder_its_activities_and_the_lock(runner, lock):
    async with runner.worker(holder, extends):
        first = await lock.held_by(extends, "a", unlock_timeout=2, grace=0)
        await lock.awaited_by(holder, "b")
        runner.open("a")
        assert await runner.result(first) == 60


@thread
async def extends_in_vain(name: str, terms: Terms) -> None:
    async with terms.take() as lease:
        await gate(name)
        await lease.extend(60)


async def test_an_extension_counts_only_once_it_is_confirmed(runner, monkeypatch):
    monkeypatch.setattr(runner.temporal.plugin, "host_locks", False)
    async with runner.worker(extends_in_vain):
        async with runner.temporal.plugin.serve_locks(runner.client):
            handle = await runner.start(extends_in_vain, "a", Terms(unlock_timeout=3))
            await runner.seen("a")
        runner.open("a")
        assert (await runner.error(handle)).type == "LockLostError"
    signals = await events(handle, "signal_external_workflow_execution_initiated")
    assert [signal.signal_name for signal in signals] == ["extend-lock-event", "release-lock-event"]


@thread
async def times_an_activity_out(name: str, terms: Terms) -> None:
    async with terms.take():
        with pytest.raises(ActivityError):
            await workflow.execute_activity(
                "gate", name, start_to_close_timeout=timedelta(seconds=1), retry_policy=ONCE
            )


async def test_an_activity_that_timed_out_gets_the_grace_period_to_stop(runner, mutex):
    async with runner.worker(times_an_activity_out):
        await runner.result(await mutex.held_by(times_an_activity_out, "a"))
        [ticket] = (await mutex.state()).holders
    assert ticket.free_at_ms > ticket.granted_ms + 60_000


@thread
async def times_out(retried: bool) -> None:
    policy = RetryPolicy(initial_interval=MINUTE) if retried else ONCE
    await workflow.execute_activity(
        "gate", "bench", start_to_close_timeout=timedelta(seconds=1), retry_policy=policy
    )


@thread
async def leaves_work_behind(how: str) -> None:
    child = ChildWorkflow(id=f"{own_name()}-child")
    async with Terms().take():
        with suppress(ThreadFailedError):
            if how == "a child is terminated":
                await spawn(calls, "gate", "bench", None, placement=child)
            elif how == "a child's activity times out":
                await spawn(times_out, False, placement=child)
            else:
                await times_out(True)


@pytest.mark.parametrize(
    "how", ["a child is terminated", "a child's activity times out", "a cancel between attempts"]
)
async def test_work_that_may_still_run_gets_the_grace_period(runner, mutex, how):
    async def backing_off():
        return (await handle.describe()).raw_description.pending_activities[0].attempt > 1

    async with runner.running(leaves_work_behind, how) as handle:
        await runner.seen("bench")
        if how == "a child is terminated":
            await runner.client.get_workflow_handle(f"{mutex.namespace}-child").terminate()
        elif how == "a cancel between attempts":
            await until(backing_off)
            await handle.cancel()
        with suppress(WorkflowFailureError):
            await runner.result(handle)
        [ticket] = (await mutex.state()).holders
    assert ticket.free_at_ms > ticket.granted_ms + 60_000


@thread
async def cancels_before_any_attempt() -> None:
    async with Terms().take():
        with pytest.raises(TimeoutError):
            async with scope(timeout=0.05):
                await calls("gate", "never", "a task queue that nobody serves")


async def test_an_activity_that_never_started_costs_no_grace(runner, mutex):
    await runner.run(cancels_before_any_attempt)
    assert not (await mutex.state()).holders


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
        # The requests that the reset brought along were not answered from the old table.
        assert len(await events(rewound, "signal_external_workflow_execution_initiated")) == 1
        assert [t.workflow_id for t in (await mutex.state()).holders] == [present.id]
        runner.open("b", "c")
        assert await runner.result(waiter) > before.token


async def rolled_over(run):
    await until(lambda: events(run, "workflow_execution_continued_as_new"))


async def test_a_reset_to_the_first_task_of_a_continued_run_takes_back_no_grant(runner, lock):
    no_signals = [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL]
    async with runner.worker(holder):
        runner.open("before")
        await runner.result(await lock.held_by(holder, "before"))
        await rolled_over(await reset(runner, lock.handle, "marker_recorded"))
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
        await rolled_over(await reset(runner, lock.handle, "marker_recorded"))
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
            await reset(runner, mutex.handle, "marker_recorded")
        else:
            await mutex.handle.terminate()
        runner.open("a")
        await runner.seen("released")
        await mutex.handle.terminate()
        async with plugin.serve_locks(runner.client):
            await mutex.held_by(holder, "b")

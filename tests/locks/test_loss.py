"""A holder that loses its lease is told, and its work stops before the lock moves on.

By default, these callers have a grace period that is longer than any test. So if a lock moves on,
it has seen its holder stop. A test of the grace period itself sets a short one.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    ThreadFailedError,
    scope,
    spawn,
    thread,
)
from tests.locks.support import Terms, holder, revoke, sleeper
from tests.locks.variants import also_for
from tests.support import (
    MINUTE,
    ONCE,
    events,
    fail,
    forever,
    gate,
    note,
    own_name,
    stretched,
    until,
    where,
)


@pytest.mark.slow
@also_for("reader", "count", "lock_all", "acquire_all")
async def test_at_its_deadline_a_block_is_cancelled_and_the_lock_moves_on(runner, lock):
    async with runner.worker(holder, sleeper):
        expiring = await runner.start(sleeper, "a", lock.terms(unlock_timeout=stretched(1.5)))
        await runner.seen("a")
        waiter = await runner.start(holder, "b", lock.rivals_terms())
        runner.open("b")
        error = await runner.error(expiring)
        assert error.type == "LockLostError"
        assert "unlock_timeout" in error.message
        assert await runner.result(waiter) > error.details[0]["temporal_threads"]["token"]


@pytest.mark.slow
@also_for("reader", "lock_all", "acquire_all")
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
        late = await mutex.held_by(Late, "a", unlock_timeout=stretched(1.5), grace=0.1)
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
    limit = timedelta(seconds=stretched(3)) if death == "timed out" else None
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
        successor = await lock.held_by(holder, "b")
        assert [ticket.workflow_id for ticket in (await lock.state()).holders] == [successor.id]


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "placement"), [("silent", "task"), ("threaded", "task"), ("silent", "child")]
)
async def test_a_terminated_holders_activity_stops_before_the_next_grant(
    runner, mutex, kind, placement
):
    with ThreadPoolExecutor(100) as executor:
        options = {"activities": Bench(runner).all, "activity_executor": executor}
        async with runner.worker(holder, benchmarks, **options):
            first = await runner.start(benchmarks, Terms(grace=stretched(2)), kind, placement, None)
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
        terms = Terms(unlock_timeout=stretched(2), grace=0.1)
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
    async with runner.running(
        retries_for_ever, "a", Terms(unlock_timeout=stretched(1)), swallowed
    ) as handle:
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


@pytest.mark.slow
@also_for("lock_all", "acquire_all")
async def test_a_holder_whose_worker_was_down_runs_no_more_of_its_block(runner, lock):
    others = f"{runner.temporal.task_queue}-others"
    async with runner.worker(Signalled):
        first = await lock.held_by(Signalled, "a", unlock_timeout=stretched(3), grace=0.1)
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
            waiter = await mutex.awaited_by(holder, "b", unlock_timeout=stretched(2), grace=0)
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


@pytest.mark.slow
@also_for("lock_all", "acquire_all")
async def test_extend_moves_the_deadline_for_the_holder_its_activities_and_the_lock(runner, lock):
    async with runner.worker(holder, extends):
        first = await lock.held_by(extends, "a", unlock_timeout=stretched(2), grace=0)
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
            handle = await runner.start(extends_in_vain, "a", Terms(unlock_timeout=stretched(3)))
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

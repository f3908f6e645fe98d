"""The marker, and how the harness moves the clock."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus, WorkflowHandle
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import Mutex, thread
from temporal_threads.testing import Harness, ReplayFailed, WorkflowTaskFailed, explore
from tests.support import MINUTE, forever, gate, note, until

pytestmark = pytest.mark.temporal(time_skipping=True)

DAY = timedelta(days=1)


@thread
async def nap(days: float) -> float:
    began = workflow.now()
    await workflow.sleep(days * DAY)
    return round((workflow.now() - began) / DAY, 2)


@thread
async def daily() -> None:
    for day in range(1, 1000):
        await workflow.sleep(DAY)
        await note(f"day {day}")


@thread
async def idle() -> None:
    await forever()


@thread
async def gated() -> None:
    await gate("gate")
    await workflow.sleep(DAY)


@pytest.mark.parametrize("attempt", [1, 2])
async def test_each_test_starts_at_the_real_time(temporal, attempt):
    assert await temporal.now() <= datetime.now(UTC) + MINUTE
    await temporal.skip(365 * DAY)
    assert await temporal.now() >= datetime.now(UTC) + 364 * DAY


async def test_every_way_to_await_a_result_skips_time(temporal, runner):
    async with runner.worker(nap):
        assert await temporal.run(nap.workflow.run, 30) == 30
        started = await runner.start(nap, 30)
        assert await temporal.result(temporal.client.get_workflow_handle(started.id)) == 30
        options = {"id": "direct", "task_queue": temporal.task_queue}
        assert await temporal.client.execute_workflow(nap.workflow.run, 30, **options) == 30
        handles = [await runner.start(nap, days) for days in (3, 1, 2)]
        assert await asyncio.gather(*map(temporal.result, handles)) == [3, 1, 2]


async def test_skip_returns_when_all_that_was_due_is_done(temporal, runner):
    async with runner.running(daily):
        await temporal.skip(DAY)
        assert runner.trace == ["day 1"]
        await temporal.skip(2.5 * DAY.total_seconds())
        assert runner.trace == ["day 1", "day 2", "day 3"]
        await temporal.skip(0)
        assert len(runner.trace) == 3


async def test_the_clock_stops_soon_after_the_awaited_workflow(temporal, runner):
    async with runner.worker(nap, idle):
        bystander, began = await runner.start(idle), await temporal.now()
        await temporal.run(nap.workflow.run, 80)
        assert 80 <= (await temporal.now() - began) / DAY < 91
        assert (await bystander.describe()).status == WorkflowExecutionStatus.RUNNING


async def test_a_wait_that_is_given_up_leaves_the_clock_sound(temporal, runner):
    async with runner.worker(gated, daily):
        blocked = await runner.start(gated)
        waiting = asyncio.create_task(temporal.result(blocked))
        await runner.seen("gate")
        waiting.cancel()
        await asyncio.wait([waiting])
        runner.open("gate")
        await runner.start(daily)
        await temporal.skip(2.5 * DAY)
        assert runner.trace == ["gate", "day 1", "day 2"]


async def test_a_running_activity_holds_the_clock_and_the_log_says_so(temporal, runner, caplog):
    async def warned():
        return f"the activity gate of {handle.id!r}" in caplog.text

    async with runner.running(gated) as handle:
        began = await temporal.now()
        waiting = asyncio.create_task(temporal.result(handle))
        await until(warned)
        assert await temporal.now() - began < DAY
        runner.open("gate")
        await waiting


async def test_a_result_is_awaited_past_the_end_of_a_long_poll(temporal, runner, monkeypatch):
    result, failures = WorkflowHandle.result, [RuntimeError("No completion event found")]

    async def ends_once(*args, **options):
        if failures:
            raise failures.pop()
        return await result(*args, **options)

    monkeypatch.setattr(WorkflowHandle, "result", ends_once)
    assert await runner.run(nap, 30) == 30
    assert not failures


async def test_time_is_skipped_after_a_workflow_has_closed_on_an_activity(temporal, runner):
    async with runner.worker(gated, nap):
        for _ in range(2):
            runner.trace.clear()
            handle = await runner.start(gated)
            await runner.seen("gate")
            await handle.terminate()
        assert await temporal.run(nap.workflow.run, 30) == 30
        runner.open("gate")
        await temporal.skip(DAY)


@thread
async def cancels_an_unserved_activity() -> float:
    unserved = workflow.start_activity("note", task_queue="nobody", start_to_close_timeout=MINUTE)
    await workflow.sleep(0.01)
    unserved.cancel()
    return await nap(30)


async def test_time_is_skipped_after_an_activity_is_cancelled_unstarted(runner):
    assert await runner.run(cancels_an_unserved_activity) == 30


@activity.defn
async def third_time_lucky() -> int:
    if activity.info().attempt < 3:
        raise ApplicationError("not yet")
    return activity.info().attempt


@thread
async def retries_daily() -> int:
    policy = RetryPolicy(initial_interval=DAY, backoff_coefficient=1)
    return await workflow.execute_activity(
        third_time_lucky, start_to_close_timeout=MINUTE, retry_policy=policy
    )


async def test_the_pauses_between_retries_are_skipped(temporal, runner):
    async with runner.running(retries_daily, activities=[third_time_lucky]) as handle:
        await temporal.skip(1.5 * DAY)
        assert (await handle.describe()).raw_description.pending_activities[0].attempt == 3
        assert await temporal.result(handle) == 3


@thread
async def fails_on_the_first_day() -> int:
    await workflow.sleep(DAY)
    if workflow.info().attempt == 1:
        raise ApplicationError("not yet")
    return workflow.info().attempt


async def test_a_workflow_that_is_retried_replays(temporal, runner):
    async with runner.worker(fails_on_the_first_day):
        policy = RetryPolicy(initial_interval=DAY)
        assert await temporal.run(fails_on_the_first_day.workflow.run, retry_policy=policy) == 2
    await temporal.replay()


async def test_a_worker_without_a_cache_can_be_replaced(temporal):
    async with temporal.worker([nap.workflow], max_cached_workflows=0):
        handle = await temporal.start(nap.workflow.run, 2)
        await temporal.skip(DAY)
    async with temporal.worker([nap.workflow]):
        assert await temporal.result(handle) == 2


@workflow.defn(sandboxed=False)
class Fickle:
    @workflow.run
    async def run(self) -> None:
        await workflow.sleep(DAY)
        if not workflow.unsafe.is_replaying():
            await workflow.sleep(DAY)


async def test_histories_are_replayed(temporal, temporal_worker):
    await temporal_worker([Fickle])
    await temporal.run(Fickle.run)
    with pytest.raises(ReplayFailed, match="TimerStarted"):
        await temporal.replay()
    temporal.replay_at_exit = False


async def test_nondeterminism_ends_a_wait(temporal):
    async with temporal.worker([Fickle], max_cached_workflows=0):
        with pytest.raises(WorkflowTaskFailed, match="Nondeterminism"):
            await temporal.run(Fickle.run)
    temporal.replay_at_exit = False


@thread
async def cancels_an_activity_as_it_ends() -> None:
    running = workflow.start_activity("gate", "gate", start_to_close_timeout=MINUTE)
    await workflow.sleep(0.01)
    # The workflow task stays open meanwhile, so the workflow does not hear of the end.
    await workflow.execute_local_activity("open_the_gate", start_to_close_timeout=MINUTE)
    running.cancel()
    await forever()


async def test_a_workflow_that_the_server_wedges_is_reported(temporal, runner):
    @activity.defn
    async def open_the_gate() -> None:
        async def ended():
            return not (await handle.describe()).raw_description.pending_activities

        runner.open("gate")
        await until(ended)

    async with runner.worker(cancels_an_activity_as_it_ends, activities=[open_the_gate]):
        handle = await runner.start(
            cancels_an_activity_as_it_ends, task_timeout=timedelta(seconds=3)
        )
        with pytest.raises(RuntimeError, match="server has wedged workflow"):
            await temporal.result(handle)
    temporal.replay_at_exit = False


@thread
async def buggy() -> None:
    await workflow.sleep(DAY)
    raise KeyError("a bug")


async def test_a_failed_task_ends_a_skip(temporal, runner):
    async with runner.running(buggy):
        with pytest.raises(WorkflowTaskFailed, match="a bug"):
            await temporal.skip(2 * DAY)


@thread
async def notes_after_a_day() -> None:
    await workflow.sleep(DAY)
    await asyncio.gather(note("a"), note("b"))


async def test_explore_skips_time(temporal, runner):
    async def scenario(trial):
        await trial.run(notes_after_a_day.workflow.run)

    trials = await explore(
        temporal, scenario, [notes_after_a_day.workflow], runner.activities, seeds=4, cache=True
    )
    assert len({tuple(map(str, trial.order)) for trial in trials}) == 2


async def test_a_scripts_lease_refuses_a_skip(temporal):
    async with Mutex("n", client=temporal.client).lock("r", None):
        with pytest.raises(RuntimeError, match=r"temporal\.hold"):
            await temporal.skip(DAY)


@pytest.mark.parametrize(("bad", "error"), [(-1, ValueError), ("1d", TypeError)])
async def test_a_bad_duration_is_refused(temporal, bad, error):
    with pytest.raises(error, match="duration must be"):
        await temporal.skip(bad)


@pytest.mark.temporal(time_skipping=False)
async def test_real_time_cannot_be_skipped(temporal, temporal_server):
    with pytest.raises(RuntimeError, match=r"mark\.temporal\(time_skipping=True\)"):
        await temporal.skip(DAY)
    with pytest.raises(ValueError, match="cannot skip time"):
        async with Harness.connect(temporal_server.address, time_skipping=True):
            pass

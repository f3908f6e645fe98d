"""Locks while time is skipped, under the fixtures and under temporalio's own environment."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Replayer, Worker

from temporal_threads import Limits, LockError, ThreadsPlugin, thread
from temporal_threads.client import events
from temporal_threads_dev_server import find_time_skipping_program
from tests.support import RUNNER, forever, note
from tests.time_skipping.programs import (
    DAY,
    KINDS,
    MINUTE,
    fill_pool,
    hold_for,
    in_days,
    take,
    work,
)

skipping = pytest.mark.temporal(time_skipping=True)
each_kind = pytest.mark.parametrize("kind", KINDS)

ONE_AFTER_ANOTHER = [[0, 10], [10, 20], [20, 30]]


@pytest.fixture
async def plain_server():
    """temporalio's own environment, with nothing of ours but the plugin."""
    program = find_time_skipping_program()
    assert program, "run make setup"
    async with await WorkflowEnvironment.start_time_skipping(
        test_server_existing_path=str(program),
        test_server_startup_timeout=MINUTE,
        plugins=[ThreadsPlugin()],
    ) as environment:
        yield environment


def plain_worker(client):
    return Worker(
        client,
        task_queue="q",
        workflows=[hold_for.workflow],
        activities=[work],
        workflow_runner=RUNNER,
    )


async def start_plainly(client, id, *args):
    return await client.start_workflow(hold_for.workflow.run, args=args, id=id, task_queue="q")


@skipping
@pytest.mark.parametrize(
    "kinds", [*([kind] * 3 for kind in KINDS), ["pool", "mutex", "pool"]], ids="-".join
)
async def test_three_holders_of_ten_days_each(temporal, runner, kinds):
    await fill_pool(temporal.client)
    async with runner.worker(hold_for, activities=[work]):
        handles = [await runner.start(hold_for, kind, 10) for kind in kinds]
        assert in_days(await asyncio.gather(*map(temporal.result, handles))) == ONE_AFTER_ANOTHER
    # An hourly check would take thousands of events.
    assert sum(len(history.events) for history in await temporal.histories()) < 2500


@each_kind
async def test_three_holders_in_temporalios_own_environment(plain_server, kind):
    client = plain_server.client
    async with plain_worker(client):
        await fill_pool(client)
        handles = [await start_plainly(client, str(n), kind, 10) for n in range(3)]
        assert in_days([await handle.result() for handle in handles]) == ONE_AFTER_ANOTHER
    replayer = Replayer(
        workflows=[hold_for.workflow], plugins=[ThreadsPlugin()], workflow_runner=RUNNER
    )
    for handle in handles:
        await replayer.replay_workflow(await handle.fetch_history())


@each_kind
async def test_time_is_skipped_again_after_scripts_have_held_the_lock(plain_server, kind):
    client = plain_server.client
    await fill_pool(client)
    # Each of these starts a host for the lock, and stops it.
    for _ in range(2):
        async with take(kind, 60, client) as lease:
            assert lease.held
    async with plain_worker(client):
        handle = await start_plainly(client, "holder", kind, 10)
        assert in_days([await handle.result()]) == [[0, 10]]


@thread
async def overstay(kind: str) -> list:
    began = workflow.now()
    try:
        async with take(kind, 3 * DAY):
            await note("held")
            await forever()
    except LockError as error:
        return [type(error).__name__, round((workflow.now() - began) / DAY, 2)]


@skipping
@each_kind
async def test_a_lease_ends_at_its_deadline(temporal, runner, kind):
    await fill_pool(temporal.client)
    async with runner.worker(overstay):
        first = await runner.start(overstay, kind)
        await runner.seen("held")
        second = await runner.start(overstay, kind)
        assert await temporal.result(second) == ["LockLostError", 6]
        assert await temporal.result(first) == ["LockLostError", 3]


@thread
async def extend_daily(kind: str) -> int:
    async with take(kind, 1.5 * DAY) as lease:
        for _ in range(5):
            await note("remote")
            await workflow.execute_local_activity(work, start_to_close_timeout=MINUTE)
            await lease.extend(DAY)
            await workflow.sleep(DAY)
        return lease.held


@skipping
@each_kind
async def test_work_goes_on_under_a_lease_that_is_extended(temporal, runner, kind):
    await fill_pool(temporal.client)
    assert await runner.run(extend_daily, kind, activities=[work])
    assert runner.trace == ["remote"] * 5


@thread
async def wait_a_week() -> list:
    began = workflow.now()
    try:
        async with take("mutex", 60, wait_timeout=7 * DAY):
            outcome = "granted"
    except LockError as error:
        outcome = type(error).__name__
    return [outcome, round((workflow.now() - began) / DAY)]


@skipping
async def test_time_is_skipped_while_the_test_holds_a_lock(temporal, runner):
    async with runner.worker(wait_a_week):
        async with temporal.hold("lab", "bench") as held:
            assert await temporal.run(wait_a_week.workflow.run) == ["LockTimeoutError", 7]
            handle = await runner.start(wait_a_week)
            await temporal.skip(2 * DAY)
            assert await held.waiters(1) == [handle.id]
            assert held.lease.held
        assert await temporal.result(handle) == ["granted", 2]
        began = await temporal.now()
        await temporal.skip(DAY)
        assert round((await temporal.now() - began) / DAY, 2) == 1


@skipping
async def test_a_terminated_holder_is_noticed(temporal, runner):
    async with runner.worker(overstay, wait_a_week):
        holder = await runner.start(overstay, "mutex")
        await runner.seen("held")
        waiter = await runner.start(wait_a_week)
        await temporal.skip(MINUTE)
        await holder.terminate()
        assert await temporal.result(waiter) == ["granted", 0]


@skipping
@pytest.mark.parametrize("temporal_options", [{"limits": Limits(history_events=400)}])
async def test_work_is_guarded_after_the_lock_has_continued_as_new(temporal, runner):
    async with runner.worker(hold_for, activities=[work]):
        handles = [await runner.start(hold_for, "mutex", 10) for _ in range(3)]
        assert in_days(await asyncio.gather(*map(temporal.result, handles))) == ONE_AFTER_ANOTHER
    assert any(events.start_of(h).continued_execution_run_id for h in await temporal.histories())


@skipping
@each_kind
async def test_a_lock_is_used_again_after_a_month_of_idleness(temporal, runner, kind):
    await fill_pool(temporal.client)
    async with runner.worker(hold_for, activities=[work]):
        first = await temporal.run(hold_for.workflow.run, kind, 1)
        await temporal.skip(30 * DAY)
        second = await temporal.run(hold_for.workflow.run, kind, 1)
    assert in_days([first, second]) == [[0, 1], [31, 32]]

"""What the harness finds by itself, and what it leaves behind."""

import asyncio
import logging
from unittest.mock import AsyncMock

import pytest
from temporalio import workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import (
    Interceptor,
    Worker,
    WorkflowInboundInterceptor,
)

from temporal_threads import ChildWorkflow, Mutex, ResourcePool, ThreadsPlugin, spawn, thread
from temporal_threads.client import events
from temporal_threads.testing import Harness, ReplayFailed, WorkflowTaskFailed
from temporal_threads.testing.run_registry import RunRegistry
from tests.support import LIGHT_RUNNER, ProgramRunner, forever, mutex, note, until


@pytest.fixture
def unlisted(monkeypatch):
    """Make it seem that the server's list of workflows lags for ever."""

    async def nothing(*args):
        pass

    monkeypatch.setattr(RunRegistry, "add_listed", nothing)


@thread
async def fickle() -> None:
    await note("same")
    if workflow.unsafe.is_replaying():
        await workflow.sleep(1)
    await note("differs")
    await note("never checked")


@thread
async def locks() -> int:
    async with mutex().lock("r", 60) as lease:
        return lease.token


@thread
async def family(first: bool) -> None:
    if first:
        await spawn(locks, placement=ChildWorkflow())
        workflow.continue_as_new(False)


@thread
async def buggy() -> None:
    await note("before the bug")
    raise KeyError("bug")


async def test_a_nondeterministic_workflow_fails_the_block_at_its_event(temporal_server, unlisted):
    with pytest.raises(ReplayFailed, match=r"\(fickle\) does not replay at event 11, Act") as error:
        async with Harness.connect(temporal_server.address) as temporal:
            runner = ProgramRunner(temporal)
            await runner.run(fickle)
    assert runner.trace == ["same", "differs", "never checked"]
    assert [each.event.event_id for each in error.value.divergences] == [11]


async def test_nondeterminism_on_the_worker_is_raised_where_it_would_hang(temporal):
    temporal.replay_at_exit = False
    runner = ProgramRunner(temporal, cache=False)
    with pytest.raises(WorkflowTaskFailed, match="Nondeterminism"):
        await runner.run(fickle)


async def test_every_run_is_found_without_the_servers_list(runner, unlisted):
    async with runner.worker(family):
        options = {"id": runner.temporal.task_queue, "task_queue": runner.temporal.task_queue}
        await runner.client.execute_workflow(family.workflow.run, True, **options)
    async with runner.temporal.hold(runner.temporal.task_queue, "other"):
        pass
    assert [events.workflow_type(history) for history in await runner.temporal.histories()] == [
        *("family", "locks", "MutexWorkflow", "family"),
        *("temporal-threads.proxy", "MutexWorkflow"),
    ]


async def test_a_locks_own_history_is_replayed(runner, unlisted, monkeypatch):
    real_handle = workflow.get_external_workflow_handle

    def silent_in_locks(*args, **options):
        in_lock = workflow.info().workflow_type == "MutexWorkflow"
        return AsyncMock() if in_lock else real_handle(*args, **options)

    await runner.run(locks)
    with monkeypatch.context() as patch:
        patch.setattr(workflow, "get_external_workflow_handle", silent_in_locks)
        with pytest.raises(ReplayFailed, match=r"\(MutexWorkflow\) .* \(acquire-lock-event\)"):
            await runner.temporal.replay()


async def test_a_lock_that_no_host_has_run_is_ended_too(temporal_server, temporal_client, unlisted):
    async with Harness.connect(temporal_server.address) as temporal:
        temporal.plugin.host_locks = False

        async def both():
            return len(await temporal.histories()) == 2

        async with ProgramRunner(temporal).running(locks):
            await until(both)
    lock = temporal_client.get_workflow_handle(f"mutex:{temporal.task_queue}:r")
    assert (await lock.describe()).status == WorkflowExecutionStatus.TERMINATED


async def test_the_runs_of_another_process_are_found_through_their_links(runner, unlisted):
    temporal = runner.temporal
    plugin = ThreadsPlugin(lock_task_queue=temporal.plugin.lock_task_queue)
    other = await Client.connect(runner.client.service_client.config.target_host, plugins=[plugin])
    workflows = [family.workflow, locks.workflow]
    options = {"task_queue": temporal.task_queue, "workflow_runner": LIGHT_RUNNER}
    async with Worker(other, workflows=workflows, **options):
        await temporal.run(family.workflow.run, True)
    assert len(await temporal.histories()) == 4
    with pytest.raises(ReplayFailed, match="family is not registered"):
        await temporal.replay()
    temporal.know(*workflows)


class SleepsFirst(Interceptor):
    def workflow_interceptor_class(self, input):
        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input):
                await workflow.sleep(0.001)
                return await super().execute_workflow(input)

        return Inbound


async def test_each_run_replays_as_its_own_worker_ran_it(runner):
    await runner.run(locks, interceptors=[SleepsFirst()])
    await runner.run(locks)
    callers = [h for h in await runner.temporal.histories() if events.workflow_type(h) == "locks"]
    assert [
        h.events[4].timer_started_event_attributes.start_to_fire_timeout.nanos for h in callers
    ] == [10**6, 0]
    await runner.temporal.replay()


@pytest.mark.parametrize("level", [logging.WARNING, logging.CRITICAL])
async def test_a_bug_is_raised_whether_or_not_it_is_logged(runner, caplog, level):
    caplog.set_level(level, "temporalio")
    with pytest.raises(WorkflowTaskFailed, match="bug") as error:
        await runner.run(buggy)
    assert "KeyError" in repr(error.value.__cause__) + str(error.value.__cause__)


async def test_a_workflow_that_the_worker_lacks_is_raised(temporal, temporal_worker):
    await temporal_worker([locks.workflow], workflow_runner=LIGHT_RUNNER)
    with pytest.raises(WorkflowTaskFailed, match="buggy is not registered"):
        await temporal.run(buggy.workflow.run)


async def test_workflows_queue_behind_a_lock_that_the_test_holds(runner):
    async with runner.worker(locks):
        async with runner.temporal.hold(runner.temporal.task_queue, "r") as held:
            assert await held.waiters() == []
            first = await runner.start(locks)
            await held.waiters(1)
            second = await runner.start(locks)
            assert await held.waiters(2) == [first.id, second.id]
        assert held.lease.token < await runner.result(first) < await runner.result(second)


@thread
async def never_releases() -> None:
    await ResourcePool("shared", "pool").add("member")
    await Mutex("shared").lock("r", None)
    await note("holds")
    await forever()


async def test_a_lock_keeps_nothing_from_an_earlier_test(temporal_server):
    async with Harness.connect(temporal_server.address) as temporal:
        runner = ProgramRunner(temporal)
        async with runner.running(never_releases):
            await runner.seen("holds")
    async with (
        Harness.connect(temporal_server.address) as temporal,
        temporal.plugin.serve_locks(temporal.client),
    ):
        pool = ResourcePool("shared", "pool", client=temporal.client)
        assert await pool.try_acquire(60) is None
        lease = await Mutex("shared", client=temporal.client).try_lock("r", 60)
        assert lease is not None
        await lease.unlock()


async def test_a_second_threads_plugin_is_refused(temporal_server):
    with pytest.raises(ValueError, match="adds its own"):
        async with Harness.connect(temporal_server.address, plugins=[ThreadsPlugin()]):
            await asyncio.Future()

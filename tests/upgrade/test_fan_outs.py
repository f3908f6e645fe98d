"""A fan-out that today's code has started, with a worker of the release in the fleet."""

import operator
from datetime import timedelta

import pytest
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

from temporal_threads import (
    FanOutControl,
    FanOutError,
    ThreadsPlugin,
    for_each,
    map_reduce,
    parallel_stream,
    per_batch,
    per_item,
    thread,
)
from temporal_threads.fanout.names import ACKNOWLEDGEMENT_SIGNAL
from tests.fanout.support import fan_out_runs
from tests.support import LIGHT_RUNNER, events, own_name
from tests.upgrade import fan_outs
from tests.upgrade.contest import until
from tests.upgrade.fan_outs import BAD, HELD, Echoes, fussy
from tests.upgrade.programs import RELEASE, TODAY, VERSION_VARIABLE, Counting


@pytest.fixture(autouse=True)
def this_process_is_today(monkeypatch):
    monkeypatch.setenv(VERSION_VARIABLE, TODAY)


@pytest.fixture
def old_worker(release, temporal_server):
    def worker(task_queue):
        address = f"--address={temporal_server.address}"
        return release.worker(address, f"--task-queue={task_queue}", "--fan-outs")

    return worker


async def until_held(folder, *numbers):
    async def held():
        return all((folder / str(number)).exists() for number in numbers)

    await until(f"the items {numbers} are running", held)


def options():
    return {
        "task_queue": f"{own_name()}-items",
        "start_to_close_timeout": 60,
        "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
        "batch_size": 6,
        "tolerated_failures": None,
    }


@thread
async def with_retries(folder: str) -> list[str]:
    async with parallel_stream(fussy, range(6), folder, **options()) as results:
        found = {result.index: result.value async for result in results}
    found |= {each.index: each.error.message for each in results.report.failures}
    return [text for _, text in sorted(found.items())]


async def test_the_release_serves_a_plain_job_and_its_retries(runner, old_worker, tmp_path):
    def expected(first):
        second = f"{RELEASE} 2"
        return [f"{first} 1", second, second, "attempt 3", second, f"{first} 1"]

    queue = f"{runner.temporal.task_queue}-items"
    async with runner.running(with_retries, str(tmp_path)) as handle:
        control = FanOutControl(runner.client, handle.id)
        # Today's worker asks for the failed items of its batch to be retried together.
        async with runner.temporal.worker(activities=[fussy.activity], task_queue=queue):
            await until_held(tmp_path, 5)
            await control.pause()
            (tmp_path / "go").touch()
            await until("the batch has ended", lambda: retrying(control))
        async with old_worker(queue):
            await control.resume()
            assert await runner.result(handle) == expected(TODAY)
            for calls in tmp_path.glob("calls of *"):
                calls.unlink()
            alone = await runner.start(with_retries, str(tmp_path))
            assert await runner.result(alone) == expected(RELEASE)


async def retrying(control):
    return any(each.retrying for each in await control.status())


@per_item(name="fussy", combine=operator.add)
async def fussy_with_combine(number: int, folder: str) -> str:
    raise AssertionError("only the release's function of this name is registered")


@per_batch(name="fussy")
async def fussy_per_batch(numbers: list[int], folder: str) -> None:
    raise AssertionError("only the release's function of this name is registered")


@thread
async def new_features(folder: str) -> list[str]:
    messages = []
    for call in (
        lambda: map_reduce(fussy_with_combine, [5, 6], folder, **options()),
        lambda: for_each(fussy_per_batch, [5, 6], folder, **options()),
    ):
        with pytest.raises(FanOutError) as caught:
            await call()
        messages.append(caught.value.message)
    return messages


async def test_the_release_is_not_trusted_with_what_it_does_not_know(runner, old_worker, tmp_path):
    async with old_worker(f"{runner.temporal.task_queue}-items"):
        messages = await runner.run(new_features, str(tmp_path))
    assert [each for each in messages if "upgrade every worker" not in each] == []
    assert [*tmp_path.iterdir()] == []


@thread
async def with_dead_letters(folder: str) -> int:
    return (await for_each(fussy, [BAD], folder, on_failed=fan_outs.store, **options())).failed


async def test_the_release_leaves_on_failed_to_a_newer_worker(runner, old_worker, tmp_path):
    async def release_has_refused():
        for run in await fan_out_runs(runner):
            described = await runner.client.get_workflow_handle(run.workflow_id).describe()
            for pending in described.raw_description.pending_activities:
                return pending.activity_type.name == "store" and pending.HasField("last_failure")
        return False

    queue = f"{runner.temporal.task_queue}-items"
    async with runner.running(with_dead_letters, str(tmp_path)) as handle:
        async with old_worker(queue):
            await until("the release has failed on_failed", release_has_refused)
        assert not (tmp_path / "stored").exists()
        async with runner.temporal.worker(activities=[fan_outs.store], task_queue=queue):
            assert await runner.result(handle) == 1
    assert (tmp_path / "stored").read_text() == f"{TODAY} 1"


async def test_the_release_leaves_a_new_fan_out_alone_and_can_run_its_caller(
    temporal, temporal_server, old_worker, tmp_path
):
    plugin = ThreadsPlugin(host_locks=False, limits=fan_outs.LIMITS)
    client = await Client.connect(temporal_server.address, plugins=[plugin], identity=TODAY)
    queue = f"fleet-{temporal.task_queue}"
    control = FanOutControl(client, queue)

    def worker(**served):
        sticky = {"sticky_queue_schedule_to_start_timeout": timedelta(seconds=1)}
        return Worker(client, task_queue=queue, workflow_runner=LIGHT_RUNNER, **sticky, **served)

    async def identities(handle, kind):
        return {each.identity for each in await events(handle, f"workflow_task_{kind}")}

    async def release_has_refused():
        return RELEASE in await identities(first, "failed")

    async with worker(activities=[fan_outs.echo.activity]):
        async with worker(workflows=[Echoes]):
            caller = await client.start_workflow(
                Echoes.run, str(tmp_path), id=queue, task_queue=queue
            )
            await until_held(tmp_path, *HELD)
            (progress,) = await control.status()
        first = client.get_workflow_handle(progress.workflow_id)
        assert await events(first, "child_workflow_execution_started"), "it has not handed over"
        async with old_worker(queue):
            (tmp_path / "go").touch()
            await until("the release has failed a task of the fan-out", release_has_refused)
            # This worker lacks the caller's workflow. So the release answers every delivery, and
            # sends its answers to the fan-out's first workflow instead of to its leader.
            async with worker(workflows=[Counting]):
                assert await caller.result()
    assert await identities(first, "completed") == {TODAY}
    assert await identities(caller, "completed") == {TODAY, RELEASE}
    passed_on = await events(first, "signal_external_workflow_execution_initiated")
    assert ACKNOWLEDGEMENT_SIGNAL.name in {each.signal_name for each in passed_on}

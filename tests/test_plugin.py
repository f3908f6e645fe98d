"""Adopting the plugin is safe, and it fits the fleets that people have."""

import asyncio
import base64
import multiprocessing
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import date

import pytest
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.client import Client
from temporalio.common import RawValue, VersioningBehavior, WorkerDeploymentVersion
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
    WithSerializationContext,
    WorkflowSerializationContext,
)
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.service import RPCError
from temporalio.worker import Replayer, SharedStateManager, Worker, WorkerDeploymentConfig

import temporal_threads
from temporal_threads import (
    ChildWorkflow,
    ThreadsPlugin,
    Variable,
    current_thread,
    go,
    spawn,
    thread,
    wait_all,
)
from temporal_threads.testing import Harness
from tests.locks.support import Lock, Terms, holder
from tests.support import MINUTE, RUNNER, ProgramRunner, gate, mutex, note, until

with workflow.unsafe.imports_passed_through():
    from pydantic import BaseModel


@workflow.defn
class Plain:
    """Uses nothing of the library, and depends on how temporalio orders and cancels things."""

    @workflow.run
    async def run(self, depth: int) -> None:
        if not depth:
            return
        child = workflow.execute_child_workflow(Plain.run, 0)
        await asyncio.gather(child, note("a"), workflow.sleep(0.01), note("b"))
        asyncio.create_task(workflow.sleep(600))  # noqa: RUF006
        try:
            await gate("waits")
        except ActivityError:
            await note("temporalio's own error")
        raise ApplicationError("its own failure")

    @workflow.signal(name="acquire-lock-event")
    async def its_own_lock(self, release_name: str) -> None:
        await note(release_name)


async def test_a_workflow_that_never_calls_the_library_is_as_without_the_plugin(runner):
    async with runner.running(Plain, 1) as handle:
        await runner.seen("waits")
        await handle.signal("acquire-lock-event", "its own signal")
        await runner.seen("its own signal")
        await handle.cancel()
        assert (await runner.error(handle)).message == "its own failure"
    assert runner.trace[-1] == "temporalio's own error"
    history = await handle.fetch_history()
    assert "temporal-threads" not in history.to_json()
    await Replayer(workflows=[Plain], workflow_runner=RUNNER).replay_workflow(history)


@workflow.defn
class NeedsThePlugin:
    @workflow.run
    async def run(self) -> str:
        with pytest.raises(RuntimeError) as error:
            spawn(note, "never")
        return str(error.value)


async def test_a_missing_plugin_is_named(temporal_server):
    client = await Client.connect(temporal_server.address)
    async with Worker(
        client, task_queue="bare", workflows=[NeedsThePlugin], workflow_runner=RUNNER
    ):
        error = await client.execute_workflow(NeedsThePlugin.run, id="bare", task_queue="bare")
    assert "plugins=[ThreadsPlugin()]" in error


class Cipher(PayloadCodec, WithSerializationContext):
    """Keyed by workflow ID, so a payload that is decoded in the wrong context is garbage."""

    def __init__(self, salt=1, key=0):
        self.salt, self.key = salt, key

    def with_context(self, context):
        keyed = isinstance(context, WorkflowSerializationContext)
        return Cipher(self.salt, sum(context.workflow_id.encode()) if keyed else 0)

    def flip(self, data):
        return bytes(byte ^ (128 + (self.salt + self.key) % 127) for byte in data)

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/encrypted"}
        return [Payload(metadata=metadata, data=self.flip(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(self.flip(payload.data)) for payload in payloads]


ENCRYPTING = replace(
    pydantic_data_converter,
    payload_codec=Cipher(),
    failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
)


class Patient(BaseModel):
    name: str
    born: date


PATIENTS = Variable("patients", list[Patient])


@activity.defn
async def look_up(patient: Patient) -> str:
    return f"{patient.name} by {current_thread().path}"


@thread
async def admits(patient: Patient, depth: int) -> str:
    if depth:
        return await spawn(admits, patient, depth - 1, placement=ChildWorkflow())
    await PATIENTS.add([patient])
    assert (await PATIENTS.update(lambda all: all * 2))[0].born == patient.born
    async with mutex().lock("ward", 60):
        return await workflow.execute_activity(look_up, patient, start_to_close_timeout=MINUTE)


@thread
async def refuses(name: str) -> None:
    raise ApplicationError(f"{name} is refused")


@workflow.defn
class Clinic:
    def __init__(self):
        self.signals = []

    @workflow.run
    async def run(self, patient: Patient) -> list[str]:
        PATIENTS.declare([])
        async with mutex().lock("desk", 60):
            seen = await spawn(admits, patient, 1, placement=ChildWorkflow())
        with suppress(ApplicationError):
            await wait_all(*(spawn(refuses, patient.name) for _ in range(2)))
        with suppress(ApplicationError):
            await spawn(refuses, patient.name, placement=ChildWorkflow())
        return [seen, *(p.name for p in PATIENTS.peek()), *self.signals]

    @workflow.signal(dynamic=True)
    def any_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self.signals.append(name)


@pytest.mark.slow
@pytest.mark.parametrize("temporal_options", [{"data_converter": ENCRYPTING}], ids=[""])
async def test_split_fleets_a_dynamic_handler_pydantic_and_a_codec(replaying_runner):
    secret = "Wrennik Oddfellow"
    workflows_only = replaying_runner.worker(Clinic, activities=None)
    async with workflows_only, replaying_runner.worker(activities=[look_up]):
        patient = Patient(name=secret, born=date(2001, 2, 3))
        handle = await replaying_runner.start(Clinic, patient, start_signal="the user's own")
        assert await replaying_runner.result(handle) == [
            f"{secret} by 0.1.1",
            secret,
            secret,
            "the user's own",
        ]
    histories = await replaying_runner.temporal.histories()
    assert len(histories) == 6
    stored = b"".join(e.SerializeToString() for history in histories for e in history.events)
    assert b"request-lock-event" in stored
    for shift in range(3):
        assert base64.b64encode(secret.encode()[shift:])[:12] not in stored
    assert secret.encode() not in stored


async def test_fleets_with_different_codecs_share_a_lock_and_outlive_its_host(
    temporal_server, runner
):
    converter = DataConverter(payload_codec=Cipher(salt=9))
    async with Harness.connect(temporal_server.address, data_converter=converter) as temporal:
        other = ProgramRunner(temporal)
        temporal.plugin.lock_task_queue = runner.temporal.plugin.lock_task_queue
        async with other.worker(holder):
            async with runner.worker(holder):
                lock = Lock(runner)
                await lock.held_by(holder, "plain")
                id = f"{runner.temporal.task_queue}-encrypted"
                second = await other.start(holder, "encrypted", Terms(), id=id)
                state = await lock.until(holders=1, waiters=1)
                assert ([t.workflow_id for t in state.waiters], other.trace) == ([id], [])
                runner.open("plain")
                await other.seen("encrypted")
                assert runner.trace == ["plain", "plain leaves"]
            # The first fleet has gone, so only the encrypting one can serve this release.
            other.open("encrypted")
            assert await other.result(second) > state.holders[0].token
            await lock.until(holders=0, waiters=0)


async def test_two_workers_share_a_client_and_one_lock_host(runner):
    queue = f"{runner.temporal.task_queue}-second"
    runner.open("a")
    async with runner.worker(holder, task_queue=queue):
        async with runner.worker(holder):
            first = await runner.result(await runner.start(holder, "a", Terms()))
        assert (
            await runner.result(await runner.start(holder, "a", Terms(), task_queue=queue)) > first
        )


async def test_the_plugin_may_be_on_the_worker_alone_or_on_both(temporal_server, runner):
    plain = await Client.connect(temporal_server.address)
    runner.open("a")
    runner.temporal.know(holder.workflow)
    options = {"workflows": [holder.workflow], "activities": runner.activities}
    options |= {"task_queue": runner.temporal.task_queue, "workflow_runner": RUNNER}
    async with Worker(plain, plugins=[runner.temporal.plugin], **options):
        first = await runner.result(await runner.start(holder, "a", Terms()))
    with pytest.warns(UserWarning, match="same plugin type"):
        twice = Worker(runner.client, plugins=[runner.temporal.plugin], **options)
    async with twice:
        assert await runner.result(await runner.start(holder, "a", Terms())) > first


async def test_a_set_up_that_could_not_work_is_refused(temporal_server, runner):
    encrypting = await Client.connect(temporal_server.address, data_converter=ENCRYPTING)
    with pytest.raises(ValueError, match="has to be on the client"):
        Worker(encrypting, task_queue="q", workflows=[Plain], plugins=[ThreadsPlugin()])
    with pytest.raises(ValueError, match="is for locks"):
        runner.worker(Plain, task_queue=runner.temporal.plugin.lock_task_queue)


@thread(versioning_behavior=VersioningBehavior.PINNED)
async def pinned() -> None:
    async with mutex().lock("r", 60):
        await note("locked on a versioned worker")


async def test_a_versioned_worker_can_lock(runner):
    version = WorkerDeploymentVersion(runner.temporal.task_queue, "1")
    config = WorkerDeploymentConfig(version=version, use_worker_versioning=True)

    async def made_current():
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace=runner.client.namespace,
            deployment_name=version.deployment_name,
            build_id=version.build_id,
        )
        with suppress(RPCError):
            await runner.client.workflow_service.set_worker_deployment_current_version(request)
            return True

    async with runner.worker(pinned, deployment_config=config):
        await until(made_current)
        await runner.result(await runner.start(pinned))
    assert runner.trace == ["locked on a versioned worker"]


@activity.defn
def in_another_process() -> str:
    return current_thread().path


@thread
async def calls_a_process() -> str:
    return await go(
        lambda: workflow.execute_activity(in_another_process, start_to_close_timeout=MINUTE)
    )


async def test_current_thread_reaches_an_activity_in_a_process_pool(runner):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as executor, context.Manager() as manager:
        path = await runner.run(
            calls_a_process,
            activities=[in_another_process],
            activity_executor=executor,
            max_concurrent_activities=1,
            shared_state_manager=SharedStateManager.create_from_multiprocessing(manager),
        )
    assert path == "0.1"


def test_the_export_list_is_what_the_package_has():
    public = {n for n in vars(temporal_threads) if n[0].isalpha()}
    modules = {n for n in public if f"temporal_threads.{n}" in sys.modules}
    assert sorted(temporal_threads.__all__) == sorted(public - modules)


def test_importing_starts_nothing_and_loads_no_command_line_library():
    code = (
        "import sys, threading, temporal_threads;"
        "print(threading.active_count(), [m for m in ('typer', 'rich') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 []\n"

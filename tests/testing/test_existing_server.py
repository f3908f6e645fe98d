"""The fixtures on a server that is running already, and has other users."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import Worker

from temporal_threads import ChildWorkflow, Mutex, ThreadsPlugin, spawn, thread
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.query import query_state
from temporal_threads.testing import Harness
from temporal_threads.testing.server import ExistingServer
from temporal_threads_dev_server import DevServer
from tests.support import RUNNER, events, forever, until
from tests.testing.project import outcomes, run_pytest

pytestmark = pytest.mark.slow

TESTS = """
from temporalio import workflow

@workflow.defn(sandboxed=False)
class Idle:
    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

async def test_it(temporal, temporal_worker, temporal_server):
    assert temporal_server.address == temporal.client.service_client.config.target_host
    await temporal_worker([Idle])
    await temporal.start(Idle.run, id="left-running")
"""
ASYNC = "-p", "asyncio", "--asyncio-mode=auto"
RUNNING, TERMINATED = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.TERMINATED


@pytest.fixture(autouse=True)
def no_settings_of_the_users(tmp_path, monkeypatch):
    for name in ("ADDRESS", "NAMESPACE", "PROFILE", "API_KEY", "TLS"):
        monkeypatch.delenv(f"TEMPORAL_{name}", raising=False)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture(scope="module")
async def staging_server():
    async with DevServer(namespaces=["options", "ini", "profile"]) as server:
        yield server


async def status(client, workflow_id):
    return (await client.get_workflow_handle(workflow_id).describe()).status


@pytest.mark.parametrize("way", ["options", "ini", "profile"])
async def test_a_project_names_its_server(staging_server, tmp_path, way):
    address, files, words = staging_server.address, {"test_it.py": TESTS}, []
    if way == "options":
        words = [f"--temporal-threads-address={address}", "--temporal-threads-namespace=options"]
    elif way == "ini":
        files["pytest.ini"] = (
            f"[pytest]\ntemporal_threads_address = {address}\ntemporal_threads_namespace = ini\n"
        )
    else:
        files["temporal.toml"] = f'[profile.ci]\naddress = "{address}"\nnamespace = "profile"\n'
        words = ["--temporal-threads-profile=ci"]
    client = await Client.connect(address, namespace=way)
    await client.start_workflow("Idle", id="bystander", task_queue="theirs")
    report = await asyncio.to_thread(run_pytest, tmp_path, files, *ASYNC, *words)
    assert outcomes(report) == [("PASSED", "test_it")], report
    assert await status(client, "left-running") == TERMINATED
    assert await status(client, "bystander") == RUNNING


async def test_temporal_address_alone_is_not_used(staging_server, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", staging_server.address)
    test = f"def test_it(temporal_server): assert temporal_server.port != {staging_server.port}"
    report = await asyncio.to_thread(run_pytest, tmp_path, {"test_it.py": test})
    assert outcomes(report) == [("PASSED", "test_it")], report


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("address=", "--temporal-threads-address is empty"),
        ("namespace=tests", "a namespace needs --temporal-threads-address"),
        ("profile=missing", "cannot load Temporal's client configuration"),
    ],
)
def test_a_wrong_setting_starts_no_server_instead(tmp_path, option, message):
    report = run_pytest(tmp_path, {"test_it.py": TESTS}, *ASYNC, f"--temporal-threads-{option}")
    assert outcomes(report) == [("ERROR", "test_it")], report
    assert message in report


def test_credentials_come_from_the_environment_and_are_not_shown(monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "sesame")
    monkeypatch.setenv("TEMPORAL_TLS", "true")
    server = ExistingServer.configured("127.0.0.1:1", None, None)
    assert server.options["api_key"] == "sesame"
    assert server.options["tls"]
    assert "sesame" not in repr(server)


@thread
async def idle() -> None:
    await forever()


@thread
async def parent() -> None:
    await spawn(idle, placement=ChildWorkflow(id=f"{workflow.info().workflow_id}-child"))


async def test_others_runs_on_a_shared_task_queue_are_left_alone(staging_server):
    other = await Client.connect(staging_server.address, identity="somebody else")
    theirs = await other.start_workflow(parent.workflow.run, id="theirs", task_queue="orders")
    async with Harness.connect(staging_server.address) as temporal:
        ours = await temporal.start(parent.workflow.run, id="ours", task_queue="orders")
        workflows = [parent.workflow, idle.workflow]
        async with temporal.worker(workflows, task_queue="orders", workflow_runner=RUNNER):
            for handle in (ours, theirs):
                await until(lambda h=handle: events(h, "child_workflow_execution_started"))
    ids = "ours", "ours-child", "theirs", "theirs-child"
    assert [await status(other, id) for id in ids] == [TERMINATED, TERMINATED, RUNNING, RUNNING]


@thread
async def keeps_the_lock() -> None:
    async with Mutex("shared").lock("r", None):
        await forever()


async def test_a_lock_keeps_a_holder_that_is_not_the_tests(staging_server):
    lock_id = Address("mutex", "shared", "r").lock_id
    other = await Client.connect(staging_server.address, plugins=[ThreadsPlugin()])

    async def they_hold_it():
        state = await query_state(other, lock_id)
        return state and [ticket.workflow_id for ticket in state.holders] == ["keeper"]

    workflows = [keeps_the_lock.workflow]
    async with Worker(other, task_queue="theirs", workflows=workflows, workflow_runner=RUNNER):
        async with (
            Harness.connect(staging_server.address) as temporal,
            temporal.plugin.serve_locks(temporal.client),
        ):
            async with temporal.hold("shared", "r") as held:
                await other.start_workflow(workflows[0].run, id="keeper", task_queue="theirs")
                await held.waiters(1)
            await until(they_hold_it)
        assert await Mutex("shared", client=other).try_lock("r", 60) is None

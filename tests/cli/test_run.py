import asyncio
import contextlib
import json
import signal

import pytest
from temporalio.client import WorkflowExecutionStatus as Status

from tests.dev_server.processes import children, is_running, wait_until_gone


async def status_of(client, command):
    handle = client.get_workflow_handle(json.loads(command.out)["workflow_id"])
    return (await handle.describe()).status


@pytest.mark.starts_server
async def test_with_no_server_it_uses_a_throwaway_one_and_leaves_no_process(cli):
    command = await cli("run", "greeting-flow.py", json.dumps({"name": "[red]\x1b[2JAda"}), "-5")
    await command.wait_for("Using a throwaway server at 127.0.0.1:")
    started = children(command.process.pid)
    assert await command.finish() == 0, command.err
    name = r"[red]\u001b[2JAda"
    assert command.out == f"printed by the activity\nHello, {name} -5\n"
    assert command.err.splitlines()[2:] == [f"greeting {name}", f"composing for {name}"]
    assert started
    assert not any(map(is_running, started))


async def test_json_report_through_a_codec_with_options_on_both_sides(cli, cli_server):
    command = await cli(
        *("--address", cli_server.address, "--namespace", "overridden"),
        *("run", "greeting-flow.py", '{"name": "Ada"}', "--json", "--id", "coded"),
        *("--namespace", "other", "--client", "factories:with_codec"),
    )
    assert await command.finish() == 0, command.err
    assert f"the configured server at {cli_server.address}, namespace other" in command.err
    report = json.loads(command.out)
    assert report.pop("run_id")
    assert report == {"workflow_id": "coded", "status": "completed", "result": "Hello, Ada 1"}


async def test_a_failed_workflow_ends_with_its_traceback_and_one_line(cli, local_server):
    command = await cli("run", "troubles:Parent", '"Refusal"')
    assert await command.finish() == 1
    assert f"Using the local server at {local_server.address}" in command.err
    assert "raise ApplicationError(" in command.err
    assert command.err.endswith("\nerror: Parent failed: Stock: out of stock\n")


async def test_a_bug_in_a_child_workflow_ends_the_run(cli, local_server, cli_client):
    command = await cli("run", "troubles.py:Parent", '"Bug"', "--json")
    assert await command.finish() == 1
    assert command.err.count('raise KeyError("[bold]missing")') == 1
    last = command.err.splitlines()[-1]
    assert last.startswith("error: a task of Bug (")
    assert last.endswith("keeps failing: KeyError: '[bold]missing'")
    assert json.loads(command.out)["status"] == "stuck"
    assert await status_of(cli_client, command) == Status.TERMINATED


async def test_a_stuck_workflow_on_a_named_queue_is_left_for_a_fixed_worker(
    cli, local_server, cli_client
):
    command = await cli("run", "troubles.py:Parent", '"Absent"', "--json", "--task-queue", "named")
    assert await command.finish() == 1
    assert "Workflow class Absent is not registered" in command.err.splitlines()[-1]
    assert await status_of(cli_client, command) == Status.RUNNING


async def test_a_missing_activity_ends_the_run(cli, local_server):
    command = await cli("run", "troubles.py:MissingActivity")
    assert await command.finish() == 1
    assert "calls the activity absent, which is not registered" in command.err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("presses", "status"), [(1, Status.CANCELED), (2, Status.TERMINATED)])
async def test_ctrl_c_cancels_then_terminates(cli, local_server, cli_client, presses, status):
    clean_up_seconds = "0.01" if presses == 1 else "3600"
    command = await cli("run", "troubles.py:Endless", clean_up_seconds, "--json")
    await command.wait_for("Running Endless")
    for state in ["waiting", "cleaning up"][:presses]:
        await command.wait_for(state)
        command.process.send_signal(signal.SIGINT)
    assert await command.finish() == 130
    assert "cleaning up" in command.err
    assert "Traceback" not in command.err
    assert await status_of(cli_client, command) == status


@pytest.mark.starts_server
async def test_repeated_ctrl_c_gets_past_a_blocked_activity(cli):
    command = await cli("run", "blocking.py")
    await command.wait_for("blocking")
    started = children(command.process.pid)
    while command.process.returncode is None:
        command.process.send_signal(signal.SIGINT)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(command.process.wait(), 0.3)
    assert await command.finish() == 130
    await wait_until_gone(*started)

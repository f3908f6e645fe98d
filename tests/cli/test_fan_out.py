"""The ``fan-out`` commands, and what ``tree`` shows of them."""

import json
import re
import uuid

import pytest

from temporal_threads import fan_out_progress
from tests.cli.programs.factories import with_codec
from tests.cli.test_thread import finished
from tests.support import until

HOSTILE = "[bold]x\\u001b[2J\\u000aerror: forged"


@pytest.mark.slow
async def test_an_operator_steers_fan_outs_through_a_codec(cli, local_server):
    name = f"importing-{uuid.uuid4().hex[:8]}"
    connect = ["--address", local_server.address, "--client", "factories.py:with_codec"]
    client = await with_codec(target_host=local_server.address)
    worker = await cli("worker", "importing.py", "--task-queue", name, "--no-host-locks", *connect)
    await worker.wait_for("Serving")
    handle = await client.start_workflow("Importing", id=name, task_queue=name)

    async def fan_out(action, *words):
        status, out, err = await finished(
            cli, "fan-out", action, name, *words, "--timeout", "60", *connect
        )
        return status, re.sub(rf"{name}/.*?-\d[-.\w]*", "ID", err if status else out).strip()

    async def under_way():
        found = await fan_out_progress(client, name)
        return sorted((each.done, each.running) for each in found) == [(0, 1), (1, 2)]

    await until(under_way)
    assert await fan_out("pause", "--name", "load") == (
        0,
        "Paused load in workflow ID: 1/1,200 done, 2 running, concurrency 2. It starts no items "
        "until `fan-out resume`",
    )
    status, out = await fan_out("status")
    assert [re.split(" {2,}", line)[:7] for line in out.splitlines()] == [
        ["NAME", "STATE", "DONE", "FAILED", "RETRYING", "RUNNING", "CONCURRENCY"],
        [HOSTILE, "running", "0/1", "0", "0", "1", "100"],
        ["load", "paused", "1/1,200", "0", "0", "2", "2"],
    ]
    _, out, _ = await finished(cli, "tree", name, "--timeout", "60", *connect)
    assert out.count("waits for an operator: fan-out resume") == 1

    status, out = await fan_out("concurrency", "3")
    assert (status, len(out.splitlines()), "(--name on the command line)" in out) == (1, 1, True)
    assert await fan_out("concurrency", "2001", "--name", "load") == (
        1,
        "error: the fan-out of load in workflow ID can have a concurrency of at most 2,000 within "
        "the server's limits, not 2,001",
    )
    status, out = await fan_out("concurrency", "3", "--name", "load", "--json")
    (load,) = json.loads(out)
    assert load | {"rate": 0} == {
        "workflow_id": "ID",
        "name": "load",
        "succeeded": 1,
        "failed": 0,
        "done": 1,
        "total": 1200,
        "rate": 0,
        "paused": True,
        "paused_by": ["operator"],
        "concurrency": 3,
        "running": 2,
        "retrying": 0,
    }
    assert (await fan_out("resume"))[1].splitlines() == [
        f"Resumed {HOSTILE} in workflow ID: 0/1 done, 1 running, concurrency 100",
        "Resumed load in workflow ID: 1/1,200 done, 3 running, concurrency 3",
    ]
    assert await fan_out("status", "--name", "lode") == (
        0,
        f"Workflow {name} is running no fan-out of lode",
    )
    await handle.terminate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "error"),
    [
        (["status", "nobody"], 1, "namespace default has no workflow nobody"),
        (["concurrency", "nobody", "-1"], 2, "N must be at least 1, not -1: to start no items"),
        (
            ["concurrency", "5", "x\x1b"],
            2,
            "N is a whole number after the workflow ID, not x\\u001b",
        ),
    ],
)
async def test_a_mistake_is_one_line(cli, local_server, words, status, error):
    got, out, err = await finished(cli, "fan-out", *words, "--address", local_server.address)
    assert (got, out, len(err.splitlines())) == (status, "", 1)
    assert err.startswith(f"error: {error}")

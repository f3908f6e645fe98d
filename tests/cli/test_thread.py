"""The ``thread`` commands, and what ``tree`` shows of them."""

import json
import re
import uuid

import pytest

from temporal_threads import ThreadControl
from tests.cli.programs.factories import with_codec
from tests.support import until

HOSTILE = "[bold]x\\u001b[2J\\nerror: forged"


async def finished(cli, *words):
    command = await cli(*words)
    return await command.finish(), command.out, command.err


@pytest.mark.slow
async def test_an_operator_steers_and_rescues_threads_through_a_codec(cli, local_server):
    name = f"billing-{uuid.uuid4().hex[:8]}"
    connect = ["--address", local_server.address, "--client", "factories.py:with_codec"]
    client = await with_codec(target_host=local_server.address)
    worker = await cli("worker", "billing.py", "--task-queue", name, "--no-host-locks", *connect)
    await worker.wait_for("Serving")
    handle = await client.start_workflow("Billing", id=name, task_queue=name)

    async def thread(action, path, *words):
        status, out, err = await finished(
            cli, "thread", action, name, path, *words, "--timeout", "60", *connect
        )
        return status, (err if status else out).strip()

    async def both_await_rescue():
        return len(await ThreadControl(client, name, timeout=60).awaiting_rescue()) == 2

    await until(both_await_rescue)
    assert await thread("pause", "0.3") == (0, f"Paused thread 0.3 ({HOSTILE}). Its status: paused")
    status, out = await thread("retry", "0.1", "--json")
    assert (status, json.loads(out)["name"]) == (0, "charge")
    await until(both_await_rescue)

    _, out, _ = await finished(cli, "tree", name, "--timeout", "60", *connect)
    out = re.sub(r"\d+\.\ds|\d+m\d\ds|(?<=charge-)[-\w]+|(?<=py:)\d+", "#", out.replace(name, "ID"))
    assert out.splitlines() == [
        "ID  Billing  running  4 threads: 2 awaiting rescue, 1 paused, 1 running",
        "0  entrypoint  running  #",
        "│  waits for a future",
        "│  at billing.py:# in run",
        "├─ 0.1  charge  awaiting rescue  #  retry 1  in workflow ID/charge-#",
        "│     waits for an operator: thread retry, thread skip or thread fail",
        "│     ApplicationError: month 2 is \\u001b[2Jdeclined",
        "│     at billing.py:# in charge",
        "├─ 0.2  charge  awaiting rescue  #",
        "│     waits for an operator: thread retry, thread skip or thread fail",
        "│     ApplicationError: month 3 is \\u001b[2Jdeclined",
        "│     at billing.py:# in charge",
        f"└─ 0.3  {HOSTILE}  paused  #",
        "      waits for an operator: thread resume",
        "      waits for a value from channel 'finish'",
        "      at billing.py:# in report",
    ]

    assert await thread("skip", "0.1", "--result", '{"cents": "5"}') == (
        1,
        "error: thread 0.1 (charge) returns Receipt, and the result is not of that type (the "
        "converter raised TypeError)",
    )
    assert await thread("skip", "0.1", "--result", '{"cents": 5}') == (
        0,
        "Skipped thread 0.1 (charge). Its status: completed",
    )
    assert await thread("retry", "0.1") == (1, "error: thread 0.1 has ended")
    assert await thread("fail", "0.2") == (0, "Gave up on thread 0.2 (charge). Its status: failed")
    status, out, err = await finished(
        cli, "thread", "resume", name, "0.3", "--timeout", "60", "--address", local_server.address
    )
    assert (status, out) == (1, "")
    assert "is encoded: use a client that has its codec (--client" in err
    assert (await thread("resume", "0.3"))[1].endswith("Its status: running")
    assert (await thread("cancel", "0.3"))[1].endswith("Its status: cancelled")
    assert await handle.result() == ["Receipt(cents=5)", "completed", "failed", "cancelled"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "error"),
    [
        (["pause", "nobody", "0.1"], 1, "namespace default has no workflow nobody"),
        (["pause", "nobody", "1\x1b[2J"], 2, "a thread's path is such as 0.2.1, not 1\\u001b[2J"),
        (["skip", "nobody", "0.1", "--result", "paid"], 2, "--result is not JSON (Expecting value"),
        (["skip", "nobody", "0.1", "--result", "NaN"], 2, "--result is not JSON (Out of range"),
    ],
)
async def test_a_mistake_is_one_line(cli, local_server, words, status, error):
    got, out, err = await finished(cli, "thread", *words, "--address", local_server.address)
    assert (got, out, len(err.splitlines())) == (status, "", 1)
    assert err.startswith(f"error: {error}")

"""The ``tree`` and ``timeline`` commands."""

import json
import re
import uuid

import pytest


async def finished(cli, *words):
    command = await cli(*words)
    return await command.finish(), command.out, command.err


@pytest.mark.slow
async def test_a_run_is_watched_shown_and_drawn(cli, local_server, cli_client, tmp_path):
    name = f"stuck-{uuid.uuid4().hex[:8]}"
    worker = await cli("worker", "stuck.py", "--task-queue", name, "--lock-task-queue", f"{name}-l")
    await worker.wait_for("Serving")
    handle = await cli_client.start_workflow("Stuck", id=name, task_queue=name)
    watch = await cli("tree", name, "--watch", "--json", "--timeout", "60")
    while True:
        report = json.loads(await watch.process.stdout.readline())
        holder, waiter, workers = report["thread"]["children"]
        if holder["holds"] and waiter["waits"][0].get("waiters"):
            break
    assert report["census"] == {"running": 53}
    assert report["thread"]["variables"] == {"note": "\x1b]0;title\x07\x9b"}
    assert waiter["waits"][0]["holders"] == [
        {"workflow_id": name, "token": holder["holds"][0]["token"], "path": "0.1", "name": "holder"}
    ]
    assert workers["group"] == {"count": 50, "last_path": "0.52", "last_name": "worker-49"}

    status, out, _ = await finished(cli, "tree", name, "--timeout", "60")
    assert status == 0
    assert re.sub(r"\d+\.\ds|\d+m\d\ds|\d{16}", "#", out.replace(name, "ID")).splitlines() == [
        "ID  Stuck  running  53 threads: 53 running",
        "0  entrypoint  running  #",
        "│  waits for thread 0.1 (holder)",
        "│  at stuck.py:24 in run",
        '│  note = "\\u001b]0;title\\u0007\\u009b"',
        "├─ 0.1  holder  running  #",
        "│     waits for a value from channel 'finish'",
        "│     holds lock mutex:ID:bot for #, token #",
        "│     at stuck.py:11 in take_the_bot",
        "├─ 0.2  [bold]x\\u001b[2J\\n└─ 0.9  running  #",
        "│     waits for lock mutex:ID:bot, held by thread 0.1 (holder); 1 waiting",
        "│     at stuck.py:10 in take_the_bot",
        "└─ 0.3 … 0.52  50 x worker-0 … worker-49  running  the first of them:",
        "      waits for a value from channel 'jobs'",
    ]

    await handle.signal("finish", None)
    assert await watch.finish() == 0
    assert json.loads(watch.out.splitlines()[-1])["census"] == {"cancelled": 51, "completed": 2}

    worker.process.terminate()
    await worker.finish()
    for words in ([], ["--watch"]):
        status, out, err = await finished(cli, "tree", name, "--timeout", "0.3", *words)
        assert (status, out) == (1, "")
        assert err.startswith(f"error: no worker answered on task queue {name} within 0.3 s")
    page = tmp_path / "page.html"
    assert await finished(cli, "timeline", name, "-o", str(page), "--replay", "stuck.py") == (
        0,
        f"{page}\n",
        "",
    )
    assert '"name":"worker-49"' in page.read_text()


async def test_an_unknown_workflow_is_one_line(cli, local_server):
    error = "error: namespace default has no workflow nobody\n"
    assert await finished(cli, "timeline", "nobody") == (1, "", error)

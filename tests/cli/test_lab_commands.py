"""Several locks in ``lock run``, ``pool drain``, ``lock resize`` and ``--watch``."""

import asyncio
import json
import os
import pty
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

import pytest
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.cli import watching
from tests.cli import locking
from tests.cli.conftest import PROGRAMS
from tests.locks import lab as lab_fixtures
from tests.locks.support import Lock, revoke

call, place, lab = locking.call, locking.place, lab_fixtures.lab

PROGRAM = Path(sys.executable).with_name("temporal-threads")
PRINTS_VARIABLES = ["sh", "-c", "env | grep ^TEMPORAL_THREADS_LOCK_; echo; read line"]


@pytest.fixture
def space(runner):
    return runner.temporal.task_queue


@pytest.fixture
def ask(call, place, space):
    return lambda group, command, *words: call(*place, group, command, space, *words)


@pytest.fixture
async def start(place, space):
    started = []

    async def start(group, command, *words, program=(PROGRAM,), **streams):
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **streams}
        words = [*place, group, command, space, *words]
        started.append(await asyncio.create_subprocess_exec(*program, *words, **streams))
        return started[-1]

    yield start
    for process in started:
        if process.stdin:
            # A command that reads it would otherwise keep the other pipes open.
            process.stdin.close()
        if process.returncode is None:
            process.kill()
        await process.wait()


async def variables(process):
    try:
        lines = (await process.stdout.readuntil(b"\n\n")).decode().split()
    except asyncio.IncompleteReadError:
        pytest.fail((await process.stderr.read()).decode())
    return dict(line.removeprefix("TEMPORAL_THREADS_LOCK_").split("=", 1) for line in lines)


async def test_several_resources_are_held_on_their_own_terms(lab, start, monkeypatch):
    monkeypatch.setenv("TEMPORAL_THREADS_LOCK_TOKEN_4", "from an outer run")
    async with lab.mutex.lock("out", 60):
        pass
    options = [
        "--shared-for",
        "data",
        "--permits",
        "seats=5",
        "--count",
        "seats=2",
        "--priority",
        "2",
    ]
    options += ["--unlock-timeout", "1h"]
    process = await start("lock", "run", "out", "data", "seats", *options, "--", *PRINTS_VARIABLES)
    found = await variables(process)
    statuses = [await lab.mutex.status("out"), await lab.mutex.status("data")]
    holders = [each.holders[0] for each in (*statuses, await lab.semaphore.status("seats"))]
    assert [(h.shared, h.count, h.priority) for h in holders] == [
        (False, 1, 2),
        (True, 1, 2),
        (False, 2, 2),
    ]
    for number, holder in enumerate(holders, 1):
        assert holder.deadline is not None
        assert found[f"RESOURCE_{number}"] == holder.resource
        assert found[f"TOKEN_{number}"] == str(holder.token)
    assert (found["RESOURCE"], found["TOKEN"], found["LEASES"]) == ("out", found["TOKEN_1"], "3")
    assert (found["PREVIOUS_OUTCOME"], found["PREVIOUS_OUTCOME_2"]) == ("released", "")
    assert "TOKEN_4" not in found
    await process.communicate(b"\n")
    assert process.returncode == 0


@pytest.mark.slow
async def test_members_are_taken_together_and_a_nested_run_knows_each(lab, start, place, space):
    for name, rack in (("phone-1", "1"), ("phone-2", "2"), ("host-2", "2")):
        await lab.pool.add(name, labels={"kind": name[:-2], "rack": rack})
    options = ["--pool", "--member", "kind=phone", "--member", "kind=host", "--same", "rack"]
    script = 'echo $TEMPORAL_THREADS_LOCK_RESOURCE_1 $TEMPORAL_THREADS_LOCK_RESOURCE_2; exec "$@"'
    nested = [PROGRAM, *place, "lock", "run", space, "host-2", "--", "true"]
    process = await start("lock", "run", "r", *options, "--", "sh", "-c", script, "sh", *nested)
    out, err = await process.communicate()
    assert (out, process.returncode) == (b"phone-2 host-2\n", 69)
    assert b"a `lock run` round this process already holds it" in err


async def test_losing_leases_stops_the_command_before_any_is_released(runner, lab, start):
    script = "trap 'echo stopping; read line; exit' TERM; echo ready; read line"
    process = await start("lock", "run", *"abc", "--grace", "600", "--", "sh", "-c", script)
    assert await process.stdout.readline() == b"ready\n"
    await revoke(Lock(runner, resource="b"))
    assert await process.stdout.readline() == b"stopping\n"
    await revoke(Lock(runner, resource="c"))
    for name in "abc":
        assert await lab.mutex.try_lock(name, 60) is None
    _, err = await process.communicate(b"\n")
    assert process.returncode == 75
    assert b"was lost, and the command stopped: the operator said so" in err
    async with lab.mutex.lock("b", 60) as lease:
        assert lease.previous_outcome == "lost"


async def test_giving_up_names_the_lock_that_was_taken(lab, start, space):
    async with lab.mutex.lock("b", 600):
        process = await start("lock", "run", "a", "b", "--shared", "--nonblock", "--", "true")
        _, err = await process.communicate()
    assert process.returncode == 1
    assert f"Gave up on mutex {space}/b: held by".encode() in err


async def test_drain_and_restore(lab, ask, space):
    await lab.pool.add_all(["a", "b"])
    misspelt = await ask("pool", "drain", "r", "b", "typo")
    assert (misspelt.status, misspelt.err.endswith("has no member 'typo'\n")) == (1, True)
    assert (await ask("pool", "drain", "r", "a", "--reason", "x" * 501)).status == 2
    done = await ask("pool", "drain", "r", "a", "--reason", "bad\nbattery", "--by", "ann")
    assert done.out == f"Drained a in pool {space}/r\n"
    lines = (await ask("pool", "status", "r")).out.splitlines()
    assert lines[0].endswith("2 in the pool (1 drained), 0 holding, 0 waiting")
    assert lines[-1].split()[:2] == ["a", "ann"]
    assert lines[-1].endswith(r"UTC  bad\u000abattery")
    a, b = (await ask("pool", "status", "r", "--json")).json["members"]
    assert a["drain"]["at"] == (await lab.pool.status()).members[0].drain.at.isoformat()
    assert (a["state"], b["state"]) == ("drained", "free")
    assert (await ask("pool", "restore", "r", "a", "b")).out.splitlines() == [
        f"Restored a in pool {space}/r",
        f"b is not drained in pool {space}/r",
    ]
    assert [member.state for member in (await lab.pool.status()).members] == ["free", "free"]


async def test_resize(lab, ask, space):
    async with lab.semaphore.acquire("r", 600, permits=4, count=3), lab.mutex.lock("m", 600):
        assert "3 are held" in (await ask("lock", "resize", "r", "--permits", "2")).out
        lines = (await ask("lock", "status", "r")).out.splitlines()
        assert (await ask("lock", "resize", "m", "--permits", "2")).status == 2
    assert lines[0] == f"semaphore {space}/r: 2 permits (resized), 1 holding, 0 waiting"
    assert [line.split()[-1] for line in lines[2:]] == ["COUNT", "3"]
    assert (await ask("lock", "status", "r", "--json")).json["permits"] == 2
    await ask("lock", "resize", "r", "--reset")
    assert not (await lab.semaphore.status("r")).resized


async def test_a_watch_in_a_pipe_prints_each_change_and_ends_at_ctrl_c(lab, start):
    process = await start("lock", "status", "r", "--watch", "--json")
    assert json.loads(await process.stdout.readline())["holders"] == []
    async with lab.mutex.lock("r", 600) as lease:
        assert json.loads(await process.stdout.readline())["holders"][0]["token"] == lease.token
        process.send_signal(signal.SIGINT)
        out, err = await process.communicate()
    assert (process.returncode, out, len(err.splitlines())) == (0, b"", 1)


async def test_a_watch_on_a_terminal_redraws_and_gives_the_screen_back(lab, start, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    process = await start("lock", "list", "--watch", stdin=DEVNULL, stdout=terminal)
    os.close(terminal)

    async def drawn_until(text):
        drawn = b""
        while text not in drawn:
            drawn += await asyncio.to_thread(os.read, screen, 65536)
        return drawn

    try:
        assert b"\x1b[?1049h" in await drawn_until(b"No lock is in use")
        async with lab.mutex.lock("\x1b[31m", 600):
            assert b"\x1b[31m" not in await drawn_until(rb"\u001b[31m")
        process.send_signal(signal.SIGINT)
        await drawn_until(b"\x1b[?1049l")
        assert await process.wait() == 0
    finally:
        os.close(screen)


async def test_a_watch_outlasts_an_outage_and_prints_only_changes(capfd, monkeypatch):
    monkeypatch.setattr(watching, "_MIN_PAUSE_SECONDS", 0)
    down = RPCError("connection refused", RPCStatusCode.UNAVAILABLE, b"")
    answers = iter(["a", "a", down, down, "a", "b", EOFError()])

    async def read():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    with pytest.raises(EOFError):
        await watching.View(read, str, str).show(as_json=False, watch=True)
    out, err = capfd.readouterr()
    assert [line[:3] for line in out.splitlines()] == ["---", "a", "---", "b"]
    assert (err.count("connection refused"), err.count("answers again")) == (1, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run n a a -- make", "named twice"),
        ("run n a b --", "the form is"),
        ("run n a --count 2 -- make", "add --permits or --pool"),
        ("run n a --permits 2 --count 3 -- make", "never granted"),
        ("run n a --permits b=2 -- make", "not among the resources"),
        ("run n a --permits many -- make", "takes N or RESOURCE=N"),
        ("run n a --permits 2 --shared -- make", "only a mutex"),
        ("run n a --priority 6 -- make", "--priority"),
        ("run n a b --pool -- make", "one pool"),
        ("run n a --pool --shared -- make", "no shared mode"),
        ("run n a --pool --count 0 -- make", "from 1 to 50"),
        ("run n a --pool --same rack -- make", "several members"),
        ("run n a --pool --member r=1 --member r=2 --same r -- make", "never granted"),
        ("run n a --member k=v -- make", "add --pool"),
        ("resize n a", "either"),
        ("resize n a --permits 0", "--permits"),
    ],
)
async def test_what_could_never_be_granted_is_refused_before_any_connection(call, words, said):
    done = await call("lock", *words.split())
    assert done.status == 2
    assert said in done.err


@pytest.mark.parametrize(
    "program",
    [[PROGRAM], [sys.executable, f"{PROGRAMS}/half_arrived.py"]],
    ids=["as it is", "having seen half its group"],
)
async def test_lock_run_says_why_no_group_could_serve_it(start, lab, program):
    await lab.pool.add_all(["1", "2"], labels={"rack": "a"})
    words = ["r", "--pool", "--count", "2", "--same", "rak", "--", "true"]
    process = await start("lock", "run", *words, program=program)
    assert b"no 2 different members match and have the same rak" in await process.stderr.readline()
    process.terminate()
    await process.communicate()

"""``lock run``, as real processes."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from temporal_threads import LockError, LockLostError, Mutex, ResourcePool, Semaphore
from temporal_threads.locks.protocol import REVOKE_SIGNAL, encode
from temporal_threads.locks.status.query import recent_pollers
from temporal_threads.proto.locks_pb2 import Revoke
from tests.cli import locking
from tests.cli.conftest import PROGRAMS, Command
from tests.dev_server.processes import is_running
from tests.locks.support import Lock, holder

call, place = locking.call, locking.place

PROGRAM = Path(sys.executable).with_name("temporal-threads")
# This program prints its name and process ID, and only SIGKILL can end it.
WORK = """sh -c 'trap "" TERM; echo $0 $$; exec sleep 600 >/dev/null 2>&1'"""
# These are the ways in which a script can start a program, and leave it running.
IN_THE_GROUP = {
    "background": "{} &",
    "nohup": "nohup {} &",
    "double-fork": "({} &)",
}
IN_ANOTHER_GROUP = {
    "timeout": "timeout 600 {} &",
    "job-control": "set -m; {} & set +m",
    "orphaned-job": "(set -m; {} &)",
    "supervised-session": "(setsid {} & wait) &",
}
DAEMONS = {
    "setsid": "setsid {} &",
    "daemon": "(setsid nohup {} &)",
    "daemon-with-a-child": "(setsid timeout 600 {} &)",
}
WAYS = IN_THE_GROUP | (IN_ANOTHER_GROUP | DAEMONS if sys.platform == "linux" else {})


@pytest.fixture
async def mutex(runner):
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield Lock(runner)


@pytest.fixture
async def start(runner, place):
    started = []

    async def start(*words, **options):
        process = await asyncio.create_subprocess_exec(
            *[PROGRAM, *place, "lock", "run", runner.temporal.task_queue, "r", *words],
            **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **options},
            cwd=PROGRAMS,
            start_new_session=True,
        )
        started.append(process)
        return Command(process)

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
async def start_in_every_way(start):
    """Run a script that starts ``WORK`` in all ``WAYS``, and then runs a line from its stdin.

    The result is the command, and the processes by name, with the script and its watchdog.
    """
    processes = {}

    async def start_script(*options):
        lines = [way.format(f"{WORK} {name}") for name, way in WAYS.items()]
        lines += ["trap '' TERM; echo script $$; echo watchdog $PPID", 'read line; eval "$line"']
        words = [*options, "--grace", "0.5", "--", "bash", "-c", "\n".join(lines)]
        command = await start(*words)
        while len(processes) < len(WAYS) + 2:
            name, pid = (await command.process.stdout.readline()).decode().split()
            processes[name] = psutil.Process(int(pid))
        return command, processes

    yield start_script
    for process in processes.values():
        with suppress(psutil.NoSuchProcess):
            process.kill()


async def running_at_the_next_grant(mutex, processes):
    async with mutex.take():
        return {name for name, each in processes.items() if is_running(each.pid)} - {"watchdog"}


async def test_it_needs_only_a_server_and_passes_everything_through(runner, start, tmp_path):
    await ResourcePool(runner.temporal.task_queue, "r", client=runner.client).add(
        "x", labels={"a": "b"}
    )
    script = """
        echo "$TEMPORAL_THREADS_LOCK_RESOURCE $TEMPORAL_THREADS_LOCK_TOKEN"; cat
        echo "$1" >&2; echo inherited >"/dev/fd/$2"
        (trap '' TERM; sleep 600 & echo $!); exit 42
    """
    with (tmp_path / "extra").open("w") as extra:
        words = ["sh", "-c", script, "sh", "$(x); * --help", str(extra.fileno())]
        options = ["--pool", "--label", "a=b", "--grace", "0.1", "--quiet"]
        command = await start(*options, "--", *words, pass_fds=[extra.fileno()])
    command.process.stdin.write(b"input\n")
    command.process.stdin.close()
    assert await command.finish() == 42
    resource, token, echoed, straggler = command.out.split()
    assert (resource, echoed, command.err) == ("x", "input", "$(x); * --help\n")
    assert (tmp_path / "extra").read_text() == "inherited\n"
    assert not is_running(int(straggler))
    async with runner.temporal.plugin.serve_locks(runner.client):
        state = await Lock(runner, "pool").state()
    assert (state.next_token, len(state.holders)) == (int(token) + 1, 0)


@pytest.mark.slow
async def test_it_says_whom_it_waits_for_and_gives_up_as_told(runner, start, mutex):
    async with runner.worker(holder):
        first = await mutex.held_by(holder, "a", unlock_timeout=None)
        refused = await start("--nonblock", "-E", "9", "--", "echo", "ran")
        interrupted = await start("--", "echo", "ran")
        assert await refused.finish() == 9
        assert f"Gave up on mutex {mutex.namespace}/r: held by {first.id}" in refused.err
        await interrupted.wait_for(f"Waiting for mutex {mutex.namespace}/r: held by {first.id}")
        interrupted.process.terminate()
        assert await interrupted.finish() == 128 + signal.SIGTERM
        assert refused.out == interrupted.out == ""
        assert not (await mutex.state()).waiters


async def test_signals_reach_the_command_and_its_death_is_the_status(start, mutex):
    script = "trap 'echo usr1' USR1; echo ready; while :; do sleep 0.05; done"
    command = await start("--", "sh", "-c", script)
    assert await command.process.stdout.readline() == b"ready\n"
    command.process.send_signal(signal.SIGUSR1)
    assert await command.process.stdout.readline() == b"usr1\n"
    command.process.send_signal(signal.SIGINT)
    assert await command.finish() == -signal.SIGINT
    assert not (await mutex.state()).holders


@pytest.mark.parametrize(("program", "status"), [("no such; true", 127), ("./factories.py", 126)])
async def test_an_unrunnable_command(start, mutex, program, status):
    command = await start("-q", "--", program)
    assert await command.finish() == status
    assert command.err.startswith(f"error: cannot run {program}: ")
    assert not (await mutex.state()).holders


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["", "r"], "NAMESPACE is empty"),
        (["n", ""], "RESOURCE is empty"),
        (["n", " ", "--pool"], "RESOURCE is empty"),
        (["db:eu", "r"], "has a colon"),
        (["db:eu", "r", "--pool"], "has a colon"),
        (["db:eu", "r", "--permits", "2"], "has a colon"),
        (["n", "r", "--patience", "10ms"], "patience must be 1 s or more"),
        (["n", "r", "--address", ""], "--address is empty"),
        (["n", "r", "--namespace", ""], "--namespace is empty"),
        (["n", "r", "--lock-task-queue", ""], "--lock-task-queue is empty"),
    ],
)
async def test_a_name_that_would_lock_something_else_is_refused(call, words, said):
    done = await call("lock", "run", *words, "--", "true")
    assert done.status == 2
    assert said in done.err


@pytest.mark.parametrize(("options", "hosts"), [([], True), (["--no-host-locks"], False)])
async def test_it_can_leave_the_lock_to_other_hosts(runner, start, mutex, options, hosts):
    command = await start(*options, "--", "true")
    assert await command.finish() == 0, command.err
    pollers = await recent_pollers(runner.client, runner.temporal.plugin.lock_task_queue)
    assert any(each.identity.startswith(f"{command.process.pid}@") for each in pollers) == hosts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_use", "options", "fix"),
    [
        ("pool", [], "use --pool"),
        ("pool", ["--permits", "2"], "use --pool"),
        ("semaphore", [], "use --permits 3"),
        ("mutex", ["--permits", "2"], "leave out --permits"),
    ],
)
async def test_the_name_of_another_kind_of_lock_is_refused_with_the_fix(
    runner, start, mutex, in_use, options, fix
):
    namespace, client = mutex.namespace, runner.client
    await ResourcePool(namespace, "r" if in_use == "pool" else "p", client=client).add("board")
    semaphore = Semaphore(namespace, client=client)
    async with (
        semaphore.acquire("r" if in_use == "semaphore" else "s", 60, permits=3),
        Mutex(namespace, client=client).lock("r" if in_use == "mutex" else "m", 60),
    ):
        command = await start(*options, "--", "echo", "ran")
        assert (await command.finish(), command.out) == (2, "")
    assert fix in command.err


async def test_an_operator_can_still_clear_a_lock_whose_namespace_has_a_colon(
    runner, call, place, mutex, monkeypatch
):
    namespace = f"{mutex.namespace}:eu"
    pool = ResourcePool(namespace, "p", client=runner.client)

    async def hand_on():
        return await pool.acquire(60)

    with monkeypatch.context() as first_release:
        first_release.setattr(ResourcePool, "_check_namespace", lambda _: None)
        await pool.add("m")
        lease = await asyncio.create_task(hand_on())
    [held] = (await call(*place, "lock", "status", namespace, "m", "--json")).json["holders"]
    assert held["token"] == lease.token
    assert (await call(*place, "lock", "release", namespace, "m")).status == 0
    assert "Removed m" in (await call(*place, "pool", "remove", namespace, "p", "m")).out
    refused = await call(*place, "pool", "add", namespace, "p", "m")
    assert refused.status == 2 and "has a colon" in refused.err
    with suppress(LockLostError):
        await lease.unlock()


async def test_a_pools_name_is_accepted_if_it_is_also_a_member(runner, start):
    await Lock(runner, "pool").prepare()
    assert await (await start("--", "true")).finish() == 0


async def test_with_no_server_it_says_where_it_looked(cli, dead_address):
    command = await cli("lock", "run", "n", "r", "--", "echo", "ran")
    assert (await command.finish(), command.out) == (os.EX_UNAVAILABLE, "")
    assert f"none listens at {dead_address}" in command.err


@pytest.mark.slow
@pytest.mark.parametrize("between", [[], ["other"]])
async def test_locking_again_from_inside_is_an_error_and_not_a_hang(start, place, mutex, between):
    run = [PROGRAM, *place, "lock", "run", mutex.namespace]
    nested = [word for name in [*between, "r"] for word in (*run, name, "--")]
    command = await start("--", *nested, "true")
    assert await command.finish() == os.EX_UNAVAILABLE
    assert "locks are not reentrant" in command.err


async def test_a_script_under_it_is_refused_the_lock_only_while_that_is_held(
    start, mutex, monkeypatch
):
    command = await start("--", "sh", "-c", "echo $TEMPORAL_THREADS_LOCKS_HELD; read line")
    held = await command.process.stdout.readline()
    monkeypatch.setenv("TEMPORAL_THREADS_LOCKS_HELD", held.decode().strip())
    with pytest.raises(LockError, match="`lock run` round this process already holds it"):
        await mutex.take()
    command.process.stdin.write(b"\n")
    assert await command.finish() == 0
    async with mutex.take() as lease:
        assert lease.held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "status", "said"),
    [
        ("release", os.EX_TEMPFAIL, "an operator released it"),
        ("expiry", os.EX_TEMPFAIL, "its unlock_timeout passed"),
        ("SIGKILL", -signal.SIGKILL, ""),
        ("SIGSTOP", os.EX_TEMPFAIL, "was lost, and the command stopped"),
        ("watchdog", os.EX_UNAVAILABLE, "watchdog has died"),
    ],
)
async def test_every_descendant_ends_before_the_lock_moves_on(
    start_in_every_way, mutex, cause, status, said
):
    # The lock notices a killed or stopped process only when its heartbeats time out.
    options = ["--patience", "5"] if cause.startswith("SIG") else []
    options += ["--unlock-timeout", "4"] if cause == "expiry" else []
    command, processes = await start_in_every_way(*options)
    survivors = asyncio.create_task(running_at_the_next_grant(mutex, processes))
    if cause == "release":
        await mutex.until(1, 1)
        await mutex.handle.signal(REVOKE_SIGNAL, encode(Revoke()))
    elif cause == "watchdog":
        processes["watchdog"].kill()
    elif cause != "expiry":
        os.killpg(command.process.pid, signal.Signals[cause])
    assert await survivors == set()
    if cause == "SIGSTOP":
        command.process.send_signal(signal.SIGCONT)
    assert await command.finish() == status
    assert said in command.err
    assert not is_running(processes["watchdog"].pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "status", "normal"),
    [
        ("exit 0", 0, True),
        ("exit 1", 1, True),
        ("kill -KILL $$", 137, False),
        ("exit 130", 130, False),
        # The trap runs only if the signal also reaches the program in the other group.
        ("trap 'exit 0' TERM; timeout 600 sh -c 'echo waiting; exec sleep 600'", 0, False),
    ],
)
async def test_only_a_daemon_that_is_left_after_a_normal_exit_is_free(
    start_in_every_way, mutex, last_line, status, normal
):
    if "timeout" in last_line and sys.platform != "linux":
        pytest.skip("only Linux can follow a process that has left the group")
    command, processes = await start_in_every_way()
    command.process.stdin.write(f"{last_line}\n".encode())
    if "waiting" in last_line:
        assert await command.process.stdout.readline() == b"waiting\n"
        command.process.terminate()
    free = DAEMONS.keys() & WAYS.keys() if normal else set()
    assert await running_at_the_next_grant(mutex, processes) == free
    for name in free:
        processes[name].kill()
    assert await command.finish() == status

"""Deadlocks among nested ``lock run`` commands, and how ``tree`` and ``lock status`` show one."""

import asyncio
import os

import pytest

from tests.cli import locking, test_lab_commands
from tests.cli.test_lab_commands import PROGRAM
from tests.locks import lab as lab_fixtures
from tests.locks.deadlock_support import hold_back_searches, nests, waiting
from tests.locks.support import Lock

call, place, lab = locking.call, locking.place, lab_fixtures.lab
space, start = test_lab_commands.space, test_lab_commands.start


@pytest.mark.slow
async def test_of_two_nested_commands_in_a_cycle_one_fails(lab, start, place, space):
    once_told = ["sh", "-c", 'echo held; read line; exec "$@"', "sh"]
    commands = []
    for outer, inner in ("ab", "ba"):
        nested = [PROGRAM, *place, "lock", "run", space, inner, "--", "true"]
        commands.append(await start("lock", "run", outer, "--", *once_told, *nested))
    for command in commands:
        assert await command.stdout.readline() == b"held\n"
    outputs = await asyncio.gather(*(command.communicate(b"\n") for command in commands))
    assert sorted(command.returncode for command in commands) == [0, os.EX_UNAVAILABLE]
    said = " ".join(b"".join(err for _, err in outputs).decode().split())
    assert f"waits for mutex:{space}:a while holding mutex:{space}:b" in said


@pytest.mark.tuning(deadlock_search_seconds=0.3)
async def test_a_cycle_is_shown_while_it_stands(runner, lab, call, cli, place, space, monkeypatch):
    held_back = hold_back_searches(monkeypatch)
    async with runner.worker(nests):
        x, y = [
            await runner.start(nests, order, [{"resource": name} for name in order])
            for order in ("ab", "ba")
        ]
        await runner.seen("ab 1", "ba 1")
        runner.open("ab 1")
        await waiting(Lock(runner, resource="b"), x)
        assert (await lab.mutex.status("b")).deadlock is None
        runner.open("ba 1")
        await waiting(Lock(runner, resource="a"), y)

        cycle = (await lab.mutex.status("b")).deadlock
        assert [wait.workflow_id for wait in cycle.waits] == [y.id, x.id]
        status = await call(*place, "lock", "status", space, "b")
        assert status.out.splitlines()[-2:] == [f"  {line}" for line in cycle.lines()]
        as_json = (await call(*place, "lock", "status", space, "b", "--json")).json
        assert as_json["deadlock"]["waits"][0]["holds"] == [f"mutex:{space}:b"]
        tree = await cli(*place[:2], "tree", x.id, "--timeout", "60")
        assert await tree.finish() == 0
        assert f"(a deadlock holds up lock mutex:{space}:b: {cycle})" in tree.out

        held_back.set()
        assert await runner.result(y) == cycle.lines()
        assert await runner.result(x) == []

"""Rate limits in ``lock run``, ``lock status`` and ``lock list``."""

import pytest

from temporal_threads import RateLimit
from tests.cli import locking, test_lab_commands
from tests.locks import lab as lab_fixtures
from tests.support import until

call, place, lab = locking.call, locking.place, lab_fixtures.lab
space, ask, start = test_lab_commands.space, test_lab_commands.ask, test_lab_commands.start

TERMS = ["--rate", "r=1/h", "--burst", "r=5"]


@pytest.fixture
def limit(runner, space, lab):
    return RateLimit(space, "r", rate=1, per=3600, burst=5, client=runner.client)


@pytest.mark.slow
async def test_lock_run_takes_tokens_and_gives_up_without_them(start, limit, space):
    words = ["r", *TERMS, "--count", "3", "--nonblock", "--", "echo", "ran"]
    first = await start("lock", "run", *words)
    assert (*await first.communicate(), first.returncode) == (b"ran\n", b"", 0)
    second = await start("lock", "run", *words)
    out, err = await second.communicate()
    assert (out, second.returncode) == (b"", 1)
    assert f"Gave up on rate {space}/r: 2 of 5 tokens are left" in err.decode()


async def test_lock_run_waits_for_tokens_under_its_lock_and_withdraws(start, limit, lab):
    await limit.take(5)
    process = await start("lock", "run", "bot", "r", *TERMS, "--priority", "2", "--", "echo", "ran")
    assert b"Waiting for rate" in await process.stderr.readline()

    async def waiters():
        return (await limit.status()).waiters

    assert [waiter.priority for waiter in await until(waiters)] == [2]
    assert (await lab.mutex.status("bot")).holders
    process.terminate()
    assert (await process.communicate())[0] == b""
    assert not await waiters() and not (await lab.mutex.status("bot")).holders


async def test_status_and_list_show_a_rate_limit(ask, limit, space):
    await limit.take(3)
    shown = await ask("lock", "status", "r")
    assert shown.out == f"rate {space}/r: 1 per 3600 s, 2 of 5 tokens left, 0 waiting\n"
    as_json = (await ask("lock", "status", "r", "--rate", "--json")).json
    assert as_json["rate"] == {"rate": 1, "per": 3600, "burst": 5, "available": 2}

    async def rows():
        return (await ask("lock", "list")).out.splitlines()[1:]

    assert [row.split() for row in await until(rows)] == [["rate", space, "r", "3/5", "0", "-"]]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--rate", "fast"], "--rate takes N for each second"),
        (["--rate", "5/fortnight"], "--rate takes seconds"),
        (["--rate", "0"], "more than zero"),
        (["--rate", "5", "--count", "6"], "more than burst=5"),
        (["--burst", "5"], "--burst is for a rate limit"),
        (["--rate", "5", "--permits", "2"], "both --rate and --permits"),
        (["--rate", "5", "--shared"], "only a mutex"),
        (["--rate", "5", "--pool"], "--pool takes one pool"),
    ],
)
async def test_lock_run_refuses_an_impossible_take(ask, words, error):
    done = await ask("lock", "run", "r", *words, "--", "true")
    assert done.status == 2 and error in done.err


async def test_lock_run_does_not_take_a_rate_limit_for_a_mutex(start, limit):
    await limit.take(5)
    process = await start("lock", "run", "r", "--", "echo", "ran")
    out, err = await process.communicate()
    assert (out, process.returncode) == (b"", 2)
    assert "add --rate" in " ".join(err.decode().split())

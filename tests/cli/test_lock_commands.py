"""``lock status``, ``lock list``, ``lock release`` and ``pool``."""

import asyncio

import pytest
from temporalio.client import Client

from temporal_threads import LockLostError, Mutex, ResourcePool, Semaphore, ThreadsPlugin
from temporal_threads.cli.lock_options import parse_duration
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import REPORT_SIGNAL, Address, encode
from temporal_threads.proto.locks_pb2 import Member, Report
from tests.cli import locking
from tests.locks.support import Lock, holder, sleeper
from tests.support import until

place, tuned, call = locking.place, locking.tuned, locking.call


@pytest.fixture
def space(runner):
    return runner.temporal.task_queue


@pytest.fixture
def ask(call, tuned, space):
    """Run a command on this test's lock namespace. By default it waits long for a slow worker."""

    def ask(group, command, *words, answer_seconds=60):
        return call(*tuned(status_answer_seconds=answer_seconds), group, command, space, *words)

    return ask


@pytest.fixture
async def served(runner):
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield


def who(entries):
    return [entry["who"] for entry in entries]


async def test_status_shows_the_holder_and_queue_with_a_worker_and_without(runner, ask):
    mutex = Lock(runner)
    async with runner.worker(sleeper):
        first = await mutex.held_by(sleeper, "a", unlock_timeout=3600)
        waiters = [(await mutex.awaited_by(sleeper, name)).id for name in "bc"]
        token = (await mutex.state()).holders[0].token
        reports = [(await ask("lock", "status", "r", "--json")).json]
        text = (await ask("lock", "status", "r")).out.splitlines()
    assert text[0] == f"mutex {mutex.namespace}/r: 1 holding, 2 waiting"
    assert text[3].split()[:3] == [first.id, "r", str(token)]
    assert [line.split()[0] for line in text[6:]] == waiters

    reports.append((await ask("lock", "status", "r", "--json", answer_seconds=0.2)).json)
    unserved = await ask("lock", "status", "r", answer_seconds=0.2)
    assert "No worker serves the lock task queue" in unserved.out
    assert [report["served"] for report in reports] == [True, False]
    for report in reports:
        [held] = report["holders"]
        assert (held["who"], held["token"], held["state"]) == (first.id, token, "held")
        assert who(report["waiters"]) == waiters
    [held] = reports[0]["holders"]
    assert held["held_seconds"] + held["left_seconds"] == pytest.approx(3600, abs=0.01)


async def test_status_and_list_leave_out_a_waiter_that_has_closed(runner, ask):
    mutex = Lock(runner)
    async with runner.worker(sleeper):
        await mutex.held_by(sleeper, "a")
        dead, live = [await mutex.awaited_by(sleeper, name) for name in "bc"]
        await dead.terminate()
        assert who((await ask("lock", "status", "r", "--json")).json["waiters"]) == [live.id]

        async def listed():
            return (await ask("lock", "list", "--json")).json

        assert who((await until(listed))[0]["waiters"]) == [live.id]


@pytest.mark.parametrize("kind", ["mutex", "pool"])
async def test_status_shows_what_is_still_running_and_force_overrides_it(runner, ask, kind):
    async with runner.worker(sleeper):
        lock = await Lock(runner, kind).prepare()
        await lock.held_by(sleeper, "a", grace=0.1)
        await lock.awaited_by(sleeper, "b")
        asked = (await lock.state()).holders[0].request
        report = Report(id=asked.id, run_id=asked.run_id, reporter="bot", lasts_ms=600_000)
        report.what = "activity bench on bot-7"
        await lock.handle.signal(REPORT_SIGNAL, encode(report))
        assert "--force" in (await ask("lock", "release", "r")).err
        [held] = (await ask("lock", "status", "r", "--json")).json["holders"]
        assert (held["state"], held["left_seconds"]) == ("ending", None)
        assert held["still_running"] == [report.what]
        shown = (await ask("lock", "status", "r")).out
        assert f"\n{report.what}  " in shown
        assert "until its work stops  ending" in shown
        assert runner.trace == ["a"]
        await ask("lock", "release", "r", "--force")
        await runner.seen("b")


async def test_status_reads_a_lock_that_no_worker_ever_ran(runner, ask, space):
    delivery = delivery_of(
        Address("pool", space, "bots"), Member(name="a", mutex_id=f"mutex:{space}:a")
    )
    await deliver(plain_client(runner.client), runner.temporal.plugin.lock_task_queue, delivery)
    report = (await ask("pool", "status", "bots", "--json")).json
    assert report["members"] == [
        {"name": "a", "labels": {}, "state": "free", "holder": None, "drain": None}
    ]
    assert not report["served"]
    assert (await ask("lock", "status", "unused")).out.startswith(f"mutex {space}/unused: free")


async def test_release_tells_the_holder_why(runner, ask, space):
    async def release():
        await may_release.wait()
        return await ask("lock", "release", "r", "--reason", "it hangs")

    # A task that began inside the block would be cancelled with it.
    may_release = asyncio.Event()
    releasing = asyncio.create_task(release())
    with pytest.raises(LockLostError, match="an operator released it: it hangs"):
        async with Mutex(space, client=runner.client).lock("r", None) as lease:
            stale = await ask("lock", "release", "r", "--token", str(lease.token - 1))
            assert (stale.status, lease.held) == (1, True)
            may_release.set()
            await asyncio.Future()
    assert f"on r (token {lease.token})" in (await releasing).out
    again = await ask("lock", "release", "r")
    assert again.status == 1
    assert again.err.endswith(f"error: mutex {space}/r is not held\n")


async def test_release_reaches_the_holder_of_a_terminated_lock(runner, ask):
    mutex = Lock(runner)
    async with runner.worker(holder):
        first = await mutex.held_by(holder, "a", grace=1)
        await mutex.handle.terminate()
        assert who((await ask("lock", "release", "r", "--json")).json["released"]) == [first.id]
        assert await runner.result(first) == "LockLostError"


async def test_release_of_a_semaphore_asks_which_holder(runner, ask, space, served):
    async def hold(name):
        async with Semaphore(space, client=runner.client).acquire("r", None, permits=3):
            await runner.add(name)
            await asyncio.Future()

    tasks = []
    for name in "abc":
        tasks.append(asyncio.create_task(hold(name)))
        await runner.seen(name)
    report = (await ask("lock", "status", "r", "--json")).json
    assert (report["kind"], report["permits"]) == ("semaphore", 3)
    vague = await ask("lock", "release", "r")
    assert vague.status == 2
    assert "has 3 holders" in vague.err
    await ask("lock", "release", "r", "--token", str(report["holders"][1]["token"]))
    with pytest.raises(LockLostError):
        await tasks[1]
    assert [task.done() for task in tasks] == [False, True, False]
    await ask("lock", "release", "r", "--all")
    for task in tasks:
        with pytest.raises(LockLostError):
            await task


@pytest.mark.parametrize("words", [[], ["--pool"]])
async def test_release_frees_the_member_of_a_holder_that_is_down(runner, ask, served, words):
    pool = await Lock(runner, "pool").prepare()
    async with runner.worker(sleeper):
        first = await pool.held_by(sleeper, "a", unlock_timeout=None, grace=0.1)
    released = (await ask("lock", "release", "r", "--json", *words)).json["released"]
    assert who(released) == [first.id]
    await pool.until(0, 0)
    async with Lock(runner).take(wait_timeout=0):
        pass


async def test_release_reaches_a_pool_whose_id_is_shortened(runner, call, place, space):
    namespace = space + "n" * 300
    pool = ResourcePool(namespace, "bots", client=runner.client)
    await pool.add("a")
    with pytest.raises(LockLostError, match="an operator released it"):
        async with pool.acquire(600):
            assert (await call(*place, "lock", "release", namespace, "a")).status == 0
            await asyncio.Future()


async def test_status_names_the_task_queue_of_a_pool_that_keeps_a_mutex_unserved(
    runner, ask, space, served
):
    async with Lock(runner).take():
        pass
    other = ThreadsPlugin(lock_task_queue=f"{space}-elsewhere")
    client = await Client.connect(runner.client.service_client.config.target_host, plugins=[other])
    pool = ResourcePool(space, "bots", client=client)
    await pool.add("r")
    async with pool.acquire(60):
        pass
    report = (await ask("lock", "status", "r", "--json", answer_seconds=5)).json
    assert (report["served"], report["task_queue"]) == (False, other.lock_task_queue)


async def test_pool_status_says_why_each_request_waits(runner, ask, space, served):
    pool = ResourcePool(space, "r", client=runner.client)
    assert (await ask("pool", "add", "r", "a", "b", "c", "--label", "os=linux")).status == 0
    await ask("pool", "add", "r", "d", "--label", "os=win")
    assert (await ask("pool", "add", "", "a")).status == 2

    async def wait_for(labels):
        async with pool.acquire(60, labels=labels):
            await asyncio.Future()

    async with (
        pool.acquire(60),
        pool.acquire(60),
        Mutex(space, client=runner.client).lock("c", 60),
    ):
        removed = await ask("pool", "remove", "r", "b", "typo")
        assert removed.out.splitlines() == [
            f"Removed b from pool {space}/r; its holder may finish",
            f"typo is not in pool {space}/r",
        ]
        waiters = [asyncio.create_task(wait_for({"os": "mac"}))]
        await Lock(runner, "pool").until(2, 1)
        waiters.append(asyncio.create_task(wait_for({"os": "linux"})))
        await Lock(runner, "pool").until(2, 2)
        report = (await ask("pool", "status", "r", "--json")).json
        assert "no member has os=mac" in (await ask("pool", "status", "r")).out
        for waiter in waiters:
            waiter.cancel()
        await asyncio.wait(waiters)
    assert [waiter["why"] for waiter in report["waiters"]] == [
        "no member has os=mac",
        "all 2 members that match are taken",
    ]
    states = {member["name"]: member["state"] for member in report["members"]}
    assert states == {"a": "held", "b": "removed", "c": "held directly", "d": "free"}
    assert [held["resource"] for held in report["holders"]] == ["a", "b", "c"]


async def test_list_shows_every_kind_and_names_stay_text(runner, call, place, space):
    odd = f"{space}' OR '%\\"
    name = "[bold]\x1b[2J\nrow:x"
    await ResourcePool(odd, "bots", client=runner.client).add("a")
    async with (
        Mutex(odd, client=runner.client).lock(name, 60),
        Semaphore(odd, client=runner.client).acquire("slots", 60, permits=4),
        Mutex(space, client=runner.client).lock("elsewhere", 60),
    ):

        async def listed():
            reports = (await call(*place, "lock", "list", odd, "--json")).json
            return len(reports) >= 3 and reports

        reports = await until(listed)
        text = (await call(*place, "lock", "list", odd)).out
    assert [(report["kind"], report["namespace"], report["name"]) for report in reports] == [
        ("mutex", odd, name),
        ("pool", odd, "bots"),
        ("semaphore", odd, "slots"),
    ]
    _, mutex, pool, semaphore = text.splitlines()
    assert r"[bold]\u001b[2J\u000arow:x" in mutex
    assert "0/1" in pool
    assert "1/4" in semaphore


@pytest.mark.parametrize(
    "words",
    ["lock status n r", "lock list", "lock release n r", "pool add n p m", "pool status n p"],
)
async def test_with_no_server_a_command_says_where_it_looked(call, dead_address, words):
    done = await call(*words.split())
    assert done.status == 1
    [line] = done.err.splitlines()
    assert f"none listens at {dead_address}" in line


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("lock run n r", "Missing argument"),
        ("lock run n -- make all", "the form is"),
        ("lock run n r make", "the form is"),
        ("lock run -n n r -- make", "No such option: -n"),
        ("lock run n r --wait soon -- make", "--wait takes seconds"),
        ("lock run n r --wait 1 --nonblock -- make", "not both"),
        ("lock run n r --unlock-timeout 0 -- make", "--unlock-timeout must be more than zero"),
        ("lock run n r --label os=mac -- make", "add --pool"),
        ("lock run n r --permits 0 -- make", "permits must be"),
        ("lock release n r --all --token 1", "not both"),
        ("pool add n p m --label os", "NAME=VALUE"),
    ],
)
async def test_a_usage_error_comes_before_any_connection(call, words, said):
    done = await call(*words.split())
    assert done.status == 2
    assert said in done.err


def test_durations():
    texts = ["0", ".5", "90", "250ms", "1h30m", "2d"]
    assert [parse_duration(text, "--wait") for text in texts] == [0, 0.5, 90, 0.25, 5400, 172800]

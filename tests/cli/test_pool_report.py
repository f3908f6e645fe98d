"""``pool report``, and the reading of a lock's past that it shares with ``timeline``."""

import asyncio
import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from temporal_threads import LockLostError, LockTimeoutError
from temporal_threads.cli.history_files import read_history
from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.past.ledger import Ledger, MemberRecord, Period, RequestRecord
from temporal_threads.locks.status.past.reader import LockPast, Window, read_past
from temporal_threads.locks.status.past.runs import RunFinder, RunHistory
from temporal_threads.locks.status.past.usage import usage_of
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.proto.locks_pb2 import Group, Request, Ticket
from temporal_threads.runtime.tuning import Tuning
from tests.cli import locking
from tests.histories import store
from tests.locks import lab as lab_fixtures
from tests.locks.support import Lock, reset, revoke, sleeper
from tests.support import until

call, place, lab = locking.call, locking.place, lab_fixtures.lab
# The server's times are rounded down to a millisecond.
ROUNDING = 0.005


@dataclass
class Between:
    """The test's own record of a moment: the times before and after the call that caused it."""

    earliest: float
    latest: float


async def timed(awaitable):
    began = time.time()
    result = await awaitable
    return result, Between(began, time.time())


def assert_adds_up(seconds, *spans):
    """Check a total against the shortest and the longest that those spans can have been."""
    least = sum(ended.earliest - began.latest for began, ended in spans)
    most = sum(ended.latest - began.earliest for began, ended in spans)
    assert 0 < least - ROUNDING <= seconds <= most + ROUNDING


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def instant():
    now = time.time()
    return Between(now, now)


@pytest.fixture
def report(call, place, runner):
    return lambda *words: call(*place, "pool", "report", runner.temporal.task_queue, "r", *words)


@pytest.mark.tuning(lock_idle_seconds=0.2)
async def test_a_report_agrees_with_the_callers_own_record(runner, report):
    lab, pool, direct = lab_fixtures.Lab(runner), Lock(runner, "pool"), Lock(runner, resource="b")
    linux = {"os": "linux"}

    async def queued(waiters, request):
        """Start a caller, and give its task and the moment of its request."""
        began, task = time.time(), asyncio.ensure_future(request)
        await pool.until(1, waiters)
        return task, Between(began, time.time())

    async with runner.temporal.plugin.serve_locks(runner.client):
        await lab.pool.add("a", labels=linux)
        await lab.pool.add_all(["b", "c"], labels={"os": "mac"})
        first, first_granted = await timed(lab.pool.acquire(600, labels=linux))
        waiting, second_asked = await queued(1, lab.pool.acquire(600, labels=linux))

        # The member's mutex has two runs, with an idle exit between them.
        direct_spans = []
        for _ in range(2):
            lease, locked = await timed(lab.mutex.lock("b", 600))
            await direct.until(1, 0)
            direct_spans.append((locked, (await timed(lease.unlock()))[1]))
            await direct.handle.result()

        # The pool continues as new at its first drain, and is then terminated, and then reset.
        _, drained = await timed(lab.pool.drain("c", reason="battery"))
        middle = instant()
        await pool.handle.terminate()
        with pytest.raises(LockTimeoutError):
            await lab.pool.acquire(600, labels=linux, wait_timeout=0.5)
        await pool.until(1, 1)
        rewound = await reset(runner, pool.handle, "marker_recorded")

        async def rolled_over():
            return not is_running(await describe(runner.client, pool.id, rewound.run_id))

        await until(rolled_over)
        _, restored = await timed(lab.pool.restore("c"))
        await pool.until(1, 1)
        _, first_released = await timed(first.unlock())
        second = await waiting
        second_granted = Between(first_released.earliest, time.time())
        hopeless, last_asked = await queued(1, lab.pool.acquire(600, labels={"os": "bsd"}))
        await pool.until(1, 1)
        end = instant()
        hopeless.cancel()
        await asyncio.wait([hopeless])
        await second.unlock()

    whole = (await report("--json", "--since", "1h", "--until", iso(end.latest))).json
    a, b, c = whole["members"]
    assert_adds_up(a["held_seconds"], (first_granted, first_released), (second_granted, end))
    assert_adds_up(b["direct_seconds"], *direct_spans)
    assert_adds_up(c["drained_seconds"], (drained, restored))
    assert [(m["leases"], m["lost"]) for m in (a, b, c)] == [(2, 0), (0, 0), (0, 0)]
    assert (b["held_seconds"], c["utilisation"], whole["cut_short"]) == (0, 0, False)
    waits = whole["waits"]
    assert (waits["granted"], waits["gave_up"], waits["waiting"]) == (2, 1, 1)
    assert_adds_up(waits["p95_seconds"], (second_asked, second_granted))
    longest = whole["longest_waits"][0]
    assert (longest["wants"], longest["members"]) == ([linux], ["a"])
    assert (longest["who"], longest["seconds"]) == (runner.client.identity, waits["p95_seconds"])
    [still] = [wait for wait in whole["longest_waits"] if wait["outcome"] == "waiting"]
    assert still["wants"] == [{"os": "bsd"}]
    assert_adds_up(still["seconds"], (last_asked, end))

    # A lease, a drain and a wait each began before this window, and went on after it.
    window = ["--since", iso(middle.latest), "--until", iso(restored.earliest)]
    part = (await report("--json", *window)).json
    a, b, c = part["members"]
    length = pytest.approx(restored.earliest - middle.latest, abs=ROUNDING)
    assert (a["held_seconds"], b["idle_seconds"], c["drained_seconds"]) == (length, length, length)
    assert [m["utilisation"] for m in (a, b, c)] == [1, 0, None]
    assert (part["utilisation"], part["waits"]["granted"], part["waits"]["waiting"]) == (0.5, 0, 1)
    text = (await report(*window)).out
    assert "Utilisation: 50%\nWaits: 0 granted; 1 still waiting; 1 gave up\n" in text


async def test_callers_that_closed_or_lost_their_leases(runner, lab, report):
    pool = await Lock(runner, "pool").prepare()
    with pytest.raises(LockLostError):
        async with lab.pool.acquire(600):
            await revoke(pool)
            await asyncio.Future()
    async with runner.worker(sleeper):
        holder = await pool.held_by(sleeper, "a", grace=0)
        waiter = await pool.awaited_by(sleeper, "b")
    await waiter.terminate()
    closed = await waiter.describe()
    found = (await report("--json")).json
    [wait] = [each for each in found["longest_waits"] if each["who"] == waiter.id]
    asked = datetime.fromisoformat(wait["asked_at"])
    assert wait["outcome"] == "gave up"
    assert wait["seconds"] == pytest.approx((closed.close_time - asked).total_seconds(), abs=0.002)
    assert (found["members"][0]["leases"], found["members"][0]["lost"]) == (2, 1)
    await holder.terminate()
    assert (await report("--json")).json["members"][0]["lost"] == 2


async def test_a_mutex_has_the_leases_that_a_pool_granted(runner, lab):
    await lab.pool.add("r")
    async with lab.pool.acquire(600) as by_pool:
        pass
    async with lab.mutex.lock("r", 600) as directly:
        now = round(time.time() * 1000)
        address = Address("mutex", runner.temporal.task_queue, "r")
        past = await read_past(runner.client, address, now - 600_000, now, tuning=Tuning())
    assert [(each.token, each.outcome) for each in past.requests] == [(directly.token, "held")]
    assert [(r.token, r.outcome) for r in past.other_leases["r"]] == [(by_pool.token, "released")]


@pytest.mark.parametrize("kind", ["mutex", "semaphore"])
async def test_readers_and_permits_are_held_side_by_side(runner, lab, kind):
    lock = Lock(runner, kind)

    def take():
        if kind == "mutex":
            return lab.mutex.lock("r", 600, shared=True)
        return lab.semaphore.acquire("r", 600, permits=4, count=2)

    # Each is taken in a task of its own, since a task cannot read twice.
    leases = [await asyncio.create_task(_awaited(take)) for _ in range(2)]
    for holders, lease in zip((1, 0), reversed(leases), strict=True):
        await lease.unlock()
        await lock.until(holders, 0)
    now, address = round(time.time() * 1000), Address(kind, lock.namespace, "r")
    past = await read_past(runner.client, address, now - 600_000, now, tuning=Tuning())
    outer, inner = past.requests
    assert outer.granted_ms < inner.granted_ms < inner.freed_ms < outer.freed_ms
    assert [each.outcome for each in past.requests] == ["released", "released"]


async def _awaited(take):
    return await take()


async def test_a_window_that_is_cut_short_says_so(runner, lab, report, monkeypatch):
    async def nothing_listed(self, lock_ids):
        return {lock_id: [] for lock_id in lock_ids}

    assert "no record of pool" in (await report()).err
    pool = await Lock(runner, "pool").prepare()
    first_run = (await pool.handle.describe()).run_id
    async with lab.pool.acquire(600):
        pass
    await lab.pool.drain("r")

    async def rolled_over():
        return (await pool.handle.describe()).run_id != first_run

    await until(rolled_over)
    # Visibility may lag by any time, and the runs are then found by their links.
    monkeypatch.setattr(RunFinder, "listed", nothing_listed)
    found = (await report("--json")).json
    assert (found["cut_short"], found["waits"]["granted"]) == (False, 1)
    assert "cut short" in (long := (await report("--since", "4000d")).out)
    assert "because the namespace's retention is" in long

    # The server takes 20 s to delete a run.
    async def without_first_run(client, lock_id, run_id):
        return None if run_id == first_run else await describe(client, lock_id, run_id)

    monkeypatch.setattr("temporal_threads.locks.status.past.runs.describe", without_first_run)
    found = (await report("--json")).json
    assert (found["cut_short"], found["waits"]["granted"]) == (True, 0)
    assert found["notes"][0].endswith("because the server has deleted an earlier run.")


def recorded(name):
    """Follow the histories of a lock that the first release recorded."""
    lock_id = "pool:ns:bots" if name.startswith("pool") else "mutex:ns:r"
    runs = []
    for file in store.files(name):
        events = read_history(str(file), None).events
        names = events[0].workflow_execution_started_event_attributes.input.payloads[1:2]
        if "Mutex" in file.name and json.loads(names[0].data) == lock_id.split(":")[-1]:
            runs.append(RunHistory.of(events))
    ledger = Ledger(lock_id)
    runs.sort(key=lambda run: run.closed_ns)
    ledger.follow(runs, TableConfig.of(Tuning()), round(time.time() * 1000))
    return ledger.requests


@pytest.mark.parametrize(
    ("name", "released", "others"),
    [
        ("lock_recovery", ["first", "second", "third"], {}),
        ("reset_lock", ["earlier", "first", "second"], {}),
        ("pool_rollover", ["earlier", "first", "second", "later"], {}),
        ("grant_undeliverable", ["first", "last"], {"skipped": "gave up", "stays": "lost"}),
        (
            "lease_loss",
            [],
            dict.fromkeys(["expires", "blockless", "terminated", "revoked"], "lost"),
        ),
    ],
)
def test_histories_of_the_first_release(name, released, others):
    records = recorded(name)
    outcomes = sorted((record.ticket.workflow_id, record.outcome) for record in records)
    assert outcomes == sorted((dict.fromkeys(released, "released") | others).items())
    for record in filter(lambda record: record.granted_ms, records):
        assert record.asked_ms <= record.granted_ms <= record.ended_ms <= record.freed_ms


def test_the_figures():
    def record(asked, granted=0, freed=0, **terms):
        ticket = Ticket(workflow_id="w", request=Request(**terms))
        return RequestRecord(ticket, asked * 1000, granted * 1000, freed * 1000, freed * 1000)

    # Twenty waits of 1 to 20 s, a group that counts once, and a try that does not count.
    requests = [record(200 - n, 200, 200) for n in range(1, 21)]
    requests += [record(150, group=Group(id="g", index=n, size=2)) for n in (0, 1)]
    requests += [record(150, only_if_free=True), record(10, 20, 30), record(50, 90, 120)]
    for each in requests:
        each.member = "a"
    member = MemberRecord({}, [Period(0, 260_000)], [Period(110_000, 140_000)])
    # Two readers overlap each other and the drain, and the last lease outlasts the membership.
    direct = {"a": [record(1, 130, 160), record(1, 150, 170), record(1, 250, 290)]}
    address, window = Address("pool", "n", "p"), Window(100_000, 300_000)
    past = LockPast(address, window, False, True, requests, {"a": member}, direct, [])
    usage = usage_of(past, longest=1)
    [a] = usage.members
    assert (a.held_seconds, a.drained_seconds, a.direct_seconds, a.idle_seconds) == (20, 20, 40, 80)
    assert a.utilisation == usage.utilisation == round(60 / 140, 4)
    waits = usage.waits
    assert (waits.granted, waits.waiting, waits.median_seconds, waits.p95_seconds) == (
        20,
        1,
        10.5,
        19,
    )
    assert [(wait.seconds, len(wait.wants)) for wait in usage.longest_waits] == [(150, 2)]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("pool report n p --since soon", "--since takes"),
        ("pool report n p --since 2027-13-01", "such as 2027-01-31T09:00Z"),
        ("pool report n p --since 1h --until 2h", "earlier than --until"),
        ("timeline", "give workflow IDs"),
        ("timeline w --pool n p", "give workflow IDs"),
        ("timeline w --since 1h", "go with --pool"),
    ],
)
async def test_a_usage_error_comes_before_any_connection(call, words, said):
    done = await call(*words.split())
    assert done.status == 2
    assert said in done.err

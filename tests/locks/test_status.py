"""The ``status`` methods, and the details that a lock shows in the Web UI."""

import dataclasses
from datetime import UTC, datetime, timedelta

import pytest

from temporal_threads import DrainStatus, Mutex, ResourcePool, thread
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.reader import LockReading
from temporal_threads.locks.status.summary import status_of
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.table import Table
from temporal_threads.observe.record.lock_table import lock_details
from temporal_threads.proto.locks_pb2 import Drain, Group, Member, Request, State, Ticket
from temporal_threads.runtime.tuning import Tuning
from tests.locks.lab import asks, queue
from tests.locks.support import Lock
from tests.support import gate, own_name


async def test_waiters_are_listed_in_the_order_in_which_they_are_then_served(runner, lab):
    lock = Lock(runner)
    terms = {"low": {"priority": 5}, "plain": {}, "urgent": {"priority": 1, "shared": True}}
    async with runner.worker(asks):
        async with lab.mutex.lock("r", 600, shared=True) as lease:
            # A reader that goes first is admitted at once, so a writer has to be ahead of it.
            terms = {"writer": {"priority": 1}, **terms}
            callers = {n: await queue(lock, asks, n, "mutex", each) for n, each in terms.items()}
            status = await lab.mutex.status("r")
            [holder] = status.holders
            assert (holder.shared, holder.token) == (True, lease.token)
            assert holder.deadline == lease.deadline == holder.granted_at + timedelta(seconds=600)
        runner.open(*terms)
        for handle in callers.values():
            await runner.result(handle)
    assert runner.trace == ["writer", "urgent", "plain", "low"]
    assert [waiter.who for waiter in status.waiters] == [callers[n].id for n in runner.trace]
    assert [(w.priority, w.shared) for w in status.waiters] == [
        (1, False),
        (1, True),
        (3, False),
        (5, False),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        holder.token = 0


async def test_a_semaphore_has_its_callers_size_until_it_is_resized(lab):
    assert (await lab.semaphore.status("r")).permits is None
    async with lab.semaphore.acquire("r", None, permits=3, count=2):
        status = await lab.semaphore.status("r")
        assert (status.permits, status.resized, status.holders[0].count) == (3, False, 2)
        assert status == await lab.semaphore.status("r")
        await lab.semaphore.resize("r", permits=8)
        status = await lab.semaphore.status("r")
        assert (status.permits, status.resized) == (8, True)


@thread
async def takes_a_pair() -> None:
    pool = ResourcePool(own_name(), "r")
    async with pool.acquire_all([{"kind": "phone"}, {"kind": "host"}], 60, same=["rack"]):
        await gate("pair")


async def test_a_pool_shows_holders_drains_and_a_group_as_one_waiter(runner, lab):
    for name in ("phone", "host"):
        await lab.pool.add(name, labels={"kind": name, "rack": "1"})
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    await lab.pool.drain("phone", reason="battery", by="ann")
    async with runner.worker(takes_a_pair), lab.mutex.lock("host", None) as lease:
        pair = await queue(Lock(runner, "pool"), takes_a_pair, requests=2)
        status = await lab.pool.status()
    host, phone = status.members
    assert (host.state, host.holder.token, host.drain) == ("held directly", lease.token, None)
    assert (phone.state, phone.labels) == ("drained", {"kind": "phone", "rack": "1"})
    assert phone.drain == DrainStatus(by="ann", reason="battery", at=phone.drain.at)
    assert before <= phone.drain.at <= status.read_at
    [waiter] = status.waiters
    assert (waiter.who, waiter.count, waiter.same) == (pair.id, 2, ("rack",))
    assert waiter.wants == ({"kind": "phone"}, {"kind": "host"})
    assert waiter.why == "it needs a member that is drained"


@thread
async def looks() -> str:
    try:
        await Mutex(own_name()).status("r")
    except RuntimeError as error:
        return str(error)


async def test_a_workflow_is_told_to_use_an_activity(runner):
    assert "call it in an activity" in await runner.run(looks)


def ticket(name, place=0, asked_ms=0, **terms):
    request = Request(id=f"{name}{place}", run_id=name, **terms)
    return Ticket(workflow_id=name, request=request, place=place, asked_ms=asked_ms)


def waiters_of(kind, state):
    return status_of(LockReading(Address(kind, "n", "r"), state, [], "q", True, 3_600_000)).waiters


def test_a_waiter_that_has_aged_is_listed_at_its_present_level():
    now = round(datetime.now(UTC).timestamp() * 1000)
    tickets = [ticket("old", 1, now - 11_000_000, priority=5), ticket("new", 2, now)]
    tickets.append(ticket("urgent", 3, now, priority=1))
    assert [(w.who, w.priority, w.level) for w in waiters_of("mutex", State(waiters=tickets))] == [
        ("urgent", 1, 1),
        ("old", 5, 2),
        ("new", 3, 3),
    ]


def test_each_waiter_of_a_pool_has_its_reason():
    def pair(name, place, **group):
        return [
            ticket(name, place + n, group=Group(id="g", index=n, size=2, **group)) for n in (0, 1)
        ]

    members = [Member(name=name, labels={"rack": name}) for name in "ab"]
    members.append(Member(name="c", labels={"rack": "c"}, drain=Drain(by="ann")))
    tickets = [*pair("w", 1, same=["rack"]), *pair("x", 3), pair("y", 5)[0]]
    tickets += [ticket("z", 7, labels={"rack": "a"}), ticket("z", 8, labels={"rack": "c"})]
    assert [w.why for w in waiters_of("pool", State(members=members, waiters=tickets))] == [
        "no 2 different members match and have the same rack",
        "the members that it needs are not all free",
        "the rest of its group has not arrived",
        "a is kept for a group that is ahead",
        "the one member that matches, c, is drained",
    ]


def details_of(state, *messages):
    table = Table(state, TableConfig.of(Tuning()), policy_for)
    for message in messages:
        table.apply(message, 1_000)
    return lock_details(table).replace(", since 1970-01-01 00:00:01 UTC", "").splitlines()


def test_the_web_ui_lists_the_queue_in_rank_with_its_terms():
    callers = [ticket("a", shared=True), ticket("b"), ticket("c", priority=1)]
    lines = details_of(State(next_token=1), *callers)
    assert lines[2] == "- workflow a, shared, token 1"
    assert lines[-2:] == ["1. workflow c, priority 1", "2. workflow b"]
    lines = details_of(State(next_token=1), ticket("a", permits=3, count=2))
    assert lines[2].startswith("- workflow a, 2 permits, token")


def test_the_web_ui_shows_a_group_once_and_each_drain():
    drained = Member(name="m", drain=Drain(by="ann", reason="[x](y)", at_ms=1_000))
    parts = [ticket("a", n + 2, priority=2, group=Group(id="g", index=n, size=2)) for n in (0, 1)]
    lines = details_of(State(pool=True, next_token=1, members=[drained]), ticket("b"), *parts)
    assert lines[5:8] == ["1. workflow a, 2 members together, priority 2", "2. workflow b", ""]
    assert "- m, by ann: `[x](y)`" in lines


@pytest.mark.tuning(status_answer_seconds=3600)
async def test_a_script_that_has_stopped_serving_locks_does_not_wait_for_its_own_answer(runner):
    bots = ResourcePool(runner.temporal.task_queue, "r", client=runner.client)
    await bots.add("bot-1")
    status = await bots.status()
    assert ([member.name for member in status.members], status.served) == (["bot-1"], False)

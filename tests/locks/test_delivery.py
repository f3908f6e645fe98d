"""Requests reach their locks, however many they are or slow the server is, or are refused."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import LockError, ResourcePool, Semaphore, ThreadsPlugin, thread
from temporal_threads.locks.delivery import activity as delivery
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import VERSION, Address
from temporal_threads.proto.locks_pb2 import Release
from tests import support
from tests.locks.support import Terms, holder
from tests.support import events, own_name


@thread
async def takes_many(kind: str, count: int) -> int:
    if kind == "mutexes":
        requests = [support.mutex().lock(f"r{n}", None) for n in range(count)]
    else:
        requests = [Semaphore(own_name()).acquire("r", None, permits=count) for _ in range(count)]
    return len(await asyncio.gather(*requests))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"),
    [
        ("permits", 120),
        pytest.param("permits", 500, marks=pytest.mark.full_size),
        pytest.param("mutexes", 1000, marks=[pytest.mark.full_size, pytest.mark.timeout(600)]),
    ],
)
async def test_many_requests_at_once_are_spread_over_workflow_tasks(runner, kind, count):
    async with runner.running(takes_many, kind, count) as handle:
        assert await runner.result(handle) == count
    assert len(await events(handle, "timer_fired")) >= (count - 1) // 50


@pytest.mark.parametrize("kind", ["mutexes", "permits"])
async def test_a_slow_server_does_not_make_a_delivery_start_over(runner, monkeypatch, kind):
    async def slowly(*args):
        await asyncio.sleep(0.3)
        await deliver(*args)

    monkeypatch.setattr(delivery, "deliver", slowly)
    async with runner.worker(takes_many):
        # The local activity gets 2 s, which is less than eight messages take one after another.
        handle = await runner.start(takes_many, kind, 8, task_timeout=timedelta(seconds=4))
        assert await runner.result(handle) == 8


@thread
async def adds_and_locks() -> str:
    pool = ResourcePool(own_name(), "r")
    await pool.add("bot")
    async with pool.acquire(60) as lease:
        return lease.resource


@pytest.mark.parametrize("status", ["PERMISSION_DENIED", "UNAUTHENTICATED", "NOT_FOUND"])
async def test_expired_credentials_only_delay_a_workflows_messages(runner, monkeypatch, status):
    denied = set()

    async def denied_once(client, task_queue, message, *args):
        if (kind := message.WhichOneof("message")) not in denied:
            denied.add(kind)
            raise RPCError("Request unauthorized.", RPCStatusCode[status], b"")
        await deliver(client, task_queue, message, *args)

    monkeypatch.setattr(delivery, "deliver", denied_once)
    assert await runner.run(adds_and_locks) == "bot"
    assert denied == {"member", "request"}


async def start_on(runner, kind, task_queue):
    """Leave a free lock's workflow running on ``task_queue``."""
    address = Address(kind, runner.temporal.task_queue, "r")
    message = Release(version=VERSION, id="earlier")
    await deliver(runner.client, task_queue, delivery_of(address, message))


@thread
async def asks(how: str) -> str:
    with pytest.raises(LockError) as refusal:
        if how == "add":
            await ResourcePool(own_name(), "r").add("r")
        else:
            await Terms(how).take()
    return str(refusal.value)


@pytest.mark.tuning(server_patience_seconds=0.5)
@pytest.mark.parametrize("how", ["mutex", "semaphore", "pool", "add"])
async def test_a_lock_on_a_task_queue_that_nobody_serves_is_refused_with_the_cause(runner, how):
    await start_on(runner, "pool" if how == "add" else how, "a fleet that has left")
    assert "'a fleet that has left', which no worker serves" in await runner.run(asks, how)


async def test_a_lock_on_another_task_queue_works_while_that_is_served(runner):
    other = ThreadsPlugin(lock_task_queue=f"{runner.temporal.task_queue}-other")
    runner.open("a")
    async with other.serve_locks(runner.client):
        await start_on(runner, "mutex", other.lock_task_queue)
        assert isinstance(await runner.run(holder, "a", Terms()), int)

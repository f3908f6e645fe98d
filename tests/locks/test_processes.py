"""Holders outside workflows."""

import asyncio
import sys
from asyncio.subprocess import PIPE

import pytest
from temporalio import activity, workflow
from temporalio.client import Client

from temporal_threads import (
    LimitError,
    LockError,
    LockLostError,
    LockTimeoutError,
    Mutex,
    Semaphore,
    ThreadsPlugin,
    thread,
)
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.in_process.proxy import ProxyClient
from temporal_threads.locks.protocol import RECALL_SIGNAL, REVOKE_SIGNAL, encode
from temporal_threads.locks.server.host import Host
from temporal_threads.locks.server.proxy_workflow import ProxyWorkflow
from temporal_threads.proto.locks_pb2 import Revoke
from temporal_threads.proto.proxy_pb2 import ProxyStart
from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import DevServer
from tests.locks.support import Lock, holder, signals
from tests.locks.variants import also_for
from tests.support import MINUTE, stretched, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("held", "wanted"),
    [("mutex", None), ("pool", None), ("mutex", "mutex"), ("pool", "pool"), ("pool", "mutex")],
)
async def test_a_process_stays_to_serve_only_if_the_lock_passes_on(
    runner, mutex, monkeypatch, held, wanted
):
    stays = []
    monkeypatch.setattr(Host, "stay_for_hand_off", lambda: stays.append(True))
    lock = await Lock(runner, held).prepare()
    async with runner.worker(holder), lock.take():
        if wanted:
            await Lock(runner, wanted).awaited_by(holder, "next")
        if wanted and wanted != held:
            await until(lambda: signals(lock.handle, RECALL_SIGNAL))
    assert bool(stays) == bool(wanted)


@also_for("urgent", "count", "resized", "lock_all", "acquire_all")
async def test_processes_and_workflows_share_one_queue(runner, lock):
    async def script():
        async with lock.take() as lease:
            await runner.add("script")
            await lock.until(1, 1)
            await runner.add("script leaves")
            return lease.token

    async with runner.worker(holder):
        first = await lock.held_by(holder, "a")
        middle = asyncio.create_task(script())
        state = await lock.until(1, 1)
        assert state.waiters[0].request.holder == runner.client.identity
        last = await lock.awaited_by(holder, "b")
        runner.open("a", "b")
        assert await runner.result(first) < await middle < await runner.result(last)
    assert runner.trace == ["a", "a leaves", "script", "script leaves", "b", "b leaves"]


@also_for("count", "lock_all", "acquire_all")
async def test_a_waiter_that_times_out_or_is_cancelled_withdraws(runner, lock):
    async with runner.worker(holder):
        await lock.held_by(holder, "a")
        for wait_timeout in (0, 0.2):
            with pytest.raises(LockTimeoutError):
                await lock.take(wait_timeout=wait_timeout)
        waiter = asyncio.ensure_future(lock.take())
        await lock.until(1, 1)
        waiter.cancel()
        await asyncio.wait([waiter])
        assert waiter.cancelled()
        assert not (await lock.state()).waiters


async def test_it_needs_only_a_server_and_a_plain_client(temporal_server, runner):
    mutex = Mutex(runner.temporal.task_queue, client=await Client.connect(temporal_server.address))
    lease = await asyncio.wait_for(mutex.lock("r", None), 60)
    assert (lease.held, lease.resource, lease.deadline) == (True, "r", None)
    assert await mutex.try_lock("r", 60) is None
    with pytest.raises(RuntimeError, match="already holds it"):
        await mutex.lock("r", 60)
    await lease.unlock()
    await lease.unlock()
    async with await mutex.try_lock("r", 60) as again:
        assert again.token > lease.token
        with pytest.raises(RuntimeError, match="already holds it"):
            await asyncio.create_task(relock(mutex))


async def relock(mutex):
    await mutex.lock("r", 60)


async def test_refusals_keep_their_class(runner):
    semaphore = Semaphore(runner.temporal.task_queue, client=runner.client)
    async with semaphore.acquire("r", 60, permits=2):
        with pytest.raises(LockError, match="in use with permits=2") as refusal:
            await semaphore.acquire("r", 60, permits=3)
    assert refusal.value.resource == "r"


@pytest.mark.parametrize("cause", ["unlock_timeout", "an operator"])
async def test_a_lost_lease_cancels_its_block_and_the_lock_waits_for_it_to_stop(
    runner, mutex, cause
):
    seconds = stretched(3) if cause == "unlock_timeout" else 60
    async with runner.worker(holder):
        with pytest.raises(LockLostError, match=cause):
            async with mutex.take(seconds, grace=60) as lease:
                try:
                    await mutex.awaited_by(holder, "next")
                    if cause == "an operator":
                        await mutex.handle.signal(REVOKE_SIGNAL, encode(Revoke()))
                    await asyncio.Future()
                finally:
                    assert not lease.held
                    await mutex.until(1, 1)
                    await runner.add("stopped")
        assert asyncio.current_task().cancelling() == 0
        await runner.seen("next")
    assert runner.trace == ["stopped", "next"]


async def test_a_holder_that_ignores_its_loss_keeps_the_lock_until_it_is_forced(runner, mutex):
    async def only_reported():
        return any(ticket.released and ticket.running for ticket in (await mutex.state()).holders)

    async with runner.worker(holder):
        lease = await mutex.take(stretched(1), grace=0.2)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Future()
        await mutex.awaited_by(holder, "next")
        await until(only_reported)
        assert not runner.trace
        await mutex.handle.signal(REVOKE_SIGNAL, encode(Revoke(force=True)))
        await runner.seen("next")
        with pytest.raises(LockLostError):
            await lease.unlock()
        await lease.unlock()


@also_for("reader", "lock_all", "acquire_all")
async def test_extend_carries_it_past_its_first_deadline(runner, lock):
    async with lock.take(stretched(2), grace=0) as lease:
        first = lease.deadline
        await lease.extend(60)
        assert (lease.deadline - first).total_seconds() == 60
        async with runner.worker(holder):
            waiter = await runner.start(holder, "b", lock.rivals_terms(wait_timeout=stretched(2.5)))
            assert await runner.result(waiter) == "LockTimeoutError"


@activity.defn
async def locks_in_an_activity(namespace: str) -> int:
    async with Mutex(namespace, client=activity.client()).lock("r", 60) as lease:
        return lease.token


@thread
async def calls_it(namespace: str) -> int:
    return await workflow.execute_activity(
        locks_in_an_activity, namespace, start_to_close_timeout=MINUTE
    )


async def test_an_activity_can_hold_a_lock(runner):
    async with runner.running(
        calls_it, runner.temporal.task_queue, activities=[locks_in_an_activity]
    ) as run:
        token = await runner.result(run)
        assert (await Lock(runner).until(0, 0)).next_token == token + 1


SCRIPT = """
import asyncio, sys
from temporalio.client import Client
from temporal_threads import Mutex, ThreadsPlugin
from temporal_threads.runtime.tuning import Tuning

async def main(address, task_queue, namespace):
    plugin = ThreadsPlugin(lock_task_queue=task_queue, tuning=Tuning(heartbeat_timeout_seconds=3))
    client = await Client.connect(address, plugins=[plugin])
    lease = await Mutex(namespace, client=client).lock("r", None, grace=0.1)
    print("holding", flush=True)
    sys.stdin.readline()  # Blocks the event loop, as scripts do.

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("end", ["killed", "returns"])
async def test_a_script_that_ends_without_unlocking_frees_the_lock(temporal_server, runner, end):
    mutex = Lock(runner)
    words = [temporal_server.address, runner.temporal.plugin.lock_task_queue, mutex.namespace]
    script = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SCRIPT, *words, stdin=PIPE, stdout=PIPE
    )
    try:
        assert await script.stdout.readline() == b"holding\n"
        async with runner.worker(holder):
            # This wait is longer than the heartbeat timeout, which a live holder must outlast.
            waiter = await runner.start(holder, "early", mutex.terms(wait_timeout=4))
            assert await runner.result(waiter) == "LockTimeoutError"
            await mutex.awaited_by(holder, "next")
            if end == "killed":
                script.kill()
            await script.communicate(b"\n")
            await runner.seen("next")
    finally:
        if script.returncode is None:
            script.kill()
            await script.wait()


KEEPS_THE_GIL = """
import asyncio, ctypes, sys
from temporalio.client import Client
from temporal_threads import Mutex, ThreadsPlugin
from temporal_threads.runtime.tuning import Tuning

async def main(address, task_queue, namespace):
    tuning = Tuning(heartbeat_timeout_seconds=1)
    plugin = ThreadsPlugin(lock_task_queue=task_queue, host_locks=False, tuning=tuning)
    client = await Client.connect(address, plugins=[plugin])
    async with Mutex(namespace, client=client).lock("r", 60, grace=0, patience=60) as lease:
        ctypes.PyDLL(None).sleep(2)
        await lease.extend(1)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_patience_carries_a_lease_through_a_call_that_keeps_the_gil(temporal_server, mutex):
    queue = mutex.runner.temporal.plugin.lock_task_queue
    words = ["-c", KEEPS_THE_GIL, temporal_server.address, queue, mutex.namespace]
    script = await asyncio.create_subprocess_exec(sys.executable, *words)
    assert await script.wait() == 0


async def test_a_holder_that_cannot_reach_the_server_gives_its_lease_up():
    plugin = ThreadsPlugin(tuning=Tuning(heartbeat_timeout_seconds=3, server_patience_seconds=0.1))
    async with DevServer() as server:
        mutex = Mutex("n", client=await Client.connect(server.address, plugins=[plugin]))
        with pytest.raises(LockLostError, match="has not confirmed it for 3 s"):
            async with mutex.lock("r", None):
                await server.kill()
                await asyncio.Future()


async def test_patience_carries_a_lease_through_an_outage_that_ends_another(tmp_path):
    plugin = ThreadsPlugin(tuning=Tuning(heartbeat_timeout_seconds=3, server_patience_seconds=0.1))
    async with DevServer(db_file=tmp_path / "db") as server:
        mutex = Mutex("n", client=await Client.connect(server.address, plugins=[plugin]))
        async with mutex.lock("patient", 600, patience=120) as lease:
            with pytest.raises(LockLostError, match="its patience"):
                async with mutex.lock("hasty", None):
                    await server.kill()
                    await asyncio.Future()
            await server.start()
            await lease.extend(1)
            assert lease.held


@pytest.fixture
def slow_process(monkeypatch):
    """Make this process fetch each answer long after its proxy has had it."""
    update = ProxyClient._update

    async def late(self, *args):
        await asyncio.sleep(0.7)
        return await update(self, *args)

    monkeypatch.setattr(ProxyClient, "_update", late)


async def test_a_refusal_waits_for_a_slow_process_to_fetch_it(runner, slow_process):
    semaphore = Semaphore(runner.temporal.task_queue, client=runner.client)
    async with semaphore.acquire("r", None, permits=1):
        assert await semaphore.try_acquire("r", 60, permits=1) is None
        with pytest.raises(LockError, match="in use with permits=1"):
            await semaphore.acquire("r", 60, permits=2)


async def test_a_lease_too_short_to_reach_its_process_is_an_error(mutex, monkeypatch):
    update = ProxyClient._update

    async def after_the_lease_has_ended(self, call, *args):
        answer = await update(self, call, *args)
        return await update(self, call, answer.HELD) if answer.phase == answer.HELD else answer

    monkeypatch.setattr(ProxyClient, "_update", after_the_lease_has_ended)
    with pytest.raises(LockLostError, match="longer unlock_timeout"):
        await mutex.take(0.3, grace=0)


@pytest.mark.tuning(max_extensions=1)
async def test_extensions_stop_short_of_the_servers_limits(mutex):
    async with mutex.take() as lease:
        await lease.extend(1)
        with pytest.raises(LimitError, match="unlock_timeout=None"):
            await lease.extend(1)
        assert lease.held


async def test_the_same_name_on_another_server_is_another_lock(mutex):
    async with DevServer() as server, mutex.take() as here:
        other = Mutex(mutex.namespace, client=await Client.connect(server.address))
        async with other.lock("r", 60) as there:
            assert here.held and there.held


async def test_a_process_that_hosts_no_locks_warns_when_nobody_does(
    temporal_server, runner, caplog
):
    plugin = ThreadsPlugin(
        lock_task_queue=runner.temporal.plugin.lock_task_queue,
        host_locks=False,
        tuning=Tuning(heartbeat_timeout_seconds=4),
    )
    client = await Client.connect(temporal_server.address, plugins=[plugin])
    asking = asyncio.ensure_future(Mutex(runner.temporal.task_queue, client=client).lock("r", 60))

    async def warned():
        return "No worker serves the lock task queue" in caplog.text

    await until(warned)
    async with runner.temporal.plugin.serve_locks(runner.client), await asking as lease:
        assert lease.held


async def abandoned_proxy(runner, mutex):
    """A proxy that holds the lock for a process which sends no heartbeat."""
    start = ProxyStart(version=1, kind="mutex", namespace=mutex.namespace.encode(), resource=b"r")
    start.heartbeat_timeout_ms = 3000
    handle = await plain_client(runner.client).start_workflow(
        ProxyWorkflow.run,
        encode(start),
        id=f"lock-proxy:{mutex.namespace}",
        task_queue=runner.temporal.plugin.lock_task_queue,
    )
    await handle.execute_update(ProxyWorkflow.watch, 0)
    return handle


async def test_a_dead_processs_proxy_that_is_cancelled_still_lets_go(runner, mutex):
    handle = await abandoned_proxy(runner, mutex)
    assert [ticket.workflow_id for ticket in (await mutex.state()).holders] == [handle.id]
    await handle.cancel()
    await mutex.until(0, 0)
    async with mutex.take(wait_timeout=0) as lease:
        assert lease.held


async def test_trying_succeeds_after_the_only_host_has_died_holding(runner, monkeypatch):
    mutex = Lock(runner)

    async def activities():
        return (await handle.describe()).raw_description.pending_activities

    async def started():
        return [each for each in await activities() if each.HasField("last_started_time")]

    async def timed_out():
        return not await activities()

    async with runner.temporal.plugin.serve_locks(runner.client):
        handle = await abandoned_proxy(runner, mutex)
        await until(started)
    await until(timed_out)
    hosts, start_host = [], Host.__init__
    monkeypatch.setattr(Host, "__init__", lambda *args: hosts.append(start_host(*args)))
    async with mutex.take(wait_timeout=0) as lease:
        assert lease.held
    # A host that stopped between the two requests could drop a workflow task of the lock.
    assert len(hosts) == 1

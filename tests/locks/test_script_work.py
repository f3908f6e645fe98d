"""Work under a script's or an activity's own lease, and locks that its callers hold."""

import asyncio
import threading
from asyncio.subprocess import PIPE
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError

from temporal_threads import LockLostError, Mutex, Semaphore, ThreadsPlugin, spawn, thread
from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import DevServer
from tests.locks.support import Lock, revoke, take
from tests.support import MINUTE, own_name, until, where


class Work:
    """Ways to start work that a cancel does not stop. Each runs until ``finish`` is called."""

    def __init__(self):
        self.started, self._may_end = threading.Event(), threading.Event()
        self._process = None

    def block(self):
        self.started.set()
        self._may_end.wait(60)

    async def to_thread(self):
        await asyncio.to_thread(self.block)

    async def own_executor(self):
        executor = ThreadPoolExecutor(1)
        call = asyncio.get_running_loop().run_in_executor(executor, self.block)
        executor.shutdown(wait=False)
        await call

    async def subprocess(self):
        self._process = await asyncio.create_subprocess_exec("cat", stdin=PIPE)
        self.started.set()
        await self._process.wait()

    async def bare_task(self):
        self._task = asyncio.create_task(self._slow_to_stop())
        await asyncio.Future()

    async def task_of_a_task(self):
        self._outer_task = asyncio.create_task(self.bare_task())
        await asyncio.Future()

    async def _slow_to_stop(self):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            while not self._may_end.is_set():
                await asyncio.sleep(0.02)

    async def has_started(self):
        return self.started.is_set()

    def finish(self):
        self._may_end.set()
        if self._process:
            self._process.stdin.close()


WAYS = ["to_thread", "own_executor", "subprocess", "bare_task", "task_of_a_task"]


@pytest.fixture
async def work():
    work = Work()
    yield work
    work.finish()


async def reported_after_the_release(lock):
    """Wait until only a report keeps the lock from moving on, and give its text."""

    async def reported():
        [ticket] = (await lock.state()).holders
        return ticket.released and ticket.running and ticket.running[0].what

    return await until(reported)


@pytest.mark.parametrize("way", WAYS)
async def test_work_that_outlasts_a_lost_lease_keeps_the_lock(mutex, work, way):
    async def script():
        async with mutex.take(grace=0):
            await getattr(work, way)()

    running = asyncio.create_task(script())
    await until(work.has_started)
    await revoke(mutex)
    with pytest.raises(LockLostError):
        await running
    assert await reported_after_the_release(mutex) == f"a script on {mutex.runner.client.identity}"
    work.finish()
    await mutex.until(0, 0)


@pytest.mark.parametrize("form", ["block", "finally", "failed task"])
async def test_the_sibling_of_a_failed_branch_keeps_the_lock(mutex, work, form, caplog):
    async def fail():
        await until(work.has_started)
        raise KeyError

    async def script():
        lease = await asyncio.wait_for(mutex.take(), 60)
        if form == "block":
            async with lease:
                await asyncio.gather(work.to_thread(), fail())
        try:
            await asyncio.gather(work.to_thread(), fail())
        finally:
            if form == "finally":
                await lease.unlock()

    async def said_so():
        return "stays taken until" in caplog.text

    with pytest.raises(KeyError):
        await asyncio.create_task(script())
    await until(said_so)
    assert len((await mutex.state()).holders) == 1
    work.finish()
    await mutex.until(0, 0)


async def test_only_what_is_left_on_purpose_at_a_normal_end_is_free(mutex, work):
    async with mutex.take():
        daemon = asyncio.create_task(work.subprocess())
        await until(work.has_started)
    assert not (await mutex.state()).holders
    assert not daemon.done()

    async with mutex.take():
        work.started.clear()
        given_up = asyncio.create_task(work.to_thread())
        await until(work.has_started)
        given_up.cancel()
    assert len((await mutex.state()).holders) == 1
    work.finish()
    await daemon
    await mutex.until(0, 0)


async def test_a_failed_block_spares_the_tasks_that_were_not_started_in_it(mutex):
    async def fail_in(lease):
        async with lease:
            raise KeyError

    before = asyncio.create_task(asyncio.Event().wait())
    lease = await mutex.take()
    beside = asyncio.create_task(asyncio.Event().wait())
    with pytest.raises(KeyError):
        await asyncio.create_task(fail_in(lease))
    assert not before.cancelling() and not beside.cancelling()
    before.cancel()
    beside.cancel()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["unlock_timeout", "an operator"])
async def test_a_script_that_is_blocked_when_it_loses_its_lease_keeps_the_lock(mutex, work, cause):
    async def script():
        with pytest.raises(LockLostError):
            async with mutex.take(2 if cause == "unlock_timeout" else 60, grace=0, patience=2):
                work.block()

    async def past_its_grace():
        [ticket] = (await mutex.state()).holders
        # The report is renewed every second at most, and lasts for three.
        return any(w.until_ms - w.lasts_ms > ticket.free_at_ms > 0 for w in ticket.running)

    running = asyncio.create_task(asyncio.to_thread(asyncio.run, script()))
    await until(work.has_started)
    if cause == "an operator":
        await revoke(mutex)
    await until(past_its_grace)
    work.finish()
    await running
    await mutex.until(0, 0)


@pytest.mark.slow
async def test_a_blocked_script_keeps_the_lock_after_an_outage_that_ends_its_lease(tmp_path, work):
    plugin = ThreadsPlugin(tuning=Tuning(heartbeat_timeout_seconds=2))
    async with DevServer(db_file=tmp_path / "db") as server:
        mutex = Mutex("n", client=await Client.connect(server.address, plugins=[plugin]))
        leases = []

        async def script():
            with pytest.raises(LockLostError, match="its patience"):
                async with mutex.lock("r", None, grace=0) as lease:
                    leases.append(lease)
                    work.block()

        async def long_lost():
            return asyncio.get_running_loop().time() > leases[0]._proxy.valid_until + 3

        running = asyncio.create_task(asyncio.to_thread(asyncio.run, script()))
        await until(work.has_started)
        await server.kill()
        # A heartbeat that reached the new server before its timers ran would save the lease.
        leases[0]._proxy.heartbeat = partial(asyncio.sleep, 0)
        await until(long_lost)
        await server.start()
        proxy = mutex._client.get_workflow_handle(leases[0]._proxy.grant.lease.workflow_id)
        await proxy.result()
        assert await mutex.try_lock("r", 60) is None
        work.finish()
        await running
        async with mutex.lock("r", 60):
            pass


@activity.defn
async def hands_a_lease_on(namespace: str) -> bool:
    async def helper():
        return await Mutex(namespace, client=activity.client()).lock("r", None)

    lease = await asyncio.create_task(helper())
    await lease.extend(1)
    return lease.held


@thread
async def calls_hands_a_lease_on() -> bool:
    return await workflow.execute_activity(
        hands_a_lease_on, own_name(), start_to_close_timeout=MINUTE
    )


async def test_in_an_activity_a_lease_that_is_handed_on_ends_with_the_activity(runner):
    async with runner.running(calls_hands_a_lease_on, activities=[hands_a_lease_on]) as run:
        assert await runner.result(run)
        await Lock(runner).until(0, 0)


@activity.defn
async def locks(namespace: str, kind: str) -> None:
    async with take(kind, namespace=namespace, client=activity.client()):
        pass


@activity.defn
async def takes_a_second_permit(namespace: str) -> None:
    async with Semaphore(namespace, client=activity.client()).acquire("r", 60, permits=2):
        pass


@thread
async def locks_in_an_activity(kind: str) -> str:
    # The default retry policy would try for ever, unless the error forbids that.
    try:
        await workflow.execute_activity(
            locks, args=[own_name(), kind], start_to_close_timeout=MINUTE
        )
    except ActivityError as error:
        return str(error.cause)
    return "locked"


@thread
async def holds_above(held: str, wanted: str, depth: int) -> str:
    """Take a lock above a child thread, at depth 2, and a plain child workflow, at depth 1."""

    async def below():
        if depth == 0:
            return await locks_in_an_activity(wanted)
        if depth == 1:
            return await workflow.execute_child_workflow(
                holds_above.workflow.run, args=["", wanted, 0], id=f"{own_name()}-plain"
            )
        return await spawn(holds_above, "", wanted, depth - 1, placement=where("child"))

    if not held:
        return await below()
    async with take(held):
        return await below()


@pytest.mark.parametrize(
    ("held", "wanted", "depth"),
    [
        ("mutex", "mutex", 0),
        ("semaphore", "semaphore", 0),
        ("pool", "mutex", 0),
        ("mutex", "mutex", 2),
    ],
)
async def test_an_activity_that_locks_what_a_workflow_above_it_holds_fails_at_once(
    runner, held, wanted, depth
):
    await Lock(runner, held).prepare()
    said = await runner.run(holds_above, held, wanted, depth, activities=[locks])
    assert "the workflow that started this activity, or one above it, already holds it" in said


@thread
async def holds_one_of_two_permits() -> str:
    async with Semaphore(own_name()).acquire("r", 60, permits=2):
        await workflow.execute_activity(
            takes_a_second_permit, own_name(), start_to_close_timeout=MINUTE
        )
        return await locks_in_an_activity("mutex")


async def test_an_activity_can_take_another_permit_and_another_lock(runner):
    activities = [locks, takes_a_second_permit]
    assert await runner.run(holds_one_of_two_permits, activities=activities) == "locked"

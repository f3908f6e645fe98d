"""A lock does not move on while a worker reports that work under an ended lease still runs."""

import asyncio
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import SharedStateManager, Worker

from temporal_threads import ItemFailedError, ThreadsPlugin, for_each, thread
from tests.locks.support import Terms, holder, reset, revoke, signals
from tests.support import MINUTE, ONCE, RUNNER, events, until

with workflow.unsafe.imports_passed_through():
    from temporal_threads.locks import protocol
    from temporal_threads.locks.in_activity import guard, sightings
    from temporal_threads.proto.locks_pb2 import Revoke
    from temporal_threads_dev_server import DevServer
    from tests.locks import blocking_work
    from tests.locks.blocking_work import ACTIVITIES, appears

GRACE = 1.5
SECOND = timedelta(seconds=1)
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="descendants are found in /proc")


@thread
async def works(way: str, args: list[str], terms: Terms, task_queue: str | None) -> None:
    async with terms.take():
        with suppress(ActivityError):
            await start(way, args, task_queue)


async def start(way, args, task_queue):
    if way == "batch":
        await for_each(blocking_work.item, args, start_to_close_timeout=MINUTE)
        return
    if way == "stopping_item":
        items = [[], args, []]
        options = {"start_to_close_timeout": MINUTE, "batch_size": 3}
        with suppress(ItemFailedError):
            await for_each(blocking_work.stopping_item, items, **options)
        return
    *manner, name = way.split()
    options = {"start_to_close_timeout": SECOND if "timed-out" in manner else MINUTE}
    options["retry_policy"] = (
        RetryPolicy(timedelta(milliseconds=1)) if "retried" in manner else ONCE
    )
    if "local" in manner:
        await workflow.execute_local_activity(name, args=args, **options)
    else:
        await workflow.execute_activity(name, args=args, task_queue=task_queue, **options)


class Scene:
    """A holder whose work cannot be stopped, and a waiter behind it."""

    def __init__(self, runner, directory):
        self.runner = runner
        self.directory = directory
        self.stack = AsyncExitStack()

    async def serve(self, executor=None, **options):
        executor = self.stack.enter_context(executor or ThreadPoolExecutor(100))
        worker = self.runner.worker(
            works, holder, activities=ACTIVITIES, activity_executor=executor, **options
        )
        await self.stack.enter_async_context(worker)
        self.stack.callback(self.let_end)

    async def begin(self, lock, way, *args, task_queue=None, **terms):
        terms = lock.terms(grace=GRACE, **terms)
        arguments = [str(self.directory), *args]
        self.first = await self.runner.start(works, way, arguments, terms, task_queue)
        await self.runner.temporal.unless_task_fails(appears(self.directory, "started"))
        self.token = (await lock.until(1, 0)).holders[0].token
        await lock.awaited_by(holder, "b")

    def let_end(self):
        (self.directory / "may-end").touch()

    async def outlasts_the_grace_period(self, lock):
        """Wait until the lock has heard a report after its grace period, and still waits."""

        async def kept():
            [ticket] = (await lock.state()).holders
            assert ticket.token == self.token, "the lock has moved on"
            heard = [work.until_ms - work.lasts_ms for work in ticket.running]
            return 0 < ticket.free_at_ms < max(heard, default=0)

        await self.runner.temporal.unless_task_fails(until(kept))

    async def ends_before_the_next_grant(self, lock):
        await self.outlasts_the_grace_period(lock)
        self.let_end()
        await self.runner.seen("b")
        assert (self.directory / "ended").exists()


@pytest.fixture
async def scene(runner, tmp_path):
    scene = Scene(runner, tmp_path)
    async with scene.stack:
        yield scene


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        "sync",
        "local sync",
        "polls_a_process",
        "batch",
        "to_thread",
        "local to_thread",
        "own_threads",
        "own_processes",
        "async_subprocess",
        "ignores_cancels",
        pytest.param("kills_a_wrapper", marks=ON_LINUX),
        pytest.param("async_kills_a_wrapper", marks=ON_LINUX),
        pytest.param("returns_once_cancelled", marks=ON_LINUX),
    ],
)
async def test_work_that_outlives_its_lease_keeps_the_lock(scene, mutex, way):
    await scene.serve()
    await scene.begin(mutex, way)
    await revoke(mutex)
    await scene.ends_before_the_next_grant(mutex)


async def test_an_activity_in_a_process_pool_keeps_the_lock(scene, mutex):
    context = get_context("spawn")
    manager = scene.stack.enter_context(context.Manager())
    await scene.serve(
        ProcessPoolExecutor(1, context),
        shared_state_manager=SharedStateManager.create_from_multiprocessing(manager),
        max_concurrent_activities=1,
    )
    await scene.begin(mutex, "sync")
    await revoke(mutex)
    await scene.ends_before_the_next_grant(mutex)


async def test_an_activity_that_blocks_its_workers_event_loop_keeps_the_lock(scene, mutex):
    runner, bot_queue = scene.runner, f"{mutex.namespace}-bot"

    async def bot():
        async with Worker(
            runner.client, task_queue=bot_queue, activities=[blocking_work.blocks_the_loop]
        ):
            await appears(scene.directory, "may-end")

    serving = asyncio.ensure_future(asyncio.to_thread(asyncio.run, bot()))
    scene.stack.push_async_callback(asyncio.wait_for, serving, None)
    await scene.serve()
    await scene.begin(mutex, "blocks_the_loop", task_queue=bot_queue)
    await revoke(mutex)
    await scene.ends_before_the_next_grant(mutex)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lock", "ending"),
    [
        ("mutex", "deadline"),
        ("semaphore", "terminated"),
        ("pool", "revoked"),
        ("reader", "terminated"),
        ("count", "revoked"),
        ("lock_all", "deadline"),
    ],
    indirect=["lock"],
)
async def test_any_lock_waits_however_the_lease_ends(scene, lock, ending):
    await scene.serve()
    await scene.begin(lock, "sync", unlock_timeout=3 if ending == "deadline" else 60)
    if ending == "terminated":
        await scene.first.terminate()
    elif ending == "revoked":
        await revoke(lock)
    await scene.ends_before_the_next_grant(lock)


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        ("timed-out sync",),
        ("timed-out retried sync_at_first",),
        ("timed-out local sync",),
        ("timed-out retried local sync_at_first",),
        ("leaves_a_thread", "gives up"),
        ("leaves_a_thread", "fails"),
        pytest.param(("stops_a_wrapper", "fails"), marks=ON_LINUX),
        pytest.param(("stopping_item", "fails"), marks=ON_LINUX),
        pytest.param(("kills_after_failing",), marks=ON_LINUX),
    ],
    ids=" ".join,
)
async def test_work_that_its_holder_no_longer_waits_for_keeps_the_lock(scene, mutex, way):
    await scene.serve()
    await scene.begin(mutex, *way)
    await scene.runner.result(scene.first)
    await scene.ends_before_the_next_grant(mutex)


@pytest.mark.parametrize("way", ["leaves_a_thread", "stops_a_wrapper", "stopping_item"])
async def test_a_daemon_left_at_a_normal_return_is_free_and_nothing_is_reported(scene, mutex, way):
    await scene.serve()
    arguments = [str(scene.directory), "detaches"]
    await scene.runner.result(await scene.runner.start(works, way, arguments, Terms(), None))
    await mutex.until(0, 0)
    assert not await signals(mutex.handle, protocol.REPORT_SIGNAL)


async def test_a_process_that_the_activity_only_signals_is_not_its_work(scene, mutex):
    await scene.serve()
    directory = str(scene.directory)
    helper = scene.stack.enter_context(subprocess.Popen(blocking_work.wrapped(directory)))
    scene.stack.callback(scene.let_end)
    blocking_work.HELPERS[directory] = helper
    await appears(directory, "started")
    first = await scene.runner.start(works, "signals_a_helper", [directory], Terms(), None)
    await scene.runner.result(first)
    assert not await signals(mutex.handle, protocol.REPORT_SIGNAL)
    await mutex.until(0, 0)


@ON_LINUX
async def test_the_worker_logs_the_processes_that_keep_the_lock(scene, mutex, caplog):
    async def logged():
        return re.findall(r"until these processes exit: (\d+) ", caplog.text)

    await scene.serve()
    await scene.begin(mutex, "stops_a_wrapper", "fails")
    [pid] = await until(logged)
    assert str(scene.directory) in Path(f"/proc/{pid}/cmdline").read_text()


async def test_a_report_starts_the_successor_of_a_terminated_lock(scene, mutex):
    await scene.serve()
    await scene.begin(mutex, "sync")
    await scene.first.terminate()
    await scene.outlasts_the_grace_period(mutex)
    await mutex.handle.terminate()
    await until(lambda: signals(mutex.handle, protocol.REPORT_SIGNAL))

    async def restarted():
        return (await mutex.handle.describe()).close_time is None

    await until(restarted)
    await scene.ends_before_the_next_grant(mutex)


async def test_a_lock_that_is_reset_to_before_the_grant_still_waits(scene, mutex):
    await scene.serve()
    await scene.begin(mutex, "sync")
    await revoke(mutex)
    await scene.outlasts_the_grace_period(mutex)
    await reset(scene.runner, mutex.handle, "workflow_execution_started")
    await scene.ends_before_the_next_grant(mutex)


async def test_a_forced_release_overrides_the_reports(scene, mutex):
    await scene.serve()
    await scene.begin(mutex, "sync")
    await mutex.handle.signal(protocol.REVOKE_SIGNAL, protocol.encode(Revoke(force=True)))
    await scene.runner.seen("b")
    assert not (scene.directory / "ended").exists()


class FullExecutor(ThreadPoolExecutor):
    """An executor whose one thread is taken until the test frees it."""

    def __init__(self, directory):
        super().__init__(1)
        self.directory = directory / "occupant"
        self.directory.mkdir()
        super().submit(blocking_work.block, str(self.directory))
        self.queued = []

    def submit(self, *args):
        self.queued.append(super().submit(*args))
        return self.queued[-1]

    async def has_a_queue(self):
        return self.queued

    def free(self):
        (self.directory / "may-end").touch()


@pytest.mark.parametrize("thread_is_freed", ["at once", "never"])
async def test_an_activity_that_waits_for_a_thread_when_its_lease_ends_never_starts(
    scene, mutex, thread_is_freed
):
    executor = FullExecutor(scene.directory)
    await scene.serve(executor)
    scene.stack.callback(executor.free)
    # With a long grace period the thread is free before the guard's next regular check.
    terms = Terms(grace=60 if thread_is_freed == "at once" else GRACE)
    first = await scene.runner.start(works, "sync", [str(scene.directory)], terms, None)
    await until(executor.has_a_queue)
    await revoke(mutex)
    await until(lambda: events(first, "activity_task_cancel_requested"))
    if thread_is_freed == "at once":
        executor.free()
    assert (await scene.runner.error(first)).type == "LockLostError"
    assert not (scene.directory / "started").exists()


@thread
async def gates(count: int, terms: Terms) -> None:
    options = {"start_to_close_timeout": MINUTE, "retry_policy": ONCE}
    async with terms.take():
        await asyncio.gather(
            *(workflow.execute_activity("gate", str(n), **options) for n in range(count))
        )


async def test_a_guard_that_breaks_stops_its_activity(runner, mutex, monkeypatch):
    async def broken(*args):
        raise KeyError("a bug")

    async with runner.running(gates, 1, Terms(grace=GRACE)) as handle:
        await runner.seen("0")
        monkeypatch.setattr(sightings, "describe", broken)
        error = (await runner.error(handle)).cause
    assert error.type == "LeaseUnconfirmed"
    assert "a bug" in error.message


async def test_the_attempts_under_a_lease_share_their_checks(runner, mutex, monkeypatch):
    described, verdicts = [], []
    describe, verdict = sightings.describe, guard.Guard.verdict

    async def checked_thrice():
        return len(verdicts) >= 3 * 40

    async with runner.running(gates, 40, Terms(grace=2)) as handle:
        await runner.seen(*map(str, range(40)))
        monkeypatch.setattr(sightings, "describe", lambda *a: described.append(a) or describe(*a))
        monkeypatch.setattr(guard.Guard, "verdict", lambda g: verdicts.append(g) or verdict(g))
        await until(checked_thrice)
        # A check describes the lock and the holder, and guards may be in two groups.
        assert 0 < len(described) <= 4 * 2 * 2
        runner.open(*map(str, range(40)))
        await runner.result(handle)
    assert not await signals(mutex.handle, protocol.REPORT_SIGNAL)


@thread
async def outlasts_an_outage() -> int:
    async with Terms(unlock_timeout=None, grace=1).take():
        return await workflow.execute_activity("once", start_to_close_timeout=timedelta(hours=5))


@pytest.mark.slow
@pytest.mark.starts_server
async def test_a_failure_for_an_outage_is_sent_only_once_the_server_is_back(tmp_path, monkeypatch):
    running, asked_in_vain = asyncio.Event(), []
    server_answers = guard.Guard.server_answers

    @activity.defn
    async def once() -> int:
        if activity.info().attempt == 1:
            running.set()
            await asyncio.Future()
        return activity.info().attempt

    async def noting(self):
        asked_in_vain.append(not await server_answers(self))
        return not asked_in_vain[-1]

    async def is_held_back():
        return any(asked_in_vain)

    monkeypatch.setattr(guard.Guard, "server_answers", noting)
    async with DevServer(db_file=tmp_path / "db") as server:
        client = await Client.connect(server.address, plugins=[ThreadsPlugin()])
        options = {"workflows": [outlasts_an_outage.workflow], "workflow_runner": RUNNER}
        async with Worker(client, task_queue="q", activities=[once], **options):
            run = outlasts_an_outage.workflow.run
            handle = await client.start_workflow(run, id="job", task_queue="q")
            await running.wait()
            await server.kill()
            await until(is_held_back)
            await server.start()
            assert await handle.result() > 1
            assert not asked_in_vain[-1]

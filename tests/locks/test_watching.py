"""A lock's host watches its holders, so that waiting adds nothing to any history."""

from contextlib import AsyncExitStack

import pytest
from temporalio import workflow
from temporalio.api.taskqueue.v1 import PollerInfo
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import REQUEST_LOCK_SIGNAL_NAME
from temporal_threads.client.lookup import describe
from temporal_threads.locks.protocol import CLOSED_SIGNAL
from temporal_threads.locks.server import holding_runs, services, watcher
from temporal_threads.locks.server.peers import BRIEF_BUILD_ID, BUILD_ID, Peers
from temporal_threads.locks.server.watcher import HolderWatcher
from temporal_threads.locks.status.query import recent_pollers
from temporal_threads.runtime.waker import WAKE_SIGNAL
from tests.locks.support import Lock, Terms, holder, signals, sleeper
from tests.support import events, until

# No lease ends by itself here, so only a watch can free the lock before the test times out.
FOR_EVER = {"unlock_timeout": None, "grace": 0}


@pytest.fixture
def polled(monkeypatch):
    """The workflow IDs for whose closing a host has begun a poll, once for each poll."""
    polled, poll = [], HolderWatcher._is_open_after_poll

    async def noted(self, run):
        polled.append(run.workflow_id)
        return await poll(self, run)

    monkeypatch.setattr(HolderWatcher, "_is_open_after_poll", noted)
    return polled


async def is_polled(polled, handle, times=1):
    async def reached():
        return polled.count(handle.id) >= times

    await until(reached)


async def test_a_waiter_costs_no_probe_and_no_short_timer(runner, lock, polled):
    async with runner.worker(sleeper, holder):
        first = await lock.held_by(sleeper, "a", **FOR_EVER)
        await lock.awaited_by(holder, "b")
        await is_polled(polled, first)
        timers = await events(lock.handle, "timer_started")
        await first.terminate()
        await runner.seen("b")
    assert timers
    assert all(timer.start_to_fire_timeout.seconds > 20 for timer in timers)
    assert await signals(lock.handle, CLOSED_SIGNAL)


async def test_a_member_is_watched_for_a_caller_that_waits_at_its_mutex(runner, mutex):
    pool = await Lock(runner, "pool").prepare()
    async with runner.worker(sleeper, holder):
        first = await pool.held_by(sleeper, "a", **FOR_EVER)
        await mutex.awaited_by(holder, "b")
        await first.terminate()
        await runner.seen("b")
    assert await signals(pool.handle, CLOSED_SIGNAL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", ["stops, then another starts", "stops beside another", "crashes"]
)
async def test_another_host_takes_the_watch_over(runner, monkeypatch, polled, ending):
    mutex, plugin = Lock(runner), runner.temporal.plugin
    plugin.host_locks = False
    other = await type(runner.client).connect(runner.client.service_client.config.target_host)

    async def nothing(*args):
        pass

    # Each of the two ways to move a watch has to work alone.
    monkeypatch.setattr(HolderWatcher, "hand_over" if ending == "crashes" else "take_over", nothing)
    async with runner.worker(sleeper, holder), AsyncExitStack() as later:
        async with plugin.serve_locks(runner.client):
            first = await mutex.held_by(sleeper, "a", **FOR_EVER)
            await mutex.awaited_by(holder, "b")
            await is_polled(polled, first)
            if ending == "stops beside another":
                await later.enter_async_context(plugin.serve_locks(other))
            await until(lambda: listed_as_watched(runner, mutex))
        if ending != "stops beside another":
            await later.enter_async_context(plugin.serve_locks(other))
        await first.terminate()
        await runner.seen("b")
    # The waiter's repeat of its request would also have moved the watch.
    assert len(await signals(mutex.handle, REQUEST_LOCK_SIGNAL_NAME)) == 2


async def listed_as_watched(runner, lock):
    query = f"WorkflowId = '{lock.id}' AND TemporalChangeVersion IS NOT NULL"
    runs = [run async for run in runner.client.list_workflows(query)]
    return any("lock-watch" in str(run.search_attributes) for run in runs)


@pytest.mark.tuning(host_look_seconds=0.2)
@pytest.mark.parametrize("listing", ["goes stale", "was forgotten"])
async def test_a_host_takes_over_from_one_that_has_died(runner, monkeypatch, polled, listing):
    mutex, plugin, dead = Lock(runner), runner.temporal.plugin, []
    plugin.host_locks = False
    address = runner.client.service_client.config.target_host
    other = await type(runner.client).connect(address, identity="survivor")
    take_over, took_over = HolderWatcher.take_over, []

    async def without_the_dead(*args):
        return [each for each in await recent_pollers(*args) if each.identity not in dead]

    async def noted(*args):
        await take_over(*args)
        took_over.append(args)

    async def nothing(*args):
        pass

    async def survivor_has_begun():
        return took_over

    monkeypatch.setattr(services, "recent_pollers", without_the_dead)
    monkeypatch.setattr(HolderWatcher, "hand_over", nothing)
    monkeypatch.setattr(HolderWatcher, "take_over", noted)
    async with runner.worker(sleeper, holder), AsyncExitStack() as later:
        async with plugin.serve_locks(runner.client, briefly=True):
            first = await mutex.held_by(sleeper, "a", **FOR_EVER)
            await mutex.awaited_by(holder, "b")
            await until(lambda: listed_as_watched(runner, mutex))
            if listing == "goes stale":
                # The survivor's first wake goes to the host that is about to die.
                await later.enter_async_context(plugin.serve_locks(other))
                await until(survivor_has_begun)
                await mutex.state()
        dead.append(runner.client.identity)
        if listing == "was forgotten":
            await later.enter_async_context(plugin.serve_locks(other))
        await first.terminate()
        await runner.seen("b")
    assert len(await signals(mutex.handle, REQUEST_LOCK_SIGNAL_NAME)) == 2


async def test_a_lock_whose_host_lives_is_not_woken(runner, mutex):
    queue = runner.temporal.plugin.lock_task_queue

    async def wakes():
        received = await signals(mutex.handle, WAKE_SIGNAL)
        return len([signal for signal in received if signal.identity == "onlooker"])

    address = runner.client.service_client.config.target_host
    client = await type(runner.client).connect(address, identity="onlooker")
    onlooker = HolderWatcher(lambda: client, keep_seconds=60)
    async with runner.worker(sleeper, holder):
        await mutex.held_by(sleeper, "a", **FOR_EVER)
        await mutex.awaited_by(holder, "b")
        await until(lambda: listed_as_watched(runner, mutex))
        await onlooker.take_over(queue, {runner.client.identity})
        assert await wakes() == 0
        await onlooker.take_over(queue, {"another"})
        assert await wakes() == 1


def test_only_hosts_that_have_polled_lately_count():
    def poller(identity, build_id, at):
        capabilities = {"build_id": build_id}
        return PollerInfo(
            identity=identity,
            last_access_time={"seconds": at},
            worker_version_capabilities=capabilities,
        )

    pollers = [poller("a", BUILD_ID, 800), poller("b", BRIEF_BUILD_ID, 1000)]
    pollers += [poller("c", BUILD_ID, 950), poller("d", "the release's hash", 800)]
    assert Peers.of(pollers) == Peers(frozenset("bc"), leader="c", has_older=False)
    assert Peers.of([*pollers, poller("e", "the release's hash", 990)]).has_older


@pytest.mark.tuning(host_look_seconds=0.1)
async def test_an_older_host_that_comes_later_keeps_the_gates_closed(runner, mutex, monkeypatch):
    looks = []

    async def with_an_older_one(*args):
        looks.append(args)
        return [PollerInfo(identity="old", worker_version_capabilities={"build_id": "a hash"})]

    async def has_looked():
        return len(looks) > 1

    runner.open("before")
    async with runner.worker(holder):
        await runner.result(await runner.start(holder, "before", Terms(resource="another")))
        monkeypatch.setattr(services, "recent_pollers", with_an_older_one)
        await until(has_looked)
        await mutex.held_by(holder, "a")
        await mutex.awaited_by(holder, "b")
    markers = await events(mutex.handle, "marker_recorded")
    assert "core_patch" not in [marker.marker_name for marker in markers]


@pytest.mark.parametrize("why", ["too many polls", "polls are refused", "a describe is refused"])
async def test_a_holder_is_noticed_without_a_poll(runner, monkeypatch, why):
    mutex, refused = Lock(runner), []

    async def refuses_polls(*args):
        refused.append("poll")
        raise RPCError("not now", RPCStatusCode.RESOURCE_EXHAUSTED, b"")

    async def refuses_once(*args):
        if "describe" not in refused:
            refused.append("describe")
            raise RPCError("not now", RPCStatusCode.PERMISSION_DENIED, b"")
        return await describe(*args)

    monkeypatch.setattr(watcher, "_DESCRIBE_SECONDS", 0.1)
    monkeypatch.setattr(watcher, "closes_during_poll", refuses_polls)
    if why == "too many polls":
        monkeypatch.setattr(watcher, "_MAX_POLLS", 0)
    elif why == "a describe is refused":
        monkeypatch.setattr(holding_runs, "describe", refuses_once)
    async with runner.worker(sleeper, holder):
        first = await mutex.held_by(sleeper, "a", **FOR_EVER)
        await mutex.awaited_by(holder, "b")
        await first.terminate()
        await runner.seen("b")
    assert ("poll" in refused) == (why != "too many polls")
    assert await signals(mutex.handle, CLOSED_SIGNAL)


@workflow.defn
class GoLike:
    """Keeps the grant that it got under its workflow ID when it continues as new."""

    def __init__(self):
        self.goes_on = False

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: self.goes_on)
        workflow.continue_as_new()

    @workflow.signal
    def go_on(self) -> None:
        self.goes_on = True


async def test_a_go_caller_keeps_the_lock_when_it_continues_as_new(runner, mutex, polled):
    runner.open("before")
    async with runner.worker(GoLike, holder):
        await runner.result(await runner.start(holder, "before", Terms()))
        caller = await runner.start(GoLike)
        await mutex.handle.signal(REQUEST_LOCK_SIGNAL_NAME, caller.id)
        await mutex.awaited_by(holder, "b")
        await is_polled(polled, caller)
        await caller.signal(GoLike.go_on)
        await is_polled(polled, caller, times=2)
        assert await signals(mutex.handle, CLOSED_SIGNAL) == []
        await runner.client.get_workflow_handle(caller.id).terminate()
        await until(lambda: signals(mutex.handle, CLOSED_SIGNAL))


async def test_a_script_does_not_wake_other_locks(runner, monkeypatch):
    took_over, plugin = [], runner.temporal.plugin

    async def noted(self, task_queue):
        took_over.append(task_queue)

    monkeypatch.setattr(HolderWatcher, "take_over", noted)
    for _ in range(2):
        async with Lock(runner).take():
            assert took_over == []
    async with plugin.serve_locks(runner.client), Lock(runner).take():
        assert took_over == [plugin.lock_task_queue]

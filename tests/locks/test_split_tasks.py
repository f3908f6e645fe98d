"""Workflow tasks that are completed while their lock message is still on its way.

A replay merges such a task with the next one, unless it or the task before it has sent a command.
The splitter's workers have no cache, so they replay a run before each of its tasks.
"""

import asyncio
import time
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import CancelledError

from temporal_threads import ACQUIRE_LOCK_SIGNAL_NAME, spawn, thread
from tests.locks.support import Lock, Terms, holder, signals
from tests.support import MINUTE, events, note, until

with workflow.unsafe.imports_passed_through():
    from temporal_threads.locks.delivery import activity as delivery
    from temporal_threads.locks.delivery import workflow as sending
    from temporal_threads.locks.in_workflow import outbox
    from temporal_threads.locks.protocol import NOTICE_SIGNAL, RELEASE_SIGNAL
    from temporal_threads.locks.server import host, lock_workflow
    from temporal_threads.runtime import timers
    from temporal_threads.runtime.waker import WAKE_SIGNAL
    from tests.locks.splitting import TASK_TIMEOUT, TaskSplitter, kinds_of_events

pytestmark = pytest.mark.slow


@pytest.fixture
def splitter(monkeypatch):
    return TaskSplitter(monkeypatch)


@workflow.defn
class OnDemand:
    """Takes a lock, in a new thread, whenever a signal says so."""

    def __init__(self):
        self.orders = []

    @workflow.run
    async def run(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self.orders)
            while self.orders:
                if (order := self.orders.pop(0)) == "end":
                    return
                if order != "nothing":
                    spawn(self.use, order)

    async def use(self, terms: Terms) -> None:
        async with terms.take():
            await note(terms.resource)

    @workflow.signal
    def take(self, terms: Terms) -> None:
        self.orders.append(terms)

    @workflow.signal
    def do(self, order: str) -> None:
        self.orders.append(order)


async def until_idle(handle, sent):
    """Wait until the run has sent this many signals, and its latest task has sent no command."""

    async def is_idle():
        kinds = await kinds_of_events(handle)
        receipts = kinds.count("external_workflow_execution_signaled")
        return receipts == sent and kinds[-1] == "workflow_task_completed"

    await until(is_idle)


async def until_signalled(handle, times, name=ACQUIRE_LOCK_SIGNAL_NAME):
    async def has_them():
        return len(await signals(handle, name)) >= times

    await until(has_them)


async def marker_counts(handle):
    """Count a run's markers of patches, of cancelled local activities, and of other ones."""
    markers = await events(handle, "marker_recorded")
    patches = sum(each.marker_name == "core_patch" for each in markers)
    cancelled = sum(each.HasField("failure") for each in markers)
    return patches, cancelled, len(markers) - patches - cancelled


async def ask_again(runner, splitter, terms):
    """Give a run that has had the lock once, and whose second request is being held up."""
    handle = await runner.start(OnDemand, task_timeout=TASK_TIMEOUT)
    await handle.signal(OnDemand.take, terms)
    await until_idle(handle, 1)
    splitter.hold_next("request")
    await handle.signal(OnDemand.take, terms)
    return handle


async def end(runner, handle):
    await handle.signal(OnDemand.do, "end")
    await runner.result(handle)


async def test_a_grant_comes_between_the_halves_of_the_task_that_asked(runner, splitter, lock):
    async with runner.worker(OnDemand, **splitter.worker_options):
        handle = await ask_again(runner, splitter, lock.terms())
        async with splitter.gap(handle):
            await until_signalled(handle, 2)
        await end(runner, handle)
    assert runner.trace == ["r", "r"]
    assert len(await signals(handle, ACQUIRE_LOCK_SIGNAL_NAME)) == 2
    assert len(await events(handle, "timer_started")) == 1


async def test_the_cause_of_another_request_comes_between_the_halves(runner, splitter, mutex):
    async with runner.worker(OnDemand, **splitter.worker_options), mutex.take():
        handle = await runner.start(OnDemand, task_timeout=TASK_TIMEOUT)
        await handle.signal(OnDemand.take, Terms(resource="first"))
        await until_idle(handle, 1)
        splitter.hold_next("request")
        await handle.signal(OnDemand.take, Terms())
        async with splitter.gap(handle):
            await handle.signal(OnDemand.take, Terms(resource="other"))
        await runner.seen("other")
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
    assert runner.trace == ["first", "other"]


@pytest.mark.tuning(first_repeat_seconds=1)
async def test_a_grant_comes_between_the_halves_of_a_repeat(runner, splitter, mutex, monkeypatch):
    # A repeat starts no timer if another event's task finds it due before the late alarm does.
    call_at = timers.call_at
    monkeypatch.setattr(timers, "call_at", lambda run, at, ring: call_at(run, at + 600, ring))
    async with runner.worker(OnDemand, **splitter.worker_options):
        lease = await mutex.take()
        handle = await runner.start(OnDemand, task_timeout=TASK_TIMEOUT)
        await handle.signal(OnDemand.take, Terms())
        await until(lambda: events(handle, "timer_started"))
        due_at = time.time() + 1
        await handle.signal(WAKE_SIGNAL)
        await until_idle(handle, 0)
        splitter.hold_next("request")
        await asyncio.sleep(due_at - time.time())
        await handle.signal(OnDemand.do, "nothing")
        async with splitter.gap(handle):
            await lease.unlock()
            await until_signalled(handle, 1)
        await end(runner, handle)
    assert runner.trace == ["r"]


@thread
async def crowd(size: int) -> None:
    async def take_turn():
        async with Terms().take():
            await note("r")

    for _ in range(size):
        spawn(take_turn)


@pytest.mark.parametrize(("pauses", "size"), [(outbox, 51), (sending, 2)], ids=["many", "slow"])
async def test_a_grant_comes_while_a_backlog_of_requests_goes_on(
    runner, splitter, mutex, monkeypatch, pauses, size
):
    # Sending pauses after 50 messages, or when its activity has run out of time. A longer pause
    # leaves room for a task with no command.
    monkeypatch.setattr(pauses, "SHORTEST_TIMER_SECONDS", 3)
    if pauses is sending:
        # With this clock, the activity's time is up after each message.
        clock = SimpleNamespace(monotonic=partial(next, count(time.monotonic(), 60)))
        monkeypatch.setattr(delivery, "time", clock)

    async def has_paused():
        return len(await events(handle, "timer_started")) == 2

    async with runner.worker(crowd, **splitter.worker_options):
        lease = await mutex.take()
        handle = await runner.start(crowd, size, task_timeout=TASK_TIMEOUT)
        await until(has_paused)
        splitter.hold_next("request")
        await handle.signal(WAKE_SIGNAL)
        async with splitter.gap(handle):
            await lease.unlock()
            await until_signalled(handle, 1)
        await runner.temporal.unless_task_fails(until_signalled(handle, 2))
        await handle.terminate()
    assert runner.trace[0] == "r"


@thread
async def takes_twice() -> None:
    for _ in range(2):
        async with Terms().take():
            await note("r")


async def test_a_request_that_follows_a_release_at_once_needs_no_marker(runner, splitter, mutex):
    async with runner.worker(takes_twice, **splitter.worker_options):
        async with mutex.take():
            handle = await runner.start(takes_twice, task_timeout=TASK_TIMEOUT)
            await mutex.until(1, 1)
            splitter.hold_next("request")
        async with splitter.gap(handle):
            await until_signalled(handle, 2)
        await runner.result(handle)
    assert runner.trace == ["r", "r"]
    assert await marker_counts(handle) == (0, 0, 2)


async def test_only_later_requests_cost_a_marker_and_its_activity_never_runs(
    replaying_runner, monkeypatch
):
    runner, real, calls = replaying_runner, delivery.plain_client, []

    def count_call(client):
        calls.append(activity.info().activity_id)
        return real(client)

    monkeypatch.setattr(delivery, "plain_client", count_call)
    async with runner.running(OnDemand) as handle:
        for number, expected in enumerate([(0, 0, 1), (1, 1, 2), (1, 2, 3)], 1):
            await handle.signal(OnDemand.take, Terms())
            await until_idle(handle, number)
            assert await marker_counts(handle) == expected
        await end(runner, handle)
    assert len(calls) == 3
    assert len(await events(handle, "timer_started")) == 1
    assert (await handle.describe()).raw_info.memo.fields == {}


@thread
async def dawdles() -> None:
    for _ in range(2):
        async with Terms().take():
            pass
        await workflow.execute_local_activity("gate", "slow", start_to_close_timeout=MINUTE)


async def test_a_replay_agrees_on_the_marker_after_a_users_task_was_split(replaying_runner):
    runner = replaying_runner

    async def is_split():
        kinds = await kinds_of_events(handle)
        after_release = kinds[kinds.index("external_workflow_execution_signaled") :]
        return "workflow_task_completed" in after_release

    async with runner.worker(dawdles):
        handle = await runner.start(dawdles, task_timeout=TASK_TIMEOUT)
        await runner.seen("slow")
        await until(is_split)
        runner.open("slow")
        await runner.result(handle)
    assert await marker_counts(handle) == (1, 1, 4)


@workflow.defn
class Extender:
    def __init__(self):
        self.may_extend = False

    @workflow.run
    async def run(self) -> None:
        async with Terms().take() as lease:
            await note("holds")
            await workflow.wait_condition(lambda: self.may_extend)
            await lease.extend(60)
            await note("extended")

    @workflow.signal
    def extend(self) -> None:
        self.may_extend = True


async def test_an_extension_that_restarts_its_lock_is_answered_between_the_halves(
    runner, splitter, mutex
):
    async with runner.worker(Extender, **splitter.worker_options):
        handle = await runner.start(Extender, task_timeout=TASK_TIMEOUT)
        await runner.seen("holds")
        await mutex.handle.terminate()
        splitter.hold_next("extend")
        await handle.signal(Extender.extend)
        async with splitter.gap(handle):
            await until_signalled(handle, 1, NOTICE_SIGNAL)
        await runner.result(handle)
    assert runner.trace == ["holds", "extended"]


async def test_a_waiter_withdraws_between_the_halves_of_its_mutexs_recall(
    runner, splitter, monkeypatch
):
    monkeypatch.setattr(host, "Worker", partial(host.Worker, **splitter.worker_options))
    # With no timer, the recall's task has no command, as when the alarm is set already.
    monkeypatch.setattr(lock_workflow.NotedAlarm, "ring_by", lambda *_: None)
    mutex = Lock(runner)
    async with runner.worker(holder):
        pool = await Lock(runner, "pool").prepare()
        borrower = await pool.held_by(holder, "borrower")
        await until_idle(mutex.handle, 1)
        splitter.hold_next("recall")
        waiter = await runner.start(holder, "waiter", Terms())
        async with splitter.gap(mutex.handle):
            await waiter.cancel()
            await until_signalled(mutex.handle, 1, RELEASE_SIGNAL)
        runner.open("borrower", "next")
        await runner.result(borrower)
        await runner.result(await runner.start(holder, "next", Terms()))
    assert runner.trace == ["borrower", "borrower leaves", "next", "next leaves"]

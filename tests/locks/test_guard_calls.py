"""What guarding activities costs, and what it rides out.

A bound on a count grows with the time that has passed, so a slow machine cannot break it.
"""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import ChildWorkflow, for_each, per_item, spawn, thread
from tests.locks.support import Lock, Terms, reset, revoke, signals
from tests.support import LIGHT_RUNNER, MINUTE, ONCE, gate, own_name, until

with workflow.unsafe.imports_passed_through():
    from temporal_threads.locks import protocol
    from temporal_threads.locks.in_activity import sightings
    from temporal_threads.locks.in_activity.lookout import Lookout
    from temporal_threads.proto.leases_pb2 import Leases
    from tests.locks.calls import DESCRIBE

pytestmark = pytest.mark.slow

GRACE = 2
INTERVAL = GRACE / 4
POLL = "get_workflow_execution_history"


@thread
async def gated(name: str) -> None:
    await gate(name, retry_policy=ONCE)


@thread
async def gated_below(name: str) -> None:
    await spawn(gated, name, placement=ChildWorkflow())


@thread
async def staggers(count: int, source: str) -> None:
    async with Terms(grace=GRACE).take():
        for n in range(count):
            placement = None if source == "holder" else ChildWorkflow(id=f"{own_name()}-{n}")
            spawn(gated_below if source == "grandchildren" else gated, str(n), placement=placement)
            await workflow.sleep(0.04)


@pytest.mark.parametrize("source", ["holder", "children", "grandchildren"])
async def test_the_calls_for_running_activities_do_not_follow_their_number(
    runner, mutex, calls, source
):
    names = list(map(str, range(12)))
    async with runner.running(staggers, 12, source, workflow_runner=LIGHT_RUNNER) as handle:
        await runner.seen(*names)
        calls.made.clear()
        began = time.monotonic()
        await calls.described(mutex.id, 4)
        checks = (time.monotonic() - began) / INTERVAL + 2
        assert calls.describes()[mutex.id] <= checks
        assert len(calls.made) <= 2.5 * checks
        runner.open(*names)
        await runner.result(handle)


@activity.defn
def quick() -> None:
    time.sleep(0.06)


@activity.defn
async def fails_once() -> None:
    if activity.info().attempt == 1:
        raise ApplicationError("try again")


@per_item
async def item(n: int) -> None:
    pass


@thread
async def one_quick_activity() -> None:
    await workflow.execute_activity("note", "child", start_to_close_timeout=MINUTE)


@thread
async def streams(way: str) -> None:
    options = {"start_to_close_timeout": MINUTE}
    async with Terms(grace=10).take():
        if way == "batches":
            await for_each(item, range(30), batch_size=1, **options)
        elif way == "queued":
            await asyncio.gather(*(workflow.execute_activity(quick, **options) for _ in range(30)))
        elif way == "retried":
            options["retry_policy"] = RetryPolicy(timedelta(milliseconds=1))
        for _ in range(0 if way in ("batches", "queued") else 30):
            if way == "retried":
                await workflow.execute_activity(fails_once, **options)
            elif way == "children":
                await spawn(one_quick_activity, placement=ChildWorkflow())
            elif way == "local":
                await workflow.execute_local_activity("note", "local", **options)
            else:
                await workflow.execute_activity("note", "plain", **options)


@pytest.mark.filterwarnings("ignore:Worker max_concurrent_activities")
@pytest.mark.parametrize(
    ("way", "per_second"),
    [("plain", 2), ("retried", 2), ("local", 4), ("children", 4), ("batches", 4), ("queued", 6)],
)
async def test_a_stream_of_short_activities_shares_its_checks(
    runner, mutex, calls, way, per_second
):
    began, options = time.monotonic(), {"workflow_runner": LIGHT_RUNNER}
    with ThreadPoolExecutor(1) as executor:
        options.update(activities=[quick, fails_once, item.activity], activity_executor=executor)
        async with runner.running(streams, way, max_concurrent_activities=4, **options) as handle:
            await runner.result(handle)
    guards = [call for call in calls.named(DESCRIBE) if call.execution.run_id]
    count = len(guards) + calls.describes()[mutex.id]
    assert count <= per_second * (time.monotonic() - began + 1) + 2


async def test_many_leases_are_checked_less_often_and_their_holders_are_not_described(
    runner, mutex, calls
):
    names = list(map(str, range(12)))
    async with runner.worker(holds, workflow_runner=LIGHT_RUNNER):
        handles = [await runner.start(holds, n, Terms(grace=3, resource=n)) for n in names]
        await runner.seen(*names)
        calls.made.clear()
        began = time.monotonic()
        await calls.described(Lock(runner, resource="0").id, 2)
        checks = (time.monotonic() - began) / 1.5 + 1
        assert calls.describes().total() <= (12 + 2) * checks
        runner.open(*names)
        await asyncio.gather(*map(runner.result, handles))


@thread
async def holds(name: str, terms: Terms) -> None:
    async with terms.take():
        await gate(name, retry_policy=ONCE)


class Stoppable:
    """An activity that runs until it is cancelled, and never heartbeats."""

    def __init__(self, runner):
        self.runner = runner

    @activity.defn(name="stoppable")
    async def run(self, name: str) -> None:
        try:
            await self.runner.add(name)
            await asyncio.Future()
        finally:
            await self.runner.add(f"{name} stopped")


@workflow.defn
class PlainChild:
    @workflow.run
    async def run(self, name: str, seconds: float) -> None:
        limit = timedelta(seconds=seconds)
        with suppress(ActivityError):
            await workflow.execute_activity(
                "stoppable", name, start_to_close_timeout=limit, retry_policy=ONCE
            )
        await asyncio.Future()


@thread
async def has_children(seconds: list[float]) -> None:
    async with Terms(grace=1).take():
        for n, limit in enumerate(seconds):
            await workflow.start_child_workflow(
                PlainChild.run,
                args=[str(n), limit],
                id=f"{own_name()}-{n}",
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                task_queue=f"{own_name()}-children",
            )
        await asyncio.Future()


@pytest.mark.parametrize("ending", ["its child is terminated", "it times out", "the holder closes"])
async def test_an_activity_among_many_children_is_still_stopped(runner, mutex, calls, ending):
    seconds = [600, 600, 600, 1 if ending == "it times out" else 600]
    options = {"task_queue": f"{mutex.namespace}-children", "workflow_runner": LIGHT_RUNNER}
    async with (
        runner.running(has_children, seconds) as handle,
        runner.worker(activities=[Stoppable(runner).run], **options),
    ):
        async with runner.worker(PlainChild, activities=None, **options):
            await runner.seen(*"0123")
        if ending == "its child is terminated":
            await runner.client.get_workflow_handle(f"{mutex.namespace}-3").terminate()
        elif ending == "the holder closes":
            await handle.terminate()
        await runner.seen("3 stopped")
        assert ending == "the holder closes" or "0 stopped" not in runner.trace


async def test_a_timeout_or_a_reset_does_not_wait_for_a_turn(runner, mutex, monkeypatch):
    monkeypatch.setattr(Lookout, "next_in_turn", lambda *_: None)
    options = {"task_queue": f"{mutex.namespace}-children", "workflow_runner": LIGHT_RUNNER}
    async with (
        runner.running(has_children, [600, 1]),
        runner.worker(PlainChild, activities=[Stoppable(runner).run], **options),
    ):
        await runner.seen("0", "1")
        child = runner.client.get_workflow_handle(f"{mutex.namespace}-0")
        await reset(runner, child, "workflow_execution_started")
        await runner.seen("0 stopped", "1 stopped")


@activity.defn
async def run_id() -> str:
    return activity.info().workflow_run_id


@workflow.defn
class EndsWhenReset:
    @workflow.run
    async def run(self) -> None:
        this_run = await workflow.execute_activity(run_id, start_to_close_timeout=MINUTE)
        if this_run == workflow.info().first_execution_run_id:
            await workflow.execute_activity("stoppable", "old", start_to_close_timeout=MINUTE)


@thread
async def awaits_a_child() -> None:
    async with Terms(grace=4).take():
        name = f"{own_name()}-child"
        await workflow.execute_child_workflow(EndsWhenReset.run, id=name, task_queue=name)


async def test_the_next_holder_waits_for_the_activity_of_a_child_that_was_reset(
    runner, mutex, monkeypatch
):
    monkeypatch.setattr(Lookout, "next_in_turn", lambda *_: None)
    name = f"{mutex.namespace}-child"
    async with (
        runner.worker(awaits_a_child, holds),
        runner.worker(EndsWhenReset, activities=[Stoppable(runner).run, run_id], task_queue=name),
    ):
        await runner.start(awaits_a_child)
        await runner.seen("old")
        await mutex.awaited_by(holds, "next")
        await reset(runner, runner.client.get_workflow_handle(name), "workflow_execution_started")
        await runner.seen("next", "old stopped")
    assert runner.trace == ["old", "old stopped", "next"]


@pytest.mark.parametrize("why", ["there are too many", "the server refuses it"])
async def test_a_holder_without_a_long_poll_is_described(runner, mutex, calls, monkeypatch, why):
    if why == "there are too many":
        monkeypatch.setattr("temporal_threads.locks.in_activity.lookout._MAX_CLOSE_POLLS", 0)
    else:
        calls.refuse(lambda call: call.name == POLL and call.request.wait_new_event, "throttled")
    options = {"task_queue": f"{mutex.namespace}-children", "workflow_runner": LIGHT_RUNNER}
    async with (
        runner.running(has_children, [600]) as handle,
        runner.worker(activities=[Stoppable(runner).run], **options),
    ):
        async with runner.worker(PlainChild, activities=None, **options):
            await runner.seen("0")
        await calls.described(handle.id, 1)
        await handle.terminate()
        await runner.seen("0 stopped")


async def test_a_large_description_puts_off_the_next_turn(runner, mutex):
    @activity.defn(name="gate")
    async def beats(name: str) -> None:
        activity.heartbeat("x" * 400_000)
        await asyncio.Future()

    async def is_large():
        return (await handle.describe()).raw_description.ByteSize() > 400_000

    async with runner.temporal.worker([holds.workflow], [beats], workflow_runner=LIGHT_RUNNER):
        handle = await runner.start(holds, "a", Terms())
        await until(is_large)
        lookout = Lookout()
        run = lookout.run(handle.id, handle.result_run_id)
        with lookout.guarding(lambda: runner.client, run, []):
            assert lookout.next_in_turn(grace=0) is run
            began = time.monotonic()
            await run.sight(lambda: runner.client, began)
            await asyncio.sleep(lookout.interval(grace=0))
            assert lookout.next_in_turn(grace=0) is None or time.monotonic() - began > 3


async def test_a_refusal_for_too_many_requests_slows_the_checks_of_many_locks(runner, calls):
    lookout = Lookout()
    leases = [lookout.lease(Leases.LeaseRef(lock_id=str(n), grace_ms=10_000)) for n in range(10)]
    with lookout.guarding(lambda: runner.client, lookout.run("starter"), leases):
        assert lookout.interval(grace=10) == 2.5
        calls.refuse(DESCRIBE, "throttled", times=5)
        began = time.monotonic()
        await leases[0].lock.sight(lambda: runner.client, began)
        # The pauses double from 0.1 s, and jitter can halve them.
        assert time.monotonic() - began > 1.2
        assert lookout.interval(grace=10) == 5


@pytest.mark.parametrize("error", ["denied", "unauthenticated", "throttled", "no namespace"])
async def test_a_few_refusals_do_not_stop_an_activity(runner, mutex, calls, error):
    async with runner.running(holds, "a", Terms(grace=GRACE)) as handle:
        await runner.seen("a")
        calls.refuse(POLL, error, times=1)
        await calls.refuse(DESCRIBE, error, times=3).has_refused(3)
        await calls.described(mutex.id, 2)
        runner.open("a")
        await runner.result(handle)


async def test_only_the_lock_has_to_answer_for_an_activity_to_go_on(runner, mutex, calls):
    async with runner.running(holds, "a", Terms(grace=1)) as handle:
        await runner.seen("a")
        calls.refuse(
            lambda call: call.name == DESCRIBE and call.request.execution.run_id, "throttled"
        )
        out_of_patience_at = time.monotonic() + 3.2
        while time.monotonic() < out_of_patience_at:
            await calls.described(mutex.id, 1)
        runner.open("a")
        await runner.result(handle)


@thread
async def stops(terms: Terms, local: bool) -> None:
    execute = workflow.execute_local_activity if local else workflow.execute_activity
    async with terms.take():
        await execute("stoppable", "a", start_to_close_timeout=MINUTE, retry_policy=ONCE)


async def test_an_outcome_waits_until_expired_credentials_are_renewed(runner, mutex, calls):
    activities = [Stoppable(runner).run]
    async with runner.running(stops, Terms(grace=1), False, activities=activities) as handle:
        await runner.seen("a")
        refusal = calls.refuse(DESCRIBE, "denied")
        await runner.seen("a stopped")
        await refusal.has_refused(refusal.count + 6)
        history = await handle.fetch_history()
        assert not any(e.HasField("activity_task_failed_event_attributes") for e in history.events)
        refusal.end()
        error = (await runner.error(handle)).cause
    assert error.type == "LeaseUnconfirmed"
    assert "Request unauthorized" in error.message


async def test_an_outcome_is_sent_to_a_server_that_is_only_slow(runner, mutex, monkeypatch):
    describe = sightings.describe

    async def slowly(*args):
        await asyncio.sleep(3.2)
        return await describe(*args)

    monkeypatch.setattr(sightings, "describe", slowly)
    error = await runner.failure(stops, Terms(grace=1), False, activities=[Stoppable(runner).run])
    assert error.cause.type == "LeaseUnconfirmed"


async def test_a_running_attempt_is_guarded_and_reported_through_the_workers_new_client(
    runner, mutex, calls
):
    stopping = asyncio.Event()

    @activity.defn(name="stoppable")
    async def slow_to_stop(name: str) -> None:
        await runner.add(name)
        while not stopping.is_set():
            with suppress(asyncio.CancelledError):
                await stopping.wait()

    address, plugins = runner.client.service_client.config.target_host, [runner.temporal.plugin]
    old = await Client.connect(address, plugins=plugins, namespace=runner.client.namespace)
    async with runner.worker(stops, activities=[slow_to_stop]) as worker:
        worker.client = old
        handle = await runner.start(stops, Terms(grace=GRACE), False)
        await runner.seen("a")
        worker.client = runner.client
        calls.refuse(lambda call: call.connection is old.service_client, "unavailable")
        await calls.described(mutex.id, 2)
        await revoke(mutex)

        async def reported_by_the_worker():
            sent = await signals(mutex.handle, protocol.REPORT_SIGNAL)
            return any(not each.HasField("external_workflow_execution") for each in sent)

        try:
            await until(reported_by_the_worker)
        finally:
            stopping.set()
        assert (await runner.error(handle)).type == "LockLostError"


@pytest.fixture
def set_clock(monkeypatch):
    """Shift the times in a local activity's info, which temporalio takes from the wall clock."""
    real_info = activity.info

    def set_ahead(by):
        def info():
            real = real_info()
            names = ["scheduled_time", "current_attempt_scheduled_time", "started_time"]
            shifted = {name: getattr(real, name) + by for name in names if real.is_local}
            return dataclasses.replace(real, **shifted)

        monkeypatch.setattr(activity, "info", info)

    return set_ahead


async def test_a_fast_clock_does_not_end_a_local_activitys_lease(runner, mutex, calls, set_clock):
    set_clock(timedelta(hours=1))
    activities = [Stoppable(runner).run]
    async with runner.running(stops, Terms(grace=1), True, activities=activities) as handle:
        ended = asyncio.ensure_future(runner.error(handle))
        checked = asyncio.ensure_future(calls.described(mutex.id, 6))
        await asyncio.wait([ended, checked], return_when=asyncio.FIRST_COMPLETED)
        assert runner.trace == ["a"]
        await revoke(mutex)
        await ended


async def test_a_slow_clock_does_not_prolong_a_local_activitys_lease(
    runner, monkeypatch, set_clock, caplog
):
    set_clock(timedelta(hours=-1))
    monkeypatch.setattr(runner.temporal.plugin, "host_locks", False)
    async with runner.worker(stops, activities=[Stoppable(runner).run]):
        # The lock's host leaves, so only the guard can tell that the deadline has passed.
        async with runner.temporal.plugin.serve_locks(runner.client):
            handle = await runner.start(stops, Terms(unlock_timeout=4, grace=1), True)
            await runner.seen("a")
        await runner.error(handle)
    assert "Cancelling the activity" in caplog.text
    assert "its unlock_timeout passed" in caplog.text

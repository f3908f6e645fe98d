"""The lock workflow on a real server: rollover, idling, termination and bad input."""

import asyncio
import uuid

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RawValue

from temporal_threads import (
    ACQUIRE_LOCK_SIGNAL_NAME,
    REQUEST_LOCK_SIGNAL_NAME,
    LimitError,
    Limits,
    ResourcePool,
    ThreadsPlugin,
    thread,
)
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import Address, encode
from temporal_threads.proto.locks_pb2 import Extend, Release, Request
from temporal_threads.testing import Harness
from temporal_threads_dev_server import DevServer
from tests import support
from tests.locks.support import Lock, Mailbox, Terms, holder, signals, sleeper
from tests.support import LIGHT_RUNNER, ProgramRunner, events, note, until


async def runs_of(lock):
    histories = await lock.runner.temporal.histories()
    runs = [history for history in histories if history.workflow_id == lock.id]
    return sorted(runs, key=lambda history: history.events[0].event_time.ToNanoseconds())


async def roll_over(lock):
    """Pad the lock's history until it continues as new. The test needs ``small_limits``."""
    before = (await lock.handle.describe()).run_id
    while (await lock.handle.describe()).run_id == before:
        await lock.handle.signal("temporal-threads.wake")


small_limits = pytest.mark.parametrize(
    "temporal_options", [{"limits": Limits(signals=40)}], ids=[""]
)
soon_idle = pytest.mark.tuning(lock_idle_seconds=0.2)


@thread
async def keeps_asking(times: int) -> list[int]:
    tokens = []
    for _ in range(times):
        async with support.mutex().lock("r", 60) as lease:
            tokens.append(lease.token)
    return tokens


@pytest.mark.slow
async def test_requests_that_never_pause_are_each_granted_once_and_in_order():
    lowered = {
        "limit.historyCount.suggestContinueAsNew": 80,
        "limit.historyCount.error": 400,
        "history.maximumSignalsPerExecution": 100,
    }
    async with DevServer(dynamic_config=lowered) as server, Harness.connect(server.address) as t:
        runner = ProgramRunner(t)
        async with runner.worker(keeps_asking, workflow_runner=LIGHT_RUNNER):
            handles = [await runner.start(keeps_asking, 10) for _ in range(8)]
            tokens = sorted([token for handle in handles for token in await runner.result(handle)])
        runs = await runs_of(Lock(runner))
    assert len(set(tokens)) == 80
    assert len(runs) > 3
    asked, granted = [], []
    for event in (event for run in runs for event in run.events):
        received = event.workflow_execution_signaled_event_attributes
        sent = event.signal_external_workflow_execution_initiated_event_attributes
        if received.signal_name == REQUEST_LOCK_SIGNAL_NAME:
            asked.append(protocol.decode(received.input.payloads[1], Request).id)
        elif sent.signal_name:
            granted.append(protocol.decode(sent.input.payloads[1], Request).id)
    assert granted == list(dict.fromkeys(asked))


@workflow.defn
class Lingers:
    @workflow.run
    async def run(self, name: str, terms: Terms) -> None:
        await holder(name, terms)
        await note("released")
        await asyncio.Future()


@pytest.mark.slow
@small_limits
@pytest.mark.parametrize(
    "when", ["at once", "after a rollover", pytest.param("after an idle exit", marks=soon_idle)]
)
async def test_a_request_delivered_twice_leaves_no_holder_behind(runner, mutex, when):
    async with runner.worker(holder, Lingers):
        first = await mutex.held_by(Lingers, "a")
        [request] = await signals(mutex.handle, REQUEST_LOCK_SIGNAL_NAME)

        async def repeat():
            await runner.client.start_workflow(
                protocol.WORKFLOW_TYPE,
                id=mutex.id,
                task_queue=runner.temporal.plugin.lock_task_queue,
                start_signal=REQUEST_LOCK_SIGNAL_NAME,
                start_signal_args=[RawValue(payload) for payload in request.input.payloads],
            )

        async def told(times):
            return len(await signals(first, ACQUIRE_LOCK_SIGNAL_NAME)) == times

        if when == "after a rollover":
            await roll_over(mutex)
        await repeat()
        await until(lambda: told(2))
        assert len((await mutex.state()).holders) == 1
        runner.open("a")
        await runner.seen("released")
        if when == "after an idle exit":
            await mutex.handle.result()
        await repeat()
        await until(lambda: told(3))
        await mutex.held_by(holder, "b")
    assert runner.trace == ["a", "a leaves", "released", "b"]


@soon_idle
async def test_an_idle_lock_ends_and_its_tokens_still_rise(runner, mutex):
    runner.open("a")
    async with runner.worker(holder):
        first = await runner.result(await runner.start(holder, "a", Terms()))
        await mutex.handle.result()
        assert await runner.result(await runner.start(holder, "a", Terms())) > first
    assert len(await runs_of(mutex)) == 2


@pytest.mark.slow
@small_limits
@pytest.mark.parametrize("history", ["first run", "rolled over", "recovered", "cancelled"])
async def test_a_successor_honours_the_outstanding_lease_and_the_queue(runner, mutex, history):
    async with runner.worker(holder):
        handles = [await mutex.held_by(holder, "a"), await mutex.awaited_by(holder, "b")]
        if history == "rolled over":
            await roll_over(mutex)
        elif history == "recovered":
            await mutex.handle.terminate()
            handles.append(await mutex.awaited_by(holder, "c"))
        if history == "cancelled":
            await mutex.handle.cancel()
            await runner.error(mutex.handle)
        else:
            await mutex.handle.terminate()
        handles.append(await mutex.awaited_by(holder, "d"))
        assert runner.trace == ["a"]
        runner.open(*"abcd")
        tokens = [await runner.result(handle) for handle in handles]
    assert tokens == sorted(set(tokens))


async def test_a_release_starts_the_successor_of_any_kind(runner, lock):
    async with runner.worker(holder):
        handles = [await lock.held_by(holder, "a"), await lock.awaited_by(holder, "b")]
        await lock.handle.terminate()
        runner.open("a", "b")
        assert await runner.result(handles[0]) < await runner.result(handles[1])


@pytest.mark.tuning(first_repeat_seconds=0.5)
async def test_waiters_ask_again_when_nothing_else_would_start_a_successor(runner, mutex):
    async with runner.worker(holder, sleeper):
        first = await mutex.held_by(sleeper, "a", grace=0.1)
        second = await mutex.awaited_by(holder, "b")
        await mutex.handle.terminate()
        await first.terminate()
        await runner.seen("b")
        assert [t.workflow_id for t in (await mutex.state()).holders] == [second.id]


async def go_request(runner, lock, caller, nanoseconds=60 * 10**9):
    return await runner.client.start_workflow(
        "perf.mutex-lock",
        args=[lock.namespace, "r", nanoseconds],
        id=lock.id,
        task_queue=runner.temporal.plugin.lock_task_queue,
        start_signal=REQUEST_LOCK_SIGNAL_NAME,
        start_signal_args=[caller.id],
    )


async def test_a_successor_that_a_go_caller_starts_finds_its_predecessor(runner, mutex):
    async with runner.worker(holder, Mailbox):
        first = await mutex.held_by(holder, "a")
        await mutex.handle.terminate()
        caller = await runner.start(Mailbox)
        await go_request(runner, mutex, caller)
        assert (await mutex.until(1, 1)).holders[0].workflow_id == first.id
        runner.open("a")
        await until(lambda: caller.query(Mailbox.grants))


@small_limits
async def test_rollover_waits_for_go_callers_as_long_as_the_limits_allow(runner, mutex):
    async with runner.worker(holder, Mailbox):
        caller = await runner.start(Mailbox)
        run = await go_request(runner, mutex, caller, nanoseconds=90 * 10**9)
        await roll_over(mutex)
        run = runner.client.get_workflow_handle(mutex.id, run_id=run.result_run_id)
        assert len(await events(run, "workflow_execution_signaled")) >= 0.8 * 40
        await mutex.awaited_by(holder, "b", unlock_timeout=5)
        await go_request(runner, mutex, caller, nanoseconds=1)
        state = await mutex.until(1, 2)
    assert [t.request.timeout_ms for t in (*state.holders, *state.waiters)] == [
        90_000,
        5_000,
        90_000,
    ]


@small_limits
@pytest.mark.parametrize("rolled_over", [False, True])
async def test_an_idle_run_does_not_keep_a_go_callers_timeout(runner, mutex, rolled_over):
    async with runner.worker(Mailbox):
        caller = await runner.start(Mailbox)
        await go_request(runner, mutex, caller, nanoseconds=50 * 10**9)
        [release] = await until(lambda: caller.query(Mailbox.grants))
        if rolled_over:
            await roll_over(mutex)
        await mutex.handle.signal(release, "releaseLock")
        await mutex.until(0, 0)
        await go_request(runner, mutex, caller, nanoseconds=600 * 10**9)
        assert (await mutex.until(1, 0)).holders[0].request.timeout_ms == 600_000


async def test_a_run_in_a_grace_period_does_not_keep_a_short_go_timeout_either(runner, mutex):
    async with runner.worker(Mailbox):
        caller = await runner.start(Mailbox)
        await go_request(runner, mutex, caller, nanoseconds=1)

        async def expired():
            return (await mutex.until(1, 0)).holders[0].free_at_ms

        await until(expired)
        await go_request(runner, mutex, caller, nanoseconds=600 * 10**9)
        assert (await mutex.until(1, 1)).waiters[0].request.timeout_ms == 3_600_000
        await mutex.handle.terminate()
        await go_request(runner, mutex, caller)
        assert (await mutex.until(1, 2)).waiters[0].request.timeout_ms == 3_600_000


async def test_a_pool_keeps_to_a_small_payload_limit_through_rollover_and_recovery():
    limits = Limits(payload_bytes=32_768, signals=100)
    lowered = {"limit.blobSize.error": 32_768, "limit.blobSize.warn": 32_768}
    async with (
        DevServer(dynamic_config=lowered) as server,
        Harness.connect(server.address, limits=limits) as temporal,
        temporal.plugin.serve_locks(temporal.client),
    ):
        lock = Lock(ProgramRunner(temporal), "pool")
        pool, names = ResourcePool(lock.namespace, "r", client=temporal.client), []
        with pytest.raises(LimitError, match="it is full"):
            for number in range(40):
                await pool.add(str(number), labels={"notes": "n" * 900})
                names.append(str(number))
        await roll_over(lock)
        await lock.handle.terminate()
        await pool.remove(names.pop())
        async with pool.acquire(60):
            assert {member.name for member in (await lock.state()).members} == set(names)


async def test_a_go_request_to_a_run_that_python_started_gets_an_hour(runner, mutex):
    async with runner.worker(holder, Mailbox):
        await mutex.held_by(holder, "a", unlock_timeout=50)
        await go_request(runner, mutex, await runner.start(Mailbox))
        assert (await mutex.until(1, 1)).waiters[0].request.timeout_ms == 3_600_000


async def test_malformed_signals_are_logged_and_ignored(runner, mutex, caplog):
    run_id, garbage = str(uuid.uuid4()), RawValue(Payload(data=b"\xff{"))
    requests = [
        [],
        [42],
        [""],
        ["w" * 1001],
        [garbage],
        ["w", "details"],
        ["w", {"id": "x", "run_id": "not a run ID"}],
        ["w", {"id": "x", "run_id": run_id, "timeout_ms": -1}],
        ["w", {"id": "x", "run_id": run_id, "timeout_ms": 2**63}],
        ["w", {"id": "x" * 5000, "run_id": run_id}],
    ]
    malformed = [(REQUEST_LOCK_SIGNAL_NAME, args) for args in requests]
    malformed += [("release-lock-event", [[1]]), ("pool-member-event", [{}]), ("who knows", [1])]
    async with runner.worker(holder):
        first = await mutex.held_by(holder, "a")
        for name, args in malformed:
            await mutex.handle.signal(name, args=args)
        await mutex.handle.signal("unlock-event-1", "releaseLock")
        await mutex.handle.signal("release-lock-event", encode(Release()))
        await mutex.handle.signal("extend-lock-event", encode(Extend(deadline_ms=1)))
        await mutex.handle.signal(REQUEST_LOCK_SIGNAL_NAME, mutex.id)
        second = await mutex.awaited_by(holder, "b")
        assert (await mutex.until(1, 2)).holders[0].workflow_id == first.id
        runner.open("a", "b")
        await runner.result(second)
    assert caplog.text.count("Ignored a malformed") == len(malformed)


async def test_a_host_fails_its_task_on_a_newer_protocol_version(runner, mutex):
    async with runner.worker(holder):
        await mutex.held_by(holder, "a")
        await mutex.handle.signal("release-lock-event", {"version": 99, "id": {"new": "shape"}})
        assert "needs protocol version 99" in str(await runner.temporal.task_failure())
    assert (await mutex.handle.describe()).status == WorkflowExecutionStatus.RUNNING


@pytest.mark.tuning(max_waiters=1)
async def test_a_request_past_the_queues_limit_gets_limit_error(runner, mutex):
    async with runner.worker(holder):
        await mutex.held_by(holder, "a")
        await mutex.awaited_by(holder, "b")
        error = await runner.error(await runner.start(holder, "c", Terms()))
    assert (error.type, error.details[0]["temporal_threads"]) == (
        "LimitError",
        {"limit": "lock_waiters"},
    )


@pytest.mark.tuning(first_repeat_seconds=0.1)
async def test_a_waiter_says_so_when_no_worker_serves_the_lock(runner, monkeypatch, caplog):
    monkeypatch.setattr(runner.temporal.plugin, "host_locks", False)

    async def warned():
        return "No worker serves the lock task queue" in caplog.text

    async with runner.running(holder, "a", Terms()):
        await until(warned)
        async with ThreadsPlugin(
            lock_task_queue=runner.temporal.plugin.lock_task_queue
        ).serve_locks(runner.client):
            await runner.seen("a")
    assert runner.trace[0] == "a"
    assert repr(runner.temporal.plugin.lock_task_queue) in caplog.text


async def test_a_lock_that_was_terminated_before_its_first_task_has_no_table_to_tell(runner):
    mutex = Lock(runner)
    nothing = delivery_of(Address("mutex", mutex.namespace, "r"), Release())
    await deliver(plain_client(runner.client), runner.temporal.plugin.lock_task_queue, nothing)
    await mutex.handle.terminate()
    assert await mutex.state() is None

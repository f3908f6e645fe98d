"""What a script's lease costs, and which refusals of the server it rides out."""

import asyncio
import time

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads import LockLostError, Mutex, ThreadsPlugin, thread
from tests.locks.support import holder, revoke
from tests.support import MINUTE, ONCE, own_name, until

with workflow.unsafe.imports_passed_through():
    from temporal_threads.locks.in_process.heartbeats import holder_interval, waiter_interval

START = "start_workflow_execution"
UPDATE = "update_workflow_execution"
POLL = "poll_workflow_execution_update"
HEARTBEAT = "record_activity_task_heartbeat_by_id"
SIGNAL = "signal_workflow_execution"
QUERY = "query_workflow"


@pytest.mark.parametrize(
    ("patience", "holding", "waiting"),
    [(20, 8640, 5760), (60, 5760, 4320), (120, 2880, 2469), (600, 576, 557), (3600, 96, 95)],
)
def test_the_heartbeats_of_a_day_are_as_documented(patience, holding, waiting):
    assert round(86_400 / holder_interval(patience)) == holding
    assert round(86_400 / waiter_interval(patience, grace=10)) == waiting


@pytest.mark.tuning(heartbeat_timeout_seconds=0.4)
async def test_more_patience_means_fewer_heartbeats(mutex, calls):
    async def two_heartbeats():
        return len(calls.named(HEARTBEAT)) >= 2

    began = time.monotonic()
    async with mutex.take(patience=4):
        await until(two_heartbeats)
    assert len(calls.named(HEARTBEAT)) <= time.monotonic() - began


@pytest.mark.parametrize("refusals", [0, 2])
async def test_a_waiter_that_was_silent_for_longer_than_a_holder_may_be_keeps_its_grant(
    runner, mutex, calls, refusals
):
    async with runner.worker(holder):
        await mutex.held_by(holder, "a")
        waiter = asyncio.ensure_future(mutex.take(patience=2, grace=60))
        [ticket] = (await mutex.until(1, 1)).waiters
        await asyncio.sleep(2)
        assert not calls.named(HEARTBEAT)
        calls.refuse(HEARTBEAT, "denied", times=refusals)
        runner.open("a")
        async with await waiter as lease:
            assert lease.held
            assert (await mutex.state()).holders[0].workflow_id == ticket.workflow_id


async def test_a_script_that_hosts_no_locks_makes_no_query(temporal_server, runner, mutex, calls):
    queue = runner.temporal.plugin.lock_task_queue
    plugin = ThreadsPlugin(lock_task_queue=queue, host_locks=False)
    client = await Client.connect(temporal_server.address, plugins=[plugin])
    async with Mutex(mutex.namespace, client=client).lock("r", 60):
        assert await Mutex(mutex.namespace, client=client).try_lock("r", 60) is None
    assert not calls.named(QUERY)


@pytest.mark.parametrize("error", ["denied", "unauthenticated"])
async def test_a_refusal_of_each_call_costs_a_script_nothing(mutex, calls, error, caplog):
    refused = set()

    def is_first(call):
        """Pick the first call of each kind, and the first try of each update."""
        key = call.request.request.meta.update_id if call.name == UPDATE else call.name
        return call.name != QUERY and key not in refused and not refused.add(key)

    async def heartbeat_repeated():
        return len(calls.named(HEARTBEAT)) >= 2

    refusal = calls.refuse(is_first, error)
    async with mutex.take(patience=4) as lease:
        await lease.extend(1)
        await until(heartbeat_repeated)
        assert lease.held
    refusal.end()
    assert {START, POLL, HEARTBEAT, SIGNAL} <= refused
    assert "unconfirmed" not in caplog.text
    await mutex.until(0, 0)


@pytest.mark.parametrize("error", ["denied", "no namespace"])
async def test_a_waiter_keeps_its_place_while_its_token_is_renewed(runner, mutex, calls, error):
    refusal = calls.refuse(lambda call: call.name in (POLL, UPDATE) and calls.named(POLL), error)
    async with runner.worker(holder):
        await mutex.held_by(holder, "a")
        waiter = asyncio.ensure_future(mutex.take())
        # This takes longer than credentials that have never worked are given.
        refused = asyncio.ensure_future(refusal.has_refused(11))
        await asyncio.wait([waiter, refused], return_when=asyncio.FIRST_COMPLETED)
        refusal.end()
        runner.open("a")
        async with await waiter as lease:
            assert lease.held
    assert len({r.workflow_id for r in calls.named(START) if "proxy" in r.workflow_id}) == 1


@pytest.mark.parametrize("refused", [START, UPDATE])
async def test_wrong_credentials_give_the_servers_error_whatever_the_patience(
    mutex, calls, refused
):
    calls.refuse(refused, "denied")
    with pytest.raises(RPCError, match="Request unauthorized"):
        await mutex.take(patience=3600)


async def test_a_holder_that_cannot_hear_of_a_loss_gives_its_lease_up(mutex, calls):
    with pytest.raises(LockLostError, match="Request unauthorized"):
        async with mutex.take(patience=2) as lease:
            calls.refuse(UPDATE, "denied")
            await lease.extend(1)


async def test_a_refusal_does_not_keep_a_script_from_saying_that_it_stops(runner, mutex, calls):
    def is_stopping(call):
        return call.name == SIGNAL and call.request.signal_name == "stopping"

    async def repeated():
        return sum(map(is_stopping, calls.made)) == 2

    calls.refuse(is_stopping, "denied", times=1)
    with pytest.raises(LockLostError):
        async with mutex.take(grace=1):
            try:
                await revoke(mutex)
                await asyncio.Future()
            finally:
                await until(repeated)


@thread
async def calls_an_activity() -> None:
    await workflow.execute_activity(
        "locks", own_name(), start_to_close_timeout=MINUTE, retry_policy=ONCE
    )


async def test_an_activitys_own_lease_follows_the_workers_new_client(
    temporal_server, runner, mutex, calls
):
    queue = runner.temporal.plugin.lock_task_queue
    plugin = ThreadsPlugin(lock_task_queue=queue, host_locks=False)
    old = await Client.connect(temporal_server.address, plugins=[plugin])

    async def heartbeats_anew():
        connections = {call.connection for call in calls.made if call.name == HEARTBEAT}
        return runner.client.service_client in connections

    @activity.defn
    async def locks(namespace: str) -> None:
        async with Mutex(namespace, client=activity.client()).lock("r", 60, patience=3) as lease:
            worker.client = runner.client
            calls.refuse(lambda call: call.connection is old.service_client, "unavailable")
            await until(heartbeats_anew)
            await lease.extend(1)

    async with runner.worker(calls_an_activity, activities=[locks]) as worker:
        worker.client = old
        await runner.result(await runner.start(calls_an_activity))
    await mutex.until(0, 0)

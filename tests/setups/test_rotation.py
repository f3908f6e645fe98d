"""``worker.client = new`` moves everything of ours to the new connection."""

from contextlib import ExitStack

import pytest
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from temporal_threads.runtime.waker import WAKE_SIGNAL
from tests.locks.support import Lock, Terms, holder, signals
from tests.relay import Relay
from tests.setups.support import Reverse
from tests.support import LIGHT_RUNNER, events, until


@pytest.mark.tuning(paced_round_trip_seconds=0)
async def test_locks_work_once_the_old_connection_is_gone(temporal_server, runner):
    plugins, queue = [runner.temporal.plugin], runner.temporal.task_queue
    new = await Client.connect(temporal_server.address, plugins=plugins, identity="new")
    with ExitStack() as old_route:
        relay = old_route.enter_context(Relay(temporal_server.address, round_trip=0))
        old = await Client.connect(relay.address, plugins=plugins, identity="old")
        options = {"activities": runner.activities, "workflow_runner": LIGHT_RUNNER}
        async with Worker(old, task_queue=queue, workflows=[holder.workflow], **options) as worker:
            lock = Lock(runner)
            first = await lock.held_by(holder, "first")
            worker.client = new

            async def new_host_has_the_lock():
                await lock.handle.signal(WAKE_SIGNAL)
                return (await events(lock.handle, "workflow_task_started"))[-1].identity == "new"

            await until(new_host_has_the_lock)
            old_route.close()
            others = [await lock.awaited_by(holder, name) for name in ("second", "third")]
            runner.open("first", "second", "third")
            tokens = [await runner.result(handle) for handle in (first, *others)]
    assert tokens == sorted(tokens)
    # The host wakes a caller with a grant, and the caller's worker wakes the lock with a release.
    for woken in (others[-1], lock.handle):
        assert "new" in {signal.identity for signal in await signals(woken, WAKE_SIGNAL)}


WITH_CODEC = {"data_converter": DataConverter(payload_codec=Reverse())}


@pytest.mark.parametrize("temporal_options", [WITH_CODEC], ids=[""])
async def test_the_new_client_may_have_a_codec_and_no_plugin(temporal_server, runner):
    runner.open("a")
    async with runner.worker(holder) as worker:
        worker.client = await Client.connect(temporal_server.address, **WITH_CODEC)
        assert isinstance(await runner.result(await runner.start(holder, "a", Terms())), int)

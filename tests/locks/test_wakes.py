"""Wake signals are billed, so they are sent only where they shorten a hand-off."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Mutex, ThreadsPlugin, thread
from tests.support import LIGHT_RUNNER, until

with workflow.unsafe.imports_passed_through():
    from temporal_threads.runtime import queue_pace, waker
    from temporal_threads.runtime.tuning import Tuning
    from temporal_threads_dev_server import DevServer
    from tests.relay import Relay

READ = "get_workflow_execution_history_reverse"


@thread
async def contends(namespace: str) -> None:
    while True:
        async with Mutex(namespace).lock("r", 600):
            pass


@asynccontextmanager
async def contention(address, name, **tuning):
    plugin = ThreadsPlugin(lock_task_queue=f"{name}-locks", tuning=Tuning(**tuning))
    client = await Client.connect(address, plugins=[plugin])
    options = {"workflows": [contends.workflow], "workflow_runner": LIGHT_RUNNER}
    async with Worker(client, task_queue=name, **options):
        handles = [
            await client.start_workflow(contends.workflow.run, name, id=f"{n}", task_queue=name)
            for n in range(3)
        ]
        yield
        await asyncio.gather(*(handle.terminate() for handle in handles))


def wakes(calls):
    sent = calls.named("signal_workflow_execution")
    return [each for each in sent if each.signal_name == waker.WAKE_SIGNAL]


async def examined(calls, count):
    while len(calls.named(READ)) < count:
        await asyncio.sleep(0.05)


@pytest.fixture
async def paced_server(monkeypatch):
    """A server whose passes are rare enough to show on a machine that is busy with other tests."""
    monkeypatch.setattr(queue_pace, "_PASS_MS", 125)
    monkeypatch.setattr(queue_pace, "_PASS_TOLERANCE_MS", 40)
    monkeypatch.setattr(waker, "_MAX_PAUSE_SECONDS", 0)
    async with DevServer(dynamic_config={"history.transferProcessorMaxPollRPS": 8}) as server:
        yield server


@pytest.mark.starts_server
async def test_a_paced_server_nearby_gets_wakes(paced_server, calls):
    async def woken():
        return wakes(calls)

    async with contention(paced_server.address, "near"):
        await until(woken)


@pytest.mark.starts_server
async def test_a_paced_server_far_away_gets_none(paced_server, calls, monkeypatch):
    monkeypatch.setattr(queue_pace, "signal_took_two_passes", lambda _: True)
    monkeypatch.setattr(waker, "_LEAST_TO_START", 1)
    with Relay(paced_server.address, round_trip=0.13) as relay:
        async with contention(relay.address, "far"):
            await examined(calls, 10)
            assert not wakes(calls)


@pytest.mark.slow
@pytest.mark.parametrize("round_trip", [0, 0.1])
async def test_a_tuned_server_gets_none_however_slow_its_signals(calls, monkeypatch, round_trip):
    monkeypatch.setattr(waker, "_MAX_PAUSE_SECONDS", 0)
    async with DevServer() as server:
        with Relay(server.address, round_trip) as relay:
            async with contention(relay.address, "tuned", paced_round_trip_seconds=0.001):
                await examined(calls, 16)
                assert not wakes(calls)
    assert not calls.named("query_workflow")


def _event(event_id, ms):
    event = HistoryEvent(event_id=event_id)
    event.event_time.FromMilliseconds(1000 + ms)
    return event


def _task_started(event_id, ms, scheduled_id):
    event = _event(event_id, ms)
    event.event_type = EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED
    event.workflow_task_started_event_attributes.scheduled_event_id = scheduled_id
    return event


@pytest.mark.parametrize(
    ("delivered_ms", "dispatched_ms", "paced"),
    [(40, 90, True), (4, 8, False), (4, 54, False), (25, 50, False), (200, 250, False)],
    ids=["paced", "tuned", "a busy worker", "a slow database", "a busy server"],
)
def test_only_two_passes_count_as_pacing(delivered_ms, dispatched_ms, paced):
    delivered = _event(2, delivered_ms)
    delivered.external_workflow_execution_signaled_event_attributes.initiated_event_id = 1
    events = [_event(1, 0), delivered, _event(3, delivered_ms), _task_started(4, dispatched_ms, 3)]
    assert queue_pace.signal_took_two_passes(events) == paced


def test_a_receiver_whose_shard_has_no_backlog_needs_no_wake():
    assert not queue_pace.tasks_wait_for_passes([_event(1, 0), _task_started(2, 4, 1)])
    assert queue_pace.tasks_wait_for_passes([_event(1, 0), _task_started(2, 45, 1)])

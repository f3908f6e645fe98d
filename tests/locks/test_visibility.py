"""A lock starts safely when visibility lags or is throttled, and a new ID does without it."""

import asyncio
import copy
import uuid
from collections.abc import Sequence

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsResponse
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode, WorkflowService
from temporalio.worker import Worker

from temporal_threads import REQUEST_LOCK_SIGNAL_NAME
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import VERSION, Address
from temporal_threads.proto.locks_pb2 import Deliveries, Release, Request, Start
from tests.locks.support import Lock, Mailbox, Terms, holder, reset
from tests.support import LIGHT_RUNNER, events, until

soon_idle = pytest.mark.tuning(lock_idle_seconds=0.2)


class Visibility:
    """Stands between the locks and the server's visibility, and counts their calls."""

    def __init__(self, runner):
        self.calls = 0
        self.answer = None
        """What each call gets or raises, instead of the server's answer."""
        self._runner = runner

    async def freeze(self, lock):
        """From now on, list the lock's runs as they are now, once its latest is listed."""
        latest = (await lock.handle.describe()).run_id

        async def listed():
            query = f"WorkflowId = '{lock.id}' AND WorkflowType != ''"
            runs = [run.raw_info async for run in self._runner.client.list_workflows(query)]
            return latest in [run.execution.run_id for run in runs] and runs

        self.answer = ListWorkflowExecutionsResponse(executions=await until(listed))

    async def called(self, times):
        async def reached():
            return self.calls >= times

        await until(reached)


@pytest.fixture
def visibility(runner, monkeypatch):
    fake, real = Visibility(runner), WorkflowService.list_workflow_executions

    async def list_runs(service, request, retry=False, **options):
        if request.query.startswith("WorkflowId = ") and " AND " not in request.query:
            fake.calls += 1
            if isinstance(fake.answer, Exception):
                assert not retry, "temporalio would retry a throttled call for 15 s"
                raise fake.answer
            if fake.answer is not None:
                return copy.deepcopy(fake.answer)
        return await real(service, request, retry=retry, **options)

    monkeypatch.setattr(WorkflowService, "list_workflow_executions", list_runs)
    return fake


THROTTLED = RPCError("namespace rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b"")


async def holders(lock):
    return [ticket.workflow_id for ticket in (await lock.state()).holders]


async def start_lock(runner, lock, start, signal=protocol.RELEASE_SIGNAL, args=None):
    """Start a run of the lock as a starter would that passes ``start``. Go's passes none."""
    names = protocol.start_args(lock.namespace, "r", start or Start(), 3_600_000)
    await runner.client.start_workflow(
        protocol.WORKFLOW_TYPE,
        args=names if start else names[:3],
        id=lock.id,
        task_queue=runner.temporal.plugin.lock_task_queue,
        start_signal=signal,
        start_signal_args=args or [protocol.encode(Release())],
    )


async def test_a_new_id_needs_no_visibility(visibility, runner, lock):
    runner.open("a")
    await runner.run(holder, "a", lock.terms())
    assert visibility.calls == 0


async def test_a_workflow_starts_a_new_id_with_its_table(runner, mutex):
    async with runner.worker(holder):
        await mutex.held_by(holder, "a")
    markers = await events(mutex.handle, "marker_recorded")
    assert "core_local_activity" not in [marker.marker_name for marker in markers]
    assert await events(mutex.handle, "workflow_properties_modified") == []


async def test_a_reset_to_the_first_task_of_a_new_id_takes_back_no_grant(runner, mutex):
    async with runner.worker(holder):
        runner.open("a")
        await runner.result(await mutex.held_by(holder, "a"))
        present = await mutex.held_by(holder, "b")
        rewound = await reset(runner, mutex.handle, "workflow_execution_started")
        await until(lambda: events(rewound, "workflow_execution_continued_as_new"))
        assert await events(rewound, "signal_external_workflow_execution_initiated") == []
        assert await holders(mutex) == [present.id]


@soon_idle
@pytest.mark.parametrize("answer", ["stale", "empty", "throttled"])
async def test_a_terminated_run_is_found_whatever_visibility_says(
    runner, mutex, visibility, answer
):
    async with runner.worker(holder):
        earlier = await mutex.held_by(holder, "earlier")
        await visibility.freeze(mutex)
        runner.open("earlier")
        await runner.result(earlier)
        await mutex.handle.result()
        first = await mutex.held_by(holder, "a")
        older = visibility.answer.executions[0]
        assert older.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
        await visibility.freeze(mutex)
        await mutex.handle.terminate()
        # The older run is still listed as running, and the terminated one as closed.
        stale = ListWorkflowExecutionsResponse(
            executions=[older, (await mutex.handle.describe()).raw_info]
        )
        answers = {"stale": stale, "empty": ListWorkflowExecutionsResponse()}
        visibility.answer = answers.get(answer, THROTTLED)
        await mutex.awaited_by(holder, "b")
        assert await holders(mutex) == [first.id]


async def test_runs_that_never_recovered_lead_back_to_the_holder(runner, visibility):
    mutex, plugin = Lock(runner), runner.temporal.plugin
    plugin.host_locks, visibility.answer = False, THROTTLED
    async with runner.worker(holder):
        async with plugin.serve_locks(runner.client):
            first = await mutex.held_by(holder, "a")
        nothing = delivery_of(Address("mutex", mutex.namespace, "r"), Release())
        for _ in range(3):
            await mutex.handle.terminate()
            await deliver(runner.client, plugin.lock_task_queue, nothing)
        async with plugin.serve_locks(runner.client):
            await mutex.awaited_by(holder, "b")
            assert await holders(mutex) == [first.id]


@pytest.mark.parametrize(
    "answer", [ListWorkflowExecutionsResponse(), THROTTLED], ids=["lagging", "throttled"]
)
async def test_a_go_starter_waits_for_visibility(runner, mutex, visibility, answer):
    async with runner.worker(holder, Mailbox):
        first = await mutex.held_by(holder, "a")
        await mutex.handle.terminate()
        visibility.answer, caller = answer, await runner.start(Mailbox)
        await start_lock(runner, mutex, None, REQUEST_LOCK_SIGNAL_NAME, [caller.id])
        await visibility.called(6)
        assert await caller.query(Mailbox.grants) == []
        visibility.answer = None
        await mutex.until(1, 1)
        assert await holders(mutex) == [first.id]


@soon_idle
@pytest.mark.parametrize("lagging", [False, True])
async def test_a_starter_that_was_overtaken_finds_the_run_in_between(
    runner, mutex, visibility, lagging
):
    async with runner.worker(holder):
        runner.open("earlier")
        await runner.result(await runner.start(holder, "earlier", Terms()))
        await mutex.handle.result()
        seen = await mutex.handle.describe()
        if lagging:
            await visibility.freeze(mutex)
        first = await mutex.held_by(holder, "a")
        await mutex.handle.terminate()
        start = Start(version=VERSION, looked=True, previous_run_id=seen.run_id)
        # This starter has stalled for a minute since it looked.
        start.looked_after_ms = round(seen.close_time.timestamp() * 1000) - 60_000
        visibility.calls = 0
        await start_lock(runner, mutex, start)
        await visibility.called(3 if lagging else 1)
        visibility.answer = None
        await mutex.awaited_by(holder, "b")
        assert await holders(mutex) == [first.id]


@workflow.defn(name=protocol.WORKFLOW_TYPE)
class GoHost:
    """Grants to its first caller as Go's lock does, under a name that has no token."""

    @workflow.run
    async def run(self, *args: object) -> None:
        await asyncio.Future()

    @workflow.signal(dynamic=True)
    async def asked(self, name: str, args: Sequence[RawValue]) -> None:
        if len(args) == 1:
            caller = workflow.payload_converter().from_payload(args[0].payload)
            handle = workflow.get_external_workflow_handle(caller)
            await handle.signal(protocol.ACQUIRE_LOCK_SIGNAL_NAME, f"unlock-event-{caller}")


async def test_a_first_run_that_a_go_worker_hosted_leaves_nothing_to_recover(runner, mutex):
    runner.temporal.replay_at_exit, go_queue = False, f"{mutex.namespace}-go"
    client, request = plain_client(runner.client), Request(id="r", run_id=str(uuid.uuid4()))
    origin = Deliveries(now_ms=1_800_000_000_000)
    async with (
        runner.worker(holder, Mailbox),
        Worker(client, task_queue=go_queue, workflows=[GoHost], workflow_runner=LIGHT_RUNNER),
    ):
        asking = delivery_of(Address("mutex", mutex.namespace, "r"), request)
        await deliver(client, go_queue, asking, "too early", origin)
        caller = await runner.start(Mailbox)
        await mutex.handle.signal(REQUEST_LOCK_SIGNAL_NAME, caller.id)
        await until(lambda: caller.query(Mailbox.grants))
        await mutex.handle.terminate()
        first = await mutex.held_by(holder, "a")
        assert await holders(mutex) == [first.id]

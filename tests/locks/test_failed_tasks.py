"""Workflow tasks that fail at the worst moments.

Two things take effect even if their workflow task then fails. A request is sent by a local
activity, and on a server that paces its queues, an empty signal is sent to wake the other side.
"""

import asyncio
import itertools
import threading
from datetime import timedelta

import pytest
from temporalio import activity, workflow

from temporal_threads import ACQUIRE_LOCK_SIGNAL_NAME, thread
from temporal_threads.locks.delivery import activity as delivery
from temporal_threads.locks.protocol import RELEASE_SIGNAL
from temporal_threads.runtime.waker import WAKE_SIGNAL
from tests import support
from tests.locks.support import Lock, Terms, holder, signals
from tests.sabotage import failing_tasks
from tests.support import LIGHT_RUNNER, MINUTE, events, note, until

pytestmark = pytest.mark.slow


class Section:
    """A critical section that records who was inside it at the same time."""

    def __init__(self):
        self.inside = set()
        self.overlaps = []

    @activity.defn
    async def critical(self, name: str) -> None:
        self.overlaps += [(name, other) for other in self.inside - {name}]
        self.inside.add(name)
        try:
            await asyncio.sleep(0.05)
        finally:
            self.inside.discard(name)


@thread
async def contender(name: str, resource: str) -> list[int]:
    tokens = []
    for _ in range(2):
        async with support.mutex().lock(resource, 600, grace=600) as lease:
            # This is the hard case, as the work and the release are in one uncommitted task.
            await workflow.execute_local_activity("critical", name, start_to_close_timeout=MINUTE)
            tokens.append(lease.token)
    return tokens


@pytest.mark.parametrize("victim", ["holder", "lock"])
@pytest.mark.tuning(paced_round_trip_seconds=0)
async def test_a_task_fails_at_each_step_and_is_retried_with_more_events(runner, victim):
    section, steps_left, target = Section(), 0, None

    async def should_fail(workflow_id, _):
        nonlocal steps_left
        steps_left -= workflow_id == target
        if workflow_id != target or steps_left:
            return False
        await runner.client.get_workflow_handle(target).signal(WAKE_SIGNAL)
        return True

    with failing_tasks(should_fail):
        async with runner.worker(
            contender, activities=[section.critical], workflow_runner=LIGHT_RUNNER
        ):
            for step in itertools.count(1):
                ids = [f"{runner.temporal.task_queue}-{name}{step}" for name in "ab"]
                resource, steps_left = f"r{step}", step
                target = ids[0] if victim == "holder" else Lock(runner, resource=resource).id
                handles = [await runner.start(contender, id, resource, id=id) for id in ids]
                tokens = [await runner.result(handle) for handle in handles]
                assert len({*tokens[0], *tokens[1]}) == 4
                if steps_left > 0:
                    break
    assert step > 6
    assert section.overlaps == []
    assert await signals(handles[1], WAKE_SIGNAL)


@workflow.defn
class Fickle:
    """Asks for a longer lease, or for none, if a signal has said so by the time that it asks."""

    def __init__(self):
        self.then = "the same"

    @workflow.run
    async def run(self) -> float:
        if self.then == "nothing":
            await note("does not ask")
            await asyncio.Future()
        async with support.mutex().lock("r", 7200 if self.then == "longer" else 600) as lease:
            await note("holds")
            return (lease.deadline - workflow.now()).total_seconds()

    @workflow.signal
    def change(self, then: str) -> None:
        self.then = then


@pytest.mark.parametrize("then", ["the same", "longer", "nothing"])
async def test_a_task_fails_after_its_request_has_left_and_been_granted(runner, then):
    lock, handle, failed = Lock(runner), None, False

    async def should_fail(workflow_id, kinds):
        nonlocal failed
        if failed or workflow_id == lock.id or "resolve_activity" not in kinds:
            return False
        failed = True
        await until(lambda: events(lock.handle, "external_workflow_execution_signaled"))
        await handle.signal(Fickle.change, then)
        return True

    with failing_tasks(should_fail):
        handle = await runner.start(Fickle)
        async with runner.worker(Fickle, holder):
            if then == "nothing":
                await runner.seen("does not ask")
                await lock.held_by(holder, "next")
            else:
                assert (await runner.result(handle) > 600) == (then == "longer")
                await lock.until(0, 0)
    assert len(await events(handle, "workflow_task_failed")) == 1
    assert len(await signals(handle, ACQUIRE_LOCK_SIGNAL_NAME)) == (1 if then == "nothing" else 2)


@thread
async def empty_block() -> None:
    async with support.mutex().lock("r", 600, grace=600):
        pass


async def test_an_ack_and_a_release_in_one_task_leave_the_lock_free(runner):
    lock, released, tasks = Lock(runner), threading.Event(), []

    async def should_fail(workflow_id, kinds):
        if workflow_id != lock.id or "resolve_signal_external_workflow" not in kinds:
            return False
        tasks.append(kinds)
        # The release comes while this task runs, so the retry has it and the acknowledgement.
        await asyncio.to_thread(released.wait, 60)
        return len(tasks) == 1

    with failing_tasks(should_fail):
        async with runner.worker(empty_block, holder):
            await runner.result(await runner.start(empty_block))
            released.set()
            await lock.until(0, 0)
            assert "signal_workflow" in tasks[1]
            assert len(await signals(lock.handle, RELEASE_SIGNAL)) == 1
            await runner.start(holder, "next", Terms())
            await runner.seen("next")


async def test_a_slow_request_is_retried_and_never_renews_its_workflow_task(runner, monkeypatch):
    real, attempts = delivery.deliver, itertools.count(1)

    async def hangs_once(*args):
        await (asyncio.Future() if next(attempts) == 1 else real(*args))

    monkeypatch.setattr(delivery, "deliver", hangs_once)
    async with runner.worker(empty_block):
        handle = await runner.start(empty_block, task_timeout=timedelta(seconds=6))
        await runner.result(handle)
    kinds = [event.WhichOneof("attributes") for event in (await handle.fetch_history()).events]
    assert kinds.count("marker_recorded_event_attributes") == 2
    first_task = kinds[: kinds.index("marker_recorded_event_attributes")]
    assert first_task.count("workflow_task_completed_event_attributes") == 1

"""All work that is begun under a lease is under it, however it was started."""

import asyncio
import itertools
import uuid
from contextlib import asynccontextmanager, suppress

import nexusrpc.handler
import pytest
from temporalio import activity, nexus, workflow
from temporalio.api.operatorservice.v1 import CreateNexusEndpointRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, FailureError
from temporalio.worker import Replayer, Worker

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    for_each,
    go,
    scope,
    spawn,
    thread,
    wait_all,
)
from temporal_threads.locks.protocol import REPORT_SIGNAL
from tests import support
from tests.locks.support import Terms, holder, revoke, signals
from tests.support import LIGHT_RUNNER, MINUTE, events, forever, gate, note, own_name, until

WAIT = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED


class Resource:
    """An activity that uses the resource until it is cancelled or let go, and is slow to stop."""

    def __init__(self, runner):
        self.runner = runner
        self.may_end = False

    @activity.defn
    async def use(self, _: int) -> None:
        await self.runner.add("begins")
        try:
            while not self.may_end:
                activity.heartbeat()
                await asyncio.sleep(0.02)
        finally:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.3)
            await self.runner.add("ends")


@thread
async def two_steps(wait_for_cancel: bool = False) -> None:
    options = {"cancellation_type": WAIT} if wait_for_cancel else {}
    for step in range(2):
        await workflow.execute_activity("use", step, start_to_close_timeout=MINUTE, **options)


@workflow.defn
class Plain:
    """A workflow that never calls the library."""

    @workflow.run
    async def run(self, how: str) -> None:
        if how == "nests":
            await workflow.execute_child_workflow(Plain.run, "works")
        elif how == "continues":
            workflow.continue_as_new("works")
        elif how in ("leaves an activity", "leaves an activity and continues"):
            workflow.start_activity("use", 0, start_to_close_timeout=MINUTE)
            await gate("child")
            if how.endswith("continues"):
                workflow.continue_as_new("returns")
        elif how != "returns":
            await two_steps(how == "waits for a cancel")


@nexusrpc.handler.service_handler
class Lab:
    @nexus.workflow_run_operation
    async def measure(
        self, context: nexus.WorkflowRunOperationContext, id: str
    ) -> nexus.WorkflowHandle[None]:
        return await context.start_workflow(Plain.run, "waits for a cancel", id=id)


async def in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(two_steps())


async def through_nexus():
    client = workflow.create_nexus_client(service=Lab, endpoint=own_name())
    await client.execute_operation(Lab.measure, f"{own_name()}-operation")


def plain_child(how):
    return asyncio.create_task(workflow.execute_child_workflow(Plain.run, how))


# Nothing awaits what these give, so only the lease can keep the work from the next holder.
WAYS = {
    "activity": lambda: workflow.start_activity("use", 0, start_to_close_timeout=MINUTE),
    "local activity": lambda: workflow.start_local_activity(
        "use", 0, start_to_close_timeout=MINUTE
    ),
    "bare task": lambda: asyncio.create_task(two_steps()),
    "gather": lambda: asyncio.gather(two_steps()),
    "TaskGroup": lambda: asyncio.create_task(in_a_task_group()),
    "spawn": lambda: spawn(two_steps),
    "spawn as a child": lambda: spawn(two_steps, False, placement=ChildWorkflow()),
    "go": lambda: go(two_steps),
    "go as a child": lambda: go(two_steps, False, placement=ChildWorkflow()),
    "plain child": lambda: plain_child("works"),
    "plain grandchild": lambda: plain_child("nests"),
    "plain child that continues": lambda: plain_child("continues"),
    "fan-out": lambda: asyncio.create_task(for_each("use", [0], start_to_close_timeout=60)),
    "Nexus operation": lambda: asyncio.create_task(through_nexus()),
}
FORMS = ["block", "no block", "handler"]
ENDINGS = ["returns", "fails", "is cancelled", "is revoked", "expires", "is terminated"]


@workflow.defn
class Holder:
    """Starts work under a lease, ends the lease without waiting for the work, and stays open."""

    def __init__(self):
        self.ending = ""

    @workflow.run
    async def run(self, way: str, form: str, terms: Terms) -> None:
        if form == "handler":
            await workflow.wait_condition(lambda: bool(self.ending))
            await self.lease.unlock()
        with suppress(FailureError, asyncio.CancelledError):
            if form == "block":
                async with terms.take():
                    await self.work(way)
            elif form == "no block":
                async with scope():
                    await spawn(self.work_without_a_block, way, terms)
        await forever()

    async def work(self, way):
        self.started = WAYS[way]()
        await workflow.wait_condition(lambda: bool(self.ending))
        if self.ending == "fails":
            raise ApplicationError("the holder failed")

    async def work_without_a_block(self, way, terms):
        lease = await terms.take()
        await self.work(way)
        await lease.unlock()

    @workflow.update
    async def take(self, terms: Terms) -> None:
        self.lease = await terms.take()

    @workflow.signal
    async def begin(self, way: str) -> None:
        await self.work(way)

    @workflow.signal
    def end(self, how: str) -> None:
        self.ending = how


def cases():
    """Give every combination. Each way runs once by default, and all the rest at full size."""
    for (w, way), (f, form), (e, ending) in itertools.product(
        *map(enumerate, (WAYS, FORMS, ENDINGS))
    ):
        if way == "Nexus operation" and ending == "is terminated":
            # Only the holder can stop an operation, as its worker is told nothing of the lease.
            continue
        if form == "handler" and ending == "fails":
            continue
        usual = (f, e) in {(w % 2, 0), ((w + 1) % 2, 1 + w % 5)} or (w, f, e) == (0, 2, 0)
        yield pytest.param(way, form, ending, marks=() if usual else pytest.mark.full_size)


async def add_nexus_endpoint(runner):
    request = CreateNexusEndpointRequest()
    request.spec.name = request.spec.target.worker.task_queue = runner.temporal.task_queue
    request.spec.target.worker.namespace = runner.client.namespace
    await runner.client.operator_service.create_nexus_endpoint(request)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "form", "ending"), list(cases()))
async def test_no_work_runs_beside_the_next_holder(runner, mutex, way, form, ending):
    resource, options = Resource(runner), {"workflow_runner": LIGHT_RUNNER}
    # A local activity keeps its workflow task open, so its holder would not hear of the ending.
    resource.may_end = way == "local activity"
    if way == "Nexus operation":
        await add_nexus_endpoint(runner)
        options["nexus_service_handlers"] = [Lab()]
    terms = Terms(unlock_timeout=4 if ending == "expires" else 60, grace=1.5)
    async with runner.worker(
        Holder, Plain, two_steps, holder, activities=[resource.use], **options
    ):
        first = await runner.start(Holder, way, form, terms)
        if form == "handler":
            await first.execute_update(Holder.take, terms)
            await first.signal(Holder.begin, way)
        await runner.seen("begins")
        second = await runner.start(holder, "next", Terms())
        if ending in ("returns", "fails"):
            await first.signal(Holder.end, ending)
            resource.may_end = True
        elif ending == "is cancelled":
            await first.cancel()
        elif ending == "is revoked":
            await revoke(mutex)
        elif ending == "is terminated":
            await first.terminate()
        await runner.seen("next")
        runner.open("next")
        await runner.result(second)
    assert runner.trace[-2:] == ["next", "next leaves"]
    assert runner.trace.count("begins") == runner.trace.count("ends")


@asynccontextmanager
async def held(form):
    if form == "block":
        async with Terms().take():
            yield
        return
    lease = await Terms().take()
    try:
        yield
    finally:
        await (asyncio.gather(lease.unlock()) if form == "unlock in a task" else lease.unlock())


STARTS = {
    "activity": lambda: note("late"),
    "local activity": lambda: workflow.execute_local_activity(
        "note", "late", start_to_close_timeout=MINUTE
    ),
    "child": lambda: workflow.execute_child_workflow(Plain.run, "returns"),
    "Nexus operation": through_nexus,
    "a task's activity": lambda: asyncio.gather(note("late")),
}


@thread
async def outlives(form: str) -> list[str]:
    released = asyncio.Event()

    async def late(name):
        await released.wait()
        with suppress(LockLostError):
            await STARTS[name]()
            return name

    async def locks_again():
        await released.wait()
        async with Terms().take():
            await note("locked again")

    earlier = asyncio.create_task(late("activity"))
    async with held(form):
        tasks = [asyncio.create_task(late(name)) for name in STARTS]
        again = asyncio.create_task(locks_again())
    released.set()
    allowed = [name for name in await asyncio.gather(*tasks) if name]
    await asyncio.gather(again, earlier, note("afterwards"))
    return allowed


@pytest.mark.parametrize("form", ["block", "no block", "unlock in a task"])
async def test_a_task_that_outlives_its_lease_starts_no_work_unless_it_locks_again(runner, form):
    assert await runner.run(outlives, form) == []
    assert sorted(runner.trace) == ["afterwards", "late", "locked again"]


@thread
async def keeps_leases_apart(how: str) -> None:
    async def use(lease):
        name = lease.resource
        async with scope():
            background = go(forever)
            await gate(name)
            await note(f"{name} goes on")
            assert not background.done()
        await lease.unlock()
        await note(f"{name} is free")

    async def take_and_use(name):
        await use(await asyncio.wait_for(support.mutex().lock(name, 60), 60))

    if how == "each task takes its own":
        await asyncio.gather(*map(take_and_use, "ab"))
        return
    leases = [await support.mutex().lock(name, 60) for name in "ab"]
    if how == "passed to tasks":
        await asyncio.gather(*map(use, leases))
    else:
        await wait_all(*(spawn(use, lease) for lease in leases))


@pytest.mark.parametrize("how", ["each task takes its own", "passed to tasks", "passed to threads"])
async def test_a_release_takes_nothing_from_code_that_has_a_lease_of_its_own(runner, how):
    runner.open("a", "b")
    await runner.run(keeps_leases_apart, how)
    assert {"a is free", "b is free"} < set(runner.trace)


@thread
async def starts_a_plain_child(how: str, abandon: bool) -> None:
    policy = workflow.ParentClosePolicy["ABANDON" if abandon else "TERMINATE"]
    async with Terms().take():
        await workflow.start_child_workflow(
            Plain.run, how, id=f"{own_name()}-child", parent_close_policy=policy
        )


async def test_an_abandoned_child_is_free_of_the_lease(runner, mutex):
    resource = Resource(runner)
    async with runner.worker(starts_a_plain_child, activities=[resource.use]):
        await runner.result(await runner.start(starts_a_plain_child, "works", True))
        await mutex.until(0, 0)
        resource.may_end = True
        await runner.result(runner.client.get_workflow_handle(f"{mutex.namespace}-child"))


@pytest.mark.parametrize("how", ["leaves an activity", "leaves an activity and continues"])
async def test_a_plain_child_that_leaves_work_running_costs_the_grace_period(runner, mutex, how):
    options = {"activities": [Resource(runner).use]}
    async with runner.running(starts_a_plain_child, how, False, **options) as handle:
        await runner.seen("begins", "child")
        runner.open("child")
        await runner.result(handle)
        [ticket] = (await mutex.state()).holders
    assert ticket.free_at_ms > ticket.granted_ms + 60_000


async def test_a_plain_child_costs_no_grace_and_replays_without_the_library(runner, mutex):
    resource = Resource(runner)
    resource.may_end = True
    await runner.run(starts_a_plain_child, "nests", False, activities=[resource.use])
    await mutex.until(0, 0)
    child = runner.client.get_workflow_handle(f"{mutex.namespace}-child")
    replayer = Replayer(workflows=[Plain], workflow_runner=LIGHT_RUNNER)
    await replayer.replay_workflow(await child.fetch_history())


@thread
async def swallows_its_loss(way: str) -> None:
    await Terms(grace=0.5).take()
    with suppress(asyncio.CancelledError):
        await (
            workflow.execute_child_workflow(Plain.run, "works") if way == "awaited" else WAYS[way]()
        )
    await forever()


@pytest.mark.parametrize("way", ["activity", "awaited"])
async def test_a_holder_that_never_releases_a_lost_lease_keeps_it_only_while_its_work_runs(
    runner, mutex, way
):
    options = {"activities": [Resource(runner).use]}
    async with runner.running(swallows_its_loss, way, **options):
        await runner.seen("begins")
        await revoke(mutex)
        await mutex.until(0, 0)
        assert runner.trace == ["begins", "ends"]


@thread
async def uses_another_fleet(task_queue: str) -> None:
    async with Terms().take():
        await gate("unguarded", task_queue=task_queue)


async def test_an_attempt_on_a_worker_without_the_plugin_keeps_the_lock_until_it_ends(
    runner, mutex
):
    async def reported():
        return (await mutex.state()).holders[0].running

    plain = Client(runner.client.service_client, namespace=runner.client.namespace)
    queue = uuid.uuid4().hex
    async with (
        Worker(plain, task_queue=queue, activities=runner.activities),
        runner.running(uses_another_fleet, queue) as first,
    ):
        await runner.seen("unguarded")
        await revoke(mutex)
        await until(lambda: signals(mutex.handle, REPORT_SIGNAL))
        await until(reported)
        assert not await events(first, "workflow_execution_failed")
        runner.open("unguarded")
        assert (await runner.error(first)).type == "LockLostError"
        await mutex.until(0, 0)


async def test_a_plain_child_under_a_lease_leaves_the_workers_event_loop_alone(runner):
    await runner.run(starts_a_plain_child, "returns", False)
    assert "_run_once" not in vars(asyncio.get_running_loop())

"""Spawning, identity, and the exit that waits."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from temporalio import activity, workflow

from temporal_threads import (
    ChildWorkflow,
    ThreadFailedError,
    current_thread,
    go,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.support import MINUTE, events, forever, gate, note, until, where


@dataclass
class Point:
    x: int
    y: int = 0


@thread
async def shift(point: Point, by: Point = Point(1, 1)) -> Point:  # noqa: B008
    return Point(point.x + by.x, point.y + by.y)


@thread
async def typed_values(placement: str) -> list[str]:
    t = spawn(shift, Point(1), placement=where(placement))
    before = t.status
    moved = await t
    assert moved == await t.join() == await shift(Point(1)) == Point(2, 1)
    assert t.done()
    assert (t.workflow_id == workflow.info().workflow_id) == (placement == "task")
    return [before, t.status]


async def test_arguments_defaults_and_results_keep_their_types(replaying_runner, placement):
    assert await replaying_runner.run(typed_values, placement) == ["running", "completed"]


@activity.defn
def sync_caller() -> str:
    return str(current_thread())


@activity.defn
async def async_caller() -> str:
    return str(current_thread())


@thread
async def identify(placement: str, depth: int) -> list[str]:
    me = current_thread()
    assert me.number == int(me.path.split(".")[-1])
    assert str(me) == await workflow.execute_activity(sync_caller, start_to_close_timeout=MINUTE)
    assert str(me) == await asyncio.create_task(
        workflow.execute_activity(async_caller, start_to_close_timeout=MINUTE)
    )
    if not depth:
        return [str(me)]
    first = spawn(identify, placement, 0, placement=where(placement))
    second = spawn(identify, placement, depth - 1, name="deep", placement=where(placement))
    return [str(me), *await first, *await second]


@pytest.mark.slow
async def test_threads_and_their_activities_know_who_they_are(replaying_runner, placement):
    with ThreadPoolExecutor(100) as executor:
        names = await replaying_runner.run(
            identify,
            placement,
            2,
            activities=[sync_caller, async_caller],
            activity_executor=executor,
        )
    assert names == [
        "thread 0 (entrypoint)",
        "thread 0.1 (identify)",
        "thread 0.2 (deep)",
        "thread 0.2.1 (identify)",
        "thread 0.2.2 (deep)",
    ]


@thread
async def grandchild() -> None:
    await gate("grandchild sleeps")
    await note("grandchild ends")


@thread
async def middle(inner: str) -> None:
    spawn(grandchild, placement=where(inner))


@thread
async def returns_early(outer: str, inner: str) -> str:
    spawn(middle, inner, placement=where(outer))
    return "returned"


@pytest.mark.slow
@pytest.mark.parametrize("inner", ["task", "child"])
async def test_the_workflow_closes_only_after_a_grandchild(replaying_runner, placement, inner):
    async with replaying_runner.running(returns_early, placement, inner) as handle:
        await replaying_runner.seen("grandchild sleeps")
        assert (await handle.describe()).close_time is None
        replaying_runner.open("grandchild sleeps")
        assert await replaying_runner.result(handle) == "returned"
    assert replaying_runner.trace == ["grandchild sleeps", "grandchild ends"]


@thread
async def pump() -> None:
    try:
        await forever()
    finally:
        await note("pump cleans up")


@thread
async def with_background(placement: str) -> None:
    async with scope():
        go(pump, placement=where(placement))
        spawn(note, "foreground ends")
    await note("after the scope")
    go(pump, placement=where(placement))


async def test_go_threads_are_cancelled_last_and_their_clean_up_is_awaited(
    replaying_runner, placement
):
    await replaying_runner.run(with_background, placement)
    assert replaying_runner.trace == [
        "foreground ends",
        "pump cleans up",
        "after the scope",
        "pump cleans up",
    ]


@thread
async def item(name: str, suffix: str) -> str:
    await gate(name)
    return name + suffix


@thread
async def limited(placement: str) -> list[str]:
    threads = spawn_each(item, "abcd", "!", limit=2, placement=where(placement))
    assert [t.status for t in threads] == ["running", "running", "pending", "pending"]
    threads.pop(2).cancel()
    return await wait_all(*threads)


async def test_spawn_each_runs_a_limited_number_at_a_time(replaying_runner, placement):
    async with replaying_runner.running(limited, placement) as handle:
        await replaying_runner.seen("a", "b")
        assert sorted(replaying_runner.trace) == ["a", "b"]
        replaying_runner.open("b")
        await replaying_runner.seen("d")
        replaying_runner.open("a", "d")
        assert await replaying_runner.result(handle) == ["a!", "b!", "d!"]
    assert "c" not in replaying_runner.trace


@thread
async def own_id(_: int) -> str:
    return workflow.info().workflow_id


@thread
async def named_children(prefix: str) -> list[str]:
    placement = ChildWorkflow(id=prefix, run_timeout=60, memo={"for": "a test"})
    threads = [*spawn_each(own_id, [1, 2], placement=placement)]
    threads.append(spawn(own_id, 3, name="é" * 500, placement=ChildWorkflow()))
    assert [t.workflow_id for t in threads] == await wait_all(*threads)
    return [t.workflow_id for t in threads]


async def test_child_workflow_ids_and_options(runner):
    async with runner.worker(named_children):
        ids = await runner.result(
            await runner.start(named_children, runner.temporal.task_queue, id="ü" * 400)
        )
    assert ids[:2] == [f"{runner.temporal.task_queue}-1", f"{runner.temporal.task_queue}-2"]
    assert len(ids[2].encode()) <= 255
    assert await (await runner.client.get_workflow_handle(ids[0]).describe()).memo() == {
        "for": "a test"
    }


@thread
async def continues(placement: str, again: bool) -> str:
    if again:
        async with scope():
            spawn(grandchild, placement=where(placement))
            go(pump, placement=where(placement))
            workflow.continue_as_new(args=[placement, False])
    await note("next run")
    return "done"


async def test_continue_as_new_waits_like_a_return(replaying_runner, placement):
    replaying_runner.open("grandchild sleeps")
    assert await replaying_runner.run(continues, placement, True) == "done"
    assert replaying_runner.trace == [
        "grandchild sleeps",
        "grandchild ends",
        "pump cleans up",
        "next run",
    ]


async def continues_in_a_thread() -> None:
    workflow.continue_as_new()


@thread
async def spawns_a_continuer() -> None:
    await spawn(continues_in_a_thread)


async def test_a_thread_of_an_unmarked_function_may_not_continue_as_new(runner):
    assert "function with @thread" in str(await runner.bug(spawns_a_continuer))


@thread
async def leaves_a_bare_task() -> str:
    async def bare():
        await note(str(current_thread()))
        await forever()

    async def creator():
        task = asyncio.create_task(bare())
        await gate("task started")
        return task

    return "left" if not (await spawn(creator)).done() else "waited"


async def test_a_bare_task_acts_as_its_creator_and_is_not_waited_for(replaying_runner):
    async with replaying_runner.running(leaves_a_bare_task) as handle:
        await replaying_runner.seen("thread 0.1 (creator)")
        replaying_runner.open("task started")
        assert await replaying_runner.result(handle) == "left"


@workflow.defn
class Handlers:
    def __init__(self):
        self.ending = None

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: self.ending)

    @workflow.signal
    def end(self, how: str) -> None:
        self.ending = how

    @workflow.signal
    async def work(self) -> None:
        await note(str(current_thread()))
        try:
            await gate("handler works")
        finally:
            await note("handler ends")

    @workflow.update
    async def ask(self, fails: bool) -> str:
        t = spawn(forever) if fails else spawn(note, "update's child")
        if fails:
            t.cancel()
            await t
        return current_thread().path


async def test_handlers_become_children_of_the_entrypoint(replaying_runner):
    async with replaying_runner.running(Handlers) as handle:
        await handle.signal(Handlers.work)
        await replaying_runner.seen("handler works")
        assert await handle.execute_update(Handlers.ask, False) == "0.2"
        assert replaying_runner.trace == ["thread 0.1 (work)", "handler works", "update's child"]
        with pytest.raises(Exception, match="update failed") as failure:
            await handle.execute_update(Handlers.ask, True)
        assert failure.value.cause.type == ThreadFailedError.__name__
        await handle.signal(Handlers.end, "return")
        await until(lambda: handled(handle, 2))
        assert (await handle.describe()).close_time is None
        replaying_runner.open("handler works")
        await replaying_runner.result(handle)
    assert replaying_runner.trace[-1] == "handler ends"


async def handled(handle, signals):
    description = await handle.describe()
    received = await events(handle, "workflow_execution_signaled")
    busy = description.raw_description.HasField("pending_workflow_task")
    return len(received) == signals and not busy


async def test_a_cancelled_workflow_waits_for_its_handlers_clean_up(replaying_runner):
    async with replaying_runner.running(Handlers) as handle:
        await handle.signal(Handlers.work)
        await replaying_runner.seen("handler works")
        await handle.cancel()
        assert type(await replaying_runner.error(handle)).__name__ == "CancelledError"
    assert replaying_runner.trace[-1] == "handler ends"


@thread
async def silent() -> int:
    async def leaf(n):
        return n

    return sum(await wait_all(*spawn_each(leaf, range(5000))))


async def test_threads_in_a_workflow_add_no_events(runner):
    async with runner.running(silent) as handle:
        assert await runner.result(handle) == sum(range(5000))
    assert len((await handle.fetch_history()).events) == 5

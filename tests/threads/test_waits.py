"""wait_all, wait_first, wait_any and all_settled."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ThreadFailedError,
    all_settled,
    on_interrupt,
    spawn,
    spawn_each,
    thread,
    wait_all,
    wait_any,
    wait_first,
)
from tests.support import MINUTE, ONCE, events, forever, gate, note, until, where


@thread
async def contestant(plan: str) -> str:
    if plan.startswith("wins"):
        await gate(plan)
        return plan
    if plan.startswith("fails"):
        raise ApplicationError(plan)
    try:
        await forever()
    finally:
        await note(f"{plan} cleans up")
        if plan == "sore loser":
            raise ApplicationError(plan)


@thread
async def race(placement: str, call: str, plans: list[str]) -> list[str]:
    wait = {"all": wait_all, "first": wait_first, "any": wait_any}[call]
    threads = spawn_each(contestant, plans, placement=where(placement))
    try:
        outcome = await wait(*threads)
    except ThreadFailedError as error:
        outcome = [failure.message for failure in error.failures]
    assert all(t.done() for t in threads)
    return outcome if isinstance(outcome, list) else [outcome]


async def test_wait_all_gives_results_in_argument_order(replaying_runner, placement):
    async with replaying_runner.running(race, placement, "all", ["wins 1", "wins 2"]) as handle:
        replaying_runner.open("wins 2")
        await replaying_runner.seen("wins 2")
        replaying_runner.open("wins 1")
        assert await replaying_runner.result(handle) == ["wins 1", "wins 2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "plans", "outcome"),
    [
        ("first", ["loser", "sore loser", "wins"], ["wins"]),
        ("first", ["loser", "fails"], ["fails"]),
        ("any", ["fails", "sore loser", "wins"], ["wins"]),
        ("any", ["fails 1", "fails 2"], ["fails 1", "fails 2"]),
    ],
)
async def test_races_see_the_losers_out_and_drop_their_failures(
    replaying_runner, placement, call, plans, outcome
):
    replaying_runner.open("wins")
    assert await replaying_runner.run(race, placement, call, plans) == outcome
    assert {f"{plan} cleans up" for plan in plans if "loser" in plan} <= set(replaying_runner.trace)


@thread
async def ties() -> list[str]:
    async def give(value):
        return value

    a, b = spawn(give, "a"), spawn(give, "b")
    tie = await wait_first(b, a)
    await workflow.sleep(0.01)
    later = spawn(give, "later")
    await later
    assert await wait_all() == []
    return [tie, await wait_any(later, a), *await wait_all(a, a)]


async def test_ties_go_by_argument_order_and_an_earlier_end_beats_it(replaying_runner):
    assert await replaying_runner.run(ties) == ["b", "a", "a", "a"]


@thread
async def waits_for_an_ancestor() -> None:
    async def child():
        await wait_all(parent)

    async def spawner():
        spawn(child)

    parent = spawn(spawner)


async def test_waiting_for_an_ancestor_is_an_error(runner):
    assert "cannot wait for thread 0.1" in str(await runner.bug(waits_for_an_ancestor))


@thread
async def settles(placement: str) -> None:
    done = asyncio.Future()
    done.set_result(1)
    assert all_settled(done) is not done
    assert await all_settled() is await all_settled(None, done) is None
    failed = spawn(contestant, "fails", placement=where(placement))
    inputs = [
        failed,
        workflow.start_activity("fail", "x", start_to_close_timeout=MINUTE, retry_policy=ONCE),
        await workflow.start_child_workflow(contestant.workflow.run, "wins"),
        asyncio.create_task(note("task")),
    ]
    assert await all_settled(None, *inputs, failed) is None
    assert all(each.done() for each in inputs)
    await note("settled")


@pytest.mark.slow
async def test_all_settled_raises_nothing_and_so_waits_for_no_failure(replaying_runner, placement):
    replaying_runner.open("wins")
    assert "fails" in (await replaying_runner.failure(settles, placement)).message
    assert replaying_runner.trace[-1] == "settled"


@thread
async def settled_owner_cancelled() -> list[bool]:
    pending, made = asyncio.Future(), []

    async def owner():
        made.append(all_settled(pending))
        await forever()

    t = spawn(owner)
    await asyncio.sleep(0)
    t.cancel()
    await all_settled(t)
    return [made[0].cancelled(), pending.cancelled()]


async def test_all_settled_is_cancelled_with_its_owner_and_cancels_no_input(replaying_runner):
    assert await replaying_runner.run(settled_owner_cancelled) == [True, False]


@activity.defn
async def outlasts_a_task() -> None:
    handle = activity.client().get_workflow_handle(activity.info().workflow_id)

    async def task_renewed():
        return len(await events(handle, "workflow_task_completed")) > 1

    await until(task_renewed)


@thread
async def races_a_local_activity() -> None:
    async def slow():
        await workflow.execute_local_activity(outlasts_a_task, start_to_close_timeout=MINUTE)
        return note

    async def quick():
        return lambda _: workflow.sleep(0.01)

    await workflow.sleep(0.01)
    threads = spawn(slow), spawn(quick)
    await all_settled(*threads)
    await (await wait_first(*threads))("the slow one won")


async def test_who_ended_first_is_the_same_on_a_replay_that_merges_workflow_tasks(runner):
    async with runner.worker(races_a_local_activity, activities=[outlasts_a_task]):
        handle = await runner.start(races_a_local_activity, task_timeout=timedelta(seconds=3))
        await runner.result(handle)
    assert runner.trace == []
    await runner.temporal.replay()


@thread
async def settles_in_a_handler() -> None:
    t = spawn(forever)
    on_interrupt("stop", lambda: all_settled(t))
    await t


async def test_all_settled_refuses_a_thread_that_is_paused_for_the_waiter(runner):
    async with runner.running(settles_in_a_handler) as handle:
        await handle.signal("stop")
        assert "is paused until this interrupt handler ends" in str(
            await runner.temporal.task_failure()
        )

import asyncio
import random
from datetime import timedelta
from types import SimpleNamespace

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    Variable,
    parallel_map,
    spawn,
    thread,
    wait_all,
    wait_first,
)
from temporal_threads.testing import ExplorationFailed, WorkflowTaskFailed, explore, scheduler
from tests.support import LIGHT_RUNNER, MINUTE, forever, mutex, workflows_of

BALANCE = Variable("balance", int)


@activity.defn
async def work(name: str) -> None:
    # A seed's order must not depend on how long anything takes.
    await asyncio.sleep(random.uniform(0, 0.01))


async def do(*names):
    for name in names:
        await workflow.execute_activity(work, name, start_to_close_timeout=MINUTE)


async def deposit(amount: int, checks: int) -> None:
    await do(*["check"] * checks)
    balance = await BALANCE.get()
    await do(f"book {amount}")
    await BALANCE.set(balance + amount)


@thread
async def loses_an_update() -> int:
    BALANCE.declare(0)
    await wait_all(spawn(deposit, 1, 0), spawn(deposit, 10, 2))
    return await BALANCE.get()


def exploring(temporal, root, expected, activities=(work,), **options):
    async def scenario(trial):
        assert await trial.run(root.workflow.run) == expected

    workflows = workflows_of(root)
    return explore(
        temporal, scenario, workflows, activities, workflow_runner=LIGHT_RUNNER, **options
    )


def names(trial):
    return [step.arguments.strip("'") for step in trial.order]


async def test_a_lost_update_that_a_plain_run_misses_is_found_and_found_again(runner):
    # First come, first served: the early deposit is booked before the late one has been checked.
    assert await runner.run(loses_an_update, activities=[work], max_concurrent_activities=1) == 11

    with pytest.raises(ExplorationFailed) as found:
        await exploring(runner.temporal, loses_an_update, 11)
    trial = found.value.trial
    assert names(trial)[:2] == ["check", "check"]
    assert "   1. work('check') in thread 0.2 (deposit)" in str(found.value)
    assert f"seeds=[{trial.seed}]" in str(found.value)

    for cache in (True, False):
        with pytest.raises(ExplorationFailed) as again:
            await exploring(runner.temporal, loses_an_update, 11, seeds=[trial.seed], cache=cache)
        assert again.value.trial.order == trial.order
        assert str(again.value.__cause__) == str(found.value.__cause__)


@thread
async def branch(name: str) -> None:
    await do(f"{name} asks")
    async with mutex().lock("r", 60):
        await do(f"{name} holds")


async def late() -> None:
    await workflow.sleep(0.05)
    await do("late")


@thread
async def spread() -> None:
    await wait_all(*(spawn(branch, name, placement=ChildWorkflow()) for name in "ab"), spawn(late))


@pytest.mark.slow
async def test_a_seed_fixes_the_order_across_children_locks_and_short_timers(temporal):
    trials = await exploring(temporal, spread, None, seeds=2)
    assert [(t.seed, t.cache) for t in trials] == [(0, True), (0, False), (1, True), (1, False)]
    orders = [names(trial) for trial in trials]
    assert orders[0] == orders[1] != orders[2] == orders[3]
    assert sorted(orders[0]) == ["a asks", "a holds", "b asks", "b holds", "late"]


@thread
async def single(name: str) -> None:
    await do(name)


async def test_workflows_that_start_together_race(temporal):
    async def scenario(trial):
        handles = [await trial.start(single.workflow.run, name) for name in "ab"]
        await asyncio.gather(*(handle.result() for handle in handles))

    options = {"seeds": 2, "cache": True, "workflow_runner": LIGHT_RUNNER}
    trials = await explore(temporal, scenario, [single.workflow], [work], **options)
    assert [names(trial) for trial in trials] == [["a", "b"], ["b", "a"]]


@activity.defn
async def flaky() -> None:
    if activity.info().attempt == 1:
        raise ApplicationError("once")


@activity.defn
async def endless() -> None:
    await asyncio.Future()


@thread
async def awkward() -> None:
    workflow.start_activity(endless, start_to_close_timeout=MINUTE)
    retry = RetryPolicy(timedelta(milliseconds=1))
    await workflow.execute_activity(flaky, start_to_close_timeout=MINUTE, retry_policy=retry)
    await workflow.execute_local_activity(work, "local", start_to_close_timeout=MINUTE)


async def test_retries_are_steps_and_an_endless_activity_is_left_running(temporal):
    options = {"seeds": [0], "cache": True, "patience": 0.05}
    [trial] = await exploring(temporal, awkward, None, [work, flaky, endless], **options)
    steps = [(step.activity, step.attempt) for step in trial.order]
    assert steps == [("endless", 1), ("flaky", 1), ("flaky", 2)]


@thread
async def fans_out() -> None:
    await parallel_map(work, ["a", "b", "c"], start_to_close_timeout=MINUTE)


async def test_a_fan_outs_items_are_steered(temporal):
    trials = await exploring(temporal, fans_out, None, seeds=2, cache=True)
    assert [names(trial) for trial in trials] == [["a", "b", "c"], ["b", "c", "a"]]


async def test_patience_counts_from_an_activitys_turn(temporal, monkeypatch):
    """Each step takes most of the patience, so the last activity waits longer at the gate."""
    clock, running, most = [0.0], set(), []
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    @activity.defn(name="work")
    async def slow(name: str) -> None:
        running.add(name)
        clock[0] += 50
        for _ in range(10):
            await activity.client().get_workflow_handle(activity.info().workflow_id).describe()
        most.append(len(running))
        running.remove(name)

    await exploring(temporal, together, None, [slow], seeds=1, cache=True, patience=60)
    assert most == [1, 1, 1, 1]


@thread
async def together() -> None:
    await asyncio.gather(*map(do, "abcd"))


@thread
async def hangs() -> None:
    await forever()


@thread
async def forgets_in_replay() -> None:
    replayed = workflow.unsafe.is_replaying()
    await do("a")
    if replayed:
        raise KeyError("only without the cache")


async def test_a_hang_is_reported_with_its_seed(temporal):
    with pytest.raises(
        ExplorationFailed, match=r"not ended after 0.1 s\nIn seed 7 with the cache on"
    ):
        await exploring(temporal, hangs, None, seeds=[7], timeout=0.1)


async def test_a_bug_that_needs_the_cache_off_is_found(temporal):
    temporal.replay_at_exit = False
    with pytest.raises(ExplorationFailed, match="seed 0 with the cache off") as found:
        await exploring(temporal, forgets_in_replay, None)
    assert isinstance(found.value.__cause__, WorkflowTaskFailed)


async def test_no_seeds_is_an_error_and_not_a_pass(temporal):
    with pytest.raises(ValueError, match=r"seeds=\[0\]"):
        await exploring(temporal, hangs, None, seeds=0)


@thread
async def leaves_a_loser() -> None:
    await wait_first(spawn(do, "a"), spawn(do, "b"))


async def test_activities_that_a_trial_left_at_the_gate_give_their_slots_back(temporal):
    options = {"seeds": 3, "cache": True, "max_concurrent_activities": 2, "timeout": 30}
    trials = await exploring(temporal, leaves_a_loser, None, **options)
    assert [len(trial.order) for trial in trials] == [1, 1, 1]

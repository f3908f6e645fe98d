"""Results that must not depend on where a thread runs, or on when its first message comes."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from temporal_threads import (
    ChildWorkflow,
    LockError,
    LockLostError,
    Shard,
    ThreadFailedError,
    Variable,
    VariableScopeError,
    WouldBlockError,
    current_thread,
    go,
    on_interrupt,
    per_item,
    run_sharded,
    scope,
    select,
    select_nowait,
    signal_channel,
    spawn,
    spawn_each,
    thread,
)
from tests.locks.support import reset
from tests.support import MINUTE, forever, gate, note, until, where

TOTAL = Variable("total", int)


@workflow.defn
class Cart:
    @workflow.init
    def __init__(self, declared_in: str) -> None:
        if declared_in == "__init__":
            TOTAL.declare(0)

    @workflow.run
    async def run(self, declared_in: str) -> int:
        if declared_in == "run":
            TOTAL.declare(0)
        return await TOTAL.wait_until(lambda total: total > 0)

    @workflow.signal
    async def use(self, how: str) -> None:
        match how:
            case "add":
                await TOTAL.add(7)
            case "get and set":
                await TOTAL.set(await TOTAL.get() + 7)
            case "update":
                await TOTAL.update(lambda total: total + 7)
            case "thread":
                spawn(TOTAL.add, 7)


@pytest.mark.parametrize("declared_in", ["run", "__init__"])
@pytest.mark.parametrize("how", ["add", "get and set", "update", "thread"])
async def test_a_signal_with_start_sees_the_variable(runner, declared_in, how):
    async with runner.worker(Cart):
        handle = await runner.start(Cart, declared_in, start_signal="use", start_signal_args=[how])
        assert await runner.result(handle) == 7


@thread
async def adds_after_a_gate() -> str:
    await gate("child")
    try:
        await TOTAL.add(1)
    except VariableScopeError as error:
        await note(error.message)
    return workflow.info().workflow_id


@thread
async def owns_the_total() -> list:
    TOTAL.declare(0)
    child = await spawn(adds_after_a_gate, placement=ChildWorkflow())
    await gate("parent")
    return [await TOTAL.get(), child]


async def refusal(runner):
    async def noted():
        return [text for text in runner.trace if "out of reach" in text]

    (text,) = await until(noted)
    return text


async def test_the_child_of_a_run_that_was_reset_cannot_write_to_the_new_run(runner):
    async with runner.running(owns_the_total) as handle:
        await runner.seen("child")
        again = await reset(runner, handle, "workflow_execution_started")

        async def both_children_wait():
            return runner.trace.count("child") == 2

        await until(both_children_wait)
        runner.open("child")
        assert "no longer thread 0.1" in await refusal(runner)
        runner.open("parent")
        assert (await runner.result(again))[0] == 1


async def test_a_child_that_is_reset_after_its_parents_end_is_told_so(runner):
    runner.open("child", "parent")
    async with runner.running(owns_the_total) as handle:
        _, child = await runner.result(handle)
        await reset(runner, runner.client.get_workflow_handle(child), "workflow_execution_started")
        assert f"its parent {handle.id!r} has closed" in await refusal(runner)


@activity.defn
async def an_activity(*_) -> None:
    raise AssertionError("this must not run in a workflow")


@per_item
async def an_item(shard: Shard) -> None:
    raise AssertionError("this must not run in a workflow")


STARTS = {
    "spawn": lambda fn: spawn(fn, 1),
    "partial": lambda fn: spawn(partial(fn, 1)),
    "go": lambda fn: go(fn, 1),
    "spawn_each": lambda fn: spawn_each(fn, [1]),
    "on_failure": lambda fn: spawn(forever, on_failure=fn),
    "on_interrupt": lambda fn: on_interrupt("signal", fn),
}


@thread
async def starts_what_is_no_thread() -> list[str]:
    refusals = []
    for fn in (an_activity, an_item):
        for start in STARTS.values():
            with pytest.raises(TypeError) as refused:
                start(fn)
            refusals.append(str(refused.value))
        with pytest.raises(TypeError):
            await run_sharded(fn, nb_threads=2)
    return sorted(set(refusals))


async def test_an_activity_is_refused_as_a_threads_code(runner):
    for_activity, for_item = await runner.run(starts_what_is_no_thread)
    assert "an_activity() is an activity" in for_activity and "execute_activity" in for_activity
    assert "an_item() is a @per_item function" in for_item and "for_each" in for_item


@thread
async def raises_a_lock_error(lost: bool, non_retryable: bool) -> None:
    if lost:
        raise LockLostError("gone", resource="r", token=1, non_retryable=non_retryable)
    raise LockError("no", resource="r", non_retryable=non_retryable)


@thread
async def reads_the_flags(placement: str) -> list[list[bool]]:
    flags = []
    for lost in (False, True):
        for non_retryable in (False, True):
            try:
                await spawn(raises_a_lock_error, lost, non_retryable, placement=where(placement))
            except ThreadFailedError as error:
                flags.append([error.cause.non_retryable, error.non_retryable])
    return flags


async def test_an_error_stays_non_retryable(runner, placement):
    assert await runner.run(reads_the_flags, placement) == [[False] * 2, [True] * 2] * 2


@thread
async def can_be_interrupted() -> None:
    on_interrupt("stop", partial(gate, "interrupted"))
    await note(f"in {workflow.info().workflow_id}")
    await forever()


@workflow.defn
class WatchesItsThread:
    @workflow.run
    async def run(self, placement: str) -> None:
        self.thread = go(can_be_interrupted, placement=where(placement))
        await signal_channel("end").receive()

    @workflow.query
    def status(self) -> str:
        return self.thread.status


async def test_a_thread_is_paused_during_its_own_interrupt(runner, placement):
    async with runner.running(WatchesItsThread, placement) as handle:

        async def status_is(status):
            return await handle.query("status") == status

        async def started():
            return runner.trace

        (where_it_runs,) = await until(started)
        assert await status_is("running")
        await runner.client.get_workflow_handle(where_it_runs.removeprefix("in ")).signal("stop")
        await until(partial(status_is, "paused"))
        runner.open("interrupted")
        await until(partial(status_is, "running"))
        await handle.signal("end")
        await runner.result(handle)


@thread
async def selects_nothing() -> bool:
    with pytest.raises(WouldBlockError):
        select_nowait(None, None)
    with pytest.raises(TimeoutError):
        await select(None, timeout=0.01)
    with pytest.raises(ValueError, match="for ever"):
        await select(None)
    return True


async def test_a_select_with_no_live_case_ends_as_any_other(runner):
    assert await runner.run(selects_nothing)


@dataclass(frozen=True)
class Declined(Exception):
    code: int


@activity.defn
async def declines() -> None:
    raise Declined(7)


@thread
async def is_declined() -> str:
    retry = RetryPolicy(maximum_attempts=1)
    try:
        await workflow.execute_activity(declines, start_to_close_timeout=MINUTE, retry_policy=retry)
    except ActivityError as error:
        return error.cause.type
    return "accepted"


async def test_an_activitys_frozen_exception_passes_the_plugin_unchanged(runner):
    assert await runner.run(is_declined, activities=[declines]) == "Declined"


@workflow.defn
class LeavesABlockOpen:
    def __init__(self):
        self.left = None

    @workflow.run
    async def run(self) -> str:
        current_thread()
        await workflow.wait_condition(lambda: self.left and workflow.all_handlers_finished())
        await self.left.aclose()
        return "closed"

    @workflow.signal
    async def enter(self) -> None:
        async def in_a_scope():
            async with scope(timeout=0.01):
                yield

        generator = in_a_scope()
        await anext(generator)
        with suppress(asyncio.CancelledError):
            await forever()
        self.left = generator


async def test_a_block_can_be_closed_after_the_task_that_entered_it_has_ended(runner):
    async with runner.running(LeavesABlockOpen) as handle:
        await handle.signal("enter")
        assert await runner.result(handle) == "closed"

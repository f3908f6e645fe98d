"""A cancel goes down the tree, once, and is never lost."""

import asyncio
from contextlib import suppress

import pytest
from temporalio import activity, exceptions, workflow
from temporalio.client import WorkflowExecutionStatus

from temporal_threads import (
    Channel,
    ThreadFailedError,
    go,
    scope,
    signal_channel,
    spawn,
    spawn_each,
    thread,
)
from tests.support import MINUTE, events, forever, gate, note, until, where

WAIT = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED


async def cancelled(t):
    with pytest.raises(ThreadFailedError) as failure:
        await t
    return isinstance(failure.value.cause, exceptions.CancelledError) and t.status == "cancelled"


@thread
async def tidy(name: str) -> None:
    try:
        await forever()
    finally:
        await note(f"{name} cleans up")


@thread
async def cancels_at_once(placement: str) -> bool:
    t = spawn(tidy, "child", placement=where(placement))
    t.cancel()
    t.cancel()
    return await cancelled(t)


async def test_a_thread_cancelled_as_it_is_spawned_still_cleans_up(replaying_runner, placement):
    assert await replaying_runner.run(cancels_at_once, placement)
    assert replaying_runner.trace == ["child cleans up"]


@thread
async def cancelled_in_a_call(call: str, target: str) -> bool:
    async def body():
        if call == "child":
            await workflow.execute_child_workflow(tidy.workflow.run, "child")
        else:
            await workflow.get_external_workflow_handle(target).signal("ping")
        await forever()

    t = spawn(body)
    await asyncio.sleep(0)
    t.cancel()
    return await cancelled(t)


async def test_a_cancel_during_a_childs_start_is_not_absorbed(replaying_runner):
    assert await replaying_runner.run(cancelled_in_a_call, "child", "")
    assert replaying_runner.trace == ["child cleans up"]


async def test_a_cancel_during_a_signal_is_not_absorbed(replaying_runner):
    async with replaying_runner.worker(cancelled_in_a_call):
        target = await replaying_runner.start(tidy, "target")
        assert await replaying_runner.result(
            await replaying_runner.start(cancelled_in_a_call, "signal", target.id)
        )
    assert len(await events(target, "workflow_execution_signaled")) == 1


@thread
async def nested(placement: str, depth: int) -> None:
    if depth:
        spawn(nested, placement, depth - 1, placement=where(placement))
    try:
        await gate(f"{depth} waits")
    except asyncio.CancelledError:
        await workflow.sleep(0.01)
        await note(f"{depth} cleans up")
        raise


async def test_a_cancelled_workflow_cleans_up_from_the_top_and_ends_cancelled(
    replaying_runner, placement
):
    async with replaying_runner.running(nested, placement, 2) as handle:
        await replaying_runner.seen("0 waits", "1 waits", "2 waits")
        await handle.cancel()
        await replaying_runner.error(handle)
    assert (await handle.describe()).status == WorkflowExecutionStatus.CANCELED
    assert replaying_runner.trace[3:] == ["2 cleans up", "1 cleans up", "0 cleans up"]


@thread
async def waits_at_exit(placement: str) -> None:
    spawn(nested, placement, 0, placement=where(placement))


async def test_a_cancel_reaches_a_thread_that_waits_at_its_exit(replaying_runner, placement):
    async with replaying_runner.running(waits_at_exit, placement) as handle:
        await replaying_runner.seen("0 waits")
        await handle.cancel()
        assert isinstance(await replaying_runner.error(handle), exceptions.CancelledError)
    assert replaying_runner.trace[-1] == "0 cleans up"


@thread
async def outlived(then: str) -> str:
    await gate("ignores the cancel", cancellation_type=WAIT)
    if then == "waits":
        await forever()
    return "returned first"


@workflow.defn
class Canceller:
    @workflow.run
    async def run(self, placement: str, then: str) -> str:
        self.thread = spawn(outlived, then, placement=where(placement))
        try:
            return await self.thread
        except ThreadFailedError:
            return self.thread.status

    @workflow.update
    def cancel(self) -> str:
        self.thread.cancel()
        return self.thread.workflow_id


@pytest.mark.parametrize(
    ("then", "outcome"), [("waits", "cancelled"), ("returns", "returned first")]
)
async def test_a_cancel_that_an_activity_outlives_lands_at_the_next_await(
    replaying_runner, placement, then, outcome
):
    async with replaying_runner.running(Canceller, placement, then) as handle:
        await replaying_runner.seen("ignores the cancel")
        host = replaying_runner.client.get_workflow_handle(
            await handle.execute_update(Canceller.cancel)
        )
        await until(lambda: events(host, "activity_task_cancel_requested"))
        replaying_runner.open("ignores the cancel")
        assert await replaying_runner.result(handle) == outcome


@thread
async def takes_its_value() -> list[str]:
    order, future = [], asyncio.Future()

    async def body():
        order.append(await future)
        await forever()

    t = spawn(body)
    await asyncio.sleep(0)
    future.set_result("value")
    t.cancel()
    assert await cancelled(t)
    return order


async def test_a_wait_that_has_its_value_returns_it(replaying_runner):
    assert await replaying_runner.run(takes_its_value) == ["value"]


@thread
async def races_a_condition() -> bool:
    ready = False

    async def canceller():
        await workflow.wait_condition(lambda: ready)
        victim.cancel()

    async def body():
        await workflow.wait_condition(lambda: ready, timeout=60)
        await forever()

    spawn(canceller)
    victim = spawn(body)
    await workflow.sleep(0.01)
    ready = True
    return await cancelled(victim)


async def test_a_cancel_is_not_lost_in_wait_for(replaying_runner):
    assert await replaying_runner.run(races_a_condition)


@thread
async def swallows() -> str:
    with pytest.raises(asyncio.CancelledError):
        await forever()
    await note("went on")
    return "swallowed"


@thread
async def cancels_twice(placement: str) -> str:
    t = spawn(swallows, placement=where(placement))
    t.cancel()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    t.cancel()
    return await t


async def test_a_cancel_is_delivered_once(replaying_runner, placement):
    assert await replaying_runner.run(cancels_twice, placement) == "swallowed"


@thread
async def gated() -> str:
    await gate("open me")
    return "finished"


@thread
async def cancels_a_wait(placement: str) -> str:
    t = spawn(gated, placement=where(placement))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(t, 0.01)
    waiter = spawn(t.join)
    waiter.cancel()
    assert await cancelled(waiter)
    spawn(tidy, "ignored").cancel()
    await note("gave up")
    return await t


async def test_cancelling_a_wait_leaves_the_thread_and_fails_no_exit(replaying_runner, placement):
    async with replaying_runner.running(cancels_a_wait, placement) as handle:
        await replaying_runner.seen("gave up")
        replaying_runner.open("open me")
        assert await replaying_runner.result(handle) == "finished"


@activity.defn
async def endless() -> None:
    await asyncio.Future()


@thread
async def times_out(placement: str) -> None:
    async def block(body):
        with pytest.raises(TimeoutError):
            async with scope(timeout=0.05):
                spawn(tidy, "child", placement=where(placement))
                await body()
        await note("timed out")

    await block(lambda: workflow.execute_activity(endless, start_to_close_timeout=MINUTE))
    await block(lambda: asyncio.sleep(0))
    await asyncio.create_task(block(forever))
    async with scope(timeout=60):
        await note("in time")


@pytest.mark.slow
async def test_a_scopes_timeout_in_its_body_at_its_exit_and_in_a_bare_task(
    replaying_runner, placement
):
    await replaying_runner.run(times_out, placement, activities=[endless])
    assert replaying_runner.trace == ["child cleans up", "timed out"] * 3 + ["in time"]


@thread
async def cancel_and_timeout() -> list[str]:
    order = []

    async def body():
        try:
            async with scope(timeout=0.05):
                try:
                    await forever()
                finally:
                    t.cancel()
                    await forever()
        except asyncio.CancelledError:
            order.append("the thread's cancel wins")
            with pytest.raises(TimeoutError):
                async with scope(timeout=0.01):
                    await forever()
            order.append("clean-up can time out")
            raise

    t = spawn(body)
    assert await cancelled(t)
    return order


async def test_a_timeout_neither_hides_a_cancel_nor_is_taken_for_one(replaying_runner):
    assert await replaying_runner.run(cancel_and_timeout) == [
        "the thread's cancel wins",
        "clean-up can time out",
    ]


@thread
async def never_blocks() -> int:
    channel = Channel[int](capacity=1000)

    async def body():
        for n in range(1000):
            if n == 3:
                t.cancel()
            await channel.send(n)

    t = spawn(body)
    assert await cancelled(t)
    return len(channel)


async def test_a_wait_that_need_not_block_is_still_a_place_to_stop(replaying_runner):
    assert await replaying_runner.run(never_blocks) == 3


async def slow_pump():
    try:
        await forever()
    finally:
        await gate("pump cleans up")


@thread
async def continues(how: str) -> str:
    if how == "after a clean-up":
        go(slow_pump)
    elif how == "after a value":
        await outlived("returns")
    else:
        return "the next run went on"
    workflow.continue_as_new("next run")


async def test_a_cancel_during_the_exit_stops_a_continue_as_new(runner):
    async with runner.running(continues, "after a clean-up") as handle:
        await runner.seen("pump cleans up")
        await handle.cancel()
        runner.open("pump cleans up")
        assert isinstance(await runner.error(handle), exceptions.CancelledError)


@thread
async def continues_when_told(first: bool) -> str:
    if not first:
        return "the next run went on"
    await signal_channel("go on").receive()
    workflow.continue_as_new(False)


async def test_a_cancel_in_the_same_task_as_the_signal_stops_a_continue_as_new(replaying_runner):
    async with replaying_runner.running(continues_when_told, True) as handle:
        await until(lambda: events(handle, "workflow_task_completed"))
    await handle.signal("go on", None)
    await handle.cancel()
    async with replaying_runner.worker(continues_when_told):
        assert isinstance(await replaying_runner.error(handle), exceptions.CancelledError)


@thread
async def continues_at_once(how: str) -> str:
    if how == "next run":
        return "the next run went on"
    async with scope():
        if how == "after swallowing it":
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            asyncio.current_task().uncancel()
    workflow.continue_as_new("next run")


async def test_a_cancel_in_a_runs_first_task_stops_a_continue_as_new_unless_it_is_swallowed(
    replaying_runner,
):
    hasty = await replaying_runner.start(continues_at_once, "without an await")
    stubborn = await replaying_runner.start(continues_at_once, "after swallowing it")
    await hasty.cancel()
    await stubborn.cancel()
    async with replaying_runner.worker(continues_at_once):
        assert isinstance(await replaying_runner.error(hasty), exceptions.CancelledError)
        assert await replaying_runner.result(stubborn) == "the next run went on"


async def test_a_cancel_that_an_activity_outlived_stops_a_continue_as_new(runner):
    async with runner.running(continues, "after a value") as handle:
        await runner.seen("ignores the cancel")
        await handle.cancel()
        await until(lambda: events(handle, "activity_task_cancel_requested"))
        runner.open("ignores the cancel")
        assert isinstance(await runner.error(handle), exceptions.CancelledError)


@thread
async def gives_a_partial_result() -> str:
    spawn(tidy, "earlier child")
    try:
        await forever()
    except asyncio.CancelledError:
        spawn(gated)
        return "partial"


@thread
async def cancels_for_a_result(placement: str) -> str:
    t = spawn(gives_a_partial_result, placement=where(placement))
    t.cancel()
    return await t


async def test_a_caught_cancel_still_goes_down_to_the_children_of_that_time(
    replaying_runner, placement
):
    async with replaying_runner.running(cancels_for_a_result, placement) as handle:
        await replaying_runner.seen("earlier child cleans up", "open me")
        assert (await handle.describe()).close_time is None
        replaying_runner.open("open me")
        assert await replaying_runner.result(handle) == "partial"


@thread
async def leaves_a_bare_block(fails: bool) -> None:
    async def bare():
        async with scope():
            spawn(tidy, "its thread") if fails else spawn(note, "its thread ends")
            await tidy("the task")

    async def creator():
        task = asyncio.create_task(bare())  # noqa: F841, RUF006
        await asyncio.sleep(0)
        if fails:
            raise exceptions.ApplicationError("failed")

    with suppress(ThreadFailedError):
        await spawn(creator)
    await note("creator ended")


@pytest.mark.parametrize(
    ("fails", "trace"),
    [
        (True, ["the task cleans up", "its thread cleans up", "creator ended"]),
        (False, ["its thread ends", "the task cleans up", "creator ended"]),
    ],
)
async def test_a_bare_tasks_block_does_not_outlive_its_thread(replaying_runner, fails, trace):
    await replaying_runner.run(leaves_a_bare_block, fails)
    assert replaying_runner.trace == trace


@thread
async def clean_up_is_cut_short() -> None:
    channel = Channel[int]()
    go(channel.receive)
    try:
        await gate("working")
    finally:
        channel.close()
        await forever()


async def test_a_go_threads_failure_during_a_clean_up_is_not_passed_off_as_a_cancel(runner):
    async with runner.running(clean_up_is_cut_short) as handle:
        await runner.seen("working")
        await handle.cancel()
        assert (await runner.error(handle)).cause.type == "ChannelClosedError"


@thread
async def fails_to_roll_back() -> str:
    try:
        await forever()
    finally:
        raise exceptions.ApplicationError("rollback failed")


@thread
async def compensates(placement: str) -> str:
    async def compensate(error):
        await workflow.sleep(0.01)
        return f"compensated: {error.message}"

    t = spawn(fails_to_roll_back, placement=where(placement), on_failure=compensate)
    t.cancel()
    return await t


async def test_a_cancel_that_the_thread_has_had_does_not_hit_its_failure_handler(
    replaying_runner, placement
):
    assert await replaying_runner.run(compensates, placement) == "compensated: rollback failed"


@thread
async def cancels_the_pending() -> list[int]:
    ran = []

    async def job(n):
        ran.append(n)

    async with scope():
        for t in spawn_each(job, [1, 2, 3], limit=1):
            t.cancel()
    return ran


async def test_a_thread_cancelled_before_its_turn_never_runs(runner):
    assert await runner.run(cancels_the_pending) == [1]


@workflow.defn
class LateHandler:
    @workflow.run
    async def run(self) -> None:
        go(slow_pump)

    @workflow.signal
    async def order(self) -> None:
        async with scope():
            await workflow.sleep(0.01)
            await note("order handled")


async def test_a_handler_that_starts_during_the_exit_is_waited_for(runner):
    async with runner.running(LateHandler) as handle:
        await runner.seen("pump cleans up")
        await handle.signal(LateHandler.order)
        runner.open("pump cleans up")
        await runner.result(handle)
    assert runner.trace[-1] == "order handled"

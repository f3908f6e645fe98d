"""A receiver in a child workflow that ends, pauses, or is reset, takes no value with it."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import dropwhile

import pytest
from temporalio import workflow
from temporalio.common import RetryPolicy

from temporal_threads import (
    Channel,
    ChildWorkflow,
    ThreadFailedError,
    Variable,
    current_thread,
    go,
    on_interrupt,
    signal_channel,
    spawn,
    thread,
    wait_all,
)
from tests.control.support import control_of
from tests.observe.support import tree_when, waits
from tests.resets import completed_tasks, reset_to
from tests.support import events, forever, gate, note, until, where

COUNT = Variable("count", int)


@thread
async def receives_one(values: Channel[int], how: str = "") -> int | None:
    if how == "bare task":
        task = asyncio.create_task(values.receive())
        await COUNT.get()
        return task.result() if task.done() else None
    receiver = spawn(values.receive)
    await workflow.wait_condition(lambda: True)
    await COUNT.add(1)
    await note(workflow.info().workflow_id)
    return await receiver


@thread
async def outlives_a_receiver(how: str) -> int:
    COUNT.declare(0)
    values = Channel[int](1)
    child = spawn(receives_one, values, how, placement=ChildWorkflow())
    if how == "cancelled":
        await COUNT.wait_until(bool)
        child.cancel()
    with suppress(ThreadFailedError):
        await child
    values.send_nowait(7)
    await asyncio.sleep(0.01)
    return values.receive_nowait()


@pytest.mark.parametrize("how", ["cancelled", "terminated", "bare task"])
async def test_a_receiver_that_has_ended_takes_nothing(runner, how):
    async with runner.running(outlives_a_receiver, how) as handle:
        if how == "terminated":
            await (await waiting_child(runner)).terminate()
        assert await runner.result(handle) == 7


async def waiting_child(runner):
    async def noted():
        return runner.trace

    return runner.client.get_workflow_handle((await until(noted))[0])


@workflow.defn
class SendsAsItsReceiverDies:
    @workflow.run
    async def run(self) -> int:
        COUNT.declare(0)
        self.values = Channel[int]()
        with pytest.raises(ThreadFailedError):
            await spawn(receives_one, self.values, placement=ChildWorkflow())
        return await self.values.receive()

    @workflow.signal
    def send(self) -> None:
        self.values.send_nowait(7)


async def test_a_value_that_cannot_reach_a_terminated_child_comes_back(runner):
    async with runner.running(SendsAsItsReceiverDies) as handle:
        child = await waiting_child(runner)
    await handle.signal("send")
    await child.terminate()
    async with runner.worker(SendsAsItsReceiverDies):
        assert await runner.result(handle) == 7


@thread
async def receives_on_its_retry(values: Channel[int]) -> list[int]:
    if workflow.info().attempt == 1:
        await wait_all(*(spawn(values.receive) for _ in range(3)))
    await COUNT.set(1)
    await COUNT.wait_until(lambda count: count == 2)
    return [await values.receive() for _ in range(3)]


@thread
async def sends_to_a_retry() -> list[int]:
    COUNT.declare(0)
    values = Channel[int]()
    policy = RetryPolicy(initial_interval=timedelta(milliseconds=1))
    placement = ChildWorkflow(run_timeout=4, retry_policy=policy)
    child = spawn(receives_on_its_retry, values, placement=placement)
    await COUNT.wait_until(bool)
    for value in (1, 2, 3):
        values.send_nowait(value)
    await workflow.wait_condition(lambda: len(values) == 3)
    await COUNT.set(2)
    return await child


async def test_values_for_a_run_that_timed_out_go_to_its_retry_in_order(runner):
    assert await runner.run(sends_to_a_retry) == [1, 2, 3]


@thread
async def receives_six(values: Channel[int]) -> list[int]:
    await note(workflow.info().workflow_id)
    first = [await values.receive() for _ in range(3)]
    await gate("halfway")
    return first + [await values.receive() for _ in range(3)]


@thread
async def sends_six() -> list[int]:
    values = Channel[int](6)
    for value in range(6):
        values.send_nowait(value)
    return await spawn(receives_six, values, placement=ChildWorkflow())


@pytest.mark.parametrize("who", ["parent", "child"])
async def test_a_reset_keeps_the_order_and_repeats_no_value(runner, who):
    runner.temporal.replay_at_exit = False
    async with runner.running(sends_six) as handle:
        await runner.seen("halfway")
        target = handle if who == "parent" else await waiting_child(runner)
        history = (await target.fetch_history()).events
        if who == "parent":
            signalled = "workflow_execution_signaled_event_attributes"
            history = list(dropwhile(lambda event: not event.HasField(signalled), history))
        again = await reset_to(runner.client, target.id, completed_tasks(history)[0])
        await until(lambda: events(again, "signal_external_workflow_execution_initiated"))
        runner.open("halfway")
        assert await runner.result(again) == list(range(6))


@thread
async def counts_jobs(jobs: Channel[int], how: str) -> None:
    try:
        await note("waiting" if how != "next run" else "next run")
        async for _ in jobs:
            await COUNT.add(1)
    except asyncio.CancelledError:
        if how == "cleans up":
            await COUNT.add(10 * await jobs.receive())
        if how == "continues":
            workflow.continue_as_new(args=[jobs, "next run"])
        raise


@workflow.defn
class CancelsAndSends:
    @workflow.run
    async def run(self, placement: str, how: str) -> list[int]:
        COUNT.declare(0)
        jobs = Channel[int](1)
        worker = spawn(counts_jobs, jobs, how, placement=where(placement))
        await gate("cancel")
        worker.cancel()
        jobs.send_nowait(7)
        jobs.close()
        with suppress(ThreadFailedError):
            await worker
        return [len(jobs), COUNT.peek()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "expected"), [("stops", [1, 0]), ("cleans up", [0, 70]), ("continues", [0, 1])]
)
async def test_only_its_clean_up_takes_a_value_after_a_cancel(runner, placement, how, expected):
    async with runner.running(CancelsAndSends, placement, how) as handle:
        await runner.seen("waiting")
        if placement == "child":
            await until(lambda: events(handle, "workflow_execution_signaled"))
        runner.open("cancel")
        assert await runner.result(handle) == expected


SEEN = Variable("seen", list[int], carry=True)


@thread
async def forwards(orders: Channel[int]) -> None:
    async for order in orders:
        await SEEN.append(order)


@thread
async def continues_at_each_order(placement: str) -> list[int]:
    SEEN.declare([])
    before = len(SEEN.peek())
    if before and SEEN.peek()[-1] == 11:
        return SEEN.peek()
    go(forwards, signal_channel("order", int), placement=where(placement))
    await SEEN.wait_until(lambda seen: len(seen) > before)
    workflow.continue_as_new(placement)


@pytest.mark.slow
async def test_a_background_child_loses_no_signal_at_continue_as_new(runner, placement):
    async with runner.running(continues_at_each_order, placement) as handle:
        for order in range(12):
            await handle.signal("order", order)
        assert await runner.result(handle) == list(range(12))


@thread
async def says_goodbye(depth: int, words: Channel[str], replies: Channel[str]) -> None:
    if depth:
        return await spawn(says_goodbye, depth - 1, words, replies, placement=ChildWorkflow())

    async def inner():
        try:
            await note(current_thread().path)
            await words.receive()
        finally:
            await words.send(await replies.receive())

    spawn(inner)
    await forever()


@thread
async def hears_goodbye(placement: str, depth: int) -> str:
    words, replies = Channel[str](1), Channel[str](1)
    replies.send_nowait("bye")
    go(says_goodbye, depth, words, replies, placement=where(placement))
    await workflow.wait_condition(lambda: len(words) == 1)
    return words.receive_nowait()


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_cancelled_thread_cleans_up_under_a_pause(runner, placement, depth):
    async with runner.running(hears_goodbye, placement, depth) as handle:
        path = "0.1" + ".1" * (depth + 1)
        await runner.seen(path)
        control = control_of(runner, handle)
        await control.pause("0.1")
        await control.cancel(path)
        assert await runner.result(handle) == "bye"


@thread
async def pauses_a_receiver(placement: str) -> list:
    COUNT.declare(0)
    values, kept = Channel[int](1), []

    async def handler():
        values.send_nowait(1)
        await asyncio.sleep(0.05)
        kept.append(values.receive_nowait())
        values.send_nowait(2)

    on_interrupt("stop", handler)
    return [await spawn(receives_one, values, placement=where(placement)), *kept]


async def test_a_paused_child_is_handed_nothing(runner, placement):
    async with runner.running(pauses_a_receiver, placement) as handle:
        await waiting_child(runner)
        await handle.signal("stop")
        assert await runner.result(handle) == [2, 1]


@thread
async def keeps_a_child_waiting() -> None:
    COUNT.declare(0)
    go(receives_one, Channel[int](name="jobs"), placement=ChildWorkflow())
    await gate("end")


async def test_the_tree_says_which_channel_a_child_waits_for(runner):
    def receiver_waits(root):
        below = root.children[0].children if root.children else []
        return [waits(each) for each in below] == [["a value from channel 'jobs'"]]

    async with runner.running(keeps_a_child_waiting) as handle:
        await tree_when(handle, runner.client, receiver_waits)
        runner.open("end")
        assert await runner.result(handle) is None

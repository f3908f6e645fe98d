"""A channel that is an argument of a child-workflow thread."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChannelClosedError,
    ChildWorkflow,
    ThreadFailedError,
    Variable,
    continue_as_new,
    go,
    select,
    select_nowait,
    signal_channel,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.support import events, forever, where

COUNT = Variable("count", int)
BUSY = Variable("busy", int)


@dataclass
class Report:
    step: int


@thread
async def reports(placements: list[str], count: int, progress: Channel[Report]) -> None:
    if placements:
        here, *below = placements
        return await spawn(reports, below, count, progress, placement=where(here))
    for step in range(count):
        await progress.send(Report(step))
    progress.close()
    with pytest.raises(ChannelClosedError, match="channel 'progress'"):
        await progress.send(Report(-1))


@thread
async def listens(placements: list[str], count: int, capacity: int) -> bool:
    progress = Channel[Report](capacity, "progress")
    spawn(reports, placements, count, progress)
    return [each async for each in progress] == [*map(Report, range(count))]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [0, 3])
@pytest.mark.parametrize("placements", ["child", "child task child"])
async def test_a_child_streams_to_its_ancestor(replaying_runner, placements, capacity):
    assert await replaying_runner.run(listens, placements.split(), 9, capacity)


async def test_a_loop_of_sends_is_batched(runner):
    async with runner.running(listens, ["child"], 2000, 500) as handle:
        assert await runner.result(handle)
        assert len(await events(handle, "workflow_execution_signaled")) < 20


@thread
async def gathers(count: int, values: Channel[int]) -> None:
    await asyncio.gather(*map(values.send, range(count)))
    values.close()


@thread
async def hears_a_gather(count: int) -> bool:
    values = Channel[int](100)
    spawn(gathers, count, values, placement=ChildWorkflow(id=f"{workflow.info().workflow_id}-c"))
    return [value async for value in values] == list(range(count))


@pytest.mark.tuning(work_per_task=1000)
async def test_a_large_gather_keeps_its_order_and_is_spread_over_tasks(runner):
    async with runner.running(hears_a_gather, 1000) as handle:
        assert await runner.result(handle)
    # The parent rests only if several of the child's signals reach it in one task.
    child = runner.client.get_workflow_handle(f"{handle.id}-c")
    assert len(await events(child, "timer_started")) >= 7


@thread
async def squares(jobs: Channel[int], results: Channel[int]) -> int:
    count = 0
    async for job in jobs:
        await results.send(job * job)
        count += 1
    return count


@thread
async def has_a_pool(placement: str) -> list[int]:
    jobs, results = Channel[int](), Channel[int](20)
    workers = [spawn(squares, jobs, results, placement=where(placement)) for _ in range(3)]
    for job in range(12):
        await jobs.send(job)
    jobs.close()
    assert sum(await wait_all(*workers)) == 12
    return sorted(results.receive_nowait() for _ in range(12))


async def test_children_share_the_work_on_a_channel(runner, placement):
    assert await runner.run(has_a_pool, placement) == [n * n for n in range(12)]


@thread
async def sends_until_it_blocks(_: int, values: Channel[int]) -> int:
    for count in range(1000):
        try:
            await values.send(count, timeout=0.2)
        except TimeoutError:
            return count
    raise AssertionError


@thread
async def never_receives(placement: str, senders: int) -> list[int]:
    values = Channel[int](50)
    threads = spawn_each(sends_until_it_blocks, range(senders), values, placement=where(placement))
    return [sum(await wait_all(*threads)), len(values)]


async def test_a_full_buffer_holds_its_sender_back(runner, placement):
    assert await runner.run(never_receives, placement, 1) == [50, 50]


async def test_senders_together_never_pass_the_capacity(runner):
    sent, buffered = await runner.run(never_receives, "child", 4)
    assert sent == buffered <= 50


@thread
async def bursts_and_waits(values: Channel[int]) -> None:
    for value in range(5):
        await values.send(value)
    await COUNT.set(5)
    await forever()


@thread
async def looks_after_a_variable(placement: str) -> list[int]:
    COUNT.declare(0)
    values = Channel[int](100)
    go(bursts_and_waits, values, placement=where(placement))
    await COUNT.wait_until(bool)
    buffered = len(values)
    for value in range(95):
        values.send_nowait(value)
    return [buffered, len(values)]


async def test_a_later_write_does_not_overtake_sends_and_an_idle_child_keeps_no_room(
    runner, placement
):
    async with runner.running(looks_after_a_variable, placement) as handle:
        assert await runner.result(handle) == [5, 100]
    for started in await events(handle, "child_workflow_execution_started"):
        # Signals of one workflow task may arrive in any order, so the write needs a later task.
        child = runner.client.get_workflow_handle(started.workflow_execution.workflow_id)
        *sends, write = await events(child, "signal_external_workflow_execution_initiated")
        assert b'"SET"' in write.input.payloads[0].data
        assert write.workflow_task_completed_event_id > sends[-1].workflow_task_completed_event_id


@thread
async def looks_during_a_rest() -> int:
    COUNT.declare(0)
    BUSY.declare(0)
    values = Channel[int](100)

    async def keeps_busy():
        await workflow.wait_condition(lambda: len(values) == 2)
        for _ in range(1500):
            await BUSY.add(1)

    go(keeps_busy)
    go(bursts_and_waits, values, placement=ChildWorkflow())
    await workflow.wait_condition(lambda: COUNT.peek() == 5)
    return len(values)


@pytest.mark.tuning(work_per_task=100)
async def test_nor_does_it_while_the_parent_rests(runner):
    assert await runner.run(looks_during_a_rest) == 5


@thread
async def sends_until_closed(values: Channel[int]) -> int:
    count = 0
    try:
        while True:
            await values.send(count)
            count += 1
    except ChannelClosedError:
        return count


@thread
async def closes_midway() -> list[int]:
    values, received = Channel[int](100), []
    sender = spawn(sends_until_closed, values, placement=ChildWorkflow())
    async for value in values:
        received.append(value)
        if value == 1:
            # The sender gets its first credit in this workflow task.
            await workflow.wait_condition(lambda: True)
            await workflow.wait_condition(lambda: True)
            values.close()
    assert received == list(range(await sender))
    return received


async def test_values_that_are_on_their_way_at_a_close_are_received(runner):
    assert len(await runner.run(closes_midway)) > 2


@thread
async def picks(far: Channel[str]) -> list:
    near, picked = Channel[str](2), []
    near.send_nowait("near 1")
    near.send_nowait("near 2")
    for cases in ((near, far), (far, near), (far, near)):
        picked.append((await select(*cases)).value)
    picked.append((await select(far, spawn(asyncio.sleep, 0.01, "thread"))).value)

    async def sends_late():
        await asyncio.sleep(0.01)
        await near.send("late")

    spawn(sends_late)
    picked.append((await select(far, near)).value)
    meeting = Channel[str]()
    sender = spawn(select, far, meeting.sending("met"))
    picked.append((await select(far, meeting)).value)
    assert (await sender).index == 1
    with pytest.raises(TimeoutError):
        await select(far, near, timeout=0.01)
    await far.send("back")
    return [*picked, await far.receive(timeout=0)]


@thread
async def has_a_picker(placement: str) -> list:
    far = Channel[str](1)
    far.send_nowait("far")
    return await spawn(picks, far, placement=where(placement))


async def test_a_select_over_near_and_far_cases_takes_the_first_that_is_ready(runner, placement):
    expected = ["near 1", "far", "near 2", "thread", "late", "met", "back"]
    assert await runner.run(has_a_picker, placement) == expected


@thread
async def counts_up(number: int, values: Channel[int]) -> None:
    for offset in range(4):
        await values.send(number + offset)
    if number == 0:
        workflow.continue_as_new(args=[4, values])
    if number == 4:
        await continue_as_new(lambda: [8, values])
    values.close()


@thread
async def hears_three_runs(placement: str) -> list[int]:
    values = Channel[int](10)
    spawn(counts_up, 0, values, placement=where(placement))
    return [value async for value in values]


async def test_a_child_keeps_its_channel_over_continue_as_new(runner, placement):
    assert await runner.run(hears_three_runs, placement) == list(range(12))


@thread
async def takes_two_orders(orders: Channel[Report]) -> list[int]:
    with pytest.raises(TypeError, match="carries signals"):
        await orders.send(Report(0))
    with pytest.raises(TypeError, match="carries signals"):
        orders.close()
    return [(await orders.receive()).step for _ in range(2)]


@thread
async def passes_its_signals(placement: str) -> list[int]:
    orders = signal_channel("order", Report)
    first = await spawn(takes_two_orders, orders, placement=where(placement))
    return [*first, (await orders.receive()).step]


async def test_a_child_can_read_its_parents_signals(runner, placement):
    async with runner.running(passes_its_signals, placement) as handle:
        for step in range(3):
            await handle.signal("order", Report(step))
        assert await runner.result(handle) == [0, 1, 2]


@thread
async def sends_and_fails(values: Channel[int]) -> None:
    for value in range(5):
        await values.send(value)
    values.close()
    raise ApplicationError("on purpose")


@thread
async def hears_a_failure(placement: str) -> list:
    values = Channel[int](10)
    with pytest.raises(ThreadFailedError):
        await spawn(sends_and_fails, values, placement=where(placement))
    return [values.closed, [values.receive_nowait() for _ in range(5)]]


async def test_what_a_child_did_has_arrived_by_its_end(runner, placement):
    assert await runner.run(hears_a_failure, placement) == [True, [0, 1, 2, 3, 4]]


@thread
async def misuses(values: Channel[Report]) -> None:
    for call, text in [
        (lambda: values.send_nowait(Report(1)), r"send\(value, timeout=0\)"),
        (values.receive_nowait, r"receive\(timeout=0\)"),
        (lambda: select_nowait(values), "timeout=0"),
        (lambda: len(values), "another workflow"),
        (lambda: values.closed, "ChannelClosedError"),
        (lambda: workflow.continue_as_new(Channel(name="new")), "'new' was made in this run"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
    for call in (values.send("text"), values.receive()):
        with pytest.raises(TypeError, match=r"channel 'reports' holds Report values .* this str"):
            await call


@thread
async def lacks_an_annotation(values) -> None:
    pass


@thread
async def makes_mistakes() -> str:
    values = Channel(1, "reports")
    values.send_nowait("not a report")
    with pytest.raises(TypeError, match=r"values: Channel\[int\]"):
        spawn(lacks_an_annotation, values, placement=ChildWorkflow())
    with pytest.raises(TypeError, match="'values' needs a channel, not 5"):
        spawn(misuses, 5, placement=ChildWorkflow())
    with pytest.raises(TypeError, match=r"Channel\[int\], and the child .* Channel\[Report\]"):
        spawn(misuses, Channel[int](), placement=ChildWorkflow())
    await spawn(misuses, values, placement=ChildWorkflow())
    return values.receive_nowait()


async def test_mistakes_are_named_and_lose_no_value(runner):
    assert await runner.run(makes_mistakes) == "not a report"


async def test_a_thread_that_takes_a_channel_cannot_be_started_by_a_client(runner):
    assert "started by spawn()" in str(await runner.bug(misuses, {"number": 0}))

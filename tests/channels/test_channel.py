"""Channels, select and wait groups."""

import asyncio
import cProfile
from dataclasses import dataclass
from functools import partial

import pytest
from temporalio import workflow
from temporalio.contrib.pydantic import pydantic_data_converter

from temporal_threads import (
    Channel,
    ChannelClosedError,
    ChildWorkflow,
    ThreadFailedError,
    WaitGroup,
    WouldBlockError,
    go,
    scope,
    select,
    select_nowait,
    spawn,
    thread,
    wait_all,
)
from tests.support import LIGHT_RUNNER, MINUTE, events, fail, forever, gate, note, until, where


async def settle():
    await workflow.wait_condition(lambda: True)


@thread
async def pipeline() -> list:
    trace = []
    for capacity in (0, 2):
        ch = Channel[int](capacity)

        async def produce(ch=ch):
            for n in range(3):
                await ch.send(n)
                trace.append(f"sent {n}")
            ch.close()

        spawn(produce)
        await settle()
        trace.append(f"{len(ch)} buffered")
        trace.append([n async for n in ch])
    return trace


async def test_a_send_waits_for_a_receiver_or_room_and_adds_no_events(runner):
    async with runner.running(pipeline) as handle:
        trace = await runner.result(handle)
    assert trace[:5] == ["0 buffered", "sent 0", "sent 1", "sent 2", [0, 1, 2]]
    assert trace[5:] == ["sent 0", "sent 1", "2 buffered", "sent 2", [0, 1, 2]]
    assert len((await handle.fetch_history()).events) == 5


@thread
async def closing() -> list:
    ch = Channel[str](1, "jobs")
    ch.send_nowait("kept")
    with pytest.raises(WouldBlockError, match="channel 'jobs'"):
        ch.send_nowait("no room")
    blocked = spawn(ch.send, "refused")
    await settle()
    ch.close()
    ch.close()
    with pytest.raises(ThreadFailedError) as failure:
        await blocked
    assert isinstance(failure.value.cause, ChannelClosedError)
    with pytest.raises(ChannelClosedError, match="send on channel 'jobs'"):
        await select(ch.sending("late"))
    kept = await ch.receive()
    with pytest.raises(ChannelClosedError, match="receive from channel 'jobs'"):
        await ch.receive()
    picked = select_nowait(Channel(), ch)
    return [kept, picked.index, picked.value, picked.closed]


async def test_a_closed_channel_drains_and_then_raises(runner):
    assert await runner.run(closing) == ["kept", 1, None, True]


@thread
async def two_selects() -> list:
    ch, idle = Channel[str](), Channel[str]()
    waiters = [spawn(select, idle, ch), spawn(select, ch, idle)]
    await workflow.sleep(0.01)
    ch.send_nowait("a")
    ch.send_nowait("b")
    for channel in (ch, idle):
        with pytest.raises(WouldBlockError):
            channel.send_nowait("nobody is left")
    return [[picked.index, picked.value] for picked in await wait_all(*waiters)]


@thread
async def places_two_selects(placement: str) -> list:
    return await spawn(two_selects, placement=where(placement))


async def test_two_values_sent_in_one_step_reach_two_selects_once_each(replaying_runner, placement):
    assert await replaying_runner.run(places_two_selects, placement) == [[1, "a"], [0, "b"]]


@thread
async def timeout_race(timeout: float, send_after: float) -> list:
    ch = Channel[str](1)

    async def send():
        await workflow.sleep(send_after)
        await ch.send("value")

    sender = spawn(send)
    try:
        got = (await select(ch, timeout=timeout)).value
    except TimeoutError:
        got = None
    await sender
    return [got, len(ch)]


@pytest.mark.parametrize("lead", [0.01, -0.01], ids=["send first", "timeout first"])
async def test_a_value_that_comes_with_the_timeout_is_delivered_or_stays(replaying_runner, lead):
    async def both_fired():
        return len(await events(handle, "timer_fired")) == 2

    # Both timers go into one workflow task if the worker has stopped before either fires.
    for timeout in (0.3, 1, 3, 10):
        async with replaying_runner.running(timeout_race, timeout, timeout - lead) as handle:
            await until(partial(events, handle, "timer_started"))
        if not await events(handle, "timer_fired"):
            break
    await until(both_fired)
    async with replaying_runner.worker(timeout_race):
        assert await replaying_runner.result(handle) in (["value", 0], [None, 1])


@thread
async def cancel_race(cancel_first: bool, bare: bool) -> list:
    ch, got = Channel[str](1), []

    async def receive():
        got.append(await ch.receive())
        await forever()

    receiver = asyncio.create_task(receive()) if bare else spawn(receive)
    await settle()
    if cancel_first:
        receiver.cancel()
    ch.send_nowait("value")
    if not cancel_first:
        receiver.cancel()
    await settle()
    return [got, len(ch), receiver.done()]


@pytest.mark.parametrize("bare", [False, True])
async def test_a_cancel_that_races_a_value_loses_neither(runner, bare):
    async with runner.worker(cancel_race):
        assert await runner.result(await runner.start(cancel_race, True, bare)) == [[], 1, True]
        assert await runner.result(await runner.start(cancel_race, False, bare)) == [
            ["value"],
            0,
            True,
        ]


@thread
async def gives_up() -> list:
    ch, group = Channel[int](), WaitGroup()
    group.add()
    messages = []
    for wait in (ch.receive, lambda **o: ch.send(1, **o), group.wait):
        with pytest.raises(TimeoutError) as timeout:
            await wait(timeout=0.01)
        messages.append(str(timeout.value))
        with pytest.raises(TimeoutError):
            async with scope(timeout=0.01):
                await wait()
    with pytest.raises(WouldBlockError):
        select_nowait(ch, ch.sending(2))
    return messages


async def test_a_wait_that_times_out_leaves_nothing_behind(runner):
    assert await runner.run(gives_up) == [
        "nothing was sent on the channel within the timeout",
        "nothing received from the channel within the timeout",
        "the wait group's count is still 1 at the timeout",
    ]


@thread
async def answers(succeed: bool) -> str:
    if not succeed:
        await fail("no answer")
    return "answer"


@thread
async def mixed_cases(placement: str) -> list:
    idle, out = Channel[int](), Channel[int](1)
    slow = go(gate, "slow")
    picks = [await select(idle, None, slow, spawn(answers, True, placement=where(placement)))]
    with pytest.raises(ThreadFailedError, match="no answer"):
        await select(idle, spawn(answers, False, placement=where(placement)))
    noted = workflow.start_activity("note", "noted", start_to_close_timeout=MINUTE)
    picks.append(await select(idle, noted))
    picks.append(await select(idle, out.sending(7), noted))
    picks.append(await select(out.sending(8), out, noted))
    assert not slow.done()
    return [[picked.index, picked.value] for picked in picks]


async def test_select_takes_threads_futures_and_none_and_prefers_the_first(
    replaying_runner, placement
):
    async with replaying_runner.running(mixed_cases, placement) as handle:
        assert await replaying_runner.result(handle) == [
            [3, "answer"],
            [1, None],
            [1, None],
            [1, 7],
        ]
        replaying_runner.open("slow")


@thread
async def counts_down() -> list:
    group, trace = WaitGroup(), []
    await group.wait()

    async def wait(name):
        await group.wait()
        trace.append(name)

    group.add(2)
    spawn(wait, "first")
    spawn(wait, "second")
    for _ in range(2):
        await settle()
        trace.append("done")
        group.done()
    group.add()
    await settle()
    return trace


async def test_a_wait_group_wakes_its_waiters_in_order_even_if_it_is_reused_at_once(runner):
    assert await runner.run(counts_down) == ["done", "done", "first", "second"]


@thread
async def many_waiters(count: int) -> int:
    channels = []

    async def relay(n):
        value = await channels[n].receive()
        await channels[n + 1].send(value + 1)

    # They gather over several workflow tasks, and are all woken in one.
    for n in range(count):
        channels.append(Channel())
        spawn(relay, n)
        if n % 2_500 == 2_499:
            await workflow.sleep(0.001)
    channels.append(Channel())
    await channels[0].send(0)
    return await channels[count].receive()


@pytest.mark.slow
async def test_ten_thousand_waiters_are_woken_one_by_one(replaying_runner):
    assert await replaying_runner.run(many_waiters, 10_000, workflow_runner=LIGHT_RUNNER) == 10_000


@thread
async def calls_to_serve(count: int) -> int:
    """Waiters on one channel: every other one is cancelled, from the back, and the rest served."""
    ch = Channel[int]()
    with cProfile.Profile() as profile:
        waiters = [spawn(ch.receive) for _ in range(count)]
        await settle()
        for waiter in waiters[::-2]:
            waiter.cancel()
        for waiter in waiters[::2]:
            await ch.send(0)
            await waiter
    return sum(entry.callcount for entry in profile.getstats())


async def test_the_work_for_one_waiter_does_not_grow_with_their_number(runner):
    async with runner.worker(calls_to_serve, workflow_runner=LIGHT_RUNNER):
        few, many = [
            await runner.result(await runner.start(calls_to_serve, n)) for n in (100, 1000)
        ]
    assert 9 * few < many < 10.5 * few


@workflow.defn
class Mailbox:
    def __init__(self):
        self._letters = Channel[str]()

    @workflow.signal
    async def post(self, letter: str):
        await self._letters.send(letter)
        await note("the handler ends")

    @workflow.run
    async def run(self) -> str:
        await gate("away")
        return await self._letters.receive()


async def test_a_handler_that_waits_on_a_channel_is_a_thread_and_is_waited_for(runner):
    async with runner.worker(Mailbox):
        handle = await runner.start(Mailbox)
        await handle.signal("post", "letter")
        runner.open("away")
        assert await runner.result(handle) == "letter"
    assert runner.trace == ["away", "the handler ends"]


@thread
async def misuses() -> int:
    ch, group = Channel[int](), WaitGroup()
    for error, message, misuse in [
        (ValueError, "capacity must be zero or more, not -1", lambda: Channel(-1)),
        (TypeError, "capacity must be an integer, not 'jobs'", lambda: Channel("jobs")),
        (ValueError, r"count would be -1: call add\(\) before", group.done),
        (TypeError, "counts in integers", lambda: group.add(0.5)),
        (WouldBlockError, "no case", select_nowait),
        (WouldBlockError, "no case", lambda: select_nowait(None)),
        (TypeError, "a select case is a channel", lambda: select_nowait(ch.receive())),
    ]:
        with pytest.raises(error, match=message):
            misuse()
    with pytest.raises(ValueError, match="without cases"):
        await select()
    with pytest.raises(ValueError, match="timeout must be zero or more"):
        await ch.receive(timeout=-1)
    return group.count


async def test_misuse_is_refused_with_the_fix(runner):
    assert await runner.run(misuses) == 0


def test_a_channel_outside_a_workflow_is_refused():
    with pytest.raises(RuntimeError, match="only in workflow code"):
        Channel()


@dataclass
class Parcel:
    content: object


@thread
async def takes(value) -> None:
    pass


@thread
async def passes_a_channel() -> list:
    messages = []
    for value in ([Channel()], Parcel(Channel()), WaitGroup(), Parcel(WaitGroup())):
        with pytest.raises(TypeError) as error:
            spawn(takes, value, placement=ChildWorkflow())
        messages.append(str(error.value))
    return messages


@pytest.mark.parametrize("temporal_options", [{}, {"data_converter": pydantic_data_converter}])
async def test_what_belongs_to_a_run_cannot_be_copied_to_a_child_workflow(runner):
    messages = await runner.run(passes_a_channel)
    assert ["belong to one workflow run" in m for m in messages] == [True] * 4

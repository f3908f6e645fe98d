"""A signal pauses a thread and its descendants while its handler runs."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pytest
from temporalio import exceptions, workflow

from temporal_threads import (
    Channel,
    ChildWorkflow,
    LockError,
    ThreadFailedError,
    Variable,
    current_thread,
    go,
    on_interrupt,
    select,
    signal_channel,
    spawn,
    thread,
    wait_all,
    wait_any,
    wait_first,
)
from tests.support import MINUTE, events, fail, forever, gate, mutex, note, until

AMENDMENTS = Variable("amendments", list[str])
TENANT = ContextVar("tenant")


@dataclass
class Amendment:
    text: str


def named(placement, name="child"):
    """A placement whose workflow ID ``address`` knows."""
    child = ChildWorkflow(id=f"{workflow.info().workflow_id}-{name}")
    return child if placement == "child" else None


def address(runner, handle, placement, name="child"):
    return runner.client.get_workflow_handle(handle.id + f"-{name}" * (placement == "child"))


async def processed(handle, kind, count=1):
    """Wait until the workflow has seen ``count`` events of a kind."""

    async def check():
        seen = done = 0
        for event in (await handle.fetch_history()).events:
            seen += event.HasField(f"{kind}_event_attributes")
            if event.HasField("workflow_task_started_event_attributes"):
                offered = seen
            if event.HasField("workflow_task_completed_event_attributes"):
                done = offered
        return done >= count

    await until(check)


async def amend(amendment: Amendment) -> None:
    await gate(f"handling {amendment.text}")
    await AMENDMENTS.add([f"{amendment.text} by {current_thread().path}"])


@thread
async def amended() -> list[str]:
    AMENDMENTS.declare([])
    on_interrupt("amend", amend)
    await gate("in flight")
    seen = await AMENDMENTS.get()
    await note("resumed")
    return seen


@thread
async def runs_amended(placement: str) -> list[str]:
    return await spawn(amended, placement=named(placement))


async def test_a_result_waits_for_two_interrupts_handled_in_order(replaying_runner, placement):
    async with replaying_runner.running(runs_amended, placement) as handle:
        target = address(replaying_runner, handle, placement)
        await replaying_runner.seen("in flight")
        await target.signal("amend", Amendment("a"))
        await replaying_runner.seen("handling a")
        replaying_runner.open("in flight")
        await processed(target, "activity_task_completed")
        await target.signal("amend", "not an amendment")
        await target.signal("amend", Amendment("b"))
        replaying_runner.open("handling a", "handling b")
        assert await replaying_runner.result(handle) == ["a by 0.1.1", "b by 0.1.2"]
    assert replaying_runner.trace == ["in flight", "handling a", "handling b", "resumed"]


@thread
async def descends(placement: str, depth: int) -> None:
    if depth:
        await spawn(descends, placement, depth - 1, placement=named(placement))
    else:
        await gate("leaf")
        await note("leaf resumed")


@thread
async def pauses_a_tree(placement: str) -> list[str]:
    statuses = []

    async def handler():
        statuses.append(below.status)
        await gate("handler")

    async def interrupted():
        nonlocal below
        on_interrupt("pause", handler)
        below = spawn(descends, placement, 1, placement=named(placement))

    below = None
    spawn(interrupted)
    await gate("outside")
    await note("outside ran on")
    await below
    return [*statuses, below.status]


async def test_descendants_pause_and_other_threads_do_not(replaying_runner, placement):
    async with replaying_runner.running(pauses_a_tree, placement) as handle:
        leaf = address(replaying_runner, handle, placement, "child-child")
        await replaying_runner.seen("leaf", "outside")
        await handle.signal("pause")
        await replaying_runner.seen("handler")
        await processed(leaf, "workflow_execution_signaled")
        replaying_runner.open("leaf")
        await processed(leaf, "activity_task_completed")
        scheduled = await events(leaf, "activity_task_scheduled")
        assert "note" not in [event.activity_type.name for event in scheduled]
        replaying_runner.open("outside")
        await replaying_runner.seen("outside ran on")
        replaying_runner.open("handler")
        assert await replaying_runner.result(handle) == ["paused", "completed"]
    assert replaying_runner.trace[-2:] == ["outside ran on", "leaf resumed"]


@thread
async def paused_as_a_child_starts() -> None:
    await gate("before")
    spawn(descends, "child", 0, placement=named("child"))
    await asyncio.sleep(0)
    on_interrupt("pause", lambda: gate("handler"))


async def test_a_pause_reaches_a_child_workflow_that_was_just_starting(replaying_runner):
    async with replaying_runner.running(paused_as_a_child_starts) as handle:
        await replaying_runner.seen("before")
        await handle.signal("pause")
        replaying_runner.open("before")
        await replaying_runner.seen("handler")
        await processed(handle, "child_workflow_execution_started")
        assert len(await events(handle, "signal_external_workflow_execution_initiated")) == 1
        replaying_runner.open("leaf", "handler")
        await replaying_runner.result(handle)
    assert "leaf resumed" in replaying_runner.trace


@thread
async def badly_handled() -> None:
    on_interrupt("break", fail)
    try:
        await gate("working")
    finally:
        await note("cleans up")


@thread
async def catches_bad_handler(placement: str) -> str:
    with pytest.raises(ThreadFailedError) as failure:
        await spawn(badly_handled, placement=named(placement))
    return str(failure.value.cause)


async def test_a_failed_handler_fails_the_thread(replaying_runner, placement):
    async with replaying_runner.running(catches_bad_handler, placement) as handle:
        await replaying_runner.seen("working")
        await address(replaying_runner, handle, placement).signal("break", "broken")
        assert await replaying_runner.result(handle) == "thread 0.1.1 (fail) failed: broken"
        replaying_runner.open("working")
    assert replaying_runner.trace == ["working", "cleans up"]


@thread
async def tidy(name: str) -> None:
    try:
        await gate(name)
        await forever()
    finally:
        await note(f"{name} cleans up")


@thread
async def cancelled_while_paused(placement: str) -> None:
    on_interrupt("pause", partial(tidy, name="handler"))
    spawn(tidy, "child", placement=named(placement))
    await tidy("entrypoint")


@pytest.mark.parametrize("result_waits", [False, True])
async def test_a_cancel_ends_a_pause(runner, placement, result_waits):
    async with runner.running(cancelled_while_paused, placement) as handle:
        await runner.seen("entrypoint", "child")
        await handle.signal("pause")
        await runner.seen("handler")
        if result_waits:
            runner.open("entrypoint")
            await processed(handle, "activity_task_completed")
        await handle.cancel()
        assert isinstance(await runner.error(handle), exceptions.CancelledError)
        runner.open("entrypoint", "child", "handler")
    assert runner.trace[3] == "entrypoint cleans up"
    assert sorted(runner.trace[4:]) == ["child cleans up", "handler cleans up"]


@thread
async def handler_waits(placement: str) -> str:
    async def handler():
        for wait in (lambda t: t.join(), wait_all, wait_first, wait_any, select):
            with pytest.raises(RuntimeError, match="paused until this interrupt handler ends"):
                await wait(child)
        await wait_all(spawn(note, "its own child runs"))
        child.cancel()
        with pytest.raises(ThreadFailedError):
            await child

    on_interrupt("stop", handler)
    child = spawn(tidy, "child", placement=named(placement))
    with pytest.raises(ThreadFailedError):
        await child
    return child.status


async def test_a_handler_can_wait_for_a_paused_thread_only_once_it_is_cancelled(runner, placement):
    async with runner.running(handler_waits, placement) as handle:
        await runner.seen("child")
        await handle.signal("stop")
        assert await runner.result(handle) == "cancelled"
        runner.open("child")
    assert runner.trace == ["child", "its own child runs", "child cleans up"]


@thread
async def competes_for_values() -> list[str]:
    words, local, got = signal_channel("word", str), Channel[str](1), []

    async def receive(name, wait):
        got.append(f"{name}: {await wait()}")

    async def selecting():
        return (await select(words)).value

    async def comes_late():
        await buffered.wait()
        return await local.receive()

    async def handler():
        local.send_nowait("buffered")
        buffered.set()
        await note("handler")
        await receive("handler", words.receive)
        await receive("handler", local.receive)
        local.send_nowait("left over")

    buffered = asyncio.Event()
    on_interrupt("pause", handler)
    threads = [spawn(receive, "receive", words.receive), spawn(receive, "select", selecting)]
    waits = {"task": words.receive, "late task": comes_late}
    tasks = [asyncio.create_task(receive(name, wait)) for name, wait in waits.items()]
    await note("waiting")
    await wait_all(*threads)
    await asyncio.gather(*tasks)
    return got


async def test_a_paused_thread_or_its_task_is_not_handed_a_value(replaying_runner):
    async with replaying_runner.running(competes_for_values) as handle:
        await replaying_runner.seen("waiting")
        await handle.signal("pause")
        await replaying_runner.seen("handler")
        for word in "abcd":
            await handle.signal("word", word)
        got = await replaying_runner.result(handle)
    assert got[:2] == ["handler: a", "handler: buffered"]
    assert [line for line in got[2:] if "late" not in line] == [
        "receive: b",
        "select: c",
        "task: d",
    ]
    assert "late task: left over" in got


@thread
async def evicted_in_a_pause() -> str:
    ch = Channel[str](1)

    async def task():
        try:
            await handled.wait()
        finally:
            got.append(await ch.receive())

    async def handler():
        await note("handler")
        handled.set()
        ch.send_nowait("value")

    handled, got = asyncio.Event(), []
    on_interrupt("pause", handler)
    await asyncio.create_task(task())
    return got[0]


async def test_a_pause_does_not_hold_up_an_eviction(replaying_runner):
    async with replaying_runner.running(evicted_in_a_pause) as handle:
        await handle.signal("pause")
        assert await replaying_runner.result(handle) == "value"


@thread
async def holds_a_lock() -> None:
    async with mutex().lock("bot", MINUTE):
        await gate("other holds")


@thread
async def waits_for_a_lock() -> None:
    async def handler():
        await note("handler")
        async with mutex().lock("bot", MINUTE):
            await note("handler holds")

    on_interrupt("pause", handler)
    await note("asking")
    async with mutex().lock("bot", MINUTE):
        await note("thread holds")


async def test_a_paused_thread_is_not_handed_a_lock(replaying_runner):
    async with replaying_runner.worker(holds_a_lock, waits_for_a_lock):
        await replaying_runner.start(holds_a_lock)
        await replaying_runner.seen("other holds")
        # With the cache off, temporalio can sit on a task with a local activity until it times out.
        handle = await replaying_runner.start(waits_for_a_lock, task_timeout=timedelta(seconds=2))
        await processed(handle, "activity_task_completed")
        await handle.signal("pause")
        await replaying_runner.seen("handler")
        replaying_runner.open("other holds")
        await replaying_runner.result(handle)
    assert replaying_runner.trace[-2:] == ["handler holds", "thread holds"]


@thread
async def interrupted_in_a_lock() -> None:
    async def handler():
        with pytest.raises(LockError, match="paused until this interrupt handler ends"):
            await mutex().lock("bot", MINUTE)
        await note("refused")

    on_interrupt("pause", handler)
    await holds_a_lock()


async def test_a_handler_is_refused_a_lock_that_its_paused_thread_holds(runner):
    async with runner.running(interrupted_in_a_lock) as handle:
        await runner.seen("other holds")
        await handle.signal("pause")
        await runner.seen("refused")
        runner.open("other holds")
        await runner.result(handle)
    assert runner.trace == ["other holds", "refused"]


@thread
async def listens_in_turn() -> list[str]:
    got, heard = [], Channel[None](9)

    async def record(who: str, amendment: Amendment):
        got.append(f"{who} of {TENANT.get()}: {amendment.text}")
        await heard.send(None)

    async def listen(who):
        TENANT.set(who.upper())
        if who == "d":
            on_interrupt("amend", partial(record, "replaced"))
        on_interrupt("amend", partial(record, who))
        await heard.receive()

    await gate("nobody listens yet")
    await spawn(listen, "a")
    await gate("nobody listens any more")
    await spawn(listen, "b")
    both = [spawn(listen, "c"), spawn(listen, "d")]
    await note("two listen")
    await wait_all(*both)
    return got


async def test_an_interrupt_goes_to_every_listener_or_waits_for_one(runner):
    async with runner.running(listens_in_turn) as handle:
        for text, state in enumerate(["nobody listens yet", "nobody listens any more"]):
            await runner.seen(state)
            await handle.signal("amend", Amendment(str(text)))
            runner.open(state)
        await runner.seen("two listen")
        await handle.signal("amend", Amendment("2"))
        assert await runner.result(handle) == ["a of A: 0", "b of B: 1", "c of C: 2", "d of D: 2"]


@thread
async def nested_listeners() -> None:
    async def inner():
        on_interrupt("inner", note)
        await note("listening")
        await forever()

    on_interrupt("outer", gate)
    go(inner)
    await signal_channel("end").receive()


async def test_a_paused_threads_own_interrupts_wait_for_the_pause_to_end(runner):
    async with runner.running(nested_listeners) as handle:
        await runner.seen("listening")
        await handle.signal("outer", "outer handler")
        await handle.signal("inner", "inner handler")
        await processed(handle, "workflow_execution_signaled", 2)
        assert len(await events(handle, "activity_task_scheduled")) == 2
        runner.open("outer handler")
        await runner.seen("inner handler")
        await handle.signal("end")
        await runner.result(handle)


@thread
async def misuses() -> list[str]:
    async def two(a, b):
        pass

    messages = []
    for signal, handler in [("stop", None), ("stop", two), ("", note)]:
        with pytest.raises(TypeError) as error:
            on_interrupt(signal, handler)
        messages.append(str(error.value))
    return messages


async def test_misuse_is_refused_at_the_call(runner):
    not_callable, too_many, unnamed = await runner.run(misuses)
    assert "must be an async function" in not_callable
    assert "two() must take the signal's payload or nothing" in too_many
    assert "non-empty string" in unnamed

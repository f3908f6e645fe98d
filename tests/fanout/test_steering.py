"""Pausing, resuming and resizing fan-outs with ``FanOutControl``, and following their leaders."""

from contextlib import AsyncExitStack

import pytest
from temporalio import client
from temporalio.client import Client

from temporal_threads import (
    ChildWorkflow,
    FanOutControl,
    ThreadCommandError,
    ThreadControl,
    fan_out_progress,
    for_each,
    on_interrupt,
    spawn,
    thread,
    wait_all,
)
from temporal_threads.fanout.caller import job
from tests.fanout.scaled import LOW_LIMITS
from tests.fanout.support import FAN_OUT, QUICKLY
from tests.support import forever, gate, until

LETTERS = list("abcdef")
# The first item outlasts several hand-overs, and the last keeps the final leader open.
LONG_JOB = ["slow", *["quick"] * 60, "last"]


@thread
async def gates(names: list[str], concurrency: int) -> int:
    on_interrupt("interrupt", lambda: gate("handler"))
    return (await for_each("gate", names, concurrency=concurrency, **QUICKLY)).succeeded


@thread
async def document(name: str) -> None:
    await for_each("gate", [name], **QUICKLY)


@thread
async def documents(names: list[str]) -> None:
    await for_each(document, names, placement=ChildWorkflow(), concurrency=3)


@thread
async def several() -> None:
    await wait_all(spawn(gates, LETTERS, 1), spawn(documents, ["x", "y"]))


@thread
async def idle() -> None:
    await forever()


def control_of(runner, workflow_id, **options):
    return FanOutControl(runner.client, workflow_id, **{"timeout": 60} | options)


def client_that_first(runner, act):
    """Give a client that awaits ``act(workflow_id)`` before it sends each signal."""

    class Outbound(client.OutboundInterceptor):
        async def signal_workflow(self, input):
            await act(input.id)
            await super().signal_workflow(input)

    class Interceptor(client.Interceptor):
        def intercept_client(self, next):
            return Outbound(next)

    return Client(runner.client.service_client, interceptors=[Interceptor()])


async def progress_when(runner, handle, **expected):
    """Wait until the workflow's only fan-out has these figures, and give its progress."""

    async def look():
        found = await fan_out_progress(runner.client, handle.id)
        assert len(found) <= 1
        return [p for p in found if all(getattr(p, k) == v for k, v in expected.items())]

    return (await until(look))[0]


async def refusal(command):
    with pytest.raises(ThreadCommandError) as caught:
        await command
    return caught.value.reason, caught.value.message


async def test_a_pause_lets_running_items_end_and_starts_no_others(runner):
    async with runner.running(gates, LETTERS, 2) as handle:
        control = control_of(runner, handle.id)
        await runner.seen("a", "b")
        (paused,) = await control.pause()
        assert (paused.paused, paused.paused_by, paused.running) == (True, ("operator",), 2)

        runner.open("a", "b")
        assert (await progress_when(runner, handle, done=2)).running == 0
        (resized,) = await control.set_concurrency(3)
        assert (resized.concurrency, resized.running, resized.paused) == (3, 0, True)

        (resumed,) = await control.resume()
        assert (resumed.paused, resumed.running) == (False, 3)
        await runner.seen("c", "d", "e")
        await control.set_concurrency(1)
        runner.open("c", "d")
        assert (await progress_when(runner, handle, done=4)).running == 1
        assert "f" not in runner.trace
        runner.open("e", "f")
        assert await runner.result(handle) == 6


@pytest.mark.parametrize("by", ["operator", "interrupt"])
async def test_a_fan_out_whose_thread_is_paused_says_so_and_takes_commands(runner, by):
    async with runner.running(gates, LETTERS, 1) as handle:
        control = control_of(runner, handle.id)
        threads = ThreadControl(runner.client, handle.id, timeout=60)
        await runner.seen("a")
        await (threads.pause("0") if by == "operator" else handle.signal("interrupt"))
        assert (await progress_when(runner, handle, paused=True)).paused_by == ("thread",)

        assert (await control.pause())[0].paused_by == ("operator", "thread")
        assert (await control.resume())[0].paused_by == ("thread",)
        (resized,) = await control.set_concurrency(4)
        assert (resized.concurrency, resized.running) == (4, 1)

        if by == "operator":
            await threads.resume("0")
        runner.open("handler")
        await progress_when(runner, handle, paused=False, running=4)


@pytest.mark.slow
async def test_progress_and_commands_follow_hand_overs(low_limits_runner):
    runner = low_limits_runner
    async with runner.running(gates, LONG_JOB, 4) as handle:
        first = await progress_when(runner, handle, running=4)
        await control_of(runner, handle.id).set_concurrency(3)
        runner.open("quick")
        late = await progress_when(runner, handle, done=60)
        assert (late.workflow_id, late.concurrency, late.total) == (first.workflow_id, 3, 62)
        assert (await progress_when(runner, handle, running=2)).done == 60

        # Any of the fan-out's workflows stands for the whole of it.
        described = await runner.client.get_workflow_handle(first.workflow_id).describe()
        leader_id = described.raw_description.pending_children[0].workflow_id
        (paused,) = await control_of(runner, leader_id).pause()
        assert (paused.workflow_id, paused.done) == (first.workflow_id, 60)
        await progress_when(runner, handle, paused=True)

        await control_of(runner, first.workflow_id).resume()
        runner.open("slow", "last")
        assert await runner.result(handle) == 62


async def test_a_command_that_a_hand_over_swallows_is_sent_again(low_limits_runner):
    runner, receivers = low_limits_runner, []

    async def let_it_hand_over(workflow_id):
        receivers.append(workflow_id)
        runner.open("quick")
        await progress_when(runner, handle, done=60)

    slow_client = client_that_first(runner, let_it_hand_over)
    async with runner.running(gates, LONG_JOB, 4) as handle:
        first = await progress_when(runner, handle, running=4)
        (paused,) = await FanOutControl(slow_client, handle.id, timeout=120).pause()
        assert (paused.paused, paused.done) == (True, 60)
        assert receivers[0] == first.workflow_id != receivers[-1]


async def test_a_command_is_for_every_fan_out_unless_one_is_chosen(runner):
    async def paused_names():
        return [each.name for each in await everything.status() if each.paused]

    async with runner.running(several) as handle:
        everything = control_of(runner, handle.id)
        await runner.seen("a", "x", "y")
        found = await everything.status()
        assert sorted(each.name for each in found) == ["document", "gate", "gate", "gate"]
        (outer,) = await control_of(runner, handle.id, name="document").pause()
        assert await paused_names() == ["document"]
        assert len(await everything.pause()) == len(await paused_names()) == 4
        await control_of(runner, outer.workflow_id).resume()
        assert await paused_names() == ["gate"] * 3

        reason, message = await refusal(everything.set_concurrency(5))
        assert (reason, "has fan-outs of document, gate: choose" in message) == ("ambiguous", True)
        resized = await control_of(runner, handle.id, name="gate").set_concurrency(5)
        assert [each.concurrency for each in resized] == [5, 5, 5]
        assert await refusal(control_of(runner, handle.id, name="gaet").pause()) == (
            "no_fan_out",
            f"workflow {handle.id} is running no fan-out of gaet, but only of document, gate",
        )


async def test_fan_outs_inside_items_are_found_after_a_hand_over(low_limits_runner):
    runner = low_limits_runner

    async def settled():
        found = await fan_out_progress(runner.client, handle.id)
        return found if found and found[0].done == 12 else None

    runner.open("quick")
    async with runner.running(documents, ["slow", *["quick"] * 12, "last"]) as handle:
        await runner.seen("last")
        outer, *inner = await until(settled)
        assert [each.name for each in (outer, *inner)] == ["document", "gate", "gate"]
        described = await runner.client.get_workflow_handle(outer.workflow_id).describe()
        assert FAN_OUT in [c.workflow_type_name for c in described.raw_description.pending_children]
        for max_items in (0, 1):
            found = await fan_out_progress(runner.client, handle.id, max_items=max_items)
            assert len(found) == 1 + max_items


async def test_a_concurrency_out_of_range_is_refused(low_limits_runner):
    runner, cap = low_limits_runner, LOW_LIMITS.pending
    async with runner.running(gates, LETTERS, 2) as handle:
        control = control_of(runner, handle.id)
        await runner.seen("a")
        reason, message = await refusal(control.set_concurrency(cap + 1))
        assert (reason, f"at most {cap} within" in message) == ("too_high", True)
        with pytest.raises(ValueError, match="at least 1, not 0"):
            await control.set_concurrency(0)
        with pytest.raises(TypeError, match="must be an integer"):
            await control.set_concurrency(2.5)
        assert (await control.status())[0].concurrency == 2
        assert (await control.set_concurrency(cap))[0].concurrency == cap


async def test_a_command_with_nothing_to_act_on_says_why(runner):
    assert (await refusal(control_of(runner, "nobody").pause()))[0] == "no_workflow"
    async with runner.running(idle) as handle:
        control = control_of(runner, handle.id)
        assert await control.status() == []
        assert (await refusal(control.pause()))[0] == "no_fan_out"
        await handle.terminate()
        assert await refusal(control.resume()) == (
            "closed",
            f"workflow {handle.id} has closed (terminated), so it runs no fan-out",
        )


async def test_without_a_worker_nothing_is_sent(runner):
    async with runner.running(gates, LETTERS, 1, max_cached_workflows=0) as handle:
        await runner.seen("a")
    reason, message = await refusal(control_of(runner, handle.id, timeout=0.5).pause())
    assert (reason, "no worker answered" in message) == ("no_answer", True)
    async with runner.worker(gates):
        assert not (await progress_when(runner, handle)).paused


async def test_a_command_whose_worker_goes_away_is_unconfirmed_and_takes_effect(runner):
    unlucky = client_that_first(runner, lambda _: stack.aclose())
    async with AsyncExitStack() as stack:
        handle = await stack.enter_async_context(
            runner.running(gates, LETTERS, 1, max_cached_workflows=0)
        )
        await runner.seen("a")
        reason, message = await refusal(FanOutControl(unlucky, handle.id, timeout=3).pause())
    assert (reason, "safe to send it again" in message) == ("unconfirmed", True)
    async with runner.worker(gates):
        assert (await progress_when(runner, handle)).paused


async def test_a_fan_out_of_the_first_release_takes_no_commands(runner, monkeypatch):
    monkeypatch.setattr(job, "VERSION", 0)
    async with runner.running(gates, ["a"], 1) as handle:
        await runner.seen("a")
        control = control_of(runner, handle.id)
        (seen,) = await control.status()
        assert (seen.total, seen.paused, seen.concurrency, seen.running) == (1, False, None, None)
        reason, message = await refusal(control.pause())
        assert (reason, "pause its thread" in message) == ("old_fan_out", True)

"""An operator pauses, resumes and cancels one thread."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHandle
from temporalio.exceptions import CancelledError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    ThreadControl,
    ThreadFailedError,
    on_interrupt,
    signal_channel,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from temporal_threads.locks.protocol import REVOKE_SIGNAL, encode
from temporal_threads.proto.locks_pb2 import Revoke
from tests.control.support import control_of, refusal
from tests.observe.support import tree_of, tree_when
from tests.support import events, forever, gate, mutex, note, until, where


@thread
async def worker(name: str) -> str:
    try:
        await gate(name)
        await note(f"{name} went on")
    except asyncio.CancelledError:
        await gate(f"{name} cleans up")
        raise
    return name


@thread
async def pair(placement: str) -> list[str]:
    threads = [spawn(worker, name, placement=where(placement)) for name in "ab"]
    try:
        return await wait_all(*threads)
    except ThreadFailedError:
        return [threads[0].status, await threads[1]]


@thread
async def deep(placement: str) -> list[str]:
    return await spawn(pair, placement, placement=ChildWorkflow())


@pytest.mark.slow
async def test_a_pause_holds_one_thread_at_any_depth(replaying_runner, placement):
    runner = replaying_runner
    async with runner.running(deep, placement) as handle:
        control = control_of(runner, handle)
        await runner.seen("a", "b")
        assert (await control.pause("0.1.1")).status == "paused"
        assert "paused already" in await refusal(control.pause("0.1.1"))
        runner.open("a")
        runner.open("b")
        await runner.seen("b went on")
        assert "does not await rescue: it is paused" in await refusal(control.retry("0.1.1"))
        assert "a went on" not in runner.trace
        await control.resume("0.1.1")
        assert await runner.result(handle) == ["a", "b"]


async def test_a_cancel_ends_a_pause_and_is_given_once(runner, placement):
    async with runner.running(deep, placement) as handle:
        control = control_of(runner, handle)
        await runner.seen("a", "b")
        await control.pause("0.1.1")
        assert (await control.cancel("0.1.1")).status == "running"
        await runner.seen("a cleans up")
        assert "cancelled already" in await refusal(control.cancel("0.1.1"))
        assert "clean-up cannot be paused" in await refusal(control.pause("0.1.1"))
        assert "no operator has paused" in await refusal(control.resume("0.1.1"))
        runner.open("a cleans up", "b")
        assert await runner.result(handle) == ["cancelled", "b"]


async def test_cancelling_the_entrypoint_cancels_the_workflow_though_it_is_paused(runner):
    async with runner.running(pair, "task") as handle:
        control = control_of(runner, handle)
        await runner.seen("a", "b")
        await control.pause("0")
        assert "paused with thread 0 (entrypoint)" in await refusal(control.resume("0.1"))
        runner.open("a cleans up", "b cleans up")
        await control.cancel("0")
        assert isinstance(await runner.error(handle), CancelledError)


async def test_a_child_workflows_id_serves_for_its_own_threads(runner):
    async with runner.running(deep, "task") as handle:
        await runner.seen("a", "b")
        [started] = await until(lambda: events(handle, "child_workflow_execution_started"))
        control = ThreadControl(runner.client, started.workflow_execution.workflow_id, timeout=60)
        assert (await control.pause("0.1")).status == "paused"
        assert "is thread 0.1 (pair) of workflow" in await refusal(control.pause("0.2"))
        await control_of(runner, handle).resume("0.1")


async def handle_interrupt() -> None:
    await gate("handler")


@thread
async def interruptible() -> None:
    on_interrupt("interrupt", handle_interrupt)
    await worker("a")


async def test_a_pause_and_an_interrupt_each_hold_the_thread(runner):
    async with runner.running(interruptible) as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        await control.pause("0")
        await handle.signal("interrupt")
        assert "paused with thread 0" in await refusal(control.resume("0.1"))
        assert runner.trace == ["a"]
        assert (await control.resume("0")).status == "paused"
        await runner.seen("handler")
        runner.open("a", "handler")
        await runner.result(handle)
    assert runner.trace == ["a", "handler", "a went on"]


@thread
async def in_turns() -> list[str]:
    return await wait_all(*spawn_each(worker, "abc", limit=1))


async def test_a_paused_thread_that_is_pending_lets_the_others_take_their_turns(runner):
    async with runner.running(in_turns) as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        await control.pause("0.2")
        runner.open("a", "b", "c")
        await runner.seen("c went on")
        assert "b" not in runner.trace
        await control.resume("0.2")
        assert await runner.result(handle) == ["a", "b", "c"]


async def lock_user(name: str) -> None:
    await note(f"{name} asks")
    async with mutex().lock("bot", 600):
        await gate(f"{name} holds")


@thread
async def contest() -> None:
    spawn(lock_user, "a")
    for name in "bc":
        await signal_channel("next").receive()
        spawn(lock_user, name)


async def test_a_paused_thread_keeps_its_lease_and_is_granted_no_new_one(runner):
    async with runner.running(contest) as handle:
        control = control_of(runner, handle)
        await runner.seen("a holds")
        await control.pause("0.1")
        for name in "bc":
            await handle.signal("next")
            await runner.seen(f"{name} asks")
        await control.pause("0.2")
        runner.open("a holds", "b holds", "c holds")
        await control.resume("0.1")
        await runner.seen("c holds")
        assert "b holds" not in runner.trace
        await control.resume("0.2")
        await runner.result(handle)


@workflow.defn
class Busy:
    @workflow.run
    async def run(self) -> None:
        self.thread = spawn(worker, "a")
        await forever()

    @workflow.update
    async def join(self) -> str:
        await note("an update waits")
        return await self.thread


async def test_a_thread_can_be_resumed_while_the_server_admits_no_more_updates(runner):
    async with runner.running(Busy) as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        await control.pause("0.1")
        updates = asyncio.gather(*(handle.execute_update("join") for _ in range(10)))
        while runner.trace.count("an update waits") < 10:
            await asyncio.sleep(0.02)
        runner.open("a")
        await control.resume("0.1")
        assert await updates == ["a"] * 10


@thread
async def overstays() -> str:
    try:
        async with mutex().lock("bot", 600):
            await gate("holds")
            await note("went on without its lease")
    except LockLostError:
        return "lost"
    return "kept"


@thread
async def has_a_holder(placement: str) -> str:
    return await spawn(overstays, placement=where(placement))


async def revoke_lease_of_first_thread(runner, handle):
    [shown] = (await tree_of(handle, runner.client)).root.children
    [hold] = shown.holds
    await runner.client.get_workflow_handle(hold.lock_id).signal(REVOKE_SIGNAL, encode(Revoke()))


async def test_a_lease_that_is_lost_during_a_pause_is_raised_at_the_resume(runner, placement):
    async with runner.running(has_a_holder, placement) as handle:
        control = control_of(runner, handle)
        await runner.seen("holds")
        await control.pause("0.1")
        runner.open("holds")
        await revoke_lease_of_first_thread(runner, handle)
        await tree_when(handle, runner.client, lambda root: not root.children[0].holds)
        await control.resume("0.1")
        assert await runner.result(handle) == "lost"
    assert runner.trace == ["holds"]


@thread
async def holds_for_life() -> None:
    await mutex().lock("bot", 600)
    await gate("holds")


@thread
async def has_a_holder_for_life(placement: str) -> str:
    try:
        await spawn(holds_for_life, placement=where(placement))
    except ThreadFailedError as error:
        return type(error.cause).__name__
    return "kept"


async def test_a_paused_thread_fails_at_once_if_it_loses_a_lease_with_no_block(runner, placement):
    async with runner.running(has_a_holder_for_life, placement) as handle:
        await runner.seen("holds")
        await control_of(runner, handle).pause("0.1")
        runner.open("holds")
        await revoke_lease_of_first_thread(runner, handle)
        await tree_when(handle, runner.client, lambda root: not root.children[0].holds)
        if placement == "child":
            await control_of(runner, handle).resume("0.1")
        assert await runner.result(handle) == "LockLostError"


@thread
async def has_one_left(placement: str) -> str:
    await spawn(note, "first")
    return await spawn(worker, "a", placement=where(placement))


async def test_a_command_for_no_thread_says_why_and_leaves_no_trace(runner, placement):
    async with runner.running(has_one_left, placement) as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        assert [
            await refusal(control.cancel(path)) for path in ("0.1", "0.1.4", "0.3", "0.2.1")
        ] == [
            "ended: thread 0.1 has ended",
            "ended: thread 0.1 has ended",
            "no_thread: there is no thread 0.3: thread 0 (entrypoint) has spawned 2",
            "no_thread: there is no thread 0.2.1: thread 0.2 (worker) has spawned none",
        ]
        for path in ("", "1", "0.", "0.01", "0.1\n", 0.1):
            with pytest.raises(ValueError, match="a thread's path is such as"):
                await control.pause(path)
        runner.open("a")
        assert await runner.result(handle) == "a"
        assert "has closed (completed)" in await refusal(control.pause("0"))
    assert await events(handle, "workflow_execution_signaled") == []
    nobody = ThreadControl(runner.client, "nobody")
    assert (await refusal(nobody.pause("0"))).startswith("no_workflow: ")


async def test_a_command_that_no_worker_checks_is_never_sent(runner):
    handle = await runner.start(has_one_left, "task")
    refused = await refusal(control_of(runner, handle, timeout=0.2).cancel("0"))
    assert refused.startswith(f"no_answer: no worker answered for workflow {handle.id}")
    runner.open("a")
    async with runner.worker(has_one_left):
        assert await runner.result(handle) == "a"


@workflow.defn
class Plain:
    @workflow.run
    async def run(self) -> None:
        await gate("plain")


async def test_a_workflow_that_never_used_the_library_is_left_alone(runner):
    async with runner.running(Plain) as handle:
        await runner.seen("plain")
        assert "has not used the library" in await refusal(control_of(runner, handle).pause("0"))


async def test_a_malformed_command_is_ignored(runner):
    async with runner.running(has_one_left, "task") as handle:
        await runner.seen("a")
        for args in ([], ["pause", None], [{"action": "PAUSE", "path": "0.x"}, None]):
            await handle.signal("temporal-threads.command", args=args)
        await handle.signal("temporal-threads.operator-wait", {"path": "0.2", "waiting": True})
        runner.open("a")
        assert await runner.result(handle) == "a"


async def test_a_command_is_refused_if_its_thread_changes_on_the_way(runner, monkeypatch):
    signal = WorkflowHandle.signal

    async def after_a_rival(*args, **kwargs):
        monkeypatch.undo()
        await control.pause("0.2")
        await signal(*args, **kwargs)

    async with runner.running(has_one_left, "task") as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        monkeypatch.setattr(WorkflowHandle, "signal", after_a_rival)
        assert "changed while the command was on its way" in await refusal(control.cancel("0.2"))
        await control.resume("0.2")
        runner.open("a")
        assert await runner.result(handle) == "a"


async def test_a_command_that_is_sent_but_not_confirmed_says_so(runner, monkeypatch):
    signal = WorkflowHandle.signal

    async def no_answer(*args, **kwargs):
        raise TimeoutError

    async def then_silence(*args, **kwargs):
        await signal(*args, **kwargs)
        monkeypatch.setattr(WorkflowHandle, "query", no_answer)

    async with runner.running(has_one_left, "task") as handle:
        control = control_of(runner, handle)
        await runner.seen("a")
        monkeypatch.setattr(WorkflowHandle, "signal", then_silence)
        assert (await refusal(control.pause("0.2"))).startswith("unconfirmed: the command was sent")
        monkeypatch.undo()
        assert "paused already" in await refusal(control.pause("0.2"))

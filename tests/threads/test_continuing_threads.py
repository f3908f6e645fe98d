"""A ``@thread`` function that continues as new stays one thread, in either placement."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ThreadFailedError,
    Variable,
    VariableScopeError,
    continue_as_new,
    current_thread,
    go,
    on_interrupt,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from temporal_threads.proto.threads_pb2 import Pause
from temporal_threads.runtime.continuation import Continuation, Participant
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.child.child_side import PauseReceiver
from temporal_threads.threads.child.messages import PAUSE
from tests.support import events, forever, gate, mutex, note, until, where

TOTAL = Variable("total", int)
SCRATCH = Variable("scratch", str)


@dataclass
class Step:
    size: int = 1


ONE_STEP = Step()


async def own_path() -> str:
    return current_thread().path


@thread
async def counts(seen: list[str], spelling: str, step: Step = ONE_STEP) -> list[str]:
    with pytest.raises(VariableScopeError):
        await SCRATCH.get()
    SCRATCH.declare("ends with the run")
    seen.append(f"{current_thread().path} {await TOTAL.add(step.size)}")
    if len(seen) > 4:
        return seen

    async def late():
        await asyncio.sleep(0.001)
        seen.append(await own_path())

    spawn(late)
    go(forever)
    if spelling == "ours":
        await continue_as_new(lambda: [list(seen), spelling])
    async with asyncio.TaskGroup():
        workflow.continue_as_new(args=[seen, spelling])


@thread
async def awaits_a_counter(placement: str, spelling: str) -> list[str]:
    TOTAL.declare(0)
    return await spawn(counts, [], spelling, placement=where(placement))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["ours", "temporalio's"])
async def test_the_parent_sees_one_thread(replaying_runner, placement, spelling):
    seen = await replaying_runner.run(awaits_a_counter, placement, spelling)
    assert seen == ["0.1 1", "0.1.1", "0.1 2", "0.1.3", "0.1 3"]


@thread
async def ends_in_second_round(how: str, again: bool = False) -> str:
    if not again:
        workflow.continue_as_new(args=[how, True])
    SCRATCH.declare("from the second round")
    if how == "fails":
        await spawn(own_path)
        raise ApplicationError("on purpose")
    try:
        await TOTAL.set(1)
        await forever()
    finally:
        await note("cleans up")


@thread
async def ends_a_continuer(placement: str, how: str) -> str:
    async def handler(error):
        return f"{current_thread().path} {await SCRATCH.get()}"

    TOTAL.declare(0)
    child = spawn(ends_in_second_round, how, placement=where(placement), on_failure=handler)
    if how == "fails":
        return await child
    await TOTAL.wait_until(bool)
    child.cancel()
    with pytest.raises(ThreadFailedError):
        await child
    return child.status


async def test_a_failure_in_a_later_round_reaches_the_handler(runner, placement):
    assert await runner.run(ends_a_continuer, placement, "fails") == "0.1.2 from the second round"


async def test_a_cancel_reaches_a_later_round(runner, placement):
    assert await runner.run(ends_a_continuer, placement, "cancelled") == "cancelled"
    assert runner.trace == ["cleans up"]


@thread
async def leaves_a_child(how: str) -> None:
    async def child():
        await TOTAL.add(1)
        if how == "fails":
            raise ApplicationError("on purpose")
        await forever()

    spawn(child)
    workflow.continue_as_new(how)


@thread
async def meets_the_exit(placement: str, how: str) -> list[str | int]:
    TOTAL.declare(0)
    child = spawn(leaves_a_child, how, placement=where(placement))
    await TOTAL.wait_until(bool)
    if how == "cancelled":
        child.cancel()
    with pytest.raises(ThreadFailedError):
        await child
    return [child.status, TOTAL.peek()]


@pytest.mark.parametrize(("how", "status"), [("fails", "failed"), ("cancelled", "cancelled")])
async def test_a_failure_or_a_cancel_at_the_exit_replaces_it(runner, placement, how, status):
    assert await runner.run(meets_the_exit, placement, how) == [status, 1]


@thread
async def interrupted_in_each_round(number: int) -> int:
    async def handler(name: str):
        await gate(name)

    on_interrupt("stop", handler)
    await note(f"round {number}")
    await TOTAL.wait_until(lambda total: total > number)
    if number == 1:
        return number
    workflow.continue_as_new(number + 1)


@workflow.defn
class WatchesInterrupts:
    @workflow.run
    async def run(self, placement: str) -> int:
        TOTAL.declare(0)
        self.child = spawn(interrupted_in_each_round, 0, placement=where(placement))
        return await self.child

    @workflow.signal
    async def advance(self) -> None:
        await TOTAL.add(1)

    @workflow.query
    def child_is(self) -> list[str]:
        return [self.child.status, self.child.workflow_id]


async def test_the_parent_sees_the_interrupts_of_each_round(runner, placement):
    async with runner.running(WatchesInterrupts, placement) as handle:

        async def is_paused():
            return (await handle.query("child_is"))[0] == "paused"

        for number in range(2):
            await runner.seen(f"round {number}")
            assert not await is_paused()
            _, workflow_id = await handle.query("child_is")
            await runner.client.get_workflow_handle(workflow_id).signal("stop", f"stop {number}")
            await until(is_paused)
            await handle.signal("advance")
            runner.open(f"stop {number}")
        assert await runner.result(handle) == 1


@thread
async def deaf_at_its_exit(again: bool) -> str:
    async def cleans_up():
        try:
            await forever()
        finally:
            await gate(f"exit of {workflow.info().workflow_id}")

    heard = []

    async def handler(word: str):
        heard.append(word)

    on_interrupt("word", handler)
    if again:
        await workflow.wait_condition(lambda: bool(heard))
        return heard[0]
    go(cleans_up)
    await asyncio.sleep(0)
    workflow.continue_as_new(True)


@thread
async def awaits_the_deaf(placement: str) -> str:
    return await spawn(deaf_at_its_exit, False, placement=where(placement))


async def test_an_interrupt_between_rounds_reaches_the_next(runner, placement):
    async with runner.running(awaits_the_deaf, placement) as handle:

        async def noted():
            return runner.trace

        (name,) = await until(noted)
        await runner.client.get_workflow_handle(name.removeprefix("exit of ")).signal("word", "hi")
        runner.open(name)
        assert await runner.result(handle) == "hi"


class PausesAtTheEnd(Participant):
    """Stands in for a pause that reaches the child after its thread's code has ended."""

    async def settle(self, request):
        current_run().part(PauseReceiver).receive(Pause(sequence=7, paused=True))


@thread
async def paused_at_its_end(again: bool) -> bool:
    if again:
        return workflow.info().get_current_history_length() > 4
    current_run().part(Continuation).join(PausesAtTheEnd())
    await note(workflow.info().workflow_id)
    workflow.continue_as_new(True)


@thread
async def awaits_the_paused() -> bool:
    return await spawn(paused_at_its_end, False, placement=where("child"))


async def test_a_pause_that_comes_at_the_end_holds_the_next_run(runner):
    async with runner.running(awaits_the_paused) as handle:

        async def has_continued():
            if not runner.trace:
                return None
            child = runner.client.get_workflow_handle(runner.trace[0])
            (started,) = await events(child, "workflow_execution_started")
            ran = await events(child, "workflow_task_completed")
            return started.continued_execution_run_id and ran and child

        child = await until(has_continued)
        resume = PAUSE.of(Pause(sequence=8, paused=False))
        await child.signal(resume.name, args=resume.args)
        assert await runner.result(handle) is True


@thread
async def works_under_a_lease(again: bool) -> None:
    if not again:
        workflow.continue_as_new(True)
    await note("second round")


@thread
async def holds_a_lease(placement: str) -> None:
    async with mutex().lock("machine", 60):
        await spawn(works_under_a_lease, False, placement=where(placement))


async def test_a_later_round_is_under_the_inherited_lease(runner, placement):
    await runner.run(holds_a_lease, placement)
    (headers,) = [
        event.activity_task_scheduled_event_attributes.header.fields
        for history in await runner.temporal.histories()
        for event in history.events
        if event.activity_task_scheduled_event_attributes.activity_type.name == "note"
    ]
    assert b"machine" in headers["temporal-threads-leases"].data


@thread
async def counts_down(left: int) -> int:
    if left:
        workflow.continue_as_new(left - 1)
    return left


@thread
async def has_many_rounds() -> list[int]:
    return await wait_all(*spawn_each(counts_down, [300, 300], limit=1))


@pytest.mark.tuning(work_per_task=100)
async def test_rounds_that_never_wait_are_spread_over_workflow_tasks(runner):
    async with runner.running(has_many_rounds) as handle:
        assert await runner.result(handle) == [0, 0]
        assert len(await events(handle, "timer_started")) > 3


@thread
async def asks_wrongly(how: str) -> None:
    if how == "arguments":
        workflow.continue_as_new(args=[how, how])
    workflow.continue_as_new(how, workflow="another")


@thread
async def spawns_a_wrong_one(placement: str, how: str) -> None:
    await spawn(asks_wrongly, how, placement=where(placement))


@pytest.mark.parametrize(
    ("how", "text"), [("arguments", "too many"), ("workflow", "cannot continue as 'another'")]
)
async def test_a_wrong_request_is_named(runner, placement, how, text):
    assert text in str(await runner.bug(spawns_a_wrong_one, placement, how))


@thread
async def forgets_to_spawn(left: int) -> int:
    return await counts_down(left)


@workflow.defn
class ForgetsToSpawn:
    @workflow.run
    async def run(self, left: int) -> int:
        return await counts_down(left)


@pytest.mark.parametrize("caller", [forgets_to_spawn, ForgetsToSpawn])
async def test_a_function_that_was_not_spawned_cannot_continue_its_caller(runner, caller):
    assert "counts_down() was called, and not spawned" in str(await runner.bug(caller, 1))

"""Operators' commands meet continue-as-new, as they do in a workflow that lives for a year."""

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHandle
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import (
    ChildWorkflow,
    ThreadControl,
    Variable,
    continue_as_new,
    current_thread,
    go,
    rescue,
    signal_channel,
    spawn,
    thread,
)
from tests.control.support import control_of, refusal, rescues
from tests.observe.support import tree_of, tree_when, waits
from tests.support import events, fail, forever, gate, note, until, where

with workflow.unsafe.imports_passed_through():
    from temporal_threads.observe.collect.queries import RunQuerier
    from temporal_threads.observe.collect.timeline import gather_timeline
    from tests.test_plugin import ENCRYPTING

FAILURES = Variable("failures", int)


def first_run(runner, handle):
    return runner.client.get_workflow_handle(handle.id, run_id=handle.result_run_id)


async def is_open(run):
    return (await run.describe()).close_time is None


async def waits_for(runner, handle, text):
    """Wait until the entrypoint's wait, as ``tree`` shows it, has ``text`` in it."""
    await tree_when(handle, runner.client, lambda root: text in " ".join(waits(root)))


@thread
async def step(name: str) -> int:
    await note(f"{name} in {current_thread().path}")
    if name == "fails":
        await fail("declined")
    await gate(name)
    return 1


@thread
async def keeps_going(name: str, placement: str) -> None:
    result = await spawn(step, name, placement=where(placement), on_failure=rescue)
    workflow.upsert_memo({"result": result})
    await forever()


@thread
async def entity(name: str, outer: str, inner: str) -> str:
    if not name:
        return "continued"
    go(keeps_going, name, inner, placement=where(outer))
    await signal_channel("continue").receive()
    await continue_as_new(lambda: ["", outer, inner])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["0.1", "0.1.1"])
async def test_continue_as_new_waits_for_a_paused_background_thread(
    replaying_runner, placement, path
):
    runner = replaying_runner
    async with runner.running(entity, "works", placement, placement) as handle:
        control = control_of(runner, handle)
        await runner.seen("works")
        await control.pause(path)
        await handle.signal("continue", None)
        await waits_for(runner, handle, "which needs an operator, to continue as new")
        assert await is_open(first_run(runner, handle))
        await control.resume(path)
        assert await runner.result(handle) == "continued"


@pytest.mark.slow
@pytest.mark.parametrize("action", ["retry", "skip", "cancel"])
async def test_it_waits_for_a_rescue_under_a_background_thread(runner, placement, action):
    async with runner.running(entity, "fails", "task", placement) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        await handle.signal("continue", None)
        await waits_for(runner, handle, "thread 0.1.1 (step), which needs an operator")
        if action == "skip":
            await control.skip("0.1.1", 7)
        else:
            await getattr(control, action)("0.1.1" if action == "retry" else "0.1")
        assert await runner.result(handle) == "continued"
    memo = await (await first_run(runner, handle).describe()).memo_value("result", None)
    assert memo == (7 if action == "skip" else None)


@thread
async def passes_on(depth: int) -> None:
    if depth:
        await spawn(passes_on, depth - 1, placement=ChildWorkflow())
    else:
        await keeps_going("fails", "task")


@thread
async def deep_entity(again: bool) -> str:
    if again:
        return "continued"
    go(passes_on, 1, placement=ChildWorkflow())
    await signal_channel("continue").receive()
    workflow.continue_as_new(True)


@pytest.mark.parametrize("end", ["skip", "terminate"])
async def test_word_of_a_rescue_comes_up_from_any_depth(runner, end):
    async with runner.running(deep_entity, False) as handle:
        control = control_of(runner, handle)
        await until(lambda: events(handle, "workflow_execution_signaled"))
        await handle.signal("continue", None)
        await waits_for(runner, handle, "thread 0.1 (passes_on), which needs an operator")
        if end == "skip":
            await control.skip("0.1.1.1", 7)
            assert await runner.result(handle) == "continued"
        else:
            [child] = (await tree_of(handle, runner.client)).root.children
            await runner.client.get_workflow_handle(child.workflow_id).terminate()
            assert "passes_on" in str(await runner.error(handle))


@workflow.defn
class HoldsSignals:
    def __init__(self):
        self.heard = []

    @workflow.run
    async def run(self, again: bool) -> list[str]:
        if again:
            await workflow.wait_condition(lambda: bool(self.heard))
            return self.heard
        spawn(step, "fails", on_failure=rescue)
        spawn(self.outlasts_the_limit)
        workflow.continue_as_new(True)

    async def outlasts_the_limit(self) -> None:
        await signal_channel("sent").receive()
        await workflow.sleep(30 / 1000)
        await note("past the limit")

    @workflow.signal
    def word(self, word: str) -> None:
        self.heard.append(word)


@pytest.mark.tuning(held_signal_seconds=0.01)
async def test_held_signals_wait_for_as_long_as_an_operator_takes(runner):
    async with runner.running(HoldsSignals, False) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        await handle.signal("word", "held")
        await handle.signal("sent", None)
        await runner.seen("past the limit")
        await waits_for(runner, handle, "its children: thread 0.1 (step)")
        await tree_when(handle, runner.client, lambda root: root.children[1].ended)
        await control.skip("0.1", 1)
        assert await runner.result(handle) == ["held"]


@thread
async def months(month: int, bad: int) -> int:
    await spawn(gate, f"month {month}")
    if month == bad and await FAILURES.add(1) == 1:
        raise ApplicationError("declined")
    if month == 3:
        await note(f"ends after {await spawn(own_path)}")
        return month
    workflow.continue_as_new(args=[month + 1, bad])


async def own_path() -> str:
    return current_thread().path


@thread
async def year(placement: str, bad: int) -> int:
    FAILURES.declare(0)
    return await spawn(months, 1, bad, placement=where(placement), on_failure=rescue)


async def test_a_pause_holds_a_thread_that_is_about_to_continue(runner, placement):
    async with runner.running(year, placement, 0) as handle:
        control = control_of(runner, handle)
        runner.open("month 1")
        await runner.seen("month 2")
        assert "ended: thread 0.1.1 has ended" in await refusal(control.pause("0.1.1"))
        assert (await control.pause("0.1.2")).status == "paused"
        await control.pause("0.1")
        runner.open("month 2", "month 3")
        await control.resume("0.1.2")
        [shown] = (await tree_of(handle, runner.client)).root.children
        assert (shown.status, waits(shown)[0]) == ("paused", "an operator: thread resume")
        assert (shown.children[-1].path, shown.children[-1].status) == ("0.1.2", "paused")
        assert "month 3" not in runner.trace
        await control.resume("0.1")
        assert await runner.result(handle) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "temporal_options", [{}, {"data_converter": ENCRYPTING}], ids=["", "codec"]
)
@pytest.mark.parametrize(("from_start", "again"), [(False, [2, 3]), (True, [1, 2, 3])])
async def test_a_retry_goes_on_from_the_last_arguments(runner, placement, from_start, again):
    runner.open("month 1", "month 2", "month 3")
    async with runner.running(year, placement, 2) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        await control.retry("0.1", from_start=from_start)
        assert await runner.result(handle) == 3
        timeline = await gather_timeline(RunQuerier(runner.client, 60), [await handle.describe()])
    ran = [1, 2, *again]
    assert runner.trace == [*(f"month {n}" for n in ran), f"ends after 0.1.{len(ran) + 1}"]
    [lanes] = [section.lanes for section in timeline.sections]
    assert list(lanes) == ["0", "0.1", *(f"0.1.{n}" for n in range(1, len(ran) + 2))]
    assert {(lane.status, lane.failure) for lane in lanes.values()} == {("completed", "")}
    assert [bar.outcome for bar in lanes["0.1"].bars if bar.kind == "operator"] == ["retried"]


PAID = Variable("paid", int, carry=True)


@thread
async def pays(month: int) -> int:
    PAID.declare(0)
    await PAID.add(10)
    if month < 3:
        workflow.continue_as_new(month + 1)
    if await FAILURES.add(1) < 3:
        raise ApplicationError("declined")
    return await PAID.get()


@thread
async def awaits_payments(placement: str) -> int:
    FAILURES.declare(0)
    return await spawn(pays, 1, placement=where(placement), on_failure=rescue)


@pytest.mark.slow
@pytest.mark.parametrize(
    "temporal_options", [{}, {"data_converter": ENCRYPTING}], ids=["", "codec"]
)
@pytest.mark.parametrize("from_start", [False, True])
async def test_a_retry_has_the_carried_variables_that_go_with_its_arguments(
    runner, placement, from_start
):
    async with runner.running(awaits_payments, placement) as handle:
        control = control_of(runner, handle)
        for _ in range(2):
            await rescues(runner, control)
            await control.retry("0.1", from_start=from_start)
        assert await runner.result(handle) == 30


async def terminate_in_month_two(runner, handle):
    runner.open("month 1")
    await runner.seen("month 2")
    [child] = (await tree_of(handle, runner.client)).root.children
    await runner.client.get_workflow_handle(child.workflow_id).terminate()
    await rescues(runner, control_of(runner, handle))
    runner.open("month 2", "month 3")
    return child.workflow_id


async def test_so_does_the_retry_of_a_child_that_was_terminated(runner):
    async with runner.running(year, "child", 0) as handle:
        await terminate_in_month_two(runner, handle)
        await control_of(runner, handle).retry("0.1")
        assert await runner.result(handle) == 3
    assert runner.trace[:4] == ["month 1", "month 2", "month 2", "month 3"]


@workflow.defn
class Stranger:
    @workflow.run
    async def run(self) -> None:
        pass


async def test_a_retry_is_refused_if_the_last_arguments_cannot_be_read(runner):
    async with runner.worker(year, Stranger):
        handle = await runner.start(year, "child", 0)
        child_id = await terminate_in_month_two(runner, handle)
        await runner.result(await runner.start(Stranger, id=child_id))
        control = control_of(runner, handle)
        assert "no_arguments: the last run of thread 0.1" in await refusal(control.retry("0.1"))
        await control.retry("0.1", from_start=True)
        assert await runner.result(handle) == 3
    assert runner.trace[:3] == ["month 1", "month 2", "month 1"]


@thread
async def rolls_over(number: int) -> None:
    await spawn(note, f"run {number}")
    go(forever)
    await signal_channel("continue").receive()
    await continue_as_new(lambda: [number + 1])


@pytest.fixture
def continues_first(runner, monkeypatch):
    """Have the workflow continue as new between the check of a command and its delivery."""

    def race(method):
        original = getattr(WorkflowHandle, method)

        async def late(handle, *args, **kwargs):
            monkeypatch.setattr(WorkflowHandle, method, original)
            await handle.signal("continue", None)
            await runner.seen("run 2")
            await original(handle, *args, **kwargs)

        monkeypatch.setattr(WorkflowHandle, method, late)

    return race


async def test_the_entrypoints_pause_follows_it_to_the_next_run(runner, continues_first):
    async with runner.running(rolls_over, 1) as handle:
        await runner.seen("run 1")
        continues_first("signal")
        control = control_of(runner, handle)
        assert (await control.pause("0")).status == "paused"
        await handle.signal("continue", None)
        assert (await tree_of(handle, runner.client)).root.status == "paused"
        assert "run 3" not in runner.trace
        await control.resume("0")
        await runner.seen("run 3")


async def test_so_does_its_cancel(runner, continues_first):
    async with runner.running(rolls_over, 1) as handle:
        await runner.seen("run 1")
        continues_first("cancel")
        await control_of(runner, handle).cancel("0")
        assert isinstance(await runner.error(handle), CancelledError)


@pytest.mark.parametrize("path", ["0", "0.2"])
async def test_no_other_command_reaches_a_later_run(runner, continues_first, path):
    async with runner.running(rolls_over, 1) as handle:
        await tree_when(handle, runner.client, lambda root: len(root.children) == 2)
        continues_first("signal")
        run_id = handle.result_run_id if path == "0" else None
        control = ThreadControl(runner.client, handle.id, run_id=run_id, timeout=60)
        assert (await refusal(control.pause(path))).startswith("closed: ")
        assert "paused" not in (await tree_of(handle, runner.client)).census

"""Which cancels are also an ``Exception``: only the workflow's own, in the run method's work."""

import asyncio

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, CancelledError, ChildWorkflowError

from temporal_threads import (
    ChildWorkflow,
    Limits,
    LockLostError,
    ThreadFailedError,
    current_thread,
    for_each,
    run_sharded,
    scope,
    signal_channel,
    spawn,
    thread,
    wait_all,
    wait_any,
)
from tests.observe.support import tree_when
from tests.support import MINUTE, events, forever, gate, mutex, note, until


@thread
async def plain_child() -> None:
    await gate("working")


async def in_a_lock_block():
    async with mutex().lock("r", 60):
        await workflow.execute_child_workflow(
            plain_child.workflow.run, parent_close_policy=workflow.ParentClosePolicy.ABANDON
        )


async def in_a_scope():
    async with scope(timeout=600):
        await gate("working")


async def in_a_timeout():
    async with asyncio.timeout(600):
        await gate("working")


async def in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(forever())
        await gate("working")


async def at_a_scopes_end():
    async with scope():
        spawn(gate, "working")


WORK = {
    "thread": lambda: spawn(gate, "working").join(),
    "child thread": lambda: spawn(plain_child, placement=ChildWorkflow()).join(),
    "wait_all": lambda: wait_all(spawn(gate, "working")),
    "wait_any": lambda: wait_any(spawn(gate, "working")),
    "scope's end": at_a_scopes_end,
    "run_sharded": lambda: run_sharded(lambda _: gate("working"), nb_threads=2),
    "fan-out": lambda: for_each(
        "gate",
        ["working"],
        start_to_close_timeout=60,
        cancellation_type=workflow.ActivityCancellationType.TRY_CANCEL,
    ),
    "activity": lambda: gate("working"),
    "child": lambda: workflow.execute_child_workflow(plain_child.workflow.run),
    "gather": lambda: asyncio.gather(gate("working"), gate("too")),
    "lock block": in_a_lock_block,
    "scope": in_a_scope,
    "asyncio.timeout": in_a_timeout,
    "TaskGroup": in_a_task_group,
}


@thread
async def saga(work: str, clause: str) -> None:
    current_thread()
    caught = Exception if clause == "Exception" else asyncio.CancelledError
    try:
        await WORK[work]()
    except* caught:
        await note("refund")
        raise


@pytest.mark.slow
@pytest.mark.parametrize("clause", ["Exception", "CancelledError"])
@pytest.mark.parametrize("work", WORK)
async def test_a_workflows_cancel_reaches_both_clauses(runner, work, clause):
    async with runner.worker(saga, plain_child):
        handle = await runner.start(saga, work, clause)
        await runner.seen("working")
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
    assert runner.trace[-1] == "refund"


@thread
async def steps_after_a_signal(work: str) -> None:
    try:
        await note("ready")
        await signal_channel("next").receive()
        await WORK[work]()
    except Exception:
        await note("refund")
        raise


@pytest.mark.parametrize("work", ["activity", "thread", "wait_all", "fan-out"])
async def test_so_does_one_that_comes_just_before_a_step(runner, work):
    async with runner.running(steps_after_a_signal, work) as handle:
        await runner.seen("ready")
        await tree_when(handle, runner.client, lambda root: root.waits[0].kind == "channel")
    await handle.signal("next", None)
    await handle.cancel()
    async with runner.worker(steps_after_a_signal):
        assert isinstance(await runner.error(handle), CancelledError)
    assert "refund" in runner.trace


@thread
async def books_under_a_lease() -> None:
    try:
        async with mutex().lock("r", 60):
            await workflow.execute_activity("book", start_to_close_timeout=MINUTE)
    except Exception:
        await note("refund")
        raise


async def test_a_step_that_succeeds_under_a_lease_after_the_cancel_is_compensated(runner):
    may_end = asyncio.Event()

    @activity.defn
    async def book() -> None:
        await runner.add("working")
        await may_end.wait()
        await runner.add("booked")

    async with runner.running(books_under_a_lease, activities=[book]) as handle:
        await runner.seen("working")
        await handle.cancel()
        await until(lambda: events(handle, "activity_task_cancel_requested"))
        may_end.set()
        assert isinstance(await runner.error(handle), CancelledError)
    assert runner.trace == ["working", "booked", "refund"]


@thread
async def describes_its_cancel(work: str) -> list[str]:
    current_thread()
    try:
        await WORK[work]()
    except ActivityError as error:
        return [error.activity_type, type(error.cause).__name__]
    except ChildWorkflowError as error:
        return [error.workflow_type, type(error.cause).__name__]
    return []


@pytest.mark.parametrize(("work", "kind"), [("activity", "gate"), ("child", "plain_child")])
async def test_it_is_the_error_that_plain_temporalio_raises(replaying_runner, work, kind):
    async with replaying_runner.worker(describes_its_cancel, plain_child):
        handle = await replaying_runner.start(describes_its_cancel, work)
        await replaying_runner.seen("working")
        await handle.cancel()
        assert await replaying_runner.result(handle) == [kind, "CancelledError"]


@thread
async def queues_an_activity() -> str:
    current_thread()
    workflow.start_activity("gate", "working", start_to_close_timeout=MINUTE)
    try:
        await gate("never")
    except Exception as error:
        return f"also a cancel: {isinstance(error, asyncio.CancelledError)}"
    return "ran"


@pytest.mark.parametrize("temporal_options", [{"limits": Limits(pending=1)}])
async def test_so_does_one_that_meets_an_activity_which_waits_its_turn(runner):
    async with runner.running(queues_an_activity) as handle:
        await runner.seen("working")
        await handle.cancel()
        assert await runner.result(handle) == "also a cancel: True"


@thread
async def retries_for_ever() -> None:
    while True:
        try:
            await gate("working")
        except Exception:
            await note("swallowed")


async def respawns_for_ever() -> None:
    while True:
        try:
            await spawn(gate, "working")
        except Exception:
            await note("swallowed")


@thread
async def ends_a_retry_loop(how: str) -> str:
    try:
        match how:
            case "scope's timeout":
                async with scope(timeout=0.2):
                    await retries_for_ever()
            case "scope's timeout, at a thread":
                async with scope(timeout=0.2):
                    await respawns_for_ever()
            case "lost lease":
                async with mutex().lock("r", 1, grace=0.4):
                    await retries_for_ever()
            case _:
                placement = ChildWorkflow() if how == "child thread's cancel" else None
                worker = spawn(retries_for_ever, placement=placement)
                await gate("cancel now")
                worker.cancel()
                await worker
    except (TimeoutError, LockLostError, ThreadFailedError) as error:
        return type(error).__name__
    return "returned"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("scope's timeout", "TimeoutError"),
        ("scope's timeout, at a thread", "TimeoutError"),
        ("lost lease", "LockLostError"),
        ("thread's cancel", "ThreadFailedError"),
        ("child thread's cancel", "ThreadFailedError"),
    ],
)
async def test_no_other_cancel_is_swallowed_by_a_retry_loop(runner, how, error):
    async with runner.running(ends_a_retry_loop, how) as handle:
        if "cancel" in how:
            await runner.seen("working")
            runner.open("cancel now")
        assert await runner.result(handle) == error
    assert "swallowed" not in runner.trace


@thread
async def has_a_retrying_thread() -> None:
    await spawn(retries_for_ever)


async def test_the_workflows_cancel_is_no_exception_in_a_spawned_thread(runner):
    async with runner.running(has_a_retrying_thread) as handle:
        await runner.seen("working")
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)
    assert "swallowed" not in runner.trace

"""Where a thread's failure arrives, and what it looks like there."""

import asyncio
import traceback

import pytest
from temporalio import exceptions, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    ThreadFailedError,
    Variable,
    go,
    scope,
    spawn,
    thread,
    wait_all,
)
from tests.support import events, fail, forever, gate, mutex, note, own_name, where


@thread
async def failing(message: str) -> None:
    await fail(message)


@thread
async def nobody_waits(placement: str) -> str:
    spawn(failing, "disk full", placement=where(placement))
    spawn(failing, "no route", placement=where(placement))
    return "fine"


async def test_unwaited_failures_fail_the_workflow_with_both_causes(replaying_runner, placement):
    error = await replaying_runner.failure(nobody_waits, placement)
    assert error.type == "ThreadFailedError"
    assert "disk full" in error.message
    assert "no route" in error.message
    [other] = error.details[0]["temporal_threads"]["other_failures"]
    assert {error.cause.cause.message, other["cause"]["message"]} == {"disk full", "no route"}


@thread
async def slow(name: str) -> None:
    await gate(name)
    await note(f"{name} ends")


@thread
async def catches(placement: str) -> str:
    a, b = (spawn(slow, name, placement=where(placement)) for name in "ab")
    try:
        await wait_all(a, spawn(failing, "fast", placement=where(placement)), b)
    except ThreadFailedError as error:
        await note("caught")
        assert isinstance(error.cause, exceptions.ActivityError)
        return f"{error.threads[0].path} {error.cause.cause.message}"


async def test_slow_threads_finish_after_a_caught_failure(replaying_runner, placement):
    async with replaying_runner.running(catches, placement) as handle:
        await replaying_runner.seen("caught")
        replaying_runner.open("a", "b")
        assert await replaying_runner.result(handle) == "0.3 fast"
    assert sorted(replaying_runner.trace[-2:]) == ["a ends", "b ends"]


class Declined(ApplicationError):
    pass


class Domain(Exception):
    pass


def described(error):
    fields = ("type", "non_retryable", "resource", "token", "variable", "workflow_type")
    found = {name: getattr(error, name) for name in fields if hasattr(error, name)}
    if isinstance(error, ThreadFailedError):
        found = {"paths": [t.path for t in error.threads], "of": [*map(described, error.failures)]}
    elif type(error) is ApplicationError:
        found["details"] = list(error.details)
    return {"class": type(error).__name__, **found}


@thread
async def raises(kind: str) -> None:
    async def throw(error):
        raise error

    match kind:
        case "timeout":
            async with scope(timeout=0.01):
                await forever()
        case "ours":
            raise LockLostError("gone", resource="r", token=7)
        case "undeclared":
            await Variable("v", int).get()
        case "plain":
            raise ApplicationError("no", 1, non_retryable=True)
        case "subclass":
            raise Declined("no", "why")
        case "listed":
            raise Domain("no")
        case "already":
            raise exceptions.WorkflowAlreadyStartedError("id", "Type")
        case "several":
            spawn(throw, TimeoutError())
            spawn(throw, LockLostError("gone", resource="r", token=7))
        case "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(throw(Declined("no")))
                group.create_task(forever())


@workflow.defn(failure_exception_types=[Domain])
class Classes:
    @workflow.run
    async def run(self, placement: str, kinds: list[str]) -> dict:
        threads = {kind: spawn(raises, kind, placement=where(placement)) for kind in kinds}
        found = {}
        for kind, t in threads.items():
            try:
                await t
            except ThreadFailedError as error:
                assert error.failures == (error.cause,)
                assert t.status == "failed"
                found[kind] = described(error.cause)
        return found


def application_error(type, details, non_retryable=False):
    fields = {"type": type, "non_retryable": non_retryable, "details": details}
    return {"class": "ApplicationError", **fields}


async def test_failures_look_the_same_from_either_placement(replaying_runner, placement):
    lost = {"class": "LockLostError", "type": "LockLostError", "non_retryable": False}
    lost |= {"resource": "r", "token": 7}
    expected = {
        "several": {
            "class": "ThreadFailedError",
            "paths": ["0.1.1", "0.1.2"],
            "of": [{"class": "TimeoutError"}, lost],
        },
        "timeout": {"class": "TimeoutError"},
        "ours": lost,
        "undeclared": {
            "class": "VariableScopeError",
            "type": "VariableScopeError",
            "non_retryable": True,
            "variable": "v",
        },
        "plain": application_error(None, [1], non_retryable=True),
        "subclass": application_error("Declined", ["why"]),
        "listed": application_error("Domain", []),
        "already": {"class": "WorkflowAlreadyStartedError", "workflow_type": "Type"},
        "group": application_error("Declined", []),
    }
    assert await replaying_runner.run(Classes, placement, list(expected)) == expected


@thread
async def fails_at_scope_end(placement: str) -> str:
    try:
        async with scope():
            spawn(failing, "inside", placement=where(placement))
            await spawn(slow, "sibling")
            await note("undisturbed")
    except ThreadFailedError as error:
        return error.cause.cause.message


async def test_an_unwaited_failure_arrives_at_the_end_of_its_scope(replaying_runner, placement):
    replaying_runner.open("sibling")
    assert await replaying_runner.run(fails_at_scope_end, placement) == "inside"
    assert replaying_runner.trace == ["sibling", "sibling ends", "undisturbed"]


@thread
async def tidy(name: str) -> None:
    try:
        await forever()
    finally:
        await note(f"{name} cleans up")


@thread
async def background_fails(placement: str) -> None:
    spawn(tidy, "sibling", placement=where(placement))
    go(failing, "pump broke", placement=where(placement))
    await tidy("parent")


async def test_a_go_threads_failure_fails_its_parent_at_once(replaying_runner, placement):
    error = await replaying_runner.failure(background_fails, placement)
    assert (error.type, error.cause.cause.message) == ("ThreadFailedError", "pump broke")
    assert replaying_runner.trace == ["parent cleans up", "sibling cleans up"]


@thread
async def parent_fails(placement: str) -> None:
    spawn(tidy, "child", placement=where(placement))
    helper = spawn(slow, "helper", placement=where(placement))
    try:
        raise ApplicationError("parent's own")
    finally:
        await helper


async def test_a_failing_thread_runs_its_finally_then_cancels_its_children(
    replaying_runner, placement
):
    replaying_runner.open("helper")
    assert (await replaying_runner.failure(parent_fails, placement)).message == "parent's own"
    assert replaying_runner.trace == ["helper", "helper ends", "child cleans up"]


@thread
async def terminated_child() -> str:
    t = spawn(slow, "child", placement=ChildWorkflow(id=own_name()))
    with pytest.raises(ThreadFailedError) as failure:
        await t
    return type(failure.value.cause).__name__


async def test_a_terminated_child_workflow_is_a_failed_thread(runner):
    async with runner.running(terminated_child) as handle:
        await runner.seen("child")
        await runner.client.get_workflow_handle(runner.temporal.task_queue).terminate()
        assert await runner.result(handle) == "TerminatedError"


with workflow.unsafe.imports_passed_through():
    from tests.threads.deployed import TABLE


@thread
async def buggy(inside: str) -> str:
    await note("before")
    if inside == "blocks":
        async with mutex().lock("r", 60), scope():
            go(tidy, "background")
            await note("in the blocks")
            return TABLE["key"]
    return TABLE["key"]


@thread
async def has_a_bug(placement: str, inside: str) -> str:
    go(forever)
    return await spawn(buggy, inside, placement=where(placement))


@pytest.mark.parametrize("inside", ["nothing", "blocks"])
async def test_a_bug_fails_the_task_and_a_fixed_worker_resumes(runner, placement, inside):
    TABLE.clear()
    async with runner.worker(has_a_bug):
        handle = await runner.start(has_a_bug, placement, inside)
        bug = await runner.temporal.task_failure()
    assert isinstance(bug, KeyError)
    assert traceback.extract_tb(bug.__traceback__)[-1].name == "buggy"
    assert "background cleans up" not in runner.trace
    assert not await events(handle, "signal_external_workflow_execution_initiated")

    TABLE["key"] = "fixed"
    runner.temporal.allow_task_failures = True
    async with runner.worker(has_a_bug):
        assert await runner.result(handle) == "fixed"


@thread
async def catches_a_plain_error() -> list[str]:
    order = []

    async def quick():
        try:
            await forever()
        finally:
            order.append("child ended")

    try:
        async with scope():
            spawn(quick)
            spawn(tidy, "slow child")
            raise ValueError
    except ValueError:
        order.append("caught")
    return order


async def test_a_plain_error_can_be_caught_outside_a_scope(replaying_runner):
    assert await replaying_runner.run(catches_a_plain_error) == ["child ended", "caught"]
    assert replaying_runner.trace == ["slow child cleans up"]


@thread
async def group_with_a_bug() -> None:
    async def bug():
        raise KeyError("inner")

    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(bug())

    await spawn(grouped)


async def test_a_bug_in_a_task_group_is_reported_as_itself(runner):
    assert repr(await runner.bug(group_with_a_bug)) == "KeyError('inner')"

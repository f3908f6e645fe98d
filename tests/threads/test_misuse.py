"""Misuse raises a built-in error that says how to fix it."""

import functools

import pytest
from temporalio import workflow

from temporal_threads import (
    ChildWorkflow,
    LimitError,
    ThreadFailedError,
    Variable,
    all_settled,
    current_thread,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
    wait_first,
)
from tests.support import RUNNER, note


@thread
async def echo(text: str) -> str:
    return text * 2


@thread
async def untyped(value):
    return value


MISUSES = {
    r"as in spawn\(fn, 1\)": lambda: spawn(echo("called")),
    "mark a module-level async function with @thread": lambda: spawn(
        functools.partial(echo, "x"), placement=ChildWorkflow()
    ),
    r"placement must be ChildWorkflow\(\)": lambda: spawn(echo, "x", placement=ChildWorkflow),
    r"echo\(\) missing a required argument": lambda: spawn(echo, placement=ChildWorkflow()),
    "annotate its parameter 'value'": lambda: spawn(untyped, (1,), placement=ChildWorkflow()),
    "limit must be a positive integer": lambda: spawn_each(echo, "ab", limit=0),
    r"pass sorted\(items\)": lambda: spawn_each(echo, {"a", "b"}),
    r"unpack it with \*": lambda: wait_all([]),
    "at least one thread": lambda: wait_first(),
    "all_settled takes threads": lambda: all_settled("text"),
    "timeout must be zero or more": lambda: scope(timeout=-1),
    "run_timeout must be a timedelta": lambda: ChildWorkflow(run_timeout="1h"),
    "needs a name and a type": lambda: Variable(int, "n"),
}


@thread
async def misuses() -> int:
    for message, call in MISUSES.items():
        with pytest.raises((TypeError, ValueError), match=message):
            await call()
    return spawn(echo, "none of those was started").number


async def test_in_a_workflow(runner):
    async with runner.worker(misuses, echo, untyped):
        assert await runner.result(await runner.start(misuses)) == 1


def test_outside_a_workflow():
    for call in (lambda: spawn(echo, "x"), current_thread, Variable("n", int).peek):
        with pytest.raises(RuntimeError, match="only in workflow code"):
            call()


async def keyword_only(*, required):
    pass


def test_what_thread_cannot_mark():
    async def local():
        pass

    for fn in (local, len):
        with pytest.raises(TypeError, match="async function at module level"):
            thread(fn)
    with pytest.raises(TypeError, match="cannot take required"):
        thread(keyword_only)


@workflow.defn
class Forgetful:
    @workflow.run
    async def run(self) -> None:
        await spawn(echo, "x", placement=ChildWorkflow())
        await note("unreachable")


async def test_a_thread_that_the_worker_does_not_serve_is_named(runner):
    async with runner.temporal.worker([Forgetful], workflow_runner=RUNNER):
        await runner.start(Forgetful)
        assert "add echo.workflow to the worker's workflows" in str(
            await runner.temporal.task_failure()
        )


@thread
async def too_large() -> list[str]:
    with pytest.raises(LimitError) as arguments:
        spawn(echo, "x" * 2_000_000, placement=ChildWorkflow())
    with pytest.raises(ThreadFailedError) as result:
        await spawn(echo, "x" * 1_100_000, placement=ChildWorkflow())
    return [arguments.value.message, result.value.cause.message]


async def test_values_too_large_for_a_payload_raise_limit_error(runner):
    arguments, result = await runner.run(too_large)
    assert arguments.startswith("the arguments of echo() would take 2,000,0")
    assert result.startswith("the result of echo() would take 2,200,0")

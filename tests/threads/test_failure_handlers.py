"""``on_failure`` runs as a child of the failed thread, and its outcome replaces the thread's."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    LimitError,
    ThreadFailedError,
    Variable,
    current_thread,
    go,
    on_interrupt,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.support import MINUTE, events, fail, forever, gate, mutex, note, where


@dataclass
class Booking:
    what: str


BOOKED = Variable("booked", list[Booking])
OUTER = Variable("outer", int)
BULK = Variable("bulk", str)


async def tidy() -> None:
    try:
        await forever()
    finally:
        await note("its child cleans up")


@thread
async def books() -> str:
    BOOKED.declare([Booking("hotel")])
    spawn(tidy)
    await BOOKED.add([Booking("car")])
    raise ApplicationError("no flight", 42, type="SoldOut")


@thread
async def books_more() -> None:
    await BOOKED.add([Booking("bus")])


async def compensate(error: BaseException) -> str:
    await note("handler")
    await spawn(books_more, placement=ChildWorkflow())
    await OUTER.add(1)
    booked = [booking.what for booking in await BOOKED.get()]
    return f"{current_thread().path} {error.type} {error.details[0]} {booked}"


@thread
async def recovers(placement: str) -> list:
    OUTER.declare(1)
    BOOKED.declare([])
    t = spawn(books, placement=where(placement), on_failure=compensate)
    return [await t, t.status, await OUTER.get(), await BOOKED.get()]


async def test_a_handler_sees_the_threads_variables_and_gives_its_result(
    replaying_runner, placement
):
    result = "0.1.2 SoldOut 42 ['hotel', 'car', 'bus']"
    assert await replaying_runner.run(recovers, placement) == [result, "completed", 2, []]
    assert replaying_runner.trace == ["its child cleans up", "handler"]


@thread
async def ends(how: str) -> str:
    if how == "timeout":
        raise TimeoutError("too slow")
    if how == "limit":
        raise LimitError("too much", limit="signals")
    if how == "activity":
        await fail("broken")
    if how == "child":
        spawn(fail, "nobody waited")
    if how == "cancel":
        await forever()
    return "fine"


async def describe(error: BaseException) -> str:
    return type(error).__name__


@thread
async def ends_every_way(placement: str) -> list[str]:
    hows = ["returns", "timeout", "limit", "activity", "child", "cancel"]
    *others, cancelled = spawn_each(ends, hows, placement=where(placement), on_failure=describe)
    cancelled.cancel()
    with pytest.raises(ThreadFailedError):
        await cancelled
    return [*await wait_all(*others), cancelled.status]


async def test_a_handler_gets_the_same_error_in_both_placements_and_no_cancel(runner, placement):
    assert await runner.run(ends_every_way, placement) == [
        "fine",
        "TimeoutError",
        "LimitError",
        "ActivityError",
        "ThreadFailedError",
        "cancelled",
    ]


async def fails_too(error: BaseException) -> str:
    raise ApplicationError(f"could not undo: {error}")


@thread
async def handler_fails(placement: str, wait: bool) -> str:
    t = spawn(ends, "timeout", placement=where(placement), on_failure=fails_too)
    if wait:
        with pytest.raises(ThreadFailedError) as failure:
            await t
        return failure.value.cause.message


async def test_a_failed_handlers_error_is_the_threads(runner, placement):
    async with runner.worker(handler_fails):
        waited = await runner.result(await runner.start(handler_fails, placement, True))
        unwaited = await runner.error(await runner.start(handler_fails, placement, False))
    assert waited == "could not undo: too slow"
    assert unwaited.message == "thread 0.1 (ends) failed: could not undo: too slow"


@thread
async def in_the_background(placement: str) -> str:
    return await go(ends, "timeout", placement=where(placement), on_failure=describe)


async def test_a_handled_failure_of_a_go_thread_spares_its_parent(runner, placement):
    assert await runner.run(in_the_background, placement) == "TimeoutError"


async def slow(error: BaseException) -> str:
    try:
        await gate("handler")
    finally:
        await note("handler cleans up")
    return "handled"


@thread
async def handles_slowly(placement: str) -> str:
    return await spawn(ends, "timeout", placement=where(placement), on_failure=slow)


async def test_a_cancel_reaches_the_handler_and_the_failure_is_logged(
    replaying_runner, placement, caplog
):
    async with replaying_runner.running(handles_slowly, placement) as handle:
        await replaying_runner.seen("handler")
        await handle.cancel()
        assert isinstance(await replaying_runner.error(handle), exceptions.CancelledError)
        replaying_runner.open("handler")
    assert replaying_runner.trace == ["handler", "handler cleans up"]
    assert "cancelled before its failure handler ended" in caplog.text


@thread
async def listens_and_fails() -> str:
    on_interrupt("break", fail)
    raise ApplicationError("failed")


@thread
async def recovers_a_listener(placement: str) -> str:
    return await spawn(listens_and_fails, placement=where(placement), on_failure=slow)


async def test_a_threads_interrupts_end_with_its_failure(runner, placement):
    async with runner.running(recovers_a_listener, placement) as handle:
        await runner.seen("handler")
        await handle.signal("break", "too late")
        runner.open("handler")
        assert await runner.result(handle) == "handled"
    scheduled = await events(handle, "activity_task_scheduled")
    assert [event.activity_type.name for event in scheduled] == ["gate", "note"]


@thread
async def fails_holding() -> str:
    await mutex().lock("bot", MINUTE)
    raise ApplicationError("failed")


@thread
async def relocks(placement: str) -> str:
    async def handler(error):
        async with mutex().lock("bot", MINUTE):
            return "locked again"

    return await spawn(fails_holding, placement=where(placement), on_failure=handler)


async def test_a_failed_threads_lease_is_released_before_its_handler_runs(runner, placement):
    assert await runner.run(relocks, placement) == "locked again"


@thread
async def one_at_a_time() -> list[str]:
    trace = []

    async def work(n):
        trace.append(f"work {n}")
        raise ApplicationError(str(n))

    async def handler(error):
        await asyncio.sleep(0.01)
        trace.append(f"undo {error.message}")

    await wait_all(*spawn_each(work, [1, 2], limit=1, on_failure=handler))
    return trace


async def test_a_turn_under_a_limit_includes_the_handler(runner):
    assert await runner.run(one_at_a_time) == ["work 1", "undo 1", "work 2", "undo 2"]


@thread
async def attempts() -> int:
    OUTER.declare(workflow.info().attempt)
    if workflow.info().attempt == 1:
        raise ApplicationError("again", next_retry_delay=timedelta(milliseconds=10))
    raise ApplicationError("give up", type="Fatal")


@thread
async def retries() -> int:
    policy = RetryPolicy(timedelta(hours=1), non_retryable_error_types=["Fatal"])
    placement = ChildWorkflow(retry_policy=policy)
    return await spawn(attempts, placement=placement, on_failure=lambda _: OUTER.get())


async def test_a_childs_retry_policy_sees_its_error_and_the_handler_the_last_attempt(runner):
    assert await runner.run(retries) == 2


@thread
async def hoards() -> list[str]:
    BULK.declare("x" * 1_000_000)
    raise ApplicationError("failed")


@thread
async def inherits_too_much() -> list[str]:
    async def handler(error):
        return [type(error).__name__, error.cause.message]

    return await spawn(hoards, placement=ChildWorkflow(), on_failure=handler)


async def test_variables_too_large_to_bring_along_give_the_handler_a_limit_error(runner):
    assert await runner.run(inherits_too_much) == ["LimitError", "failed"]


@thread
async def never_ends() -> list:
    OUTER.declare(2)
    await forever()


@thread
async def child_times_out() -> list:
    async def handler(error):
        return [isinstance(error, exceptions.TimeoutError), await OUTER.get()]

    OUTER.declare(1)
    placement = ChildWorkflow(execution_timeout=1)
    return await spawn(never_ends, placement=placement, on_failure=handler)


async def test_a_child_that_the_server_ends_leaves_only_its_ancestors_variables(runner):
    assert await runner.run(child_times_out) == [True, 1]


@thread
async def has_a_bug() -> str:
    raise KeyError("bug")


@thread
async def handles_a_bug(placement: str) -> str:
    return await spawn(has_a_bug, placement=where(placement), on_failure=describe)


async def test_a_bug_is_not_handled_but_fails_the_task(runner, placement):
    assert repr(await runner.bug(handles_a_bug, placement)) == "KeyError('bug')"

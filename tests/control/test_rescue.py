"""Under ``on_failure=rescue``, a failed thread waits to be retried, skipped or failed."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import (
    ChildWorkflow,
    FailedThread,
    ThreadControl,
    ThreadFailedError,
    Variable,
    VariableScopeError,
    current_thread,
    go,
    rescue,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.control.support import control_of, refusal, rescues
from tests.support import events, fail, forever, gate, mutex, note, where

with workflow.unsafe.imports_passed_through():
    from temporal_threads.client.lookup import plain_client
    from tests.test_plugin import ENCRYPTING, Patient

TRIES = Variable("tries", int)
OWN = Variable("own", str)


@dataclass
class Receipt:
    cents: int
    memo: str = ""


async def helper() -> None:
    try:
        await forever()
    finally:
        await note("its child ended")


@thread
async def charge(bill: Receipt, failures: int) -> Receipt:
    with pytest.raises(VariableScopeError):
        await OWN.get()
    OWN.declare("left by an attempt")
    await mutex().lock("card", 600)
    go(helper)
    await TRIES.add(1)
    if (tries := await TRIES.get()) <= failures:
        await fail(f"declined {tries}")
    return bill


@thread
async def billing(placement: str, failures: int) -> list:
    TRIES.declare(0)
    at = where(placement) and ChildWorkflow(id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE)
    t = spawn(charge, Receipt(5), failures, placement=at, on_failure=rescue)
    try:
        return [repr(await t), t.status]
    except ThreadFailedError as error:
        return [str(error.cause.cause or error.cause), t.status]


@thread
async def nested_billing(placement: str) -> list:
    return await spawn(billing, placement, 9, placement=ChildWorkflow())


@pytest.mark.slow
async def test_a_retry_starts_afresh_and_a_second_failure_waits_again(replaying_runner, placement):
    runner = replaying_runner
    async with runner.running(billing, placement, 2) as handle:
        control = control_of(runner, handle)
        for attempt in (1, 2):
            assert await rescues(runner, control) == [
                FailedThread("0.1", "charge", "ApplicationError", f"declined {attempt}")
            ]
            assert runner.trace == ["its child ended"] * attempt
            assert (await control.retry("0.1")).thread.name == "charge"
        assert await runner.result(handle) == ["Receipt(cents=5, memo='')", "completed"]
    started = await events(handle, "child_workflow_execution_started")
    assert len({each.workflow_execution.workflow_id for each in started}) == (placement == "child")


async def test_a_skip_takes_only_a_result_of_the_threads_type(runner, placement):
    async with runner.running(nested_billing, placement) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        for wrong in (
            None,
            "5",
            [5],
            {},
            {"cents": "5"},
            {"cents": 1.5},
            {"cents": 1, "x": 1},
            b"5",
        ):
            assert (await refusal(control.skip("0.1.1", wrong))).startswith(
                "wrong_result: thread 0.1.1 (charge) returns Receipt"
            )
        assert (await control.skip("0.1.1", {"cents": 7})).status == "completed"
        assert await runner.result(handle) == ["Receipt(cents=7, memo='')", "completed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "result"),
    [("fail", ["declined 1", "failed"]), ("cancel", ["the thread was cancelled", "cancelled"])],
)
async def test_a_waiting_thread_can_be_failed_or_cancelled(runner, placement, action, result):
    async with runner.running(billing, placement, 9) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        assert "awaits rescue" in await refusal(control.pause("0.1"))
        assert (await getattr(control, action)("0.1")).status == result[1]
        assert await runner.result(handle) == result


async def test_a_cancelled_workflow_does_not_wait_for_an_operator(runner, placement):
    async with runner.running(nested_billing, placement) as handle:
        await rescues(runner, control_of(runner, handle))
        await handle.cancel()
        assert isinstance(await runner.error(handle), CancelledError)


@thread
async def fails_in_clean_up() -> None:
    try:
        await note("started")
        await forever()
    finally:
        raise ApplicationError("no clean-up")


@thread
async def cancels(placement: str) -> None:
    await spawn(fails_in_clean_up, placement=where(placement), on_failure=rescue)


async def test_a_thread_that_fails_after_its_cancel_is_not_rescued(runner, placement):
    async with runner.running(cancels, placement) as handle:
        await runner.seen("started")
        await control_of(runner, handle).cancel("0.1")
        assert "no clean-up" in str(await runner.error(handle))


@thread
async def row(number: int) -> int:
    await note(f"row {number}")
    await TRIES.add(1)
    if await TRIES.get() in (1, 3):
        raise ApplicationError("bad row")
    return number


@thread
async def rows(placement: str) -> list[int]:
    TRIES.declare(0)
    each = spawn_each(row, [1, 2, 3], limit=1, placement=where(placement), on_failure=rescue)
    return await wait_all(*each)


async def test_a_thread_keeps_its_turn_through_a_rescue(runner, placement):
    async with runner.running(rows, placement) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control)
        await control.retry("0.1")
        assert [each.path for each in await rescues(runner, control)] == ["0.2"]
        await control.skip("0.2", 20)
        assert await runner.result(handle) == [1, 20, 3]
    assert runner.trace == ["row 1", "row 1", "row 2", "row 3"]


async def broken(_: object = None) -> int:
    raise ApplicationError("broken " + "x" * 300)


@thread
async def with_background() -> str:
    go(broken, on_failure=rescue)
    await gate("the parent runs on")
    return "done"


async def test_a_background_thread_aborts_its_parent_only_once_it_is_failed(runner):
    async with runner.worker(with_background):
        failed, left = await runner.start(with_background), await runner.start(with_background)
        for handle in (failed, left):
            await rescues(runner, control_of(runner, handle))
        await control_of(runner, failed).fail("0.1")
        assert "broken" in str(await runner.error(failed))
        runner.open("the parent runs on")
        assert await runner.result(left) == "done"


async def alert(error: BaseException) -> int:
    await note(f"alert from {current_thread().path}")
    try:
        return await rescue(error) + 1
    finally:
        await note("alert over")


async def give_up_soon(error: BaseException) -> int:
    try:
        async with scope(timeout=0.01):
            return await rescue(error)
    except TimeoutError:
        return -1


@thread
async def alerts() -> list[int]:
    return await wait_all(spawn(broken, on_failure=alert), spawn(broken, on_failure=give_up_soon))


async def test_a_handler_can_await_rescue(replaying_runner):
    runner = replaying_runner
    async with runner.running(alerts) as handle:
        control = control_of(runner, handle)
        for number, command in enumerate((control.retry, lambda path: control.skip(path, 41)), 1):
            await runner.seen(f"alert from 0.1.{number}")
            while [each.path for each in await control.awaiting_rescue()] != ["0.1"]:
                await asyncio.sleep(0.02)
            await command("0.1")
        assert await runner.result(handle) == [42, -1]
    assert runner.trace == ["alert from 0.1.1", "alert over", "alert from 0.1.2", "alert over"]


async def buggy() -> None:
    raise KeyError("a bug")


@thread
async def misuses(how: str) -> None:
    await (spawn(buggy, on_failure=rescue) if how == "bug" else rescue(ValueError()))


@pytest.mark.parametrize(("how", "text"), [("bug", "a bug"), ("call", "cannot call rescue()")])
async def test_a_bug_fails_the_task_and_is_not_rescued(runner, how, text):
    assert text in str(await runner.bug(misuses, how))


@thread
async def many() -> None:
    threads = spawn_each(broken, range(1000), on_failure=rescue)
    await workflow.wait_condition(lambda: all(t.status == "awaiting_rescue" for t in threads))
    await note("all wait")
    await wait_all(*threads)


async def test_every_waiting_thread_is_listed_however_many(runner, caplog):
    async with runner.running(many) as handle:
        await runner.seen("all wait")
        found = await control_of(runner, handle).awaiting_rescue()
        assert [each.path for each in found] == [f"0.{n}" for n in range(1, 1001)]
    logged = [record for record in caplog.records if "awaits rescue" in record.getMessage()]
    assert 0 < sum(bool(record.exc_info) for record in logged) < len(logged) / 2


@thread
async def fails_with_a_lease() -> None:
    await mutex().lock("card", 600)
    await note("has the card")
    raise ApplicationError("declined")


@thread
async def shares_a_card(placement: str) -> None:
    for _ in range(2):
        spawn(fails_with_a_lease, placement=where(placement), on_failure=rescue)


async def test_a_waiting_thread_holds_no_lease(runner, placement):
    async with runner.running(shares_a_card, placement) as handle:
        control = control_of(runner, handle)
        await rescues(runner, control, 2)
        await control.retry("0.1")
        await rescues(runner, control, 2)
    assert runner.trace == ["has the card"] * 3


@thread
async def gives_up(placement: str) -> list[str]:
    try:
        async with scope(timeout=2):
            t = spawn(step_that_fails, placement=where(placement), on_failure=rescue)
    except TimeoutError:
        return ["timed out", t.status]
    return ["ended", t.status]


@thread
async def step_that_fails() -> None:
    raise ApplicationError("declined")


async def test_a_scopes_timeout_ends_the_wait_for_an_operator(runner, placement):
    assert await runner.run(gives_up, placement) == ["timed out", "cancelled"]


@thread
async def admit() -> Patient:
    raise ApplicationError("no bed for Ada")


@thread
async def ward(placement: str) -> str:
    patient = await spawn(admit, placement=where(placement), on_failure=rescue)
    return f"{patient.name} {patient.born.year}"


@thread
async def hospital(placement: str) -> str:
    return await spawn(ward, placement, placement=ChildWorkflow())


@pytest.mark.parametrize("temporal_options", [{"data_converter": ENCRYPTING}], ids=[""])
async def test_a_result_passes_the_codec_and_the_pydantic_converter(runner, placement):
    async with runner.running(hospital, placement) as handle:
        control = control_of(runner, handle)
        assert (await rescues(runner, control))[0].message == "no bed for Ada"
        wrong = await refusal(control.skip("0.1.1", {"name": "Ada", "born": "never"}))
        assert wrong.startswith("wrong_result: thread 0.1.1 (admit) returns Patient")
        without = ThreadControl(plain_client(runner.client), handle.id, timeout=60)
        assert (await refusal(without.fail("0.1.1"))).startswith("no_codec: ")
        await control.skip("0.1.1", {"name": "Ada Byron", "born": "1815-12-10"})
        assert await runner.result(handle) == "Ada Byron 1815"
    for history in await runner.temporal.histories():
        assert not any(b"Ada Byron" in event.SerializeToString() for event in history.events)

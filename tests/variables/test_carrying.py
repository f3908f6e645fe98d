"""Variables that cross continue-as-new."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    LimitError,
    Limits,
    Variable,
    VariableScopeError,
    continue_as_new,
    spawn,
    thread,
)
from temporal_threads.testing import Harness
from tests.support import ProgramRunner, events, gate, note, until, where

PAID = Variable("paid", int, carry=True)
LOG = Variable("log", list[str], carry=True)
SCRATCH = Variable("scratch", int)


@thread
async def pays_late() -> None:
    await asyncio.sleep(0.001)
    await PAID.add(10)


@thread
async def bills(month: int, spelling: str) -> list:
    PAID.declare(1)
    LOG.declare([])
    SCRATCH.declare(month)
    await LOG.append(f"month {await SCRATCH.get()}")
    if month == 3:
        return [await PAID.get(), await LOG.get()]
    spawn(pays_late, placement=where("child"))
    if spelling == "ours":
        await continue_as_new(lambda: [month + 1, spelling])
    workflow.continue_as_new(args=[month + 1, spelling])


@thread
async def awaits_the_bills(placement: str, spelling: str) -> list:
    return await spawn(bills, 1, spelling, placement=where(placement))


BILLED = [21, ["month 1", "month 2", "month 3"]]


@pytest.mark.parametrize("spelling", ["ours", "temporalio's"])
async def test_the_value_after_the_last_thread_is_carried(replaying_runner, spelling):
    assert await replaying_runner.run(bills, 1, spelling) == BILLED


async def test_a_thread_carries_its_own_in_either_placement(runner, placement):
    assert await runner.run(awaits_the_bills, placement, "ours") == BILLED


@workflow.defn
class Account:
    """Its second run never declares the variable."""

    @workflow.run
    async def run(self, number: int) -> int:
        if number != 2:
            PAID.declare(0)
        await gate(f"run {number}")
        if number < 3:
            workflow.continue_as_new(number + 1)
        return await PAID.get()

    @workflow.update
    async def pay(self, amount: int) -> int:
        return await PAID.add(amount)

    @workflow.query
    def paid(self) -> int:
        return PAID.peek()


async def test_a_value_can_be_used_before_it_is_declared_and_is_passed_on(runner):
    async with runner.running(Account, 1) as handle:
        for number in (1, 2, 3):
            await runner.seen(f"run {number}")
            assert await handle.execute_update(Account.pay, 5) == 5 * number
            assert await handle.query(Account.paid) == 5 * number
            runner.open(f"run {number}")
        assert await runner.result(handle) == 15


@thread
async def stops_carrying(number: int) -> int | None:
    if number == 1:
        PAID.declare(7)
    elif number == 2:
        Variable("paid", int).declare(1)
        assert await PAID.get() == 1
    else:
        with pytest.raises(VariableScopeError):
            await PAID.get()
        return None
    workflow.continue_as_new(number + 1)


async def test_a_declaration_without_carry_drops_the_value(runner):
    assert await runner.run(stops_carrying, 1) is None


@thread
async def fails_once(again: bool) -> int:
    PAID.declare(0)
    total = await PAID.add(1)
    if not again:
        workflow.continue_as_new(True)
    if workflow.info().attempt == 1:
        raise ApplicationError("on purpose")
    return total


async def test_a_retry_starts_from_the_values_that_its_run_began_with(runner):
    policy = RetryPolicy(initial_interval=timedelta(milliseconds=1))
    async with runner.worker(fails_once):
        assert await runner.result(await runner.start(fails_once, False, retry_policy=policy)) == 2


@dataclass
class Plan:
    name: str
    seats: int = 1


@dataclass
class LargerPlan:
    name: str
    seats: int = 1
    extras: list[str] = field(default_factory=list)


@dataclass
class SmallerPlan:
    name: str


CHANGES = {
    "int to str": (int, 7, str),
    "float to int": (float, 1.5, int),
    "bytes to str": (bytes, b"x", str),
    "optional to int": (int | None, None, int),
    "a field is gone": (Plan, Plan("gold", 3), SmallerPlan),
    "a nested field is gone": (list[Plan], [Plan("gold", 3)], list[SmallerPlan]),
    "int to float": (int, 7, float),
    "a field is new": (Plan, Plan("gold", 3), LargerPlan),
    "the same set": (set[str], set("abcdefgh"), set[str]),
}


@workflow.defn
class ChangesTypes:
    @workflow.run
    async def run(self, again: bool) -> None:
        if not again:
            for name, (old_type, old, _) in CHANGES.items():
                Variable(name, old_type, carry=True).declare(old)
            workflow.continue_as_new(True)
        await gate("second run")

    @workflow.query
    def as_new_type(self, name: str) -> str:
        try:
            value = Variable(name, CHANGES[name][2], carry=True).peek()
        except TypeError as error:
            assert f"variable {name!r} is no" in str(error) and "migrate=" in str(error)
            return "refused"
        return repr(sorted(value) if isinstance(value, set) else value)


async def test_a_changed_type_is_refused_unless_the_whole_value_fits_it(runner):
    async with runner.running(ChangesTypes, False) as handle:
        await runner.seen("second run")
        outcomes = {name: await handle.query("as_new_type", name) for name in CHANGES}
        runner.open("second run")
    assert outcomes == {
        **dict.fromkeys(CHANGES, "refused"),
        "int to float": "7.0",
        "a field is new": "LargerPlan(name='gold', seats=3, extras=[])",
        "the same set": repr(list("abcdefgh")),
    }


@thread
async def meets_a_deploy(how: str, again: bool) -> None:
    if not again:
        Variable("paid", float, carry=True).declare(1.5)
        workflow.continue_as_new(args=[how, True])
    with suppress(Exception):
        if how == "caught":
            PAID.declare(0)
        elif how == "grows":
            Variable("paid", str, carry=True, migrate=lambda _: "x" * 1_100_000).declare("")
        else:
            await spawn(doubles, placement=where(how))
    await note("goes on")


@thread
async def doubles() -> None:
    await PAID.update(lambda paid: paid * 2)


@pytest.mark.parametrize("how", ["caught", "grows", "task", "child"])
async def test_a_value_that_cannot_be_taken_over_fails_the_task(runner, how):
    runner.temporal.replay_at_exit = False
    error = await runner.bug(meets_a_deploy, how, False)
    assert ("can be carried" if how == "grows" else "variable 'paid' is no int") in str(error)
    assert not runner.trace


@thread
async def appends_to_text(again: bool) -> str:
    if not again:
        Variable("log", str, carry=True).declare("text")
        workflow.continue_as_new(True)
    await spawn(cannot_append, placement=where("child"))
    return await Variable("log", str).get()


@thread
async def cannot_append() -> None:
    with pytest.raises(TypeError, match="needs a list"):
        await LOG.append("item")


async def test_a_child_cannot_append_to_a_carried_value_that_is_no_list(runner):
    assert await runner.run(appends_to_text, False) == "text"


@workflow.defn(name="Deployed")
class FirstDeploy:
    @workflow.run
    async def run(self, again: bool) -> str:
        if not again:
            Variable("plan", str, carry=True).declare("gold")
            workflow.continue_as_new(True)
        Variable("plan", Plan, carry=True).declare(Plan("free"))
        return "unreachable"


@workflow.defn(name="Deployed")
class SecondDeploy:
    @workflow.run
    async def run(self, again: bool) -> str:
        plan = Variable("plan", Plan, carry=True, migrate=lambda old: Plan(old, 2))
        before = plan.peek()
        plan.declare(Plan("free"))
        assert before == await plan.get()
        return repr(before)


async def test_a_run_waits_for_a_deploy_that_migrates_the_value(runner):
    runner.temporal.allow_task_failures, runner.temporal.replay_at_exit = True, False
    async with runner.running(FirstDeploy, False) as handle:
        assert "variable 'plan' is no Plan" in str(await runner.temporal.task_failure())
    async with runner.worker(SecondDeploy):
        assert await runner.result(handle) == "Plan(name='gold', seats=2)"


@thread
async def overfills() -> list[str]:
    messages = []
    for write in (LOG.append("x" * 6000), LOG.set(["x" * 11000]), LOG.add(["x" * 6000])):
        with pytest.raises(LimitError) as refusal:
            await write
        messages.append(refusal.value.message)
    return messages


@thread
async def fills(placement: str, messages: list[str]) -> list:
    LOG.declare(["y" * 5000])
    if messages:
        return [await LOG.get(), messages]
    with pytest.raises(LimitError):
        Variable("more", str, carry=True).declare("x" * 6000)
    Variable("more", str).declare("x" * 6000)
    workflow.continue_as_new(args=[placement, await spawn(overfills, placement=where(placement))])


async def test_a_write_past_the_limit_is_refused_and_the_value_is_kept(temporal_server, placement):
    async with Harness.connect(
        temporal_server.address, limits=Limits(payload_bytes=20_000)
    ) as temporal:
        log, messages = await ProgramRunner(temporal).run(fills, placement, [])
    assert log == ["y" * 5000]
    assert ["10,000 can be carried" in message for message in messages] == [True] * 3


@thread
async def has_a_large_memo(again: bool) -> None:
    LOG.declare(["x" * 9000])
    await note("declared")
    workflow.continue_as_new(True, memo={"mine": "y" * 9000})


async def test_a_memo_past_the_limit_fails_the_task_and_not_the_workflow(temporal_server):
    async with Harness.connect(
        temporal_server.address, limits=Limits(payload_bytes=20_000)
    ) as temporal:
        runner, temporal.replay_at_exit = ProgramRunner(temporal), False
        async with runner.running(has_a_large_memo, False) as handle:
            assert "make the workflow's own memo smaller" in str(await temporal.task_failure())
            await until(lambda: events(handle, "workflow_task_failed"))
            assert (await handle.describe()).close_time is None


@thread
async def declares_in_a_plain_thread() -> None:
    async def plain():
        PAID.declare(0)

    await spawn(plain)


async def test_only_code_that_can_continue_may_carry(runner):
    error = await runner.bug(declares_in_a_plain_thread)
    assert "thread 0.1 (plain) cannot continue as new" in str(error)


@pytest.mark.parametrize(
    ("options", "text"), [({"migrate": int}, "only for carry"), ({"search_attribute": "N"}, "key")]
)
def test_wrong_options_are_named(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Variable("n", int, **options)

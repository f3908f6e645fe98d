"""Variables, within a workflow and across child workflows."""

import asyncio
from dataclasses import dataclass, field

import pytest
from temporalio import workflow

from temporal_threads import (
    ChildWorkflow,
    LimitError,
    Limits,
    ThreadFailedError,
    Variable,
    VariableScopeError,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from temporal_threads.testing import Harness
from tests.support import LIGHT_RUNNER, ProgramRunner, events, gate, until, where


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


TOTAL = Variable("total", int)
BASKET = Variable("basket", Basket)
TEXT = Variable("text", str)


@thread
async def descends(placements: list[str]) -> list[int]:
    if placements:
        return await spawn(descends, placements[1:], placement=where(placements[0]))
    basket = await BASKET.get()
    basket.items.append("not shared")
    assert await BASKET.get() == Basket(["first"])
    await BASKET.update(lambda b: Basket([*b.items, "second"]))
    await TOTAL.set(5)
    return [await TOTAL.add(2), await TOTAL.update(lambda n: n * 2), await TOTAL.get()]


@thread
async def owner(placements: list[str]) -> list[int]:
    basket = Basket(["first"])
    BASKET.declare(basket)
    basket.items.clear()
    TOTAL.declare(0)
    seen = await descends(placements)
    assert BASKET.peek() == Basket(["first", "second"])
    return [*seen, TOTAL.peek()]


@pytest.mark.slow
@pytest.mark.parametrize("placements", ["task", "child", "child task child child"])
async def test_every_operation_at_any_depth(replaying_runner, placements):
    assert await replaying_runner.run(owner, placements.split()) == [7, 14, 14, 14]


@thread
async def reads_twice() -> list[str]:
    first = await TEXT.get()
    await TOTAL.set(1)
    await TOTAL.wait_until(lambda n: n == 2)
    return [first, await TEXT.get()]


@thread
async def hides(placement: str) -> list[str]:
    reader = spawn(reads_twice, placement=where(placement))
    await TOTAL.wait_until(lambda n: n == 1)
    TEXT.declare("inner")
    BASKET.declare(Basket())
    await TOTAL.set(2)
    return await reader


@thread
async def looks_sideways() -> str:
    with pytest.raises(VariableScopeError) as failure:
        await BASKET.get()
    return failure.value.variable


@thread
async def scopes(placement: str) -> list[str]:
    TEXT.declare("outer")
    TOTAL.declare(0)
    seen = await spawn(hides, placement, placement=where(placement))
    sibling = await spawn(looks_sideways, placement=where(placement))
    return [*seen, await TEXT.get(), sibling, await looks_sideways()]


async def test_the_nearest_declaration_wins_and_only_descendants_see_it(
    replaying_runner, placement
):
    assert await replaying_runner.run(scopes, placement) == [
        "outer",
        "inner",
        "outer",
        "basket",
        "basket",
    ]


@thread
async def bad_changes() -> int:
    with pytest.raises(ZeroDivisionError):
        await TOTAL.update(lambda n: n // 0)
    for value in ("text", 1.5, None, object()):
        with pytest.raises(TypeError, match="'total' holds int values"):
            await TOTAL.set(value)
    with pytest.raises(TypeError, match="unsupported operand"):
        await BASKET.add(Basket())
    with pytest.raises(TimeoutError):
        async with scope(timeout=0.05):
            await TOTAL.wait_until(lambda n: n < 0)
    return await TOTAL.get()


@thread
async def survives(placement: str) -> int:
    TOTAL.declare(3)
    BASKET.declare(Basket())
    with pytest.raises(RuntimeError, match="already declared"):
        TOTAL.declare(4)
    return await spawn(bad_changes, placement=where(placement))


async def test_a_change_that_raises_leaves_the_value(replaying_runner, placement):
    assert await replaying_runner.run(survives, placement) == 3


@thread
async def peeks() -> str:
    with pytest.raises(VariableScopeError, match=r"use await get\(\)"):
        TOTAL.peek()
    return "refused"


@workflow.defn
class Queried:
    def __init__(self):
        TOTAL.declare(1)

    @workflow.run
    async def run(self) -> str:
        await workflow.wait_condition(lambda: TOTAL.peek() == 3)
        return await spawn(peeks, placement=ChildWorkflow())

    @workflow.query
    def total(self) -> int:
        return TOTAL.peek()

    @workflow.signal
    async def add(self, n: int) -> None:
        await TOTAL.add(n)


async def test_peek_serves_queries_and_conditions_but_stays_in_the_workflow(replaying_runner):
    async with replaying_runner.running(Queried) as handle:
        assert await handle.query(Queried.total) == 1
        await handle.signal(Queried.add, 2)
        assert await replaying_runner.result(handle) == "refused"
        assert await handle.query(Queried.total) == 3


@thread
async def adds(n: int) -> None:
    for _ in range(3):
        await TOTAL.add(n)
        await workflow.sleep(0.01)


@thread
async def sums() -> int:
    TOTAL.declare(0)
    async with scope():
        for n in range(1, 51):
            spawn(adds, n, placement=where("child" if n % 2 else "task"))
    return TOTAL.peek()


@pytest.mark.slow
async def test_the_sum_is_exact_while_workers_restart(runner):
    handle = await runner.start(sums)
    for requests in (5, 25, 50):

        async def reached(requests=requests):
            return len(await events(handle, "workflow_execution_signaled")) >= requests

        async with runner.worker(sums, workflow_runner=LIGHT_RUNNER):
            await until(reached)
    async with runner.worker(sums, workflow_runner=LIGHT_RUNNER):
        assert await runner.result(handle) == 3 * sum(range(1, 51))


@thread
async def increments(_: int) -> int:
    await TOTAL.add(0)
    return await TOTAL.update(lambda n: n + 1)


@thread
async def contended(callers: int) -> list[int]:
    TOTAL.declare(0)
    return await wait_all(*spawn_each(increments, range(callers), placement=ChildWorkflow()))


@pytest.mark.slow
async def test_contending_updates_are_atomic_and_take_turns(runner):
    async with runner.running(contended, 30) as handle:
        assert sorted(await runner.result(handle)) == list(range(1, 31))
    # An add, a read and a swap each; a turn can be lost to a first try, but only once for each.
    assert len(await events(handle, "workflow_execution_signaled")) <= 30 * 5


@thread
async def waits_for(n: int) -> int:
    return await TOTAL.wait_until(lambda total: total >= n)


@thread
async def many_waiters() -> list[int]:
    TOTAL.declare(0)
    waiters = spawn_each(waits_for, range(1, 16), placement=ChildWorkflow())
    await gate("waiting")
    await TOTAL.set(15)
    return await wait_all(*waiters)


async def test_remote_waits_hold_no_update_slot(runner):
    async with runner.running(many_waiters) as handle:

        async def all_wait():
            return len(await events(handle, "workflow_execution_signaled")) == 30

        await until(all_wait)
        runner.open("waiting")
        assert await runner.result(handle) == [15] * 15


@thread
async def hammers() -> list[int | str]:
    done = 0
    with pytest.raises(LimitError, match="value for variable 'text'"):
        await TEXT.set("x" * 3_000_000)
    for _ in range(1000):
        try:
            done = await TOTAL.add(1)
        except LimitError as error:
            limit = error.limit
            await asyncio.sleep(0)
    return [done, limit]


@thread
async def hammered() -> list[int | str]:
    TOTAL.declare(0)
    TEXT.declare("")
    for _ in range(20):
        await workflow.sleep(0.001)
    return [*await spawn(hammers, placement=ChildWorkflow()), TOTAL.peek()]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"history_events": 300}, {"signals": 20}], ids=str)
async def test_the_caller_gets_limit_error_and_the_owner_lives(temporal_server, limit):
    async with Harness.connect(temporal_server.address, limits=Limits(**limit)) as temporal:
        runner = ProgramRunner(temporal)
        async with runner.running(hammered) as handle:
            done, name, total = await runner.result(handle)
        assert name in limit
        assert 0 < done == total < 30
        assert len((await handle.fetch_history()).events) < 300


@thread
async def lossy_values() -> str:
    for hint, value in ((dict, {7: 1}), (list, [Basket()]), (list, [(1, 2)]), (Basket, {})):
        with pytest.raises(TypeError, match="is not one"):
            Variable("lossy", hint).declare(value)
    kept = Variable("kept", dict[int, list[float]])
    kept.declare({7: [float("nan")]})
    return repr(kept.peek())


async def test_a_value_that_would_come_back_changed_is_refused(runner):
    assert await runner.run(lossy_values) == "{7: [nan]}"


@thread
async def bursts() -> int:
    threads = [spawn(TOTAL.add, 1) for _ in range(200)]
    applied = 0
    for t in threads:
        try:
            applied += bool(await t)
        except ThreadFailedError as error:
            assert isinstance(error.cause, LimitError)
    return applied


@thread
async def nearly_full() -> list[int]:
    TOTAL.declare(0)
    while workflow.info().get_current_history_length() < 650:
        await asyncio.gather(*(workflow.sleep(0.001) for _ in range(20)))
    return [await spawn(bursts, placement=ChildWorkflow()), TOTAL.peek()]


@pytest.mark.slow
async def test_a_burst_near_the_owners_limit_is_answered_whole(temporal_server):
    async with Harness.connect(temporal_server.address, limits=Limits(history_events=1000)) as t:
        async with ProgramRunner(t).running(nearly_full) as handle:
            applied, total = await t.result(handle)
        assert 0 < applied == total < 200
        assert len((await handle.fetch_history()).events) < 1000

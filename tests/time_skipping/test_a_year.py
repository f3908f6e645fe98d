"""Threads, variables, channels, fan-outs and operators' commands, over skipped months."""

from datetime import timedelta

import pytest
from temporalio import activity, workflow

from temporal_threads import (
    Channel,
    ChildWorkflow,
    ThreadControl,
    Variable,
    continue_as_new,
    parallel_map,
    rescue,
    scope,
    spawn,
    thread,
    wait_all,
)
from tests.support import MINUTE, fail, mutex, note, where

pytestmark = pytest.mark.temporal(time_skipping=True)

DAY = timedelta(days=1)
MONTH = 30 * DAY
PAID = Variable("paid", int, carry=True)


@thread
async def charge(month: int, price: int) -> None:
    async with mutex().lock("card", 600):
        await (fail("declined") if month == 5 else note(f"month {month}"))
    await PAID.add(price)


@workflow.defn
class Subscription:
    def __init__(self) -> None:
        self.price = self.month = 0

    @workflow.run
    async def run(self, month: int, price: int) -> int:
        self.month, self.price = month, price
        PAID.declare(0)
        for _ in range(3):
            await workflow.sleep(MONTH)
            self.month += 1
            await spawn(
                charge, self.month, self.price, placement=ChildWorkflow(), on_failure=rescue
            )
        if self.month < 12:
            await continue_as_new(lambda: [self.month, self.price])
        return await PAID.get()

    @workflow.signal
    def discount(self) -> None:
        self.price -= 1

    @workflow.update
    def upgrade(self) -> int:
        self.price *= 2
        return self.price

    @workflow.query
    def months(self) -> int:
        return self.month


async def test_a_subscription_lives_a_year(temporal, runner):
    async with runner.running(Subscription, 0, 10) as handle:
        await temporal.skip(2 * MONTH + DAY)
        assert await handle.query(Subscription.months) == 2
        await handle.signal(Subscription.discount)
        await temporal.skip(3 * MONTH)
        control = ThreadControl(temporal.client, handle.id)
        [failed] = await control.awaiting_rescue()
        await temporal.skip(3 * DAY)
        await control.skip(failed.path)
        await temporal.skip(2 * MONTH + DAY)
        assert await handle.execute_update(Subscription.upgrade) == 18
        assert await temporal.result(handle) == 2 * 10 + 4 * 9 + 5 * 18
    assert runner.trace == [f"month {month}" for month in range(1, 13) if month != 5]


@thread
async def daily() -> None:
    for day in range(1, 100):
        await workflow.sleep(DAY)
        await note(f"day {day}")


@thread
async def supervises(placement: str) -> str:
    try:
        async with scope(timeout=20 * DAY):
            await spawn(daily, placement=where(placement))
    except TimeoutError:
        return "timed out"


async def test_a_thread_is_paused_for_a_week_and_then_times_out(temporal, runner, placement):
    async with runner.running(supervises, placement) as handle:
        control = ThreadControl(temporal.client, handle.id)
        await temporal.skip(2.5 * DAY)
        await control.pause("0.1")
        await temporal.skip(7 * DAY)
        assert runner.trace == ["day 1", "day 2"]
        await control.resume("0.1")
        await temporal.skip(10.25 * DAY)
        assert runner.trace[-1] == "day 13"
        assert await temporal.result(handle) == "timed out"


@workflow.defn
class Tenant:
    @workflow.run
    async def run(self, months_left: int) -> None:
        async with mutex().lock("flat", 400 * DAY, carry=True) as lease:
            await note(f"token {lease.token}")
            await workflow.sleep(MONTH)
            if months_left > 1:
                await continue_as_new(lambda: [months_left - 1])


async def test_a_carried_lease_keeps_a_rival_out_for_months(temporal, runner):
    async with runner.worker(Tenant):
        await runner.start(Tenant, 4)
        await temporal.skip(DAY)
        await temporal.run(Tenant.run, 1)
    assert runner.trace[:4] == [runner.trace[0]] * 4
    assert runner.trace[4:] != [runner.trace[0]]
    assert len(runner.trace) == 5


@thread
async def reports(days: Channel[int]) -> None:
    for day in range(3):
        await workflow.sleep(DAY)
        await days.send(day)
    days.close()


@thread
async def listens(placement: str) -> list[int]:
    days = Channel[int]()
    spawn(reports, days, placement=where(placement))
    return [day async for day in days]


async def test_a_child_reports_each_day(runner, placement):
    assert await runner.run(listens, placement) == [0, 1, 2]


@activity.defn
async def double(number: int) -> int:
    return number * 2


@thread
async def weekly_batches() -> list[int]:
    weeks = Channel()

    async def produce():
        for week in range(4):
            await workflow.sleep(7 * DAY)
            await weeks.send(week)
        weeks.close()

    async def consume():
        return [
            sum(await parallel_map(double, [week] * 50, start_to_close_timeout=MINUTE))
            async for week in weeks
        ]

    return (await wait_all(spawn(produce), spawn(consume)))[1]


async def test_a_channel_feeds_a_fan_out_each_week(runner):
    assert await runner.run(weekly_batches, activities=[double]) == [0, 100, 200, 300]

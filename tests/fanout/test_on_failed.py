"""``on_failed`` gets every item that has failed for good, with its index and its error."""

import asyncio
import json
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from temporalio.worker import (
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import (
    FailedItem,
    FanOutError,
    ItemFailedError,
    for_each,
    paged,
    per_batch,
    per_item,
    thread,
)
from temporal_threads.testing import Harness
from tests.fanout.executors import in_a_process, in_threads
from tests.fanout.support import CALLS, QUICKLY, fan_out_runs, numbers
from tests.fanout.test_fleets import Cipher, Visit, follow_up
from tests.support import LIGHT_RUNNER, MINUTE, ONCE, ProgramRunner, until


@per_item
async def odd_fails(n: int) -> None:
    if n % 2:
        raise ApplicationError(f"odd {n}", non_retryable=True)


@per_batch
async def odd_rows_fail(rows: list[int]) -> list[Exception | None]:
    return [ApplicationError(f"odd {n}", non_retryable=True) if n % 2 else None for n in rows]


@activity.defn
async def odd_activity_fails(n: int) -> None:
    await odd_fails(n)


WORK = {"per_item": odd_fails, "per_batch": odd_rows_fail, "activity": odd_activity_fails}


@activity.defn
async def collect(failures: list[FailedItem[int]]) -> object:
    CALLS.extend((each.index, each.item, each.error.message) for each in failures)
    return object()  # No converter can write this, and none is asked to.


OPTIONS = {
    "activities": [
        numbers,
        collect,
        odd_fails.activity,
        odd_rows_fail.activity,
        odd_activity_fails,
    ],
    "workflow_runner": LIGHT_RUNNER,
}


def odd_ones(count):
    return [(n, n, f"odd {n}") for n in range(1, count, 2)]


@thread
async def collected(kind: str, count: int, page_size: int) -> int:
    source = paged(numbers, count, page_size=page_size)
    return (await for_each(WORK[kind], source, on_failed=collect, **QUICKLY)).failed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"), [("per_item", 1000), ("per_batch", 1000), ("activity", 10)]
)
async def test_it_gets_every_failure_before_the_fan_out_returns(
    replaying_runner, calls, kind, count
):
    assert await replaying_runner.run(collected, kind, count, 500, **OPTIONS) == count // 2
    assert sorted(calls) == odd_ones(count)


async def test_it_misses_nothing_through_continue_as_new(low_limits_runner, calls):
    assert await low_limits_runner.run(collected, "per_batch", 400, 10, **OPTIONS) == 200
    assert sorted(calls) == odd_ones(400)
    assert len(await fan_out_runs(low_limits_runner)) > 1


@thread
async def too_many() -> None:
    options = {"on_failed": collect, "tolerated_failures": 1, **QUICKLY}
    with pytest.raises(ItemFailedError):
        await for_each(odd_rows_fail, range(10), **options)


async def test_it_gets_the_failures_that_end_the_fan_out(runner, calls):
    await runner.run(too_many, **OPTIONS)
    assert sorted(calls) == odd_ones(10)


@per_item
async def fails_or_waits(n: int) -> None:
    await odd_fails(n)
    CALLS.append("waiting")
    await asyncio.Future()


@thread
async def cancelled_midway() -> None:
    await for_each(fails_or_waits, [1, 3, 0], batch_size=3, on_failed=collect, **QUICKLY)


async def test_it_gets_the_failures_of_a_batch_that_a_cancel_stops(runner, calls):
    async def waiting():
        return calls

    activities = [collect, fails_or_waits.activity]
    async with runner.running(cancelled_midway, activities=activities) as handle:
        await until(waiting)
        await handle.cancel()
        await runner.error(handle)
    assert calls == ["waiting", (0, 1, "odd 1"), (1, 3, "odd 3")]


@activity.defn
async def broken(failures: list[FailedItem[int]]) -> None:
    raise ApplicationError("the table is gone", non_retryable=True)


@thread
async def nowhere_to_go() -> str:
    with pytest.raises(FanOutError) as caught:
        await for_each(odd_fails, range(4), on_failed=broken, **QUICKLY)
    return caught.value.message


async def test_its_own_failure_ends_the_fan_out_and_names_the_cause(runner):
    message = await runner.run(nowhere_to_go, activities=[odd_fails.activity, broken])
    assert "broken()" in message
    assert "the table is gone" in message


async def test_a_refusal_to_start_it_ends_the_fan_out(runner):
    class Outbound(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            if input.activity == "collect":
                raise ApplicationError("not allowed")
            return super().start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    class Refuse(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    error = await runner.failure(collected, "per_batch", 4, 4, interceptors=[Refuse()], **OPTIONS)
    assert error.cause.message == "not allowed"


@dataclass
class Row:
    id: int


@dataclass
class Target:
    path: str


@per_item
async def refuse(row: Row, target: Target) -> None:
    if row.id == 0:
        raise ApplicationError("no", {"why": 1}, non_retryable=True) from KeyError("deeper")
    raise TemporalTimeoutError("late", type=TimeoutType.START_TO_CLOSE, last_heartbeat_details=[])


class DeadLetters:
    @activity.defn
    def write(self, failures: list[FailedItem[Row]], target: Target) -> None:
        with Path(target.path).open("a") as file:
            for each in failures:
                error, cause = each.error, each.error.cause
                facts = [type(error).__name__, cause and cause.type, *getattr(error, "details", ())]
                assert each.unreadable == (each.index == 2)
                print(json.dumps([each.index, repr(each.item), *facts]), file=file)


@thread
async def dead_letters(path: str) -> None:
    rows = [Row(0), Row(1), {"no id": 2}]
    options = {"on_failed": DeadLetters.write, "batch_size": 3, **QUICKLY}
    await for_each(refuse, rows, Target(path), **options)


@pytest.mark.parametrize("executor", [in_threads, in_a_process])
async def test_a_sync_method_gets_typed_arguments_and_even_an_unreadable_item(
    runner, tmp_path, executor
):
    path = tmp_path / "letters"
    with executor(refuse.activity, DeadLetters().write) as options:
        await runner.run(dead_letters, str(path), **options)
    first, second, unreadable = sorted(map(json.loads, path.read_text().splitlines()))
    assert first == [0, "Row(id=0)", "ApplicationError", "KeyError", {"why": 1}]
    assert second == [1, "Row(id=1)", "TimeoutError", None]
    assert unreadable[:3] == [2, "{'no id': 2}", "ApplicationError"]


@activity.defn
async def lost_visits(failures: list[FailedItem[Visit]], suffix: str) -> None:
    CALLS.extend((each.item, suffix, *each.error.details) for each in failures)


NOBODY = Visit(day=date(2020, 1, 1), who="")


@thread
async def confidential() -> None:
    await for_each(
        follow_up, [NOBODY] * 2, "secret", batch_size=2, on_failed=lost_visits, **QUICKLY
    )


async def test_its_arguments_pass_the_users_converter_and_codec(temporal_server, calls):
    converter = replace(pydantic_data_converter, payload_codec=Cipher())
    options = {"activities": [follow_up.activity, lost_visits], "workflow_runner": LIGHT_RUNNER}
    async with Harness.connect(temporal_server.address, data_converter=converter) as harness:
        await ProgramRunner(harness).run(confidential, **options)
        events = [event for history in await harness.histories() for event in history.events]
    assert calls == [(NOBODY, "secret", "secret detail")] * 2
    assert not any(b"secret" in event.SerializeToString() for event in events)


@activity.defn
async def slow(failures: list[FailedItem[int]]) -> None:
    CALLS.append("began")
    await asyncio.Future()


@thread
async def slow_letters() -> None:
    await for_each(odd_fails, [1], on_failed=slow, **QUICKLY)


async def test_it_heartbeats_by_itself(runner, calls):
    async def has_heartbeat():
        for run in await fan_out_runs(runner):
            description = await runner.client.get_workflow_handle(run.workflow_id).describe()
            for each in description.raw_description.pending_activities:
                beat, start = each.last_heartbeat_time, each.last_started_time
                if each.activity_type.name == "slow" and beat.ToDatetime() > start.ToDatetime():
                    return True
        return False

    async with runner.running(slow_letters, activities=[odd_fails.activity, slow]):
        await until(has_heartbeat)
    assert calls == ["began"]


def outage(n):
    return ApplicationError(f"{n}: the database is down" + "." * 17_000, type="Down")


@per_item
async def item_in_outage(n: int) -> None:
    raise outage(n)


@per_batch
async def rows_in_outage(rows: list[int]) -> list[Exception]:
    return [*map(outage, rows)]


@activity.defn
async def count_outage(failures: list[FailedItem[int]]) -> None:
    for each in failures:
        assert each.error.type == "Down"
        assert each.error.message.startswith(f"{each.item}: the database")
        CALLS.append(each.index)


@thread
async def during_outage(in_lists: bool, count: int, batch_size: int, concurrency: int) -> int:
    report = await for_each(
        rows_in_outage if in_lists else item_in_outage,
        range(count),
        batch_size=batch_size,
        concurrency=concurrency,
        on_failed=count_outage,
        start_to_close_timeout=MINUTE,
        retry_policy=ONCE,
    )
    assert [each.index for each in report.failures] == [*range(100)]
    assert all("the database" in each.error.message for each in report.failures)
    return report.failed


@pytest.mark.parametrize("in_lists", [True, False])
async def test_an_outage_with_large_errors_does_not_overflow_the_history(
    scalable_runner, calls, in_lists
):
    if scalable_runner.scale > 1:
        shape = (2000, 100, 20) if in_lists else (400, 20, 20)
    else:
        shape = (20_000, 200, 100) if in_lists else (4000, 10, 400)
    activities = [item_in_outage.activity, rows_in_outage.activity, count_outage]
    options = {"activities": activities, "workflow_runner": LIGHT_RUNNER}
    assert await scalable_runner.run(during_outage, in_lists, *shape, **options) == shape[0]
    assert sorted(calls) == [*range(shape[0])]

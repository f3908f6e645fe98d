"""The run-wide budgets, on a server that enforces the limits which they are to stay under."""

import asyncio

import pytest
from temporalio import activity, workflow
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from temporal_threads import (
    ChildWorkflow,
    LimitError,
    Limits,
    ThreadFailedError,
    current_thread,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.fanout.scaled import LOW_LIMITS, low_limits_runner, low_limits_server, scalable_runner  # noqa: F401
from tests.support import LIGHT_RUNNER, MINUTE, events, forever, note

# ruff: noqa: F811


@activity.defn
async def size_of(value: list[int] | str) -> int:
    return len(value)


def start(value):
    return workflow.start_activity(size_of, value, start_to_close_timeout=MINUTE)


async def call(value):
    return await start(value)


@thread
async def child(text: str) -> int:
    return len(text)


OPTIONS = {"activities": [size_of], "workflow_runner": LIGHT_RUNNER}


@thread
async def callers(count: int) -> bool:
    sizes = [n % 7 for n in range(count)]
    return await wait_all(*spawn_each(call, ["x" * size for size in sizes])) == sizes


async def test_thousands_of_threads_each_call_an_activity(scalable_runner):
    assert await scalable_runner.run(callers, 6000 // scalable_runner.scale, **OPTIONS)


@thread
async def late_user() -> int:
    early = [start("a") for _ in range(LOW_LIMITS.pending)]
    current_thread()
    return sum(await asyncio.gather(*early, start("b")))


async def test_what_was_started_before_the_first_use_counts(low_limits_runner):
    assert await low_limits_runner.run(late_user, **OPTIONS) == LOW_LIMITS.pending + 1


@thread
async def changing() -> list[int]:
    current_thread()
    crowd = [start("") for _ in range(LOW_LIMITS.pending)]
    numbers = [1]
    changed, kept = start(numbers), start([1, 2, 3])
    numbers.append(2)
    await asyncio.gather(*crowd)
    return [await changed, await kept]


async def test_a_waiting_activity_has_the_arguments_that_it_was_called_with(low_limits_runner):
    seen = []

    class Outbound(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            seen.extend(input.args)
            return super().start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    class Spy(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    assert await low_limits_runner.run(changing, interceptors=[Spy()], **OPTIONS) == [1, 3]
    assert seen[-1] == [1, 2, 3]


@thread
async def give_up() -> list[str]:
    crowd = spawn_each(call, [""] * LOW_LIMITS.pending)
    waiting = [spawn(call, "dropped"), spawn(call, "kept")]
    await workflow.wait_condition(lambda: True)
    waiting[0].cancel()
    await wait_all(*crowd, waiting[1])
    # Every slot has come back, also from a start that temporalio refuses.
    for _ in range(LOW_LIMITS.pending):
        with pytest.raises(ValueError, match="timeout"):
            await workflow.execute_activity(size_of, "")
    await call("last")
    return [t.status for t in waiting]


async def test_a_waiter_that_is_cancelled_never_starts_and_no_slot_leaks(low_limits_runner):
    async with low_limits_runner.running(give_up, **OPTIONS) as handle:
        assert await low_limits_runner.result(handle) == ["cancelled", "completed"]
    sent = [each.input.payloads[0].data for each in await events(handle, "activity_task_scheduled")]
    assert sent[LOW_LIMITS.pending :] == [b'"kept"', b'"last"']


@workflow.defn
class Counter:
    def __init__(self) -> None:
        self.seen: list[int] = []

    @workflow.signal
    def add(self, n: int) -> None:
        self.seen.append(n)

    @workflow.run
    async def run(self, count: int) -> list[int]:
        await workflow.wait_condition(lambda: len(self.seen) == count)
        return self.seen


@thread
async def signaller(count: int) -> list[int]:
    current_thread()
    counter = await workflow.start_child_workflow(Counter.run, count)
    await asyncio.gather(*(counter.signal(Counter.add, n) for n in range(count)))
    return await counter


async def test_more_signals_than_may_be_pending(scalable_runner):
    count = 3000 // scalable_runner.scale
    assert sorted(await scalable_runner.run(signaller, count, **OPTIONS)) == [*range(count)]


@thread
async def heavy() -> int:
    texts = ["x" * 500_000] * 6
    threads = spawn_each(call, texts) + spawn_each(child, texts, placement=ChildWorkflow())
    return sum(await wait_all(*threads))


async def test_commands_of_6_mb_are_spread_over_workflow_tasks(runner):
    assert await runner.run(heavy, **OPTIONS) == 6_000_000


@thread
async def round_a_local_activity() -> int:
    current_thread()
    text = "x" * (LOW_LIMITS.task_bytes // 3)
    handles = [start(text)]
    for _ in range(3):
        await workflow.execute_local_activity("note", "local", start_to_close_timeout=MINUTE)
        handles.append(start(text))
    return len(await asyncio.gather(*handles))


async def test_a_local_activity_does_not_renew_the_bytes_of_its_task(low_limits_runner):
    async with low_limits_runner.running(round_a_local_activity, **OPTIONS) as handle:
        assert await low_limits_runner.result(handle) == 4
    scheduled = await events(handle, "activity_task_scheduled")
    assert len({each.workflow_task_completed_event_id for each in scheduled}) == 4


@thread
async def oversized() -> list[str]:
    current_thread()
    text, limits = "x" * (LOW_LIMITS.payload_bytes + 1), []
    for send in (
        lambda: call(text),
        lambda: workflow.execute_child_workflow(child.workflow.run, text),
        lambda: workflow.get_external_workflow_handle("nobody").signal("s", text),
        lambda: spawn(child, text, placement=ChildWorkflow()),
    ):
        with pytest.raises(LimitError, match="pass its key") as caught:
            await send()
        limits.append(caught.value.limit)
    assert await call(text[:-100]) == len(text) - 100
    return limits


async def test_arguments_that_the_server_would_refuse_raise(low_limits_runner):
    assert await low_limits_runner.run(oversized, **OPTIONS) == ["payload_bytes"] * 4


@thread
async def too_many(count: int, size: int) -> list[str]:
    with pytest.raises(LimitError, match="use for_each") as caught:
        spawn_each(child, ["x" * size] * count, placement=ChildWorkflow())
    return [caught.value.limit, spawn(child, "", placement=ChildWorkflow()).path]


@pytest.mark.parametrize(
    ("count", "size", "limit"), [(120, 0, "history_events"), (50, 60_000, "history_bytes")]
)
async def test_a_spawn_that_the_history_could_not_hold_is_refused_whole(
    low_limits_runner, count, size, limit
):
    assert await low_limits_runner.run(too_many, count, size, **OPTIONS) == [limit, "0.1"]


@thread
async def brimful(limit: int | None) -> bool:
    count = LOW_LIMITS.history_events // 9
    while True:
        try:
            threads = spawn_each(child, ["a"] * count, limit=limit, placement=ChildWorkflow())
        except LimitError:
            count -= 1
        else:
            return await wait_all(*threads) == [1] * count


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 3])
async def test_the_largest_spawn_that_is_accepted_finishes(low_limits_runner, limit):
    assert await low_limits_runner.run(brimful, limit, **OPTIONS)


@thread
async def sleeper() -> None:
    await forever()


@thread
async def exhaust(how: str) -> str:
    text = "x" * 90_000 if how == "bytes" else ""

    async def loop() -> None:
        while True:
            await call(text)

    try:
        async with scope():
            spawn(sleeper, placement=ChildWorkflow())
            await wait_all(*[spawn(loop) for _ in range(5)])
    except ThreadFailedError as error:
        return error.cause.limit
    finally:
        await note("cleaned up")


@pytest.mark.parametrize("how", ["events", "bytes"])
async def test_activities_raise_before_the_history_is_full_and_leave_room_to_clean_up(
    low_limits_runner, how
):
    assert await low_limits_runner.run(exhaust, how, **OPTIONS) == f"history_{how}"
    assert low_limits_runner.trace == ["cleaned up"]


@workflow.defn
class Unaware:
    @workflow.run
    async def run(self) -> int:
        return sum(await asyncio.gather(*[start("x" * 500_000) for _ in range(6)]))


async def test_a_workflow_that_never_uses_the_library_is_not_paced(runner):
    async with runner.running(Unaware, **OPTIONS) as handle:
        assert await runner.result(handle) == 3_000_000
    scheduled = await events(handle, "activity_task_scheduled")
    assert len({each.workflow_task_completed_event_id for each in scheduled}) == 1


@pytest.mark.parametrize("value", [0, -1, 1.5, None])
def test_a_limit_is_a_positive_integer(value):
    with pytest.raises(ValueError, match=r"Limits\.pending must be a positive integer"):
        Limits(pending=value)

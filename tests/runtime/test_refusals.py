"""Each way to pass a limit works or raises ``LimitError``, and leaves no run stuck."""

import asyncio
import itertools
import zlib
from contextlib import suppress
from datetime import timedelta

import nexusrpc.handler
import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.nexus.v1 import EndpointSpec
from temporalio.api.operatorservice.v1 import CreateNexusEndpointRequest
from temporalio.client import WorkflowUpdateFailedError
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    LimitError,
    Limits,
    Variable,
    continue_as_new,
    current_thread,
    scope,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.fanout.scaled import LOW_LIMITS, low_limits_runner, low_limits_server  # noqa: F401
from tests.support import LIGHT_RUNNER, MINUTE, events, forever, note, own_name, until, where

# ruff: noqa: F811

SEEN = Variable("seen", list[str])
TOO_LARGE = LOW_LIMITS.payload_bytes + 1


async def times_out_in_a_scope():
    async with scope(timeout=0.001):
        await forever()


STEPS = {
    "workflow.sleep": lambda: workflow.sleep(0.001),
    "asyncio.sleep": lambda: asyncio.sleep(0.001),
    "wait_condition": lambda: workflow.wait_condition(lambda: False, timeout=0.001),
    "receive": lambda: Channel().receive(timeout=0.001),
    "scope": times_out_in_a_scope,
    "activity": lambda: note("step"),
}


@thread
async def fills_its_history(step: str, refused_before: bool) -> str:
    current_thread()
    if refused_before:
        with suppress(LimitError):
            spawn_each(does_nothing, range(1_000), placement=ChildWorkflow())
    # Most of the history is filled in one go, which is quicker.
    for _ in range(LOW_LIMITS.history_events * 80 // 100):
        workflow.upsert_memo({"filler": 1})
    try:
        while True:
            with suppress(TimeoutError):
                await STEPS[step]()
    except LimitError as error:
        await note("clean-up")
        return error.limit


@thread
async def does_nothing(_: int) -> None:
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "refused_before"), [*((step, False) for step in STEPS), ("activity", True)]
)
async def test_a_loop_is_refused_with_room_left_to_clean_up(
    low_limits_runner, step, refused_before
):
    assert await low_limits_runner.run(fills_its_history, step, refused_before) == "history_events"
    assert low_limits_runner.trace[-1] == "clean-up"


@workflow.defn
class EndsLarge:
    @workflow.run
    async def run(self, how: str) -> str:
        current_thread()
        large = "x" * TOO_LARGE
        match how:
            case "continue_as_new":
                workflow.continue_as_new(large)
            case "lambda":
                await continue_as_new(lambda: [large])
            case "update":
                await forever()
        return large

    @workflow.update
    def large(self) -> str:
        current_thread()
        return "x" * TOO_LARGE


@pytest.mark.parametrize("how", ["result", "continue_as_new", "lambda", "update"])
async def test_a_value_that_the_server_would_refuse_raises(low_limits_runner, how):
    async with low_limits_runner.running(EndsLarge, how) as handle:
        if how == "update":
            with pytest.raises(WorkflowUpdateFailedError) as failure:
                await handle.execute_update(EndsLarge.large)
            error = failure.value.cause
        else:
            error = await low_limits_runner.error(handle)
    assert (error.type, error.details[0]["temporal_threads"]) == (
        "LimitError",
        {"limit": "payload_bytes"},
    )


class Compresses(PayloadCodec):
    async def encode(self, payloads):
        data = (zlib.compress(payload.SerializeToString()) for payload in payloads)
        return [Payload(metadata={"encoding": b"zlib"}, data=each) for each in data]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data)) for payload in payloads]


@pytest.mark.parametrize(
    "temporal_options",
    [{"limits": LOW_LIMITS, "data_converter": DataConverter(payload_codec=Compresses())}],
)
async def test_a_result_that_a_codec_may_shrink_is_not_refused(runner):
    assert len(await runner.run(EndsLarge, "result")) == TOO_LARGE


async def same(value):
    return value


@thread
async def spawns_too_many(how: str) -> list:
    spawned = []
    try:
        match how:
            case "spawn_each" | "limit":
                spawn_each(same, range(100_000), limit=100 if how == "limit" else None)
            case "endless":
                spawn_each(same, itertools.count())
            case "loop":
                while True:
                    spawned.append(spawn(same, 0))
    except LimitError as error:
        return [error.limit, len(spawned)]
    return []


@pytest.mark.tuning(threads_per_task=300)
@pytest.mark.parametrize("how", ["spawn_each", "limit", "endless", "loop"])
async def test_more_threads_than_one_task_can_make_are_refused(runner, how):
    assert await runner.run(spawns_too_many, how) == ["threads_per_task", 300 * (how == "loop")]


@thread
async def works_hard(how: str, count: int) -> int:
    SEEN.declare([])
    pages = [f"page-{n}" for n in range(count)]
    match how:
        case "threads that add":
            await wait_all(*spawn_each(SEEN.add, [[page] for page in pages], limit=50))
        case "a loop of adds":
            for page in pages:
                await SEEN.add([page])
        case "threads":
            return len(await wait_all(*spawn_each(same, pages)))
        case "threads with activities":
            return len(await wait_all(*spawn_each(note, pages)))
    assert await SEEN.get() == pages
    return count


@pytest.mark.slow
@pytest.mark.tuning(work_per_task=40)
@pytest.mark.parametrize(
    "how", ["threads that add", "a loop of adds", "threads", "threads with activities"]
)
async def test_much_work_is_spread_over_workflow_tasks(replaying_runner, how):
    async with replaying_runner.running(works_hard, how, 50) as handle:
        assert await replaying_runner.result(handle) == 50
    assert await events(handle, "timer_fired")


@workflow.defn
class Validates:
    def __init__(self):
        SEEN.declare([])

    @workflow.run
    async def run(self) -> None:
        await SEEN.wait_until(bool)

    @workflow.update
    async def finish(self) -> None:
        await SEEN.add(["done"])

    @finish.validator
    def looks_often(self) -> None:
        for _ in range(100):
            SEEN.peek()


@pytest.mark.tuning(work_per_task=40)
async def test_a_validators_work_is_not_counted_as_replay_skips_it(runner):
    async with runner.running(Validates) as handle:
        await handle.execute_update(Validates.finish)
        await runner.result(handle)
    assert not await events(handle, "timer_started")


@thread
async def spawns_round_a_long_local_activity() -> int:
    await wait_all(*spawn_each(same, range(15)))
    await workflow.execute_local_activity("gate", "local", start_to_close_timeout=MINUTE)
    await wait_all(*spawn_each(same, range(15)))
    await workflow.sleep(0.001)
    with pytest.raises(LimitError):
        spawn_each(same, range(21))
    return 30


@pytest.mark.tuning(threads_per_task=20)
async def test_work_is_counted_alike_when_a_replay_merges_workflow_tasks(runner):
    async with runner.worker(spawns_round_a_long_local_activity):
        root, timeout = spawns_round_a_long_local_activity, timedelta(seconds=2)
        handle = await runner.start(root, task_timeout=timeout)
        await until(lambda: events(handle, "workflow_task_completed"))
        runner.open("local")
        assert await runner.result(handle) == 30
    await runner.temporal.replay()


@pytest.mark.full_size
async def test_a_thousand_adds_to_a_list_finish(runner):
    options = {"workflow_runner": LIGHT_RUNNER}
    assert await runner.run(works_hard, "threads that add", 1_000, **options) == 1_000


async def descend(depth):
    if not depth:
        raise ApplicationError("the leaf")
    await spawn(descend, depth - 1)


@thread
async def fails_deep(depth: int, first: bool) -> None:
    if not first:
        spawn(descend, 0)
    spawn(descend, depth)


@thread
async def has_a_deep_failure(placement: str, first: bool) -> None:
    await spawn(fails_deep, 300, first, placement=where(placement))


@pytest.mark.parametrize("first", [True, False], ids=["cause", "second failure"])
async def test_a_failure_from_any_depth_fails_the_workflow(runner, placement, first):
    error = await runner.failure(has_a_deep_failure, placement, first)
    assert error.type == "ThreadFailedError"
    while error.cause is not None:
        error = error.cause
    assert error.message == "the leaf"


@nexusrpc.handler.service_handler(name="echo")
class EchoService:
    @nexusrpc.handler.sync_operation
    async def echo(self, ctx: nexusrpc.handler.StartOperationContext, value: int) -> int:
        return value


@thread
async def calls_many_operations(count: int) -> list[int]:
    current_thread()
    client = workflow.create_nexus_client(service="echo", endpoint=own_name())
    return await asyncio.gather(*(client.execute_operation("echo", n) for n in range(count)))


async def test_more_nexus_operations_than_may_be_pending(runner):
    spec = EndpointSpec(name=runner.temporal.task_queue)
    spec.target.worker.namespace = runner.client.namespace
    spec.target.worker.task_queue = runner.temporal.task_queue
    await runner.client.operator_service.create_nexus_endpoint(
        CreateNexusEndpointRequest(spec=spec)
    )
    count = Limits.nexus_operations + 5
    options = {"nexus_service_handlers": [EchoService()], "workflow_runner": LIGHT_RUNNER}
    assert await runner.run(calls_many_operations, count, **options) == list(range(count))

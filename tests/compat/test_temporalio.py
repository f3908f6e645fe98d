"""Pins each undocumented fact in compat/, on workers that have no plugin."""

import asyncio
import sys
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from temporalio import activity, workflow
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import DataConverter, DefaultPayloadConverter
from temporalio.exceptions import ActivityError, CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkflowInboundInterceptor,
)

from temporal_threads import compat
from tests.support import MINUTE, ONCE, events, until

SEEN = []
LOOPS_AT_INIT = []


@activity.defn
def waits_for_a_cancel() -> bool:
    with suppress(CancelledError):
        RUNNING.set()
        while True:
            activity.wait_for_cancelled_sync(0.01)
    return activity.is_cancelled()


@activity.defn
async def never_ends() -> None:
    await asyncio.Future()


RUNNING = threading.Event()


class NotesLoop(WorkflowInboundInterceptor):
    def init(self, outbound):
        LOOPS_AT_INIT.append(compat.workflow_loop())
        super().init(outbound)


class Cancels(Interceptor):
    def workflow_interceptor_class(self, input):
        return NotesLoop

    def intercept_activity(self, next):
        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if input.fn is never_ends:
                    return await super().execute_activity(input)
                started = asyncio.ensure_future(asyncio.to_thread(RUNNING.wait))
                started.add_done_callback(lambda _: compat.cancel_activity(self))
                return await super().execute_activity(input)

        return Inbound(ActivityInboundInterceptor(next))


@workflow.defn(name="Probe", failure_exception_types=[ZeroDivisionError])
class Probe:
    @workflow.run
    async def run(self, fact: str):
        return await getattr(self, fact)()

    async def eviction(self):
        try:
            SEEN.append(compat.evicting())
            await asyncio.Future()
        finally:
            SEEN.append(compat.evicting())

    async def failing(self):
        compat.fail_workflow_task(KeyError("from a sub-task"))
        await asyncio.Future()

    async def idling(self):
        async def busy():
            for _ in range(50):
                await asyncio.sleep(0)

        task = asyncio.create_task(busy())
        await compat.loop_idle()
        return task.done()

    async def own_loop(self):
        return compat.workflow_loop() is asyncio.get_running_loop() is LOOPS_AT_INIT[-1]

    async def amended(self):
        try:
            workflow.continue_as_new("amended")
        except workflow.ContinueAsNewError as error:
            compat.amend_continue_as_new(error, lambda input: replace(input, args=["idling"]))
            raise

    async def redelivery(self):
        got = []

        def dynamic(name: str, args: Sequence[RawValue]) -> None:
            got.append([name, workflow.payload_converter().from_payload(args[0].payload)])

        workflow.set_dynamic_signal_handler(dynamic)
        compat.deliver_signal("again", workflow.payload_converter().to_payloads([7]), {})
        await workflow.wait_condition(lambda: got)
        return got

    async def nobody(self):
        try:
            await workflow.get_external_workflow_handle("there is none").signal("any")
        except Exception as error:
            return compat.says_workflow_not_found(error)

    async def signals(self):
        got = []
        handler = compat.raw_signal_handler(lambda args: got.append(args), 1)
        workflow.set_signal_handler("s", handler)
        await workflow.wait_condition(lambda: len(got) == 3)
        return [[isinstance(arg, RawValue) for arg in args] for args in got]

    async def timed_out(self):
        compat.wrap_replayed_timeouts(asyncio.get_running_loop())
        try:
            await workflow.execute_local_activity(
                never_ends, start_to_close_timeout=MINUTE / 1000, retry_policy=ONCE
            )
        except ActivityError as error:
            # The next task replays the timeout.
            await workflow.sleep(0.001)
            return type(error.cause).__name__

    async def local_activity(self):
        return await workflow.execute_local_activity(
            waits_for_a_cancel, start_to_close_timeout=MINUTE
        )


@pytest.fixture
async def probe(temporal_server):
    client = await Client.connect(temporal_server.address)
    queue = f"compat-{uuid.uuid4()}"

    async def start(fact):
        return await client.start_workflow("Probe", fact, id=queue, task_queue=queue)

    with ThreadPoolExecutor(100) as executor:
        async with Worker(
            client,
            task_queue=queue,
            workflows=[Probe],
            activities=[waits_for_a_cancel, never_ends],
            activity_executor=executor,
            interceptors=[Cancels()],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,
        ):
            yield start


async def test_eviction_can_be_told_from_running(probe):
    async def evicted():
        return len(SEEN) >= 2

    await probe("eviction")
    await until(evicted)
    assert SEEN[:2] == [False, True]


async def test_the_workflows_loop_is_known_while_its_interceptors_are_set_up(probe):
    assert await (await probe("own_loop")).result() is True
    assert compat.workflow_loop() is None


async def test_a_continue_as_new_can_be_amended_after_it_is_raised(probe):
    assert await (await probe("amended")).result() is True


async def test_a_signal_can_be_delivered_from_inside(probe):
    assert await (await probe("redelivery")).result() == [["again", 7]]


async def test_a_signal_to_no_workflow_says_so(probe):
    assert await (await probe("nobody")).result() is True


async def test_a_condition_that_raises_fails_the_task(probe):
    handle = await probe("failing")
    [failed] = await until(lambda: events(handle, "workflow_task_failed"))
    assert "from a sub-task" in failed.failure.message
    await handle.terminate()


async def test_a_true_condition_resolves_once_the_loop_is_idle(probe):
    handle = await probe("idling")
    assert await handle.result() is True
    assert len(await events(handle, "workflow_task_completed")) == 1


async def test_a_raw_handler_takes_any_number_of_arguments(probe):
    handle = await probe("signals")
    for args in ([], [1], [1, 2]):
        await handle.signal("s", args=args)
    assert await handle.result() == [[], [True], [False, False]]


async def test_an_activity_in_a_thread_can_be_cancelled_and_its_marker_read(probe):
    handle = await probe("local_activity")
    assert await handle.result() is True
    results = map(compat.local_activity_result, (await handle.fetch_history()).events)
    assert [result.data for result in results if result] == [b"true"]


async def test_a_local_activitys_timeout_replays_as_it_happened(probe):
    assert await (await probe("timed_out")).result() == "TimeoutError"


def test_a_workflow_class_tells_its_type_and_its_failure_types():
    assert compat.workflow_type(Probe) == "Probe"
    assert list(compat.failure_exception_types(Probe)) == [ZeroDivisionError]


async def test_only_python_3_11s_wait_for_swallows_a_cancel():
    inner, cancel = asyncio.Future(), asyncio.CancelledError()
    waiting = asyncio.wait_for(inner, 60)
    waiting.send(None)
    inner.set_result(1)
    with pytest.raises(StopIteration if sys.version_info < (3, 12) else asyncio.CancelledError):
        waiting.throw(cancel)
    assert compat.swallowed_by_wait_for(cancel) == (sys.version_info < (3, 12))


def test_an_activity_tells_its_name_and_return_type():
    @activity.defn(name="other")
    async def counted() -> list[int]: ...

    assert compat.activity_definition(counted) == ("other", list[int])
    assert compat.activity_definition(print) == (None, None)


@activity.defn
async def has_default_converter() -> bool:
    return bool(compat.json_shortcut(activity.payload_converter()))


@workflow.defn
class Converters:
    @workflow.run
    async def run(self) -> list[bool]:
        options = {"start_to_close_timeout": MINUTE, "retry_policy": ONCE}
        with pytest.raises(ActivityError) as missing:
            await workflow.execute_activity("missing", **options)
        assert compat.says_unregistered(missing.value.cause)
        in_activity = await workflow.execute_activity(has_default_converter, **options)
        return [bool(compat.json_shortcut(workflow.payload_converter())), in_activity]


class OwnConverter(DefaultPayloadConverter):
    pass


@pytest.mark.parametrize("kind", [DefaultPayloadConverter, OwnConverter])
async def test_the_default_converter_and_a_missing_activity_can_be_told(temporal_server, kind):
    converter = DataConverter(payload_converter_class=kind)
    client = await Client.connect(temporal_server.address, data_converter=converter)
    name = uuid.uuid4().hex
    async with Worker(
        client,
        task_queue=name,
        workflows=[Converters],
        activities=[has_default_converter],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        told = await client.execute_workflow(Converters.run, id=name, task_queue=name)
    assert told == [kind is DefaultPayloadConverter] * 2


def test_a_chain_of_awaits_can_be_followed_through_its_wrappers():
    async def innermost():
        await asyncio.sleep(0)

    class Wrapped:
        def __await__(self):
            return innermost().__await__()

    async def generator():
        yield await Wrapped()

    async def outermost():
        async for _ in generator():
            pass

    awaited = coroutine = outermost()
    coroutine.send(None)
    names = []
    while awaited is not None:
        frame, awaited = compat.suspended_at(awaited)
        names += [frame.f_code.co_name] if frame else []
    coroutine.close()
    assert names[:4] == ["outermost", "generator", "innermost", "sleep"]


@workflow.defn
class Timers:
    @workflow.run
    async def run(self) -> None:
        def intercept(start, own, delay):
            return start(f"{own} {delay}")

        compat.intercept_timers(asyncio.get_running_loop(), intercept)
        await asyncio.sleep(0.001)
        await workflow.sleep(0.002, summary="mine")
        await workflow.execute_local_activity(has_default_converter, start_to_close_timeout=MINUTE)


async def test_a_timer_can_be_given_a_summary_and_a_marker_names_its_activity(temporal_server):
    client, name = await Client.connect(temporal_server.address), uuid.uuid4().hex
    async with Worker(
        client,
        task_queue=name,
        workflows=[Timers],
        activities=[has_default_converter],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        handle = await client.start_workflow(Timers.run, id=name, task_queue=name)
        await handle.result()
    history = (await handle.fetch_history()).events
    summaries = [event.user_metadata.summary.data for event in history]
    assert [*filter(None, summaries)] == [b'"None 0.001"', b'"mine 0.002"']
    assert [*filter(None, map(compat.local_activity_type, history))] == ["has_default_converter"]


@workflow.defn
class WokenByASignal:
    def __init__(self):
        self.resets, self.told = [], False
        compat.on_reset(lambda: self.resets.append("reset"))

    @workflow.run
    async def run(self) -> list:
        await workflow.wait_condition(lambda: self.told)
        return [self.resets, compat.task_brings_cancel(), workflow.cancellation_reason()]

    @workflow.signal
    def go_on(self) -> None:
        self.told = True


@pytest.mark.parametrize(
    ("also", "seen"),
    [
        ("nothing", [[], False, None]),
        ("cancel", [[], True, None]),
        ("reset", [["reset"], False, None]),
    ],
)
async def test_code_that_a_signal_wakes_can_know_what_else_its_task_brings(
    temporal_server, also, seen
):
    client, name = await Client.connect(temporal_server.address), uuid.uuid4().hex
    options = {"workflow_runner": UnsandboxedWorkflowRunner(), "max_cached_workflows": 0}

    async def tasks_done(count):
        return len(await events(handle, "workflow_task_completed")) == count

    async with Worker(client, task_queue=name, workflows=[WokenByASignal], **options):
        handle = await client.start_workflow(WokenByASignal.run, id=name, task_queue=name)
        await until(lambda: tasks_done(1))
        await handle.signal("makes a task to reset to")
        await until(lambda: tasks_done(2))
    second_task = (await handle.fetch_history()).events[-1]
    await handle.signal("go_on")
    if also == "cancel":
        await handle.cancel()
    elif also == "reset":
        request = ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution={"workflow_id": name},
            workflow_task_finish_event_id=second_task.event_id,
            request_id=name,
        )
        await client.workflow_service.reset_workflow_execution(request)
    async with Worker(client, task_queue=name, workflows=[WokenByASignal], **options):
        assert await client.get_workflow_handle(name).result() == seen

"""The facts about how temporalio runs activities, each with its trial."""

import asyncio
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from uuid import UUID

from temporalio import activity
from temporalio.bridge.proto.activity_result import ActivityExecutionResult
from temporalio.converter import (
    DataConverter,
    DefaultPayloadConverter,
    FailureConverter,
    PayloadConverter,
)
from temporalio.worker import ActivityInboundInterceptor

from temporal_threads.compat import (
    activities,
    activity_context,
    converters,
    definitions,
    loop_calls,
)
from temporal_threads.compat.self_check.fact import Fact, expect
from temporal_threads.compat.self_check.stand_ins import NAME, run_activity


def _expect_outcome(result: ActivityExecutionResult, wanted: str) -> None:
    expect(result.failed.failure.message or result.WhichOneof("status"), wanted)


def _async_activity_is_cancelled() -> None:
    chain: list[ActivityInboundInterceptor] = []

    async def body() -> None:
        activities.cancel_activity(chain[0])
        expect(activity.is_cancelled(), True)
        await asyncio.sleep(0)

    _expect_outcome(run_activity(body, intercepted=chain.append), "cancelled")


def _sync_activity_is_cancelled() -> None:
    chain: list[ActivityInboundInterceptor] = []

    def body() -> None:
        with activity.shield_thread_cancel_exception():
            activities.cancel_activity(chain[0])
            expect(activity.is_cancelled(), True)
        # An exception that is set for a thread is raised within a few instructions.
        for _ in range(1000):
            pass

    result = run_activity(body, intercepted=chain.append)
    # Under gevent a thread is a greenlet, in which no temporalio can raise an exception.
    is_real_thread = threading.get_ident() in sys._current_frames()
    _expect_outcome(result, "cancelled" if is_real_thread else "completed")


class _Calls(list[Future[Any]]):
    """A listener that keeps the calls which are handed to threads."""

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        self.append(call)

    def process_started(self, process: asyncio.SubprocessTransport) -> None: ...


def _sync_activity_is_seen() -> None:
    def body() -> str:
        return NAME

    calls = _Calls()
    run_activity(body, intercepted=lambda _: loop_calls.listen_to_loop_calls(calls))
    expect([call.result() for call in calls], [NAME])


def _context_has_variants() -> None:
    def try_variant(*, in_thread: bool) -> None:
        beats: list[object] = []
        # This asks the context, because a user may have turned off the logger's details.
        details = activity._Context.current().logger_details
        context, other = (
            activity_context.ActivityContext(),
            replace(activity.info(), activity_id=""),
        )
        variant = context.variant(lambda: other, beats.append)
        variant.run(activity.heartbeat, 1)
        expect((variant.run(activity.info).activity_id, beats), ("", [1]))
        varied = variant.run(lambda: activity._Context.current().logger_details)
        expect((varied["activity_id"], details["activity_id"]), ("", NAME))
        expect(activity.info().activity_id, NAME)
        expect((context.in_thread, context.is_cancelled()), (in_thread, False))

    def in_thread() -> None:
        try_variant(in_thread=True)

    async def in_task() -> None:
        try_variant(in_thread=False)

    for body in (in_thread, in_task):
        _expect_outcome(run_activity(body), "completed")


def _async_completion_is_recognised() -> None:
    try:
        activity.raise_complete_async()
    except BaseException as error:
        expect(activity_context.asks_to_complete_async(error), True)


def _missing_activity_is_recognised() -> None:
    async def body() -> None: ...

    result = run_activity(body, asked_for="another")
    error = FailureConverter.default.from_failure(result.failed.failure, PayloadConverter.default)
    expect(activities.says_unregistered(error), True)


class _OwnConverter(DefaultPayloadConverter):
    """A user's converter, which may write any value in its own way."""


def _own_converter_is_recognised() -> None:
    """To take the default converter for a user's would cost only speed, so that is not tried."""

    async def body() -> None:
        expect(converters.json_shortcut(activity.payload_converter()), None)

    converter = DataConverter(payload_converter_class=_OwnConverter)
    _expect_outcome(run_activity(body, converter=converter), "completed")


@dataclass
class _Record:
    """A value with a field of each kind that the default converter's shortcut writes itself."""

    when: datetime
    key: UUID
    status: HTTPStatus
    numbers: dict[str, tuple[float, bool]]
    parts: list["_Record"]
    note: str | None = None


def _shortcut_agrees_with_the_converter() -> None:
    converter = DataConverter.default.payload_converter
    if shortcut := converters.json_shortcut(converter):
        part = _Record(datetime.fromtimestamp(0, UTC), UUID(int=1), HTTPStatus.OK, {}, [])
        record = replace(part, numbers={"z": (1, True), "a": (0.5, False)}, parts=[part], note="é")
        payload = converter.to_payload(record)
        expect(dict(payload.metadata), {"encoding": b"json/plain"})
        expect(shortcut.write(record), payload.data)
        read = shortcut.reader(_Record)(payload.data)
        expect(repr(read), repr(converter.from_payload(payload, _Record)))


def _function_keeps_its_definition() -> None:
    @activity.defn(name=NAME)
    async def body(text: str) -> int:
        return 0

    expect(definitions.activity_definition(body), (NAME, int))
    expect(definitions.activity_parameter_types(body), [str])


FACTS = (
    Fact("an activity's function keeps its definition", _function_keeps_its_definition),
    Fact("_running_activity cancels an async activity", _async_activity_is_cancelled),
    Fact("_running_activity cancels an activity in a thread", _sync_activity_is_cancelled),
    Fact("a sync activity starts through its loop's run_in_executor", _sync_activity_is_seen),
    Fact("an activity's _Context can be copied for each item of a batch", _context_has_variants),
    Fact("asynchronous completion raises _CompleteAsyncError", _async_completion_is_recognised),
    Fact("an unregistered activity fails with NotFoundError", _missing_activity_is_recognised),
    Fact("a user's converter is not taken for the default one", _own_converter_is_recognised),
    Fact("the default converter's JSON is as it was", _shortcut_agrees_with_the_converter),
)

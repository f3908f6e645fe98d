"""Fan-outs under users' own converters, codecs, interceptors and worker set-ups."""

import base64
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import pytest
from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import (
    PinnedVersioningOverride,
    RawValue,
    VersioningBehavior,
    WorkerDeploymentVersion,
)
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    DataConverter,
    DefaultPayloadConverter,
    PayloadCodec,
    WithSerializationContext,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import Interceptor, WorkerDeploymentConfig, WorkflowInboundInterceptor

from temporal_threads import Page, for_each, paged, parallel_map, per_item, thread
from temporal_threads.testing import Harness
from tests.fanout.support import COMMON, FAN_OUT, QUICKLY, double
from tests.support import LIGHT_RUNNER, ProgramRunner, note, until


class Cipher(PayloadCodec, WithSerializationContext):
    """A codec keyed by workflow ID, so that a payload encoded for another one is unreadable."""

    def __init__(self, key=""):
        self._key = key

    def with_context(self, context):
        return Cipher(context.workflow_id)

    async def encode(self, payloads):
        metadata = {"encoding": b"cipher", "key": self._key.encode()}
        return [
            Payload(metadata=metadata, data=base64.b85encode(p.SerializeToString()))
            for p in payloads
        ]

    async def decode(self, payloads):
        assert all(p.metadata["key"] == self._key.encode() for p in payloads)
        return [Payload.FromString(base64.b85decode(p.data)) for p in payloads]


def payloads_in(message, path=""):
    if isinstance(message, Payload):
        yield path, message
        return
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        if field.message_type.GetOptions().map_entry:
            parts = [each for each in value.values() if hasattr(each, "ListFields")]
        else:
            parts = [value] if hasattr(value, "ListFields") else value
        for part in parts:
            yield from payloads_in(part, f"{path}.{field.name}")


class Visit(BaseModel):
    day: date
    who: str


@activity.defn
async def visits(cursor: str | None, limit: int, who: str) -> Page[Visit, str]:
    return Page([Visit(day=date(2020, 1, 1), who=who)] * 2, None if cursor else "secret cursor")


@per_item
async def follow_up(visit: Visit, suffix: str) -> Visit:
    if not visit.who:
        raise ApplicationError("nobody", "secret detail", non_retryable=True)
    return Visit(day=visit.day.replace(day=2), who=visit.who + suffix)


@thread
async def confidential() -> None:
    found = await parallel_map(follow_up, paged(visits, "secret"), " secret", **QUICKLY)
    assert found == [Visit(day=date(2020, 1, 2), who="secret secret")] * 4
    # These are more items than fit in the first message to the fan-out's workflow.
    assert len(await parallel_map(follow_up, found * 700, "", **QUICKLY)) == 2800
    nobody = [Visit(day=date(2020, 1, 1), who="")] * 2
    report = await for_each(follow_up, nobody, "", batch_size=2, tolerated_failures=2, **QUICKLY)
    assert list(report.failures[1].error.details) == ["secret detail"]


async def test_values_pass_the_users_converter_and_codec_on_split_fleets(temporal_server):
    converter = replace(pydantic_data_converter, payload_codec=Cipher())
    async with Harness.connect(temporal_server.address, data_converter=converter) as harness:
        async with harness.worker(activities=[visits, follow_up.activity]):
            await ProgramRunner(harness).run(
                confidential, activities=None, workflow_runner=LIGHT_RUNNER
            )
        events = [event for history in await harness.histories() for event in history.events]
    assert not any(b"secret" in event.SerializeToString() for event in events)
    in_clear = {
        path
        for event in events
        for path, payload in payloads_in(event)
        if payload.metadata["encoding"] != b"cipher"
    }
    assert in_clear
    assert all(".header." in path or ".search_attributes." in path for path in in_clear), in_clear


class PerWorkflow(DefaultPayloadConverter):
    def with_context(self, context):
        return PerWorkflow()


@thread
async def two() -> list[int]:
    return await parallel_map(double, [1, 2], **QUICKLY)


async def test_a_converter_that_depends_on_the_context_is_refused(temporal_server):
    converter = DataConverter(payload_converter_class=PerWorkflow)
    async with Harness.connect(temporal_server.address, data_converter=converter) as harness:
        harness.replay_at_exit = False
        error = await ProgramRunner(harness).bug(
            two, activities=COMMON, workflow_runner=LIGHT_RUNNER
        )
    assert "depends on the serialization context" in str(error)


async def test_an_interceptor_may_run_activities_of_its_own_in_every_workflow(runner):
    class Inbound(WorkflowInboundInterceptor):
        async def execute_workflow(self, input):
            await note(workflow.info().workflow_type)
            return await super().execute_workflow(input)

    class Audit(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    options = {"interceptors": [Audit()], "workflow_runner": LIGHT_RUNNER}
    assert await runner.run(two, activities=COMMON, **options) == [2, 4]
    assert FAN_OUT in runner.trace


@workflow.defn(versioning_behavior=VersioningBehavior.PINNED)
class Versioned:
    @workflow.run
    async def run(self) -> list[int]:
        return await parallel_map(double, [1, 2], **QUICKLY)


@pytest.mark.parametrize("default", [VersioningBehavior.UNSPECIFIED, VersioningBehavior.PINNED])
async def test_a_versioned_worker_runs_fan_outs(runner, default):
    version = WorkerDeploymentVersion(uuid.uuid4().hex, "1")
    config = WorkerDeploymentConfig(version, True, default)

    async def start():
        try:
            return await runner.start(
                Versioned, versioning_override=PinnedVersioningOverride(version)
            )
        except RPCError:
            return None  # The server has yet to hear of the version.

    options = {"deployment_config": config, "workflow_runner": LIGHT_RUNNER}
    async with runner.worker(Versioned, activities=COMMON, **options):
        assert await runner.result(await until(start)) == [2, 4]


@workflow.defn
class Greedy:
    def __init__(self) -> None:
        self.stolen: list[str] = []

    @workflow.signal(dynamic=True)
    def anything(self, name: str, args: Sequence[RawValue]) -> None:
        self.stolen.append(name)

    @workflow.run
    async def run(self) -> list[str]:
        await for_each(double, range(10_001), **QUICKLY)
        return self.stolen


async def test_a_dynamic_signal_handler_gets_none_of_its_signals(runner):
    assert await runner.run(Greedy, activities=COMMON, workflow_runner=LIGHT_RUNNER) == []

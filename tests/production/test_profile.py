"""Each trait of the production profile is in force.

A busy machine makes nothing faster, so the times here are lower bounds.
"""

import asyncio
import time
import uuid
from itertools import pairwise

import pytest
from temporalio import workflow
from temporalio.api.workflowservice.v1 import (
    CountWorkflowExecutionsRequest,
    DescribeWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

with workflow.unsafe.imports_passed_through():
    from tests.production import profile
    from tests.support import until


@pytest.fixture
async def client(temporal_server):
    return await Client.connect(temporal_server.address)


async def start_any(client):
    return await client.start_workflow("Any", id=uuid.uuid4().hex, task_queue="unserved")


async def expect_limit(call, rate, burst):
    """Make calls in bursts until one is refused, and check how many were admitted."""
    admitted, refused, began = 0, [], time.monotonic()
    for _ in range(10):
        answers = await asyncio.gather(*(call() for _ in range(2 * burst)), return_exceptions=True)
        refused += [answer for answer in answers if isinstance(answer, RPCError)]
        admitted += sum(not isinstance(answer, BaseException) for answer in answers)
        if refused:
            break
    assert {error.status for error in refused} == {RPCStatusCode.RESOURCE_EXHAUSTED}
    assert admitted <= burst + rate * (time.monotonic() - began) + 1
    await until(lambda: succeeds(call))


async def succeeds(call):
    (answer,) = await asyncio.gather(call(), return_exceptions=True)
    return not isinstance(answer, RPCError)


async def test_a_call_takes_the_round_trip(client):
    handle = await start_any(client)
    for _ in range(5):
        sent = time.monotonic()
        await handle.describe()
        assert time.monotonic() - sent >= profile.ROUND_TRIP_SECONDS


async def test_visibility_is_throttled(client):
    request = CountWorkflowExecutionsRequest(namespace=client.namespace)
    rate = profile.VISIBILITY_CALLS_A_SECOND
    await expect_limit(
        lambda: client.workflow_service.count_workflow_executions(request), rate, burst=rate
    )


async def test_the_namespace_is_throttled(client):
    execution = {"workflow_id": (await start_any(client)).id}
    request = DescribeWorkflowExecutionRequest(namespace=client.namespace, execution=execution)
    rate = profile.NAMESPACE_CALLS_A_SECOND
    await expect_limit(
        lambda: client.workflow_service.describe_workflow_execution(request), rate, burst=2 * rate
    )


async def test_visibility_lags_by_seconds_and_catches_up(client):
    async def stale_for(query):
        """Give the age of the last call that did not find a match, once another has found one."""
        began = stale = time.monotonic()
        while True:
            asked = time.monotonic()
            if (await client.count_workflows(query)).count:
                return stale - began
            stale = asked

    # Each change comes just after the list has caught up, so it waits for most of a period.
    lags = []
    while len(lags) < 5 and max(lags, default=0) < 2:
        handle = await start_any(client)
        await stale_for(f"WorkflowId = '{handle.id}'")
        await handle.terminate()
        lags.append(await stale_for(f"WorkflowId = '{handle.id}' AND ExecutionStatus != 'Running'"))
    assert max(lags) >= 2


@workflow.defn
class Naps:
    @workflow.run
    async def run(self) -> list[float]:
        times = []
        for _ in range(4):
            await workflow.sleep(0.01)
            times.append(workflow.time())
        return times


async def test_the_queues_have_their_stock_pacing(runner):
    """A stock server reads its timers a second ahead, so that a short one fires late."""
    times = await runner.run(Naps)
    assert max(later - earlier for earlier, later in pairwise(times)) >= 0.8

"""Telling a missing workflow from the other things that the server cannot find."""

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import thread
from temporal_threads.client.lookup import describe, is_missing_workflow


@thread
async def ends_at_once() -> None:
    pass


async def _signal_error(client, workflow_id):
    with pytest.raises(RPCError) as caught:
        await client.get_workflow_handle(workflow_id).signal("any")
    assert caught.value.status == RPCStatusCode.NOT_FOUND
    return caught.value


async def test_a_workflow_that_closed_or_never_ran_is_missing(runner):
    async with runner.running(ends_at_once) as handle:
        await runner.result(handle)
    assert is_missing_workflow(await _signal_error(runner.client, handle.id))
    assert is_missing_workflow(await _signal_error(runner.client, f"{handle.id}-never"))
    assert await describe(runner.client, f"{handle.id}-never") is None


async def test_a_missing_namespace_is_not_a_missing_workflow(runner):
    client = Client(runner.client.service_client, namespace="no-such-namespace")
    assert not is_missing_workflow(await _signal_error(client, "any"))
    with pytest.raises(RPCError, match="no-such-namespace"):
        await describe(client, "any")


def test_an_answer_without_details_is_judged_by_its_status():
    assert is_missing_workflow(RPCError("gone", RPCStatusCode.NOT_FOUND, b""))
    assert not is_missing_workflow(RPCError("down", RPCStatusCode.UNAVAILABLE, b""))

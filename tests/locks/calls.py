"""Counting and refusing the calls that Python code makes to the server.

A worker's own polls and replies are made by temporalio's core, and do not pass through here.
"""

import asyncio
import math
from collections import Counter
from typing import Any, NamedTuple

import pytest
from temporalio import service
from temporalio.api.common.v1 import GrpcStatus
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.service import RPCError, RPCStatusCode

from tests.support import until

DESCRIBE = "describe_workflow_execution"


def _namespace_not_found():
    status = GrpcStatus(code=RPCStatusCode.NOT_FOUND)
    status.details.add().Pack(NamespaceNotFoundFailure(namespace="default"))
    return RPCError("no such namespace", RPCStatusCode.NOT_FOUND, status.SerializeToString())


ERRORS = {
    "denied": lambda: RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b""),
    "unauthenticated": lambda: RPCError("no token", RPCStatusCode.UNAUTHENTICATED, b""),
    "throttled": lambda: RPCError("rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b""),
    "unavailable": lambda: RPCError("bad certificate", RPCStatusCode.UNAVAILABLE, b""),
    "no namespace": _namespace_not_found,
}


class Call(NamedTuple):
    """One call, and the connection that it was made on."""

    connection: service.ServiceClient
    name: str
    request: Any


class Refusal:
    """Fails the calls that ``matches`` picks, until it has failed ``times`` of them."""

    def __init__(self, matches, error, times):
        self.matches, self.error, self.times = matches, error, times
        self.count = 0

    def end(self):
        self.times = 0

    async def has_refused(self, count):
        async def reached():
            return self.count >= count

        await until(reached)


class Calls:
    """The calls that have been made during a test."""

    def __init__(self):
        self.made = []
        self._refusals = []

    def named(self, name):
        return [call.request for call in self.made if call.name == name]

    def describes(self):
        """Count the descriptions of each workflow ID."""
        return Counter(request.execution.workflow_id for request in self.named(DESCRIBE))

    async def described(self, workflow_id, times):
        """Wait until this workflow has been described this many more times."""
        wanted = self.describes()[workflow_id] + times
        while self.describes()[workflow_id] < wanted:
            await asyncio.sleep(0.02)

    def refuse(self, matches, error, times=math.inf):
        """Fail calls with one of ``ERRORS``. ``matches`` is a call's name, or a predicate."""
        predicate = matches if callable(matches) else lambda call: call.name == matches
        self._refusals.append(Refusal(predicate, ERRORS[error], times))
        return self._refusals[-1]

    def note(self, call):
        self.made.append(call)
        for refusal in self._refusals:
            if refusal.count < refusal.times and refusal.matches(call):
                refusal.count += 1
                raise refusal.error()


@pytest.fixture
def calls():
    calls, send = Calls(), service._BridgeServiceClient._rpc_call

    async def noting(connection, rpc, req, **options):
        calls.note(Call(connection, rpc, req))
        return await send(connection, rpc, req, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service._BridgeServiceClient, "_rpc_call", noting)
        yield calls

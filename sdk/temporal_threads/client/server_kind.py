"""Finding out whether a server is one on which time can be skipped."""

import re
from datetime import timedelta
from enum import Enum, auto
from weakref import WeakKeyDictionary

from google.protobuf.empty_pb2 import Empty
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from temporal_threads.client.lookup import refuses_credentials

_TIMEOUT = timedelta(seconds=5)
_FIRST_WITH_WORKFLOW_CLOCKS = (1, 32)


class ServerKind(Enum):
    """What a server can do with time."""

    REAL_TIME = auto()
    TIME_SKIPPING = auto()
    """The test server behind ``WorkflowEnvironment.start_time_skipping``, which has one clock."""
    WORKFLOW_CLOCKS = auto()
    """A real server that can be set up to skip time for each workflow separately."""


_known: WeakKeyDictionary[ServiceClient, ServerKind] = WeakKeyDictionary()


async def server_kind(client: Client) -> ServerKind:
    """Ask the server, once for each connection. One that cannot be reached counts as real-time."""
    if client.service_client not in _known:
        try:
            _known[client.service_client] = await _ask(client)
        except RPCError as error:
            if error.status == RPCStatusCode.UNIMPLEMENTED or refuses_credentials(error):
                _known[client.service_client] = ServerKind.REAL_TIME
    return _known.get(client.service_client, ServerKind.REAL_TIME)


async def is_time_skipping_server(client: Client) -> bool:
    return await server_kind(client) is ServerKind.TIME_SKIPPING


async def _ask(client: Client) -> ServerKind:
    info = await client.workflow_service.get_system_info(GetSystemInfoRequest(), timeout=_TIMEOUT)
    if not info.server_version:
        # A proxy may hide the version too, but only the test server answers this call.
        await client.test_service.get_current_time(Empty(), timeout=_TIMEOUT)
        return ServerKind.TIME_SKIPPING
    version = tuple(map(int, re.findall(r"\d+", info.server_version)))
    is_new = version >= _FIRST_WITH_WORKFLOW_CLOCKS
    return ServerKind.WORKFLOW_CLOCKS if is_new else ServerKind.REAL_TIME

"""The fixture that puts the production profile in the place of the usual server."""

import fcntl
from contextlib import AsyncExitStack

import pytest

from tests.production.profile import production_server


@pytest.fixture(scope="session")
async def temporal_server(tmp_path_factory):
    async with AsyncExitStack() as stack:
        # The processes take turns, because a server exits if others starve it while it starts.
        with (tmp_path_factory.getbasetemp().parent / "server-start.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            server = await stack.enter_async_context(production_server())
        yield server

import os
from contextlib import suppress

import pytest
from temporalio.service import RPCError

from tests.interop.program import build, go_worker, has_go
from tests.locks.support import Lock


@pytest.fixture(scope="session", autouse=True)
def program():
    if not has_go():
        if os.environ.get("CI") == "true":
            pytest.fail("the Go interop tests have to run in CI: put go on PATH")
        pytest.skip("the Go interop tests need go on PATH")
    build()


@pytest.fixture
async def lock(runner, temporal_server):
    """A mutex on the task queue that Go jobs use, and a Go worker for those jobs. No host yet."""
    runner.temporal.plugin.lock_task_queue = "mutex"
    lock = Lock(runner)
    async with go_worker(temporal_server.address, f"-callers={lock.namespace}-go"):
        yield lock
    # The next test's host would be given this lock's tasks.
    with suppress(RPCError):
        await lock.handle.terminate()


@pytest.fixture
def go_host(temporal_server):
    return lambda *flags: go_worker(temporal_server.address, "-host", *flags)

"""A server whose limits are a fraction of Temporal's, so that reaching them is cheap."""

from contextlib import asynccontextmanager

import pytest

from temporal_threads import Limits
from temporal_threads.testing import Harness
from temporal_threads_dev_server import DevServer
from tests.support import ProgramRunner

SCALE = 100
_HISTORY_BYTES_SCALE = 40
_BYTES_SCALE = 20
LOW_LIMITS = Limits(
    history_events=Limits.history_events // SCALE,
    history_bytes=Limits.history_bytes // _HISTORY_BYTES_SCALE,
    pending=Limits.pending // SCALE,
    payload_bytes=Limits.payload_bytes // _BYTES_SCALE,
    task_bytes=Limits.task_bytes // _BYTES_SCALE,
)
_CONFIG = {
    "limit.historyCount.error": LOW_LIMITS.history_events,
    "limit.historySize.error": LOW_LIMITS.history_bytes,
    "limit.numPendingActivities.error": LOW_LIMITS.pending,
    "limit.numPendingChildExecutions.error": LOW_LIMITS.pending,
    "limit.numPendingSignals.error": LOW_LIMITS.pending,
    "limit.blobSize.error": LOW_LIMITS.payload_bytes,
    "limit.blobSize.warn": LOW_LIMITS.payload_bytes,
}


@asynccontextmanager
async def _strict_runner(address, limits, scale):
    """Give a runner that fails the test if the server refused a workflow task.

    A worker never learns of such a refusal, so only the histories show it.
    """
    async with Harness.connect(address, limits=limits) as harness:
        runner = ProgramRunner(harness)
        runner.scale = scale
        yield runner
        for history in await harness.histories():
            for event in history.events:
                failed = event.workflow_task_failed_event_attributes
                assert not failed.HasField("failure") or "Unhandled" in failed.failure.message


@pytest.fixture(scope="session")
async def low_limits_server():
    async with DevServer(dynamic_config=_CONFIG) as server:
        yield server


@pytest.fixture
async def low_limits_runner(low_limits_server):
    """A runner on the server with low limits."""
    async with _strict_runner(low_limits_server.address, LOW_LIMITS, SCALE) as runner:
        yield runner


@pytest.fixture(
    params=[
        pytest.param(SCALE, id="scaled"),
        pytest.param(1, id="full", marks=[pytest.mark.full_size, pytest.mark.timeout(600)]),
    ]
)
async def scalable_runner(request, low_limits_server, temporal_server):
    """A runner with low limits, or with ordinary ones. Divide sizes by its ``scale``."""
    server, limits = (
        (temporal_server, None) if request.param == 1 else (low_limits_server, LOW_LIMITS)
    )
    async with _strict_runner(server.address, limits, request.param) as runner:
        yield runner

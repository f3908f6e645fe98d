"""A server whose limits are a fraction of Temporal's, so that reaching them is cheap."""

from contextlib import asynccontextmanager

import pytest

from temporal_threads import Limits
from temporal_threads.testing import Harness
from temporal_threads_dev_server import DevServer
from tests.support import Lab

SCALE = 100
_HISTORY_BYTES_SCALE = 40
_BYTES_SCALE = 20
SMALL = Limits(
    history_events=Limits.history_events // SCALE,
    history_bytes=Limits.history_bytes // _HISTORY_BYTES_SCALE,
    pending=Limits.pending // SCALE,
    payload_bytes=Limits.payload_bytes // _BYTES_SCALE,
    task_bytes=Limits.task_bytes // _BYTES_SCALE,
)
_CONFIG = {
    "limit.historyCount.error": SMALL.history_events,
    "limit.historySize.error": SMALL.history_bytes,
    "limit.numPendingActivities.error": SMALL.pending,
    "limit.numPendingChildExecutions.error": SMALL.pending,
    "limit.numPendingSignals.error": SMALL.pending,
    "limit.blobSize.error": SMALL.payload_bytes,
    "limit.blobSize.warn": SMALL.payload_bytes,
}


@asynccontextmanager
async def _strict_lab(address, limits, scale):
    """Fails the test if the server refused a workflow task, which a worker never learns of."""
    async with Harness.connect(address, limits=limits) as harness:
        lab = Lab(harness)
        lab.scale = scale
        yield lab
        for history in await harness.histories():
            for event in history.events:
                failed = event.workflow_task_failed_event_attributes
                assert not failed.HasField("failure") or "Unhandled" in failed.failure.message


@pytest.fixture(scope="session")
async def small_server():
    async with DevServer(dynamic_config=_CONFIG) as server:
        yield server


@pytest.fixture
async def small(small_server):
    """A lab on the small server."""
    async with _strict_lab(small_server.address, SMALL, SCALE) as lab:
        yield lab


@pytest.fixture(
    params=[
        pytest.param(SCALE, id="scaled"),
        pytest.param(1, id="full", marks=[pytest.mark.full_size, pytest.mark.timeout(600)]),
    ]
)
async def sized(request, small_server, temporal_server):
    """A lab on the small server, or on an ordinary one. Divide sizes by its ``scale``."""
    server, limits = (temporal_server, None) if request.param == 1 else (small_server, SMALL)
    async with _strict_lab(server.address, limits, request.param) as lab:
        yield lab

"""A dev server that behaves like a production cluster.

docs/guides/contributing/lock-testing.md describes it.
"""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from temporal_threads_dev_server import DevServer
from tests.relay import Relay

ROUND_TRIP_SECONDS = 0.1
VISIBILITY_CALLS_A_SECOND = 10
NAMESPACE_CALLS_A_SECOND = 50

LAGGING_VISIBILITY = {
    # The visibility queue's own limits are whole reads a second. Without one of those it gets 0.15
    # of this figure, and so is read once in 3.3 s.
    "history.persistenceMaxQPS": 2,
    "history.visibilityTaskBatchSize": 10_000,
    # An idle queue would save up a read, and show the next change at once.
    "history.visibilityProcessorMaxPollInterval": "200ms",
    # That figure must slow nothing else. So calls to the database get a burst that no test run
    # uses up, and the other queues get the rates that they have on a stock server.
    "system.persistenceQPSBurstRatio": 100_000_000,
    "history.transferProcessorMaxPollHostRPS": 2700,
    "history.timerProcessorMaxPollHostRPS": 2700,
    "history.outboundProcessorMaxPollHostRPS": 2700,
}
"""Dynamic configuration under which the list of workflows is up to 3.3 s behind."""

SETTINGS = {
    **LAGGING_VISIBILITY,
    "frontend.namespaceRPS.visibility": VISIBILITY_CALLS_A_SECOND,
    "frontend.namespaceRPS": NAMESPACE_CALLS_A_SECOND,
}


@dataclass(frozen=True)
class DistantServer:
    """What a test needs of a ``DevServer``, with the address of the relay in front of it."""

    address: str
    metrics_url: str


@asynccontextmanager
async def production_server():
    """Run a server with stock pacing and ``SETTINGS``, behind a relay."""
    async with DevServer(tuned=False, dynamic_config=SETTINGS) as server:
        await server.wait_until_fully_started()
        exited = asyncio.create_task(server.watch())
        try:
            with Relay(server.address, ROUND_TRIP_SECONDS) as relay:
                yield DistantServer(relay.address, server.metrics_url)
        finally:
            # Through the relay, a server that has exited shows only as a broken connection.
            if not exited.cancel():
                exited.result()

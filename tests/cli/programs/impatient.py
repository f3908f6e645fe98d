"""A client factory that also shortens the heartbeat timeout of the process that loads it."""

from temporalio.client import Client

from temporal_threads.locks.in_process import proxy

proxy.HEARTBEAT_TIMEOUT = 5


async def connect(**options):
    return await Client.connect(**options)

"""A host of the first release knows no rate limits, and must not take one for a mutex."""

import asyncio

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import RateLimit, ThreadsPlugin, thread
from temporal_threads_dev_server import DevServer
from tests.support import RUNNER
from tests.upgrade.contest import until

TERMS = {"rate": 1, "per": 3600, "burst": 5}
LOCK_ID = "rate:ns:r"


@thread
async def taker() -> int:
    return (await RateLimit("ns", "r", **TERMS).take(2)).count


@pytest.mark.starts_server
async def test_the_release_grants_no_tokens(release, today, capfd):
    async def release_refuses():
        return "needs protocol version 3" in capfd.readouterr().err

    async def has_acted():
        events = (await lock.fetch_history()).events
        return any(e.HasField("workflow_task_completed_event_attributes") for e in events)

    async with DevServer() as server:
        hosting = [f"--address={server.address}", "--task-queue=hosts", "--host-locks"]
        client = await Client.connect(server.address, plugins=[ThreadsPlugin(host_locks=False)])
        limit = RateLimit("ns", "r", **TERMS, client=client)
        lock = client.get_workflow_handle(LOCK_ID)
        async with Worker(
            client, task_queue="q", workflows=[taker.workflow], workflow_runner=RUNNER
        ):
            async with release.worker(*hosting):
                job = await client.start_workflow(taker.workflow.run, id="taker", task_queue="q")
                await until("the release has refused the workflow", release_refuses)
                script = asyncio.create_task(limit.take(2))
                await until("the release has refused again", release_refuses)
                assert not await has_acted() and not script.done()
            async with today.worker(*hosting):
                assert (await job.result(), (await script).count) == (2, 2)

            # The successor is started by a script, whose signal asks for nothing.
            await lock.terminate()
            capfd.readouterr()
            async with release.worker(*hosting):
                script = asyncio.create_task(limit.take())
                await until("the release has refused to recover", release_refuses)
                assert not await has_acted() and not script.done()
            script.cancel()
            await asyncio.wait([script])

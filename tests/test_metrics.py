from temporalio.client import Client

from temporal_threads.testing import Harness
from temporal_threads_dev_server import DevServer
from tests.metrics import read_metrics


async def test_calls_are_counted_exactly():
    async with DevServer(namespaces=["my-own"]) as server:
        client = await Client.connect(server.address, namespace="my-own")
        handle = await client.start_workflow("Any", id="any", task_queue="unserved")
        await handle.describe()
        before = await read_metrics(server)
        for _ in range(3):
            await handle.describe()
        during = await read_metrics(server) - before
    # The server's own worker for the namespace may have begun to poll meanwhile.
    assert during.calls("DescribeWorkflowExecution", "my-own") == 3
    assert during.calls("StartWorkflowExecution", "my-own") == 0
    assert during.calls("DescribeWorkflowExecution") == 0


async def test_a_tuned_server_keeps_no_metrics_for_each_task_queue():
    async with DevServer() as server, Harness.connect(server.address) as temporal:
        async with temporal.hold("metrics", "any"):
            pass
        metrics = await read_metrics(server)
    assert set(metrics.by("taskqueue", "poll_success")) == {"__omitted__"}

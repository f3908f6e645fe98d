from temporalio.client import Client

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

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
    assert during.calls_by_operation("my-own") == {"DescribeWorkflowExecution": 3}
    assert during.calls("DescribeWorkflowExecution") == 0

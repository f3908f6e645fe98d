import asyncio
import signal

import pytest
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest


async def test_it_serves_several_modules_until_stopped(cli, local_server, cli_client):
    command = await cli("worker", "greeting-flow.py", "troubles", "--task-queue", "served")
    await command.wait_for("Serving task queue served")
    result = await cli_client.execute_workflow(
        "Greeting", args=[{"name": "Ada"}, 2], id="served", task_queue="served"
    )
    assert result == "Hello, Ada 2"
    command.process.send_signal(signal.SIGTERM)
    assert await command.finish() == 0, command.err
    assert "INFO greeting Ada" in command.err
    assert "(workflows: 7, activities: 1)" in command.err


async def test_with_no_module_it_serves_locks(cli, local_server, cli_client):
    command = await cli("worker", "--lock-task-queue", "mutex")
    await command.wait_for("Serving locks")
    request = DescribeTaskQueueRequest(
        namespace="default",
        task_queue=TaskQueue(name="mutex"),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    while not (queue := await cli_client.workflow_service.describe_task_queue(request)).pollers:
        await asyncio.sleep(0.05)
    assert queue.pollers[0].identity.startswith(f"{command.process.pid}@")
    command.process.send_signal(signal.SIGINT)
    assert await command.finish() == 0, command.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["worker"], "nothing to serve"),
        (["run", "greeting-flow.py", "{}"], "a server that has hosts"),
    ],
)
async def test_no_host_locks_is_refused_where_nobody_else_could_host(cli, words, said):
    command = await cli("--no-host-locks", *words)
    assert await command.finish() == 2
    assert said in command.err

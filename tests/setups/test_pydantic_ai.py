"""The library works beside a real third party's plugin, in either order."""

import pytest
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from tests.setups.support import replay, use_plugins


@pytest.mark.slow
async def test_an_agent_runs_in_threads_under_a_lock_and_beside_a_fan_out(runner, order):
    # These take seconds to import, which every process that collects the tests would pay.
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin

    from tests.setups.agent import Agents, asks, asks_under_a_lock, shout

    plugins = use_plugins(runner, order, PydanticAIPlugin())
    queue = runner.temporal.task_queue
    workflows = [Agents, asks.workflow, asks_under_a_lock.workflow]
    # The only activities of the first worker are those that pydantic-ai's plugin adds.
    async with (
        Worker(runner.client, task_queue=queue, workflows=workflows),
        Worker(runner.client, task_queue=f"{queue}-items", activities=[shout.activity]),
    ):
        answers = await runner.result(await runner.start(Agents, queue))
    assert answers == [*(f'{{"where":"0.{n}"}}' for n in range(1, 5)), "HI"]
    await replay(runner, Agents, plugins=plugins, workflow_runner=SandboxedWorkflowRunner())

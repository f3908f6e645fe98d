"""No name in a history makes the harness load any code."""

import logging

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from temporal_threads.testing import ReplayFailed, WorkflowTaskFailed
from tests.planted import CLASS


@workflow.defn(name=CLASS, sandboxed=False)
class NamedLikeAClass:
    @workflow.run
    async def run(self) -> None: ...


@workflow.defn(sandboxed=False)
class FailsItsTask:
    @workflow.run
    async def run(self) -> None:
        # A failure's type is the name of the exception's class.
        raise type(CLASS, (Exception,), {})("planted text")


async def test_the_replay_takes_a_workflow_type_only_from_the_tests_classes(
    temporal, temporal_server, planted
):
    other = await Client.connect(temporal_server.address)
    async with Worker(other, task_queue=temporal.task_queue, workflows=[NamedLikeAClass]):
        await temporal.run(CLASS)
    with pytest.raises(ReplayFailed, match=f"{CLASS} is not registered"):
        await temporal.replay()
    assert not planted.exists()
    temporal.know(NamedLikeAClass)


async def test_a_task_failure_from_the_history_is_an_application_error(temporal, caplog, planted):
    # With the log silenced, the harness has to read the failure from the history.
    caplog.set_level(logging.CRITICAL, "temporalio")
    async with temporal.worker([FailsItsTask]):
        with pytest.raises(WorkflowTaskFailed) as failed:
            await temporal.run(FailsItsTask.run)
    cause = failed.value.__cause__
    assert (type(cause), cause.type) == (ApplicationError, CLASS)
    assert not planted.exists()

"""Failing chosen workflow tasks from outside the workflow, as a crash or a bad deploy would."""

from contextlib import contextmanager
from unittest.mock import patch

from temporalio.bridge.worker import Worker


@contextmanager
def failing_tasks(should_fail):
    """Ask ``await should_fail(workflow_id, job_kinds)`` after each live activation in this process.

    If it says so, the activation's commands are dropped and its whole task fails. A local activity
    that an earlier activation of the task ran has had its effect all the same.
    """
    poll, complete = Worker.poll_workflow_activation, Worker.complete_workflow_activation
    workflow_ids, live = {}, {}

    async def polling(worker):
        activation = await poll(worker)
        kinds = [job.WhichOneof("variant") for job in activation.jobs]
        if "initialize_workflow" in kinds:
            job = activation.jobs[kinds.index("initialize_workflow")]
            workflow_ids[activation.run_id] = job.initialize_workflow.workflow_id
        if not activation.is_replaying and not {"remove_from_cache", "query_workflow"} & {*kinds}:
            live[activation.run_id] = kinds
        return activation

    async def completing(worker, completion):
        kinds = live.pop(completion.run_id, None)
        if kinds and await should_fail(workflow_ids.get(completion.run_id, ""), kinds):
            completion.failed.failure.message = "sabotaged"
        await complete(worker, completion)

    with (
        patch.object(Worker, "poll_workflow_activation", polling),
        patch.object(Worker, "complete_workflow_activation", completing),
    ):
        yield

"""Resetting a workflow, as an operator would."""

import uuid

from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest


def completed_tasks(events):
    """Return the events to which a run can be reset."""
    return [e for e in events if e.HasField("workflow_task_completed_event_attributes")]


async def reset_to(client, workflow_id, task, run_id=None, **options):
    """Reset to one of a run's ``completed_tasks``, and return a handle to the new run."""
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution={"workflow_id": workflow_id, "run_id": run_id},
        workflow_task_finish_event_id=task.event_id,
        request_id=uuid.uuid4().hex,
        **options,
    )
    answer = await client.workflow_service.reset_workflow_execution(request)
    return client.get_workflow_handle(workflow_id, run_id=answer.run_id)


async def reset_after(client, handle, kind, **options):
    """Reset to the first workflow task after an event of that kind, such as "timer_fired"."""
    events = (await handle.fetch_history()).events
    start = next(e.event_id for e in events if e.HasField(f"{kind}_event_attributes"))
    return await reset_to(client, handle.id, completed_tasks(events[start:])[0], **options)

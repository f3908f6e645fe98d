"""Asking the server about a workflow."""

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode


def plain_client(client: Client) -> Client:
    """The same connection without the user's converter, codec, interceptors and plugins."""
    return Client(client.service_client, namespace=client.namespace)


async def describe(
    client: Client, workflow_id: str, run_id: str = ""
) -> WorkflowExecutionDescription | None:
    """That run, or the latest; None if the server has none."""
    try:
        return await client.get_workflow_handle(workflow_id, run_id=run_id or None).describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise


def is_running(description: WorkflowExecutionDescription | None) -> bool:
    return description is not None and description.status not in _CLOSED


def quoted(text: str) -> str:
    """``text`` as a string literal in a visibility query."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


# Listed, since a newer server may know more ways to be open, such as paused.
_CLOSED = (
    WorkflowExecutionStatus.COMPLETED,
    WorkflowExecutionStatus.FAILED,
    WorkflowExecutionStatus.CANCELED,
    WorkflowExecutionStatus.TERMINATED,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
    WorkflowExecutionStatus.TIMED_OUT,
)

"""Looking up a workflow on the server."""

from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType
from temporalio.api.errordetails.v1 import NotFoundFailure
from temporalio.api.workflowservice.v1 import (
    GetWorkflowExecutionHistoryRequest,
    ListOpenWorkflowExecutionsRequest,
)
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode


def plain_client(client: Client) -> Client:
    """Return a client on the same connection, without the user's converter, codec or plugins.

    It has none of the user's interceptors either.
    """
    return Client(client.service_client, namespace=client.namespace)


async def describe(
    client: Client, workflow_id: str, run_id: str = ""
) -> WorkflowExecutionDescription | None:
    """Describe that run, or by default the latest. Return None if the server has no such run."""
    try:
        return await client.get_workflow_handle(workflow_id, run_id=run_id or None).describe()
    except RPCError as error:
        if is_missing_workflow(error):
            return None
        raise


async def open_runs(client: Client) -> list[tuple[str, str]]:
    """List the open runs of the time-skipping server, which takes no query and has one page."""
    request = ListOpenWorkflowExecutionsRequest(namespace=client.namespace)
    listed = await client.workflow_service.list_open_workflow_executions(request)
    return [(run.execution.workflow_id, run.execution.run_id) for run in listed.executions]


async def closes_during_poll(client: Client, workflow_id: str, run_id: str) -> bool:
    """Make one long poll, of about 20 s, and return whether the run has closed or is missing.

    The call is not billed, and temporalio does not retry it. A cloud may hold it for a minute.
    """
    request = GetWorkflowExecutionHistoryRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
        wait_new_event=True,
        history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        skip_archival=True,
    )
    try:
        answer = await client.workflow_service.get_workflow_execution_history(
            request, timeout=timedelta(seconds=70)
        )
    except RPCError as error:
        if is_missing_workflow(error):
            return True
        raise
    return bool(answer.history.events)


def is_missing_workflow(error: RPCError) -> bool:
    """Return whether a describe, signal, query or history call met a closed or absent workflow.

    A missing namespace has the same status, and says nothing about its workflows: a server may
    not have loaded it yet. Only the details differ. The time-skipping server sends none.
    """
    return error.status == RPCStatusCode.NOT_FOUND and all(
        detail.Is(NotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details
    )


def refuses_credentials(error: RPCError | None) -> bool:
    """Return whether the call's credentials were wrong or, as may soon be mended, had expired."""
    refusals = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED)
    return error is not None and error.status in refusals


def is_running(description: WorkflowExecutionDescription | None) -> bool:
    return description is not None and not is_closed_status(description.status)


def is_closed_status(status: int | None) -> bool:
    return status in _CLOSED


def quoted(text: str) -> str:
    """Return ``text`` as a string literal for a visibility query."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


# The closed statuses are the ones listed, because a newer server may add open ones, such as paused.
_CLOSED = (
    WorkflowExecutionStatus.COMPLETED,
    WorkflowExecutionStatus.FAILED,
    WorkflowExecutionStatus.CANCELED,
    WorkflowExecutionStatus.TERMINATED,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
    WorkflowExecutionStatus.TIMED_OUT,
)

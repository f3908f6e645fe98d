"""Undocumented facts about activities, local activities and Nexus operations."""

import asyncio
import json
from datetime import timedelta
from typing import Any, cast

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import RetryState
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor


def says_unregistered(error: BaseException | None) -> bool:
    """Whether an activity failed because the worker that took it has no such activity."""
    return (
        isinstance(error, ApplicationError)
        and error.type == "NotFoundError"
        and "is not registered on this worker" in error.message
    )


def local_activity_timeout() -> timedelta:
    """Give a timeout short enough that a local activity ends within its workflow task.

    Otherwise temporalio completes the task and starts another. If the first had sent no command, a
    replay merges the two, and the code before the activity then sees the later time and history.
    """
    return max(workflow.info().task_timeout / 2, timedelta(seconds=1))


def wrap_replayed_timeouts(loop: Any) -> None:
    """Have a local activity's timeout raise ``ActivityError`` in a replay, as it first did.

    Before 1.38, temporalio replays it as a bare ``TimeoutError``, which no live activity raises.
    Cancellation and leases both look for the ``ActivityError``, and would take another path.
    """
    inner = loop._apply_resolve_activity

    def resolve(job: Any) -> None:
        failure = job.result.failed.failure
        if failure.HasField("timeout_failure_info"):
            wrapper = Failure(message="Local Activity timed out", cause=failure)
            wrapper.activity_failure_info.retry_state = RetryState.RETRY_STATE_CANCEL_REQUESTED
            failure.CopyFrom(wrapper)
        inner(job)

    loop._apply_resolve_activity = resolve


def local_activity_result(event: HistoryEvent) -> Payload | None:
    """Give what a local activity returned, if ``event`` is its marker."""
    details = event.marker_recorded_event_attributes.details
    return details["result"].payloads[0] if "result" in details else None


def local_activity_type(event: HistoryEvent) -> str | None:
    """Give the type of the local activity that ran, if ``event`` is its marker."""
    marker = event.marker_recorded_event_attributes
    if marker.marker_name != "core_local_activity":
        return None
    return str(json.loads(marker.details["data"].payloads[0].data)["activity_type"])


def cancel_activity(interceptor: ActivityInboundInterceptor) -> None:
    """Cancel the running activity as a request from the server would, be it async or not.

    No public call reaches an activity that runs in a thread or sets ``is_cancelled()``.
    """
    link: Any = interceptor
    while not hasattr(link, "_running_activity"):
        link = link.next
    link._running_activity.cancel(cancelled_by_request=True)


def task_of_operation(handle: workflow.NexusOperationHandle[Any]) -> asyncio.Task[Any]:
    """Give the task that ends with a Nexus operation. Unlike an activity's handle, this is none."""
    return cast("asyncio.Task[Any]", cast(Any, handle)._task)

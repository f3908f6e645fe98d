"""How temporalio delivers signals to handlers, and reports a signal that could not be sent."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto.workflow_activation import SignalWorkflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError


def deliver_signal(name: str, payloads: Sequence[Payload], headers: Mapping[str, Payload]) -> None:
    """Have the current workflow handle a signal as if it had just come from the server."""
    loop: Any = asyncio.get_running_loop()
    # temporalio wants the event that brought the signal, which here is the run's start.
    job = SignalWorkflow(signal_name=name, input=payloads, headers=headers, originating_event_id=1)
    loop._apply_signal_workflow(job)


def dynamic_handler_values(args: Sequence[object]) -> Sequence[object]:
    """Give a signal's own values, from the arguments that an interceptor sees for a dynamic one.

    The signal's name comes first. The values follow in one list, or one by one in the old style.
    """
    values = args[1:]
    if len(values) == 1 and isinstance(listed := values[0], list):
        return listed if all(isinstance(value, RawValue) for value in listed) else values
    return values


def says_workflow_not_found(error: BaseException) -> bool:
    """Whether a signal failed because its target has closed, and not because it takes no more."""
    return isinstance(error, ApplicationError) and error.type == "ExternalWorkflowExecutionNotFound"

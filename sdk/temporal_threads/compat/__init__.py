"""Every undocumented fact about temporalio and asyncio that the library depends on.

The tests in tests/compat pin each of them. A worker tries those that its promises rest on when it
is made: see ``self_check``.
"""

from temporal_threads.compat.activities import (
    cancel_activity,
    local_activity_result,
    local_activity_timeout,
    local_activity_type,
    says_unregistered,
    task_of_operation,
    wrap_replayed_timeouts,
)
from temporal_threads.compat.activity_context import (
    ActivityContext,
    asks_to_complete_async,
)
from temporal_threads.compat.converters import json_shortcut
from temporal_threads.compat.coroutines import is_handling, suspended_at, swallowed_by_wait_for
from temporal_threads.compat.definitions import (
    ACTIVITY_MARK,
    WORKFLOW_MARK,
    activity_definition,
    activity_parameter_types,
    failure_exception_types,
    has_raw_signal_handler,
    raw_signal_handler,
    takes_updates,
    workflow_type,
)
from temporal_threads.compat.event_loop import (
    amend_continue_as_new,
    continue_as_new_request,
    evicting,
    fail_workflow_task,
    intercept_timers,
    loop_idle,
    on_reset,
    task_brings_cancel,
    workflow_loop,
)
from temporal_threads.compat.self_check import UnsupportedTemporalioError, check_temporalio
from temporal_threads.compat.signals import (
    deliver_signal,
    dynamic_handler_values,
    says_workflow_not_found,
)
from temporal_threads.compat.task_merging import record_marker, task_may_be_merged

__all__ = [
    "ACTIVITY_MARK",
    "WORKFLOW_MARK",
    "ActivityContext",
    "UnsupportedTemporalioError",
    "activity_definition",
    "activity_parameter_types",
    "amend_continue_as_new",
    "asks_to_complete_async",
    "cancel_activity",
    "check_temporalio",
    "continue_as_new_request",
    "deliver_signal",
    "dynamic_handler_values",
    "evicting",
    "fail_workflow_task",
    "failure_exception_types",
    "has_raw_signal_handler",
    "intercept_timers",
    "is_handling",
    "json_shortcut",
    "local_activity_result",
    "local_activity_timeout",
    "local_activity_type",
    "loop_idle",
    "on_reset",
    "raw_signal_handler",
    "record_marker",
    "says_unregistered",
    "says_workflow_not_found",
    "suspended_at",
    "swallowed_by_wait_for",
    "takes_updates",
    "task_brings_cancel",
    "task_may_be_merged",
    "task_of_operation",
    "workflow_loop",
    "workflow_type",
    "wrap_replayed_timeouts",
]

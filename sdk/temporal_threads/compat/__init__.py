"""Every undocumented fact about temporalio and asyncio that the library depends on.

The tests in tests/compat pin each of them.
"""

from temporal_threads.compat.activities import (
    cancel_activity,
    local_activity_result,
    local_activity_timeout,
    local_activity_type,
    says_unregistered,
)
from temporal_threads.compat.coroutines import suspended_at, swallowed_by_wait_for
from temporal_threads.compat.definitions import (
    ACTIVITY_MARK,
    WORKFLOW_MARK,
    activity_definition,
    failure_exception_types,
    is_default_converter,
    raw_signal_handler,
    workflow_type,
)
from temporal_threads.compat.event_loop import (
    amend_continue_as_new,
    evicting,
    fail_workflow_task,
    intercept_timers,
    loop_idle,
    on_reset,
    task_brings_cancel,
    workflow_loop,
)

__all__ = [
    "ACTIVITY_MARK",
    "WORKFLOW_MARK",
    "activity_definition",
    "amend_continue_as_new",
    "cancel_activity",
    "evicting",
    "fail_workflow_task",
    "failure_exception_types",
    "intercept_timers",
    "is_default_converter",
    "local_activity_result",
    "local_activity_timeout",
    "local_activity_type",
    "loop_idle",
    "on_reset",
    "raw_signal_handler",
    "says_unregistered",
    "suspended_at",
    "swallowed_by_wait_for",
    "task_brings_cancel",
    "workflow_loop",
    "workflow_type",
]

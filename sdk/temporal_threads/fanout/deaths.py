"""Telling the death of a worker from the failure of an item."""

from __future__ import annotations

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure


def shows_death(failure: Failure) -> bool:
    """Whether an attempt of a ``@per_item`` activity ended because its process died or froze.

    The plugin heartbeats for as long as its worker lives. When a process of a pool dies, the pool
    fails all that it was running.
    """
    return (
        failure.timeout_failure_info.timeout_type == TimeoutType.TIMEOUT_TYPE_HEARTBEAT
        or failure.application_failure_info.type == "BrokenProcessPool"
    )

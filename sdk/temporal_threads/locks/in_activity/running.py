"""What a lock that is taken inside an activity needs to know of that activity."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import Payload

from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.runtime import wire


class _RunningActivity(NamedTuple):
    """An activity, as its worker's interceptor saw it."""

    activity_id: str
    task: asyncio.Task[object] | None
    headers: Mapping[str, Payload]


_RUNNING: ContextVar[_RunningActivity | None] = ContextVar("running_activity", default=None)


def note_running_activity(headers: Mapping[str, Payload]) -> None:
    """Note that the current task runs an activity which has these headers."""
    _RUNNING.set(_RunningActivity(activity.info().activity_id, asyncio.current_task(), headers))


def leases_over_activity() -> list[Leases.LeaseRef]:
    """Return the leases under which a workflow started the running activity, if there is one."""
    running = _RUNNING.get()
    header = wire.header(running.headers, LEASES_HEADER, Leases) if running else None
    return list(header.leases) if header else []


def activity_task() -> asyncio.Task[object] | None:
    """In an activity, return the task that ends with it.

    That is not known on a worker without the plugin, or for one item of a batch.
    """
    running = _RUNNING.get()
    return running.task if running and running.activity_id == activity.info().activity_id else None

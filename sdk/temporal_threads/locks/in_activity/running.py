"""What a lock that is taken inside an activity needs to know of that activity."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.runtime import wire


class _RunningActivity(NamedTuple):
    """An activity, as its worker's interceptor saw it."""

    activity_id: str
    task: asyncio.Task[object] | None
    headers: Mapping[str, Payload]


_RUNNING: ContextVar[_RunningActivity | None] = ContextVar("running_activity", default=None)
_WORKER_CLIENT: ContextVar[Callable[[], Client] | None] = ContextVar("worker_client", default=None)


def note_running_activity(headers: Mapping[str, Payload]) -> None:
    """Note that the current task runs an activity which has these headers."""
    _RUNNING.set(_RunningActivity(activity.info().activity_id, asyncio.current_task(), headers))


def note_worker_client(client: Callable[[], Client]) -> None:
    """Note how the current task's activity can get its worker's present client."""
    _WORKER_CLIENT.set(client)


def present_client(client: Client) -> Callable[[], Client]:
    """Return a function that gives a plain client in place of ``client``.

    If that is the client of the running activity's worker, the function follows ``worker.client``.
    """
    of_worker, plain = _WORKER_CLIENT.get(), plain_client(client)
    if of_worker is not None:
        known = [of_worker()]
        # A sync activity has no client, and an async one keeps the one that it started with.
        with suppress(RuntimeError):
            known.append(activity.client())
        connection = (client.service_client, client.namespace)
        if any((each.service_client, each.namespace) == connection for each in known):
            return of_worker
    return lambda: plain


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

"""Finding the locks that are running, through the server's visibility store."""

from __future__ import annotations

from temporalio.client import Client

from temporal_threads import compat
from temporal_threads.client.lookup import plain_client, quoted
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS

_KINDS = ("mutex", "semaphore", "pool", "rate")


async def running_locks(client: Client, namespace: str | None = None) -> list[Address]:
    """Return the running locks of one lock namespace, or of all.

    Visibility lags, so a lock that has just started may be missing.
    """
    types = ", ".join(quoted(str(compat.workflow_type(cls))) for cls in LOCK_WORKFLOWS)
    query = f"ExecutionStatus = 'Running' AND WorkflowType IN ({types})"
    found: dict[Address, None] = {}
    # The query has no ID prefix, because visibility stores differ on its case and wildcards.
    async for run in plain_client(client).list_workflows(query):
        kind, _, names = run.id.partition(":")
        if kind not in _KINDS or ":" not in names:
            continue
        if namespace is None or names.startswith(f"{namespace}:"):
            found[Address.of(run.id, namespace)] = None
    return list(found)

"""The changes that an operator makes to a lock. Reading one is in ``locks.status``."""

from __future__ import annotations

from temporalio.client import Client, WorkflowExecutionStatus

from temporal_threads.client.lookup import describe, is_running, plain_client
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.status.holders import LockHolder
from temporal_threads.locks.status.reader import LockReader
from temporal_threads.proto.locks_pb2 import Release, Revoke


async def revoke(
    client: Client, reader: LockReader, holder: LockHolder, reason: str, *, force: bool = False
) -> None:
    """End the lease of ``holder``, and no later one. The lock passes ``reason`` on to the holder.

    With ``force`` the lock moves on after the grace period even if work is reported to be running.
    If a worker serves the lock, this returns after the lock has acted.
    """
    client, lock_id = plain_client(client), holder.granted_by
    run = await describe(client, lock_id)
    if run is None or run.status == WorkflowExecutionStatus.COMPLETED:
        return
    if not is_running(run):
        # An empty release changes nothing, but it starts a new run, which recovers the lease.
        empty_release = delivery_of(Address.of(lock_id, None), Release(), lock_id)
        await deliver(client, run.task_queue, empty_release)
    message = Revoke(version=VERSION, token=holder.ticket.token, reason=reason, force=force)
    await client.get_workflow_handle(lock_id).signal(protocol.REVOKE_SIGNAL, encode(message))
    # This process may be the lock's only host, so it must stay until the holder has been told.
    # A query is answered only after the workflow task that handles the signal.
    await reader.read_table(lock_id)

"""Changing a pool's members with a client, and finding out whether it had room for them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import Delivery
from temporal_threads.locks.status.query import RECOVERY_POLL_SECONDS, query_state
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.policies.pool import refused_by
from temporal_threads.proto.locks_pb2 import Member, Members, State
from temporal_threads.runtime import wire
from temporal_threads.runtime.tuning import Tuning

POOL_IS_FULL = "it is full"
# The server fails a workflow task that has more than 100 signals waiting behind it.
_CHANGES_PER_QUERY = 100
_CONCURRENT_CHANGES = 25
_TASK_TIMEOUT_SECONDS = 10


async def change_members(
    client: Client, task_queue: str, deliveries: Sequence[Delivery], tuning: Tuning
) -> list[str]:
    """Send one pool these changes. Give for each why it was refused, or "" if it was not."""
    refusals: list[str] = []
    for start in range(0, len(deliveries), _CHANGES_PER_QUERY):
        batch = deliveries[start : start + _CHANGES_PER_QUERY]
        if any(refusals):
            refusals += [POOL_IS_FULL] * len(batch)
            continue
        await _send(client, task_queue, batch)
        added = [delivery.member for delivery in batch if not delivery.member.remove]
        refused = await refused_members(client, batch[0].lock_id, added, tuning) if added else ()
        refusals += [POOL_IS_FULL if delivery.member in refused else "" for delivery in batch]
    return refusals


async def wait_until_changed(client: Client, pool_id: str, tuning: Tuning) -> None:
    """Give the pool a while to act on the changes sent so far. They are safe even if it does not.

    A host that stops just after sending one can take the workflow task that follows and drop it.
    """
    with suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
        async with asyncio.timeout(_TASK_TIMEOUT_SECONDS):
            await refused_members(client, pool_id, (), tuning)


async def _send(client: Client, task_queue: str, batch: Sequence[Delivery]) -> None:
    remaining = deque(batch)

    async def send_in_turn() -> None:
        try:
            while remaining:
                await deliver(client, task_queue, remaining.popleft())
        finally:
            # After an error, the other senders stop too.
            remaining.clear()

    # The members of a short list keep its order, in which the pool first uses them.
    senders = _CONCURRENT_CHANGES if len(batch) > _CONCURRENT_CHANGES else 1
    await asyncio.gather(*(send_in_turn() for _ in range(senders)))


async def refused_members(
    client: Client, pool_id: str, added: Sequence[Member], tuning: Tuning
) -> Sequence[Member]:
    """Give those of the members just ``added`` that the pool has ignored for lack of room."""
    handle, asked = client.get_workflow_handle(pool_id), protocol.encode(Members(members=added))
    try:
        while True:
            answer = await handle.query(protocol.REFUSED_MEMBERS_QUERY, asked, result_type=RawValue)
            if (refused := wire.decode(answer, Members)).version:
                return refused.members
            await asyncio.sleep(RECOVERY_POLL_SECONDS)
    except (WorkflowQueryFailedError, RPCError):
        # A host of the first release can only give its whole table. The run may also have closed.
        state = await query_state(client, pool_id) or State(pool=True)
        return refused_by(state, added, TableConfig.of(tuning))

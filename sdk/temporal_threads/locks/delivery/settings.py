"""Finding out whether a lock has taken an operator's setting: a size, a drain or a restore."""

from __future__ import annotations

import asyncio

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.members import POOL_IS_FULL
from temporal_threads.locks.delivery.messages import Delivery
from temporal_threads.locks.protocol.terms import drains_or_restores
from temporal_threads.locks.status.query import RECOVERY_POLL_SECONDS
from temporal_threads.proto.locks_pb2 import Members
from temporal_threads.runtime import wire

NO_SUCH_MEMBER = "it has no such member"
UNCONFIRMED = (
    "the change was sent, but the lock has not confirmed it. It takes effect once a host serves "
    "the lock's task queue with this version of temporal-threads or a later one"
)
_FIRST_QUERY_SECONDS = 2.0


def is_setting(delivery: Delivery) -> bool:
    return delivery.request.HasField("resize") or drains_or_restores(delivery.member)


async def refusal_of_setting(client: Client, sent: Delivery, seconds: float) -> str:
    """Wait until the lock has read a setting. Give why it was ignored, or "" if it was not.

    Every kind of lock answers the query for refused members, once it has read all its signals.
    """
    asked = protocol.encode(Members(members=[sent.member] if sent.HasField("member") else []))
    handle = client.get_workflow_handle(sent.lock_id)
    query_seconds = _FIRST_QUERY_SECONDS
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    async with asyncio.timeout(query_seconds):
                        raw = await handle.query(
                            protocol.REFUSED_MEMBERS_QUERY, asked, result_type=RawValue
                        )
                except TimeoutError:
                    # A first setting makes the lock continue as new, which may strand a query.
                    query_seconds *= 2
                    continue
                except (RPCError, WorkflowQueryFailedError):
                    # The run may be continuing as new, or an older host may be failing its task.
                    await asyncio.sleep(seconds / 20)
                    continue
                if (answer := wire.decode(raw, Members)).version:
                    return (
                        NO_SUCH_MEMBER if answer.unknown else POOL_IS_FULL if answer.members else ""
                    )
                await asyncio.sleep(RECOVERY_POLL_SECONDS)
    except TimeoutError:
        return UNCONFIRMED

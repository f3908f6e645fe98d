"""Refusing a request for a lock that is held by whatever started this code, and waits for it.

That may be the workflow of the running activity, or a ``lock run`` round this process. Both also
pass on the leases that they run under themselves, so the depth makes no difference.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import parse_qsl, urlencode

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.client.lookup import plain_client
from temporal_threads.errors import LockError
from temporal_threads.locks.in_activity.running import leases_over_activity
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import HeldPermits, leaves_no_room
from temporal_threads.locks.protocol.waits import LeaseKey
from temporal_threads.locks.status.holders import query_occupancy
from temporal_threads.proto.locks_pb2 import Request

_VARIABLE = "TEMPORAL_THREADS_LOCKS_HELD"
"""The lock IDs and tokens of every ``lock run`` round this process, as in a URL's query."""


def environment_under(leases: Iterable[tuple[Address, int]]) -> dict[str, str]:
    """Return the variable that tells a command of these tokens, and of those round this process."""
    own = ((locked.lock_id, str(token)) for locked, token in leases)
    return {_VARIABLE: urlencode([*_from_environment(), *own])}


def leases_of_lock_runs() -> list[LeaseKey]:
    """Return the leases of every ``lock run`` round this process."""
    return [LeaseKey(lock, int(token)) for lock, token in _from_environment() if token.isdecimal()]


async def check_not_held_by_callers(client: Client, address: Address, terms: Request) -> None:
    """Raise if the request could be granted only after the code that makes it has ended."""
    # A request that will not queue never waits, and a pool can be given more members.
    if terms.only_if_free or address.kind == "pool":
        return
    refs = leases_over_activity()
    of_workflow = [(ref.mutex_id or ref.lock_id, str(ref.token)) for ref in refs]
    known = {str(ref.token): HeldPermits(ref.count, ref.resized) for ref in refs}
    for holder, leases in (
        ("the workflow that started this activity, or one above it,", of_workflow),
        ("a `lock run` round this process", _from_environment()),
    ):
        tokens = {token for lock_id, token in leases if lock_id == address.lock_id}
        # A `lock run` does not pass its count on, so it may have every permit.
        most = (known.get(token, HeldPermits(terms.permits, False)) for token in tokens)
        if not leaves_no_room(most, terms):
            continue
        held = await _still_held(client, address, tokens)
        if held is None:
            held = [known.get(token, HeldPermits(1, False)) for token in tokens]
        if leaves_no_room(held, terms):
            raise LockError(
                f"locking {address.resource!r} would wait for ever: {holder} already holds it, "
                "and locks are not reentrant. Leave this lock out, and use that lease",
                resource=address.resource,
                non_retryable=True,
            )


def _from_environment() -> list[tuple[str, str]]:
    return parse_qsl(os.environ.get(_VARIABLE, ""))


async def _still_held(
    client: Client, address: Address, tokens: set[str]
) -> list[HeldPermits] | None:
    """Describe those of ``tokens`` that hold the lock, or return None if the lock does not answer.

    A daemon outlives the lease that it was started under, and ``client`` may be of another server.
    """
    with suppress(RPCError, TimeoutError, WorkflowQueryFailedError):
        limit = plugin_of(client).tuning.status_answer_seconds
        async with serving_locks(client), asyncio.timeout(limit):
            occupancy = await query_occupancy(plain_client(client), address.lock_id)
        if occupancy is None:
            return []
        held = (each.ticket for each in occupancy.holders if str(each.ticket.token) in tokens)
        return [HeldPermits(t.request.count, occupancy.state.permits > 0) for t in held]
    return None

"""Describing workflows on behalf of all the guards in a process, on the background loop.

Guards that want the same run at about the same time share one call. So the number of calls follows
the number of locks and workflows, and not the number of activities.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowExecutionDescription

from temporal_threads.client.lookup import describe
from temporal_threads.locks.protocol import VALIDITY_MEMO
from temporal_threads.proto.locks_pb2 import Validity
from temporal_threads.runtime import wire

RETRY_SECONDS = 0.1
_KEEP_SECONDS = 5.0
_CALL_TIMEOUT_SECONDS = 30.0
# A call that has taken this long may be stuck on a dead connection, so another may start beside it.
_OVERTAKE_SECONDS = 1.0


@dataclass(frozen=True)
class Sighting:
    """What the server said of one workflow run."""

    asked_at: float
    """The monotonic time of the question. The answer is no older than that."""
    run: WorkflowExecutionDescription | None

    @cached_property
    def pending_attempts(self) -> dict[tuple[str, int], PendingActivityInfo]:
        """The attempts that the run waits for, by activity ID and attempt number."""
        pending = self.run.raw_description.pending_activities if self.run else ()
        return {(each.activity_id, each.attempt): each for each in pending}

    @cached_property
    def validity(self) -> Validity | None:
        """A lock's valid leases, or None if its run has yet to recover them."""
        return (
            wire.header(self.run.raw_info.memo.fields, VALIDITY_MEMO, Validity)
            if self.run
            else None
        )


class _Call(NamedTuple):
    """One call to the server, which may still be under way."""

    asked_at: float
    answer: asyncio.Task[Sighting]

    def serves(self, since: float) -> bool:
        failed = self.answer.done() and self.answer.exception() is not None
        return self.asked_at >= since and not failed


_latest_calls: dict[tuple[object, ...], _Call] = {}


async def sight(client: Client, workflow_id: str, run_id: str, *, since: float) -> Sighting:
    """Describe a run as it was at the monotonic time ``since`` or later.

    Raises ``RPCError`` or ``TimeoutError``, after a pause that paces the caller's retries.
    """
    loop = asyncio.get_running_loop()
    key = (loop, client.service_client, client.namespace, workflow_id, run_id)
    call = _latest_calls.get(key)
    if call and not call.serves(since) and not call.answer.done():
        # Everyone who comes during a call that is too old for them shares the next one.
        await asyncio.wait(
            [call.answer], timeout=call.asked_at + _OVERTAKE_SECONDS - time.monotonic()
        )
        call = _latest_calls.get(key)
    if call is None or not call.serves(since):
        now = time.monotonic()
        call = _Call(now, asyncio.create_task(_ask(client, workflow_id, run_id, now)))
        _latest_calls[key] = call
        call.answer.add_done_callback(lambda _: loop.call_later(_KEEP_SECONDS, _forget, key, call))
    return await asyncio.shield(call.answer)


async def _ask(client: Client, workflow_id: str, run_id: str, now: float) -> Sighting:
    try:
        async with asyncio.timeout(_CALL_TIMEOUT_SECONDS):
            return Sighting(now, await describe(client, workflow_id, run_id))
    except Exception:
        await asyncio.sleep(RETRY_SECONDS)
        raise


def _forget(key: tuple[object, ...], call: _Call) -> None:
    # This keeps asyncio from logging an error for which nobody was waiting any more.
    call.answer.exception()
    if _latest_calls.get(key) is call:
        del _latest_calls[key]

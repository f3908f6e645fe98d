"""Room in a fan-out's history for results that have yet to come.

A result enters the history before workflow code sees it, so many large ones at once would have the
server terminate the run. Each activity therefore has an allowance, and claims room for a larger
result before it returns. Claims hold no values of the user's, and pass the codec by.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from temporal_threads.errors import LimitError
from temporal_threads.proto.fanout_pb2 import Claim
from temporal_threads.runtime import shares, wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.signals import Signal

CLAIM = Signal("temporal-threads.claim", Claim, clear=True)
GRANTED_QUERY = "temporal-threads.granted"

_PATIENCE_SECONDS = 30.0


def overflow(name: str) -> LimitError:
    return LimitError(
        f"the results of {name}() come too large at once for one history: lower concurrency, or "
        "store each result and use for_each()",
        limit="history_bytes",
    )


class Claims:
    """The workflow's side."""

    def __init__(self, budget: Budget, concurrency: int) -> None:
        self._budget = budget
        share = int(budget.limits.history_bytes * shares.FAN_OUT_RESULT_BYTES)
        self.allowance = max(min(share // concurrency, budget.max_payload), 1)
        self._held: dict[str, int] = {}
        self._total = 0
        self._refused = False
        CLAIM.listen(self._on_claim)
        workflow.set_query_handler(GRANTED_QUERY, self._granted)

    def open(self, activity_id: str) -> None:
        self._held[activity_id] = self.allowance
        self._total += self.allowance

    def close(self, activity_id: str) -> None:
        self._total -= self._held.pop(activity_id, 0)

    def fits(self, size: int) -> bool:
        """Whether the history can take ``size`` bytes besides every result that may yet come."""
        fits = self._budget.has_room(shares.NEW_WORK, size=self._total + size)
        if not fits:
            self._budget.begin_clean_up()
        return fits

    def _on_claim(self, claim: Claim) -> None:
        # One that is not held comes from an activity that has timed out.
        more = claim.size - self._held.get(claim.activity_id, claim.size)
        if more > 0:
            self._held[claim.activity_id] += more
            self._total += more
            self._refused = self._refused or not self.fits(0)

    def _granted(self) -> RawValue:
        # One refusal ends the job, so the answer is the same for all who ask after it.
        return wire.encode(int(not self._refused), clear=True)


async def claim(client: Client, size: int, began: float) -> None:
    """The activity's side: raise ``LimitError`` unless there is room for its result.

    Without an answer in good time it goes ahead, as a timeout would have its items run again.
    """
    info = activity.info()
    timeouts = (info.start_to_close_timeout, info.schedule_to_close_timeout)
    limit = min(filter(None, timeouts), default=timedelta.max).total_seconds()
    patience = min((began + limit - time.monotonic()) / 2, _PATIENCE_SECONDS)
    asking = asyncio.ensure_future(_ask(client, info, size))
    leaving = asyncio.ensure_future(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([asking, leaving], timeout=patience, return_when="FIRST_COMPLETED")
        if asking.done() and not asking.result():
            raise overflow(info.activity_type)
    finally:
        asking.cancel()
        leaving.cancel()


async def _ask(client: Client, info: activity.Info, size: int) -> bool:
    assert info.workflow_id is not None
    handle = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    with suppress(RPCError, WorkflowQueryFailedError):
        envelope = CLAIM.of(Claim(activity_id=info.activity_id, size=size))
        await handle.signal(envelope.name, args=envelope.args)
        # A query is answered only after the signals that came before it.
        return bool(await handle.query(GRANTED_QUERY))
    return True

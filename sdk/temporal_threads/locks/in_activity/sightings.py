"""Asking the server about one workflow run, on behalf of all the guards that want to know of it.

This runs on the background loop. No call here is billed, and none is retried by temporalio, which
would go on for 15 s after a refusal, whether or not anybody still wanted the answer.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import (
    DescribeWorkflowExecutionRequest,
    DescribeWorkflowExecutionResponse,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import closes_during_poll, is_closed_status, is_missing_workflow
from temporal_threads.locks.protocol import VALIDITY_MEMO
from temporal_threads.proto.locks_pb2 import Validity
from temporal_threads.runtime import wire

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 1.0
_CALL_TIMEOUT = timedelta(seconds=30)
# A call that has taken this long may be stuck on a dead connection, so another may start beside it.
# Each further call waits this much longer, as the server may instead be overloaded.
_OVERTAKE_SECONDS = 2.0
# A long poll that is still open after this long would have been answered if its run had closed.
_SETTLED_POLL_SECONDS = 0.5
_POLL_PAUSE_SECONDS = 2.0
_MAX_POLL_PAUSE_SECONDS = 20.0


@dataclass(frozen=True)
class Sighting:
    """What the server said of one workflow run, between two monotonic times."""

    asked_at: float
    answered_at: float
    run: DescribeWorkflowExecutionResponse | None

    @property
    def is_open(self) -> bool:
        run = self.run
        return run is not None and not is_closed_status(run.workflow_execution_info.status)

    @cached_property
    def pending_attempts(self) -> dict[tuple[str, int], PendingActivityInfo]:
        """The attempts that the run waits for, by activity ID and attempt number."""
        pending = self.run.pending_activities if self.run else ()
        return {(each.activity_id, each.attempt): each for each in pending}

    @cached_property
    def validity(self) -> Validity | None:
        """A lock's valid leases, or None if its run has yet to recover them."""
        if self.run is None:
            return None
        return wire.header(self.run.workflow_execution_info.memo.fields, VALIDITY_MEMO, Validity)


class WatchedRun:
    """One run, or with an empty run ID a workflow's latest. All who ask of it share their calls."""

    def __init__(self, workflow_id: str, run_id: str, on_throttled: Callable[[], None]) -> None:
        self.workflow_id = workflow_id
        self.latest: Sighting | None = None
        self.error: RPCError | None = None
        """How the last call failed, if it did."""
        self.has_closed = False
        self.poll_has_failed = False
        """Whether ``wait_for_close`` is pausing after an error."""
        self._execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        self._on_throttled = on_throttled
        self._calls: set[asyncio.Task[None]] = set()
        self._asked_at = self._retry_at = -math.inf
        self._retry_pause = _FIRST_RETRY_SECONDS
        self._polling_since = math.inf

    @property
    def is_being_described(self) -> bool:
        return bool(self._calls)

    @property
    def is_close_awaited(self) -> bool:
        """Whether ``wait_for_close`` keeps ``has_closed`` up to date."""
        return time.monotonic() - self._polling_since > _SETTLED_POLL_SECONDS

    async def sight(self, client: Callable[[], Client], since: float) -> Sighting:
        """Describe the run as it was at the monotonic time ``since`` or later.

        This goes on through any error of the server, so callers set their own timeout.
        """
        while self.latest is None or self.latest.asked_at < since:
            now = time.monotonic()
            overtake_at = self._asked_at + _OVERTAKE_SECONDS * len(self._calls)
            call_at = overtake_at if self._calls else self._retry_at
            if now >= call_at:
                self._asked_at = now
                call = asyncio.create_task(self._describe(client(), now))
                self._calls.add(call)
                call.add_done_callback(self._forget)
            elif self._calls:
                await self.wait_for_answer(call_at - now)
            else:
                await asyncio.sleep(call_at - now)
        return self.latest

    async def wait_for_answer(self, seconds: float) -> None:
        """Wait at most this long for a call that is under way."""
        done, _ = await asyncio.wait(
            self._calls, timeout=seconds, return_when=asyncio.FIRST_COMPLETED
        )
        for call in done:
            call.result()

    async def wait_for_close(self, client: Callable[[], Client]) -> None:
        """Long-poll until the run has closed.

        Unlike a description, the answer does not list what is pending. A server that is short of
        requests also refuses this call before it refuses any worker's poll.
        """
        pause = _POLL_PAUSE_SECONDS
        try:
            while not self.has_closed:
                began = time.monotonic()
                self._polling_since, self.poll_has_failed = min(self._polling_since, began), False
                try:
                    self.has_closed |= await closes_during_poll(
                        client(), self._execution.workflow_id, self._execution.run_id
                    )
                    pause = _POLL_PAUSE_SECONDS
                except RPCError as error:
                    self._polling_since, self.poll_has_failed = math.inf, True
                    self._note_throttling(error)
                    pause = min(pause * 2, _MAX_POLL_PAUSE_SECONDS)
                await asyncio.sleep(began + _jittered(pause) - time.monotonic())
        finally:
            self._polling_since = math.inf

    async def _describe(self, client: Client, asked_at: float) -> None:
        try:
            run = await describe(client, self._execution)
        except RPCError as error:
            self.error = error
            self._note_throttling(error)
            self._retry_at = time.monotonic() + _jittered(self._retry_pause)
            self._retry_pause = min(self._retry_pause * 2, _MAX_RETRY_SECONDS)
            return
        self.error, self._retry_pause = None, _FIRST_RETRY_SECONDS
        if self.latest is None or self.latest.asked_at < asked_at:
            self.latest = Sighting(asked_at, time.monotonic(), run)
            self.has_closed |= bool(self._execution.run_id) and not self.latest.is_open

    def _note_throttling(self, error: RPCError) -> None:
        if error.status == RPCStatusCode.RESOURCE_EXHAUSTED:
            self._on_throttled()

    def _forget(self, call: asyncio.Task[None]) -> None:
        self._calls.discard(call)
        # This keeps asyncio from logging an error for which nobody was waiting any more.
        call.exception()


async def describe(
    client: Client, execution: WorkflowExecution
) -> DescribeWorkflowExecutionResponse | None:
    """Describe a run with a single call. Return None if the server has no such run."""
    request = DescribeWorkflowExecutionRequest(namespace=client.namespace, execution=execution)
    try:
        return await client.workflow_service.describe_workflow_execution(
            request, timeout=_CALL_TIMEOUT
        )
    except RPCError as error:
        if is_missing_workflow(error):
            return None
        raise


def _jittered(seconds: float) -> float:
    """Keep calls that were refused together from coming back together."""
    return seconds * random.uniform(0.5, 1)

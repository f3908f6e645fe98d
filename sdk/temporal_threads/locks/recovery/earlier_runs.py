"""Finding the runs that a lock had before the present one, which the server does not link to it.

There are two sources, and each covers for the other. Our starters name the run that they saw, but
another run can have come and gone since. Visibility lists every run, but it lags and is rationed.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from datetime import timedelta
from typing import NamedTuple

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import describe, quoted
from temporal_threads.proto.locks_pb2 import Start

logger = logging.getLogger(__name__)

_LISTED_RUNS = 20
_LIST_TIMEOUT = timedelta(seconds=2)
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 2.0
_WARN_AFTER_SECONDS = 10.0


class EarlierRun(NamedTuple):
    """What the server says of one run, in a description or in a listing."""

    raw_info: WorkflowExecutionInfo

    @property
    def run_id(self) -> str:
        return self.raw_info.execution.run_id

    @property
    def status(self) -> WorkflowExecutionStatus:
        return WorkflowExecutionStatus(self.raw_info.status)


class EarlierRuns:
    """Gives the runs of one lock that came before ``run_id``, the latest first.

    With an empty ``run_id``, it begins with the lock's latest run, and never waits for visibility.
    """

    def __init__(self, client: Client, lock_id: str, run_id: str) -> None:
        self._client = client
        self._lock_id = lock_id
        self._run_id = run_id
        self._closed_at: dict[str, float | None] = {}
        """When each known run closed. None means that its source was not sure."""
        self._descriptions: dict[str, EarlierRun | None] = {}
        self._given = {run_id}
        self._has_listed = False

    async def before(self, start: Start) -> EarlierRun | None:
        """Give the next run. ``start`` is that of the run given last, or at first of ``run_id``."""
        if start.is_first:
            return None
        if start.previous_run_id:
            self._closed_at.setdefault(start.previous_run_id, None)
        if not start.looked and self._run_id:
            await self._wait_for_visibility()
        elif not self._has_listed:
            await self._list()
        # Visibility can show any number of runs as running, long after they have closed.
        for run_id, closed_at in self._closed_at.items():
            if closed_at is None and run_id not in self._given:
                run = await self._describe(run_id)
                self._closed_at[run_id] = (run and _close_time(run.raw_info)) or math.inf
        # The order is by close time, because a reset keeps the start time.
        remaining = self._closed_at.keys() - self._given
        for run_id in sorted(remaining, key=lambda each: -(self._closed_at[each] or 0)):
            self._given.add(run_id)
            if run := await self._describe(run_id):
                return run
        return None

    async def _describe(self, run_id: str) -> EarlierRun | None:
        if run_id not in self._descriptions:
            run = await describe(self._client, self._lock_id, run_id)
            self._descriptions[run_id] = EarlierRun(run.raw_info) if run else None
        return self._descriptions[run_id]

    async def _wait_for_visibility(self) -> None:
        """Wait until visibility lists the present run, and so has heard of the earlier ones.

        To go on without it could grant a lock that is held, so this never gives up.
        """
        pause, warn_at = _FIRST_PAUSE_SECONDS, time.monotonic() + _WARN_AFTER_SECONDS
        while self._run_id not in self._closed_at:
            error = await self._list()
            if error is not None and error.status == RPCStatusCode.UNIMPLEMENTED:
                # The time-skipping server has no visibility to wait for.
                return
            if self._run_id not in self._closed_at:
                if time.monotonic() > warn_at:
                    warn_at = math.inf
                    logger.warning(
                        "Lock %r grants nothing until visibility lists its earlier runs: %s",
                        self._lock_id,
                        error or "it is lagging",
                    )
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    async def _list(self) -> RPCError | None:
        """Note the runs that visibility lists, or give its refusal."""
        self._has_listed = True
        request = ListWorkflowExecutionsRequest(
            namespace=self._client.namespace,
            query=f"WorkflowId = {quoted(self._lock_id)}",
            page_size=_LISTED_RUNS,
        )
        try:
            # With retries, temporalio would keep a call that is throttled going for 15 s.
            answer = await self._client.workflow_service.list_workflow_executions(
                request, retry=False, timeout=_LIST_TIMEOUT
            )
        except RPCError as error:
            return error
        for run in answer.executions:
            self._closed_at.setdefault(run.execution.run_id, _close_time(run))
            if run.status == WorkflowExecutionStatus.COMPLETED.value:
                # That is final, so a lock that starts after an idle exit need not ask again.
                self._descriptions.setdefault(run.execution.run_id, EarlierRun(run))
        return None


def _close_time(run: WorkflowExecutionInfo) -> float | None:
    return run.close_time.ToNanoseconds() / 1e9 if run.HasField("close_time") else None

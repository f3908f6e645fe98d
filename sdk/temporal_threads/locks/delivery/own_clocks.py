"""Refusing a deadline to a workflow that has a clock of its own.

From version 1.32 a server can skip time for each workflow separately. A deadline is a time on the
lock's clock, so a caller whose clock has run ahead would lose its lease early, or on arrival.
"""

from __future__ import annotations

import time

from temporalio import activity
from temporalio.client import Client

from temporal_threads.client.lookup import describe
from temporal_threads.client.server_kind import ServerKind, server_kind

OWN_CLOCK = (
    "it skips time for this workflow alone, so the workflow and the lock could not agree on when "
    "the lease ends. Pass unlock_timeout=None, or test with one clock for all workflows: "
    "@pytest.mark.temporal(time_skipping=True), or WorkflowEnvironment.start_time_skipping()"
)

# Only tests skip time, so a worker whose callers have had no such clock stops paying for the check.
_CHECKS_IN_A_ROW = 100
_AHEAD_MS = 2_000


class OwnClocks:
    """Checks the workflows that ask for a lease with a deadline, on one worker."""

    def __init__(self) -> None:
        self._checks_left = _CHECKS_IN_A_ROW

    async def caller_has_one(self, client: Client, callers_time_ms: int) -> bool:
        """Say whether the workflow of the calling activity has a clock of its own."""
        is_ahead = callers_time_ms > time.time() * 1000 + _AHEAD_MS
        if self._checks_left <= 0 and not is_ahead:
            return False
        if await server_kind(client) is not ServerKind.WORKFLOW_CLOCKS:
            return False
        info = activity.info()
        caller = await describe(client, info.workflow_id or "", info.workflow_run_id or "")
        if caller and caller.raw_description.workflow_extended_info.HasField("time_skipping_info"):
            self._checks_left = _CHECKS_IN_A_ROW
            return True
        self._checks_left -= 1
        return False

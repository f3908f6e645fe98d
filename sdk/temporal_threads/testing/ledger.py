"""Every run that a test made.

The server's list lags behind, so it is only one source of four. The others are the test's
workers, the locks that their workflows signalled, and the links between histories.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from temporalio.client import Client, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import quoted

_CONCURRENT_FETCHES = 16


@dataclass(eq=False)
class Setup:
    """What a replayer needs in order to run workflows as a worker did."""

    task_queue: str
    options: dict[str, Any] = field(default_factory=dict)


class Ledger:
    """Workers write to it from their own threads, so its collections are copied to be read."""

    def __init__(self, *task_queues: str) -> None:
        self.task_queues = dict.fromkeys(task_queues)
        self.setups: list[Setup] = []
        self.runs: dict[RunKey, Setup | None] = {}
        """With the worker that last ran it, if that was one of the test's."""
        self.rebuilt: set[RunKey] = set()
        """Runs that a worker has had to replay."""
        self.lock_ids: dict[str, None] = {}
        self._closed: dict[RunKey, WorkflowHistory] = {}
        self._foreign: set[RunKey] = set()

    def add(self, run: RunKey, setup: Setup | None = None) -> None:
        if setup is None:
            self.runs.setdefault(run, None)
            return
        if self.runs.get(run) is not None:
            self.rebuilt.add(run)
        self.runs[run] = setup

    async def add_listed(self, client: Client, prefix: str) -> None:
        """Add what other processes started. Only queues named for this test are sure to be its."""
        queues = ", ".join(quoted(q) for q in list(self.task_queues) if q.startswith(prefix))
        async for run in client.list_workflows(f"TaskQueue IN ({queues})"):
            self.add((run.id, run.run_id))

    async def histories(self, client: Client) -> dict[RunKey, WorkflowHistory]:
        """As they are now, in the order of their starts."""
        found: dict[RunKey, WorkflowHistory] = {}
        tried = set(self._foreign)

        async def follow(runs: Iterable[RunKey]) -> None:
            while wanted := [run for run in runs if run not in tried]:
                tried.update(wanted)
                for at in range(0, len(wanted), _CONCURRENT_FETCHES):
                    batch = wanted[at : at + _CONCURRENT_FETCHES]
                    await asyncio.gather(*(self._fetch(client, run, found) for run in batch))
                runs = list(self.runs)

        await follow(list(self.runs))
        # A lock that no host has yet run is in no history, and perhaps not in the server's list.
        running = {run[0] for run in found if run not in self._closed}
        await follow([(lock_id, "") for lock_id in list(self.lock_ids) if lock_id not in running])
        return dict(sorted(found.items(), key=lambda r: r[1].events[0].event_time.ToNanoseconds()))

    async def _fetch(
        self, client: Client, run: RunKey, found: dict[RunKey, WorkflowHistory]
    ) -> None:
        if run in self._closed:
            found[run] = self._closed[run]
            return
        workflow_id, run_id = run
        try:
            handle = client.get_workflow_handle(workflow_id, run_id=run_id or None)
            history = await handle.fetch_history()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return
        run = workflow_id, run_id or history.run_id
        if events.start_of(history).task_queue.name not in self.task_queues:
            self._foreign.add(run)
            return
        found[run] = history
        if events.is_closed(history):
            self._closed[run] = history
        for linked in (run, *events.linked_runs(history)):
            if all(linked):
                self.add(linked)

"""Keeping track of every workflow run that a test made.

The server's list of workflows lags behind, so it is only one of four sources. The others are the
test's workers, the locks that their workflows signalled, and the links between histories.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from temporalio.api.workflowservice.v1 import (
    ListClosedWorkflowExecutionsRequest,
)
from temporalio.client import Client, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import open_runs, quoted
from temporal_threads.client.replay import ReplayerOptions

_CONCURRENT_FETCHES = 16


@dataclass(eq=False)
class WorkerRecord:
    """One of a test's workers, as the options with which a replayer runs workflows as it did.

    Records compare by identity, so that histories can be grouped by their worker.
    """

    options: ReplayerOptions


class RunRegistry:
    """The runs, workers, task queues and locks of one test.

    Workers add to it from their own threads, so its methods copy a collection before iterating.
    """

    def __init__(self, *task_queues: str) -> None:
        # The dicts whose values are None are ordered sets.
        self._task_queues = dict.fromkeys(task_queues)
        self._lock_ids: dict[str, None] = {}
        self._workers: list[WorkerRecord] = []
        self._runs: dict[RunKey, WorkerRecord | None] = {}
        self._replayed: set[RunKey] = set()
        self._closed: dict[RunKey, WorkflowHistory] = {}
        self._on_other_queues: set[RunKey] = set()

    def add_worker(self, task_queue: str, options: ReplayerOptions) -> WorkerRecord:
        """Record a worker, and from now on count the runs on its task queue as the test's."""
        worker = WorkerRecord(options)
        self._workers.append(worker)
        self._task_queues[task_queue] = None
        return worker

    def add_lock(self, lock_id: str) -> None:
        self._lock_ids[lock_id] = None

    def add_run(self, run: RunKey, worker: WorkerRecord | None = None) -> None:
        """Record a run. Pass ``worker`` each time that one of the test's workers loads the run."""
        if worker is None:
            self._runs.setdefault(run, None)
            return
        if self._runs.get(run) is not None:
            self._replayed.add(run)
        self._runs[run] = worker

    async def add_listed(self, client: Client, prefix: str) -> None:
        """Add the runs that the server lists, which include those that other processes started.

        Only a task queue whose name starts with the test's ``prefix`` is sure to have no runs of
        other tests, so no other queue is listed.
        """
        queues = ", ".join(quoted(q) for q in list(self._task_queues) if q.startswith(prefix))
        async for run in client.list_workflows(f"TaskQueue IN ({queues})"):
            self.add_run((run.id, run.run_id))

    async def add_all(self, client: Client) -> None:
        """Add every run of a time-skipping server, which takes no query."""
        for run in await open_runs(client):
            self.add_run(run)
        closed = await client.workflow_service.list_closed_workflow_executions(
            ListClosedWorkflowExecutionsRequest(namespace=client.namespace)
        )
        for each in closed.executions:
            self.add_run((each.execution.workflow_id, each.execution.run_id))

    def has_task_queue(self, task_queue: str) -> bool:
        return task_queue in self._task_queues

    def worker_for(self, run: RunKey, workflow_type: str) -> WorkerRecord | None:
        """Return the test's worker that last ran ``run``.

        If another process ran it, return the test's latest worker that has the same workflow type.
        """
        if worker := self._runs.get(run):
            return worker
        for worker in reversed(self._workers):
            if workflow_type in map(compat.workflow_type, worker.options["workflows"]):
                return worker
        return None

    def pop_replayed(self) -> RunKey | None:
        """Take one of the runs that a worker has had to load again since it was last taken."""
        return self._replayed.pop() if self._replayed else None

    async def histories(self, client: Client) -> dict[RunKey, WorkflowHistory]:
        """Fetch the current history of every run of the test, in the order that they started."""
        found: dict[RunKey, WorkflowHistory] = {}
        tried = set(self._on_other_queues)

        async def fetch_with_linked(runs: Iterable[RunKey]) -> None:
            while wanted := [run for run in runs if run not in tried]:
                tried.update(wanted)
                for at in range(0, len(wanted), _CONCURRENT_FETCHES):
                    batch = wanted[at : at + _CONCURRENT_FETCHES]
                    await asyncio.gather(*(self._fetch(client, run, found) for run in batch))
                runs = list(self._runs)

        await fetch_with_linked(list(self._runs))
        # No history links to a lock that no host has run yet, and the server may not list it yet.
        running = {run[0] for run in found if run not in self._closed}
        await fetch_with_linked([(id, "") for id in list(self._lock_ids) if id not in running])
        return dict(sorted(found.items(), key=lambda r: r[1].events[0].event_time.ToNanoseconds()))

    async def _fetch(
        self, client: Client, run: RunKey, found: dict[RunKey, WorkflowHistory]
    ) -> None:
        """Put the history of ``run`` in ``found``, and record the runs that it links to."""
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
        if not self.has_task_queue(events.start_of(history).task_queue.name):
            self._on_other_queues.add(run)
            return
        found[run] = history
        if events.is_closed(history):
            self._closed[run] = history
        for linked in (run, *events.linked_runs(history)):
            if all(linked):
                self.add_run(linked)

"""Reading which work, on all of a time-skipping server, has a reason to keep its clock still."""

from __future__ import annotations

import asyncio
from collections.abc import Container
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client, WorkflowHistory

from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import open_runs
from temporal_threads.testing.outstanding_work import ENDLESS_ACTIVITY, OutstandingWork

_LATE_TIMEOUT = timedelta(seconds=2)


@dataclass
class OpenWork:
    """One reading of the open runs. Two readings are equal if nothing happened between them."""

    tasks: set[str] = field(default_factory=set)
    """A description of each activity, operation, workflow task and message that is under way."""
    scripts: set[str] = field(default_factory=set)
    """The proxy workflows that hold or await a lock for code outside workflows."""
    progress: set[tuple[RunKey, str, int]] = field(default_factory=set)
    """The length of each history, and the attempt of each activity."""

    @property
    def is_busy(self) -> bool:
        return bool(self.tasks or self.scripts)

    def __str__(self) -> str:
        return "; ".join(sorted([*self.tasks, *(f"the lease of {id!r}" for id in self.scripts)]))


async def read_open_work(
    client: Client, ignored_proxies: Container[str], now: datetime
) -> OpenWork:
    """Read every open run, at the server's time ``now``. Raise if one can never go on."""
    work = OpenWork()
    histories: dict[RunKey, WorkflowHistory] = {}
    activities: set[tuple[str, str]] = set()

    async def read(run: RunKey) -> None:
        workflow_id, run_id = run
        handle = client.get_workflow_handle(workflow_id, run_id=run_id)
        history = histories[run] = await handle.fetch_history()
        description = (await handle.describe()).raw_description
        work.progress.add((run, "", len(history.events)))
        for event in history.events:
            activities.add((run_id, event.activity_task_scheduled_event_attributes.activity_id))
        for pending in description.pending_activities:
            work.progress.add((run, pending.activity_id, pending.attempt))
            if pending.activity_type.name == ENDLESS_ACTIVITY:
                if workflow_id not in ignored_proxies:
                    work.scripts.add(workflow_id)
            elif not _awaits_retry(pending):
                work.tasks.add(f"the activity {pending.activity_type.name} of {workflow_id!r}")
        if description.pending_nexus_operations:
            work.tasks.add(f"a Nexus operation of {workflow_id!r}")
        if _is_wedged(history, now):
            raise RuntimeError(
                f"the time-skipping server has wedged workflow {workflow_id!r}, as it does when "
                "an activity or a timer is cancelled just as it ends, or a child is cancelled "
                "twice: run this test in real time"
            )
        if events.has_workflow_task(history):
            work.tasks.add(f"a workflow task of {workflow_id!r}")

    await asyncio.gather(*map(read, await open_runs(client)))
    # The activities have been dealt with, so this leaves the messages between workflows.
    for (workflow_id, _), _ in OutstandingWork(histories, at_gate=activities).in_flight:
        work.tasks.add(f"a signal, cancel or child workflow of {workflow_id!r}")
    return work


def _awaits_retry(activity: PendingActivityInfo) -> bool:
    """Its state does not tell, as that server leaves it at "started" between attempts."""
    started, failed = activity.last_started_time, activity.last_attempt_complete_time
    return activity.attempt > 1 and started.ToNanoseconds() <= failed.ToNanoseconds()


def _is_wedged(history: WorkflowHistory, now: datetime) -> bool:
    """After refusing a task's commands, the server never times it out, or garbles the history."""
    for event in reversed(history.events):
        kind = events.kind_of(event)
        if kind == "workflow_task_completed":
            break
        if (
            "ActivityMachine in state"
            in event.workflow_task_failed_event_attributes.failure.message
        ):
            return True
    last = history.events[-1]
    if events.kind_of(last) != "workflow_task_started":
        return False
    timeout = events.start_of(history).workflow_task_timeout.ToTimedelta()
    return now > last.event_time.ToDatetime(UTC) + timeout + _LATE_TIMEOUT
